"""Routing in `jax.lax`: from expert ids to a route, by sorting and prefix sums."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.constants import FAULTY
from jax_moe_comm._base.indexing import count, exclusive_sum, positions_in_buckets
from jax_moe_comm._plan import Kind, Path, RowLayout, local_experts
from jax_moe_comm._route import Route

Array = jax.Array


def first_duplicate(ranks: Array) -> Array:
    """For each choice, the first choice of its token that goes to the same rank."""
    return lax.argmax(ranks[:, :, None] == ranks[:, None, :], 2, jnp.int32)


def leading_ranks(ranks: Array) -> Array:
    """`ranks` with -1 for every choice but a token's first on each rank."""
    return jnp.where(
        first_duplicate(ranks) == lax.broadcasted_iota(jnp.int32, ranks.shape, 1), ranks, -1
    )


def route(path: Path, experts: int, ids: Array) -> Route:
    """The route, but for PerRank's `expert_ids`, which have to travel along it."""
    team, layout = path.team, path.layout
    per_rank = local_experts(experts, team.size)
    me = lax.axis_index(team.axes)
    valid = (ids >= 0) & (ids < experts)
    chosen = jnp.where(valid, ids, -1)
    ranks = jnp.where(valid, ids // per_rank, -1)

    counts = lax.all_gather(count(chosen, team.size * per_rank), team.axes)
    load = counts.sum(0, dtype=jnp.int32).reshape(team.size, per_rank)
    if layout.kind == Kind.PER_RANK:
        kept = valid
        ranks = leading_ranks(ranks)
        rows = me * len(ids) + positions_in_buckets(ranks, team.size)
        group_sizes = expert_counts = load[me]
    else:
        starts, used_ends, ends = _group_bounds(layout, load)
        first_rows = starts.ravel() + exclusive_sum(counts, 0)[me]
        rows = first_rows[chosen] + positions_in_buckets(chosen, experts)
        kept = valid & (rows < used_ends.ravel()[chosen])
        ranks = jnp.where(kept, ranks, -1)
        expert_counts = (used_ends - starts)[me]
        group_sizes = (ends - starts)[me] if layout.kind == Kind.RAGGED else expert_counts

    send_counts = count(leading_ranks(ranks), team.size)
    return Route(
        _ranks=ranks,
        _rows=jnp.where(valid & ~kept & path.must_fit, FAULTY, jnp.where(ranks >= 0, rows, -1)),
        group_sizes=group_sizes,
        expert_counts=expert_counts,
        expert_load=load.ravel()[:experts],
        send_counts=send_counts,
        recv_counts=lax.all_to_all(send_counts, team.axes, 0, 0, tiled=True),
        kept=kept,
        dropped=(valid & ~kept).sum(dtype=jnp.int32)[None],
        invalid=(ids >= experts).sum(dtype=jnp.int32)[None],
        expert_ids=None,
        _layout=layout,
    )


def _group_bounds(layout: RowLayout, load: Array) -> tuple[Array, Array, Array]:
    """Where each rank's groups start, where their tokens end, and where their padding ends."""
    if layout.kind == Kind.RAGGED:
        sizes = layout.padded(load)
    else:
        sizes = jnp.full_like(load, layout.shape[1])
    starts = exclusive_sum(sizes, 1)
    return (
        jnp.minimum(starts, layout.rows),
        jnp.minimum(starts + jnp.minimum(load, sizes), layout.rows),
        jnp.minimum(starts + sizes, layout.rows),
    )
