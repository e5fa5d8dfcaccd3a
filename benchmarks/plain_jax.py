"""A weighted round trip in plain JAX, with rows sorted by expert as `Ragged` has them.

Each takes one rank's `x`, `ids` and `weights`, and runs under `shard_map` or `vmap` over "ep".
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array

CAPACITY_FACTOR = 1.25


def _stored(function: Callable[[Array], Array], x: Array) -> Array:
    """Under `vmap` XLA would fuse a collective away, which it cannot between real GPUs."""
    return lax.optimization_barrier(function(lax.optimization_barrier(x)))


def _swap(x: Array) -> Array:
    return _stored(lambda x: lax.all_to_all(x, "ep", 0, 0, tiled=True), x)


def _take(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _move(x: Array, sources: Array, targets: Array) -> Array:
    """`x[sources]`, whose gradient is a gather too: `targets[i]` lists where row `i` went."""
    return _take(x, sources)


def _move_back(targets: Array, cotangent: Array) -> tuple[Array, None, None]:
    terms = (_take(cotangent, column).astype(jnp.float32) for column in targets.T)
    return sum(terms, jnp.float32(0)).astype(cotangent.dtype), None, None


_move.defvjp(lambda x, sources, targets: (_take(x, sources), targets), _move_back)


@jax.custom_vjp
def _add_up(y: Array, weights: Array, rows: Array, choices: Array) -> Array:
    """Each token's weighted sum of `y[rows]`. `choices` gives each row's flat choice."""
    terms = (w[:, None] * _take(y, r) for w, r in zip(weights.T, rows.T, strict=True))
    return sum(terms, jnp.float32(0)).astype(y.dtype)


def _add_up_back(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None, None]:
    y, weights, rows, choices = saved
    spread = _take(cotangent, choices // rows.shape[1]).astype(jnp.float32)
    dy = _take(weights.ravel(), choices)[:, None] * spread
    return dy.astype(y.dtype), _take((spread * y).sum(1), rows), None, None


_add_up.defvjp(lambda *operands: (_add_up(*operands), operands), _add_up_back)


def _inverse(indices: Array, size: int) -> Array:
    """Where each of `size` values is in `indices`, or past their end."""
    places = jnp.arange(len(indices))
    return jnp.full(size, len(indices)).at[indices].set(places, mode="drop", unique_indices=True)


def _experts(rows: Array) -> Array:
    return lax.optimization_barrier(rows)


def _through_experts(arrived: Array, ids: Array) -> Array:
    order = jnp.argsort(ids)
    places = _inverse(order, len(order))
    return _move(_experts(_move(arrived, order, places[:, None])), places, order[:, None])


def padded_all_to_all(x: Array, ids: Array, weights: Array, experts: int) -> Array:
    size, top_k = lax.axis_size("ep"), ids.shape[1]
    # Small batches stray far from an even share.
    room = min(ids.size, math.ceil(CAPACITY_FACTOR * ids.size / size) + 8)
    is_for = (ids.ravel() // (experts // size))[:, None] == jnp.arange(size)
    places = (jnp.cumsum(is_for, 0) - 1 + room * jnp.arange(size)).sum(1, where=is_for)
    choices = _inverse(places, size * room)
    places = places.reshape(ids.shape)
    arrived = _swap(_move(x, choices // top_k, places))
    arrived_ids = _swap(ids.ravel().at[choices].get(mode="fill", fill_value=experts))
    return _add_up(_swap(_through_experts(arrived, arrived_ids)), weights, places, choices)


def gather_and_scatter(x: Array, ids: Array, weights: Array, experts: int) -> Array:
    size, top_k = lax.axis_size("ep"), ids.shape[1]
    capacity = min(size * ids.size, math.ceil(CAPACITY_FACTOR * ids.size) + 16)

    def gathered(own: Array) -> Array:
        # Under `vmap` all ranks would share one copy.
        return _stored(lambda own: _own_copy(lax.all_gather(own, "ep", tiled=True)), own)

    x, ids, weights = map(gathered, (x, ids, weights))
    local = ids.ravel() - lax.axis_index("ep") * (experts // size)
    is_here = (local >= 0) & (local < experts // size)
    choices = jnp.argsort(jnp.where(is_here, local, experts))[:capacity]
    choices = jnp.where(is_here[choices], choices, ids.size)
    rows = _inverse(choices, ids.size).reshape(ids.shape)
    sums = _add_up(_experts(_move(x, choices // top_k, rows)), weights, rows, choices)
    return _stored(lambda sums: lax.psum_scatter(sums, "ep", tiled=True), sums)


def _own_copy(x: Array) -> Array:
    return jnp.where(lax.axis_index("ep") >= 0, x, 0)


def ragged_all_to_all(x: Array, ids: Array, weights: Array, experts: int) -> Array:
    """It has no rule for `vmap` over its own axis, so it needs real GPUs."""
    size, rank, top_k = lax.axis_size("ep"), lax.axis_index("ep"), ids.shape[1]
    capacity = min(size * ids.size, math.ceil(CAPACITY_FACTOR * ids.size) + 16)
    choices = jnp.argsort(ids.ravel())
    places = _inverse(choices, ids.size).reshape(ids.shape)
    # A slice for each expert lands sorted, with no second pass.
    counts = lax.all_gather(jnp.bincount(ids.ravel(), length=experts), "ep")
    starts = jnp.cumsum(counts, 1) - counts
    by_expert = counts.T.reshape(size, -1)
    landings = (jnp.cumsum(by_expert, 1) - by_expert).reshape(experts, size).T

    def here(table: Array) -> Array:
        return table.reshape(size, size, -1)[:, rank].ravel()

    def exchange(rows: Array, height: int, *lists: Array) -> Array:
        output = lax.pcast(jnp.zeros((height, x.shape[1]), x.dtype), "ep", to="varying")
        return lax.ragged_all_to_all(rows, output, *lists, axis_name="ep")

    sent = _move(x, choices // top_k, places)
    rows = exchange(sent, capacity, starts[rank], counts[rank], landings[rank], here(counts))
    back = exchange(
        _experts(rows), ids.size, here(landings), here(counts), here(starts), counts[rank]
    )
    return _add_up(back, weights, places, choices)
