"""Redundant experts: hot experts get several slots, each of which counts as an expert."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.constants import FAULTY
from jax_moe_comm._base.indexing import count, exclusive_sum, put
from jax_moe_comm._collectives.ragged import copy_slices, swap_slices
from jax_moe_comm._collectives.whole import shuffle
from jax_moe_comm._ops.lend import move_across_domains
from jax_moe_comm._ops.names import name_route, name_rows
from jax_moe_comm._ops.payload import Leaf, leading_size
from jax_moe_comm._plan import Pattern, Team

Array = jax.Array

_TILE_BYTES = 4096
_MOST_TILES = 1 << 16  # In the whole group, since each has entries in a placement.


def slot_ids(team: Team, expert_ids: Any, slot_experts: Any) -> Array:
    ids = checks.int32_array("expert_ids", expert_ids)
    experts = _checked("slot_experts", slot_experts, team.size)
    slots = len(experts)
    copies = count(experts, slots + 1).at[slots].set(0)
    known = jnp.clip(ids, 0, slots)
    # A hash, since a pattern in the tokens could fall in step with taking turns.
    place = lax.axis_index(team.axes).astype(jnp.uint32) * ids.size + lax.iota(jnp.uint32, ids.size)
    draw = (_hash(place) >> 8).astype(jnp.int32).reshape(ids.shape)
    by_expert = jnp.argsort(jnp.where(experts < 0, slots, experts)).astype(jnp.int32)
    chosen = by_expert[exclusive_sum(copies)[known] + draw % jnp.maximum(copies[known], 1)]
    return jnp.where(ids < 0, -1, jnp.where(copies[known] > 0, chosen, slots))


def move_experts(
    team: Team, weights: Any, slot_experts: Any, old_slot_experts: Any = None, is_named: bool = True
) -> Any:
    """Unless the result `is_named`, no checkpoint policy can save it by a name."""
    held = _held_slots(weights, team.size)
    if checks.array("slot_experts", slot_experts).shape == (0,):  # From `balance` with no spares.
        return jax.tree.map(lambda leaf: checks.array("weights", leaf)[:0], weights)
    new = _checked("slot_experts", slot_experts, team.size)
    wanted = len(new) // team.size
    if old_slot_experts is None:
        sources = jnp.where(new < team.size * held, new, -1)
    else:
        old = _checked("old_slot_experts", old_slot_experts, team.size)
        held = len(old) // team.size
        sources = _nearest_holder(team, old, new)
    move_matrix = (_across_domains if team.hops else _by_slices)(team, new, sources, held)

    def move(key_path: Any, value: Any) -> Array:
        name = "weights" + jax.tree_util.keystr(key_path)
        leaf = Leaf(name, checks.array(name, value), 1)
        checks.leading_shape(name, leaf.original, (held,), "this rank's old slots")
        moved = move_matrix(leaf.as_matrix())
        moved = name_rows(moved) if is_named else moved
        return sharding.with_explicit_spec(leaf.from_matrix(moved, (wanted,)))

    return jax.tree.map_with_path(move, weights)


# Both give a function from a rank's `held` rows to its new slots. A source is -1 where no old slot
# holds the expert, which is a faulty index.


def _by_slices(team: Team, new: Array, sources: Array, held: int) -> Callable[[Array], Array]:
    wanted, slots = len(new) // team.size, lax.iota(jnp.int32, len(new))
    # A negative size on rank 0 fails the call.
    sizes = jnp.where(sources < 0, -1, jnp.ones_like(sources))
    senders = jnp.where(new < 0, -1, jnp.maximum(sources, 0) // held)
    rank = lax.axis_index(team.axes)
    arriving = lax.dynamic_slice_in_dim(senders, rank * wanted, wanted)
    recv_sizes = (lax.iota(jnp.int32, team.size)[:, None] == arriving[None]).astype(jnp.int32)
    send_sizes = jnp.where(senders == rank, sizes, 0)
    tables = [sources % held, send_sizes, slots % wanted, recv_sizes.ravel()]
    slices = swap_slices(team, tables, held, wanted)

    def move(matrix: Array) -> Array:
        tiles = _tiles_per_expert(matrix, max(held, wanted) * team.size)
        matrix = matrix.reshape(held * tiles, matrix.shape[1] // tiles)
        empty = jnp.zeros_like(matrix, shape=(wanted * tiles, matrix.shape[1]))
        return copy_slices(team, slices.with_rows_cut_into(tiles), matrix, empty)

    return move


def _across_domains(team: Team, new: Array, sources: Array, held: int) -> Callable[[Array], Array]:
    is_held = ((sources >= 0) | (new < 0)).all()
    sources = sharding.vary(jnp.where(new < 0, -1, sources), team.axes)
    # Ranks with different plans would run different numbers of rounds, and wait for ever.
    checksum = jnp.where(is_held, _checksum(sources) | 1, 0)
    pattern = Pattern("all_to_all", part_of="ragged_all_to_all")
    theirs = name_route(shuffle(team, pattern, jnp.broadcast_to(checksum, (team.size, 1))))
    sources = jnp.where(((theirs == theirs[:1]) & (theirs != 0)).all(), sources, FAULTY)
    return lambda matrix: move_across_domains(team, matrix, sources)


def _checksum(sources: Array) -> Array:
    words = _hash(lax.iota(jnp.uint32, len(sources)) << 16 | (sources + 1).astype(jnp.uint32))
    # A hash ends in a product, whose factor would come out of the sum.
    words = _hash(words ^ words >> 13)
    return (words ^ words >> 16).sum(dtype=jnp.uint32)


def _hash(words: Array) -> Array:
    words *= np.uint32(0x9E3779B1)
    return (words ^ words >> 15) * np.uint32(0x85EBCA6B)


def _nearest_holder(team: Team, old: Array, new: Array) -> Array:
    """An expert comes from the slot's own rank if that has it, or else from the next that does.

    Across domains, any rank of the slot's own domain goes before all others.
    """
    held, ranks = len(old) // team.size, lax.iota(jnp.int32, len(new)) // (len(new) // team.size)
    sources = _next_holder(old, new, ranks * held)
    if not team.hops:
        return sources
    size = team.hops.inner.size
    from_first = _next_holder(old, new, ranks // size * size * held)
    return jnp.where(sources // (size * held) == ranks // size, sources, from_first)


def _tiles_per_expert(matrix: Array, slots: int) -> int:
    """`xla` needs room for some rows between every two ranks, which must not be whole experts."""
    row_bytes = matrix.shape[1] * jax.dtypes.itemsize_bits(matrix.dtype) // 8
    most = min(max(row_bytes // _TILE_BYTES, 1), _MOST_TILES // slots)
    # A tile keeps the alignment of its row, up to the 16 bytes that the kernels load at a time.
    return math.gcd(max(row_bytes // math.gcd(row_bytes, 16), 1), 1 << most.bit_length() - 1)


def _held_slots(weights: Any, ranks: int) -> int:
    held, most = leading_size("weights", weights, checks.MAX_ROWS), checks.MAX_EXPERTS // ranks
    if held == 0:
        raise ValueError("weights must hold at least one of this rank's slots, but have no rows")
    if held > most:
        raise ValueError(
            f"weights may have at most {most} rows, since {ranks} ranks may hold "
            f"{checks.MAX_EXPERTS} slots in all, but have {held}"
        )
    return held


def _next_holder(old: Array, experts: Array, firsts: Array) -> Array:
    """For each expert, the first slot of `old` with it from `firsts` on, wrapping around, or -1."""
    # Each expert is looked up twice: from its first slot and, for the wrap, from slot 0. Sorted by
    # (expert, slot) among the old slots, a lookup comes just before its answer.
    lookups = 2 * len(experts)
    keys = jnp.concatenate([experts, experts, old])
    slots = jnp.concatenate([firsts, jnp.zeros_like(firsts), lax.iota(jnp.int32, len(old))])
    places = lax.iota(jnp.int32, len(keys))
    keys, slots, order = lax.sort(sharding.vary_alike((keys, slots, places), ()), num_keys=3)
    following = lax.cummin(jnp.where(order >= lookups, places, len(keys)), reverse=True)
    is_found = (following < len(keys)) & (keys[following] == keys)
    answers = put(jnp.zeros_like(order), order, jnp.where(is_found, slots[following], -1))
    ahead, wrapped = answers[:lookups].reshape(2, -1)
    return jnp.where(ahead >= 0, ahead, wrapped)


def _checked(name: str, slot_experts: Any, ranks: int) -> Array:
    experts = checks.int32_array(name, slot_experts)
    if experts.ndim != 1 or not 0 < len(experts) <= checks.MAX_EXPERTS or len(experts) % ranks:
        raise ValueError(
            f"{name} must list the whole group's slots, up to {checks.MAX_EXPERTS} and as many "
            f"for each of {ranks} ranks, but has shape {experts.shape}"
        )
    return sharding.with_explicit_spec(experts)
