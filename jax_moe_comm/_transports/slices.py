"""The slices of a `ragged_all_to_all`, as tables that are small whatever the number of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.indexing import bucket_of, pick_rows

Array = jax.Array


class Slices(NamedTuple):
    """Each table is `[K]`, with K / R consecutive entries for each rank at the other end."""

    starts: Array  # Where each slice that leaves starts in this rank's operand.
    sizes: Array
    targets: Array  # Where it starts in its destination's output.
    arriving_starts: Array  # Where each slice that arrives starts in its source's operand.
    arriving_sizes: Array
    arriving_targets: Array  # Where it starts in this rank's output.
    depth: Array  # An upper bound, the same on all ranks, on the `Layers` of those that leave.
    is_sound: Array  # Whether the tables are free of faults, as far as `agree` has found out.

    def with_rows_cut_into(self, parts: int) -> "Slices":
        tables = {name: getattr(self, name) * parts for name in self._fields[:-2]}
        return self._replace(**tables)

    def arrival_of_row(self, rows: int) -> Array:
        """For each row of the output, the slice that is written to it, or -1."""
        layers = Layers.of(self.arriving_targets, self.arriving_sizes, rows)
        nearest = layers.candidates(jnp.zeros(1, jnp.int32))[:, 0]
        ends = pick_rows(self.arriving_targets + self.arriving_sizes, nearest)
        return jnp.where(lax.iota(jnp.int32, rows) < ends, nearest, -1)


class Layers(NamedTuple):
    """Slices in the order of their starts, assigned round-robin to layers where none overlap."""

    order: Array
    last: Array  # For each row, the place of the last slice that does not start after it, or -1.
    depth: Array  # The number of layers.

    @classmethod
    def of(cls, starts: Array, sizes: Array, rows: int) -> "Layers":
        places = jnp.arange(len(sizes), dtype=jnp.int32)
        starts = jnp.where(sizes > 0, starts, rows)
        starts, sizes, order = lax.sort((starts, sizes, places), is_stable=True)
        last = bucket_of(starts, rows + 1) - 1
        starting_within = last[jnp.clip(starts + sizes - 1, 0, rows)] - places + 1
        return cls(order, last[:rows], jnp.where(sizes > 0, starting_within, 1).max(initial=1))

    def candidates(self, layers: Array) -> Array:
        """`[rows, layers]`: the one slice of each layer that may hold a row, or -1."""
        last, layers = self.last[:, None], layers[None]
        places = last - (last - layers) % self.depth
        return jnp.where((places >= 0) & (layers < self.depth), self.order[places], -1)
