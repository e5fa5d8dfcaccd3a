"""The record of one dispatch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm._plan import Kind, Placement, RowLayout, local_experts
from jax_moe_comm._stored import KnownToFlax, exportable


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Route(metaclass=KnownToFlax):
    """Where `dispatch` sent each choice. `combine` and `redispatch` follow it.

    It is a pytree of integer and boolean arrays that can be saved, carried through `scan` and used
    any number of times. Each leaf has a leading dimension, so a route can leave one `shard_map` and
    enter another under `P(axis_name)`.

    Attributes:
      group_sizes: `[L]`. For `Ragged`, the rows of each local expert's group, padding included, as
        `ragged_dot` takes them. For the other layouts, `expert_counts`.
      expert_counts: `[L]`, the choices kept by each local expert.
      expert_load: `[num_experts]`, the whole group's valid choices of each expert, before drops.
      send_counts: `[R]`, the distinct tokens with a kept choice that went to each rank.
      recv_counts: `[R]`, those that came from each rank.
      kept: `[T, k]`, which of this rank's choices were delivered.
      dropped: `[1]`, this rank's choices that were lost to a capacity.
      invalid: `[1]`, this rank's ids of `num_experts` or more.
      expert_ids: `[R, T, k]` for `PerRank`, else None. Each received token's choices as local
        expert ids, with -1 for all other choices and for unused rows.
    """

    # The CUDA handler writes its results in this order.
    _ranks: jax.Array = dataclasses.field(repr=False)
    _rows: jax.Array = dataclasses.field(repr=False)
    group_sizes: jax.Array
    expert_counts: jax.Array
    expert_load: jax.Array
    send_counts: jax.Array
    recv_counts: jax.Array
    kept: jax.Array
    dropped: jax.Array
    invalid: jax.Array
    expert_ids: jax.Array | None
    _layout: RowLayout = dataclasses.field(repr=False, metadata={"static": True})

    @property
    def row_experts(self) -> jax.Array | None:
        """Each row's local expert, and -1 for padding and unused rows. None for `PerRank`.

        It is int32 with the leading shape of `rows`, also after both have left their `shard_map`.
        """
        if self._layout.kind == Kind.PER_RANK:
            return None  # A row may be for several experts there, which `expert_ids` lists.
        return _row_experts(self._layout, self.group_sizes, self.expert_counts)

    def _placement(self) -> Placement:
        filled = self.recv_counts if self._layout.kind == Kind.PER_RANK else self.expert_counts
        return Placement(self._ranks, self._rows, filled)


@functools.partial(jax.jit, static_argnums=0)
def _row_experts(layout: RowLayout, sizes: jax.Array, counts: jax.Array) -> jax.Array:
    """Outside a `shard_map`, the last dimension holds the groups of one rank after another."""

    def of_one_rank(sizes: jax.Array, counts: jax.Array) -> jax.Array:
        if layout.kind == Kind.PER_EXPERT:
            experts, places = (lax.broadcasted_iota(jnp.int32, layout.shape, d) for d in (0, 1))
            return jnp.where(places < counts[:, None], experts, -1)
        # A running sum that rises to e + 1 where expert e's tokens start, and falls at their end.
        starts, steps = lax.cumsum(sizes) - sizes, lax.iota(jnp.int32, layout.groups) + 1
        changes = jnp.zeros_like(sizes, shape=layout.shape)
        changes = changes.at[starts].add(steps, mode="drop")
        return lax.cumsum(changes.at[starts + counts].add(-steps, mode="drop")) - 1

    *batch, groups = sizes.shape
    by_rank = (*batch, groups // layout.groups, layout.groups)
    mapped = of_one_rank
    for _ in by_rank[:-1]:
        mapped = jax.vmap(mapped)
    experts = mapped(sizes.reshape(by_rank), counts.reshape(by_rank))
    return lax.collapse(experts, len(batch), len(batch) + 2)


def route_shapes(layout: RowLayout, ranks: int, choices: tuple[int, ...], experts: int) -> Route:
    """A route whose leaves are `ShapeDtypeStruct`s. `choices` is `(T, k)`."""

    def shaped(*shape: int, dtype: type = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    return Route(
        _ranks=shaped(*choices),
        _rows=shaped(*choices),
        group_sizes=shaped(local_experts(experts, ranks)),
        expert_counts=shaped(local_experts(experts, ranks)),
        expert_load=shaped(experts),
        send_counts=shaped(ranks),
        recv_counts=shaped(ranks),
        kept=shaped(*choices, dtype=np.bool_),
        dropped=shaped(1),
        invalid=shaped(1),
        expert_ids=shaped(ranks, *choices) if layout.kind == Kind.PER_RANK else None,
        _layout=layout,
    )
