"""Slices on the CUDA kernels: a row of the operand is a token, and each slice with it a choice.

A placement has at most `MAX_TOP_K` columns. More slices than that are sorted into layers in which
none overlap. Each layer needs one column, and each call takes as many layers as a placement can
hold.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.checks import MAX_TOP_K
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._plan import Kind, Path, Placement, RowLayout, Team, sum_dtype
from jax_moe_comm._transports.cuda import calls
from jax_moe_comm._transports.slices import Layers, Slices

Array = jax.Array


def copy_slices(team: Team, slices: Slices, x: Array, base: Array) -> Array:
    placements = _Placements(team, slices, x.shape, len(base))

    def send(placement: Placement, base: Array) -> Array:
        return calls.overwrite(placements.path, placement, x, base)

    return placements.run(send, lambda base: placements.fold(send, base), base)


def reduce_slices(team: Team, slices: Slices, y: Array, rows: int) -> Array:
    placements = _Placements(team, slices, (rows, y.shape[1]), len(y))

    def fetch(placement: Placement, y: Array) -> Array:
        return calls.combine(placements.path.for_cotangents(), placement, y, None, None)

    def add_up(y: Array) -> Array:
        zeros = vary(jnp.zeros((rows, y.shape[1]), sum_dtype(y.dtype)), varying_axes(y))
        sums = placements.fold(
            lambda placement, sums: sums + fetch(placement, y).astype(sums.dtype), zeros
        )
        return sums.astype(y.dtype)

    return placements.run(fetch, add_up, y)


class _Placements:
    """The placements that together cover the slices. Each is made just before its call."""

    def __init__(
        self, team: Team, slices: Slices, operand_shape: tuple[int, ...], output_rows: int
    ) -> None:
        self._slices = slices
        self._rows = operand_shape[0]
        self._per_rank = len(slices.sizes) // team.size
        self._moves_nothing = 0 in (*operand_shape, output_rows)
        # With one slice for each rank, no row goes to a rank twice.
        kind = Kind.PER_RANK if self._per_rank == 1 else Kind.RAGGED
        layout = RowLayout(kind, (output_rows,), 1, False)
        self.path = Path(team, layout, "ragged_all_to_all")

    def run(
        self,
        once: Callable[[Placement, Array], Array],
        looped: Callable[[Array], Array],
        value: Array,
    ) -> Array:
        """`once(placement, value)` if one placement covers all slices, and else `looped(value)`."""
        slices = self._slices
        if len(slices.sizes) <= MAX_TOP_K:
            numbers = lax.iota(jnp.int32, len(slices.sizes))
            tables = numbers, slices.starts, slices.sizes, slices.targets
            return once(self._placement(*(table[None] for table in tables)), value)
        layers = Layers.of(slices.starts, slices.sizes, self._rows)

        def disjoint(value: Array) -> Array:
            return once(self._placement_for(layers, jnp.zeros(1, jnp.int32)), value)

        if self._moves_nothing:
            return disjoint(value)
        # After a failure the depth is negative. A call must still run then, to poison the result.
        return lax.cond(slices.depth <= 1, disjoint, looped, value)

    def fold(self, step: Callable[[Placement, Array], Array], state: Array) -> Array:
        """Applies `step` to each placement in turn. All ranks have one depth, and so loop alike."""
        slices = self._slices
        layers = Layers.of(slices.starts, slices.sizes, self._rows)

        def take_turn(turn: Array, state: Array) -> Array:
            due = turn * MAX_TOP_K + lax.iota(jnp.int32, MAX_TOP_K)
            return step(self._placement_for(layers, due), state)

        return lax.fori_loop(jnp.int32(0), -(-slices.depth // MAX_TOP_K), take_turn, state)

    def _placement_for(self, layers: Layers, due: Array) -> Placement:
        numbers, slices = layers.candidates(due), self._slices
        sizes = jnp.where(numbers >= 0, slices.sizes[numbers], 0)
        return self._placement(numbers, slices.starts[numbers], sizes, slices.targets[numbers])

    def _placement(self, numbers: Array, starts: Array, sizes: Array, targets: Array) -> Placement:
        """The arguments broadcast to `[rows, columns]`, and say which slice may hold each row."""
        offsets = lax.iota(jnp.int32, self._rows)[:, None] - starts
        holds = (offsets >= 0) & (offsets < sizes) & self._slices.is_sound
        placement = Placement(
            jnp.where(holds, numbers // self._per_rank, -1),
            jnp.where(holds, targets + offsets, -1),
            jnp.full(1, self.path.layout.rows, jnp.int32),
        )
        return placement.refused_unless(self._slices.is_sound)
