"""Copies experts' weights to the slots of other ranks, in a group of several domains.

An expert takes three hops. Its owner deals it out in tiles, one to each rank of its domain. Each of
those sends its tile to the rank with its position in every other domain that wants the expert, so
the expert crosses once, over all of the domain's links. Each slot then collects the tiles of its
domain. Gradients go the opposite way, and so a domain's are added up before they cross.

Every rank knows all slots' sources, so no tables travel. Each hop is a loop with as many rounds as
those need. CPUs cannot have collectives in a loop, as xla/rounds.py explains. There a hop is one
round with room for every slot, and what would cross between domains is skipped if it is empty.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm._base.bits import from_bits, poisoned_unless, to_bits
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.constants import FAULTY
from jax_moe_comm._base.indexing import (
    add_rows,
    count,
    exclusive_sum,
    pick_rows,
    positions_in_buckets,
    put,
)
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._plan import Pattern, Team, sum_dtype
from jax_moe_comm._transports import cuda, shuffles
from jax_moe_comm._transports.domains import after_inner_barrier, hops_of
from jax_moe_comm._transports.xla import rounds

Array = jax.Array
Pairs = list[tuple[int, int]]

_CALL = "lending experts"  # See ffi/runtime/error_message.h.
_MOST_DOMAINS_BY_PAIR = 4


# `sources` is `[R * S]`. For each slot it has a row of all ranks' `own` arrays, or -1. If it
# `is_from_balance`, no rank wants one of its own rows or any row twice, and empty slots may hold
# anything. Otherwise they get zeros, and a table of nothing but FAULTY poisons the results.


def copy(team: Team, sources: Array, own: Array, is_from_balance: bool) -> Array:
    if _takes_kernel(team, own, is_from_balance):
        within, across = _split_by_domain(team, sources, len(own))
        return _in_tiles(team, across, own, cuda.lend(hops_of(team).inner, within, own), False)
    kept, others = _split_by_rank(team, sources, len(own))
    bits = to_bits(own)
    slots = from_bits(_in_tiles(team, others, bits, pick_rows(bits, kept), False), own.dtype)
    return poisoned_unless(sources[0] != FAULTY, slots)


def add_gradients(
    team: Team, sources: Array, slots: Array, own: Array, is_from_balance: bool
) -> Array:
    """`own`, plus the rows of all ranks' `slots` that are copies of each of its rows."""
    if _takes_kernel(team, own, is_from_balance):
        within, across = _split_by_domain(team, sources, len(own))
        own = cuda.add_gradients(hops_of(team).inner, within, slots, own)
        return _in_tiles(team, across, slots, own, True)
    kept, others = _split_by_rank(team, sources, len(own))
    own = add_rows(own.astype(sum_dtype(own.dtype)), kept, slots).astype(own.dtype)
    return poisoned_unless(sources[0] != FAULTY, _in_tiles(team, others, slots, own, True))


def _takes_kernel(team: Team, own: Array, is_from_balance: bool) -> bool:
    is_direct = hops_of(team).inner.transport == "direct"
    return is_from_balance and is_direct and own.dtype in cuda.FLOAT_TYPES


def _split_by_rank(team: Team, sources: Array, held: int, ranks: int = 1) -> tuple[Array, Array]:
    """Within runs of so many ranks: the sources of this run's slots that are in the run, counted
    from its first, and for all slots the sources that are not in theirs."""
    by_run = sources.reshape(team.size // ranks, -1)
    local = by_run - lax.broadcasted_iota(jnp.int32, by_run.shape, 0) * ranks * held
    is_local = (local >= 0) & (local < ranks * held)
    own_run = lax.axis_index(team.axes) // ranks
    return jnp.where(is_local, local, -1)[own_run], jnp.where(
        is_local | (by_run < 0), -1, by_run
    ).ravel()


def _split_by_domain(team: Team, sources: Array, held: int) -> tuple[Array, Array]:
    return _split_by_rank(team, sources, held, hops_of(team).inner.size)


def _in_tiles(team: Team, sources: Array, x: Array, target: Array, is_gradient: bool) -> Array:
    """Writes the rows `x` to the slots in `target`, or adds the slots `x` to their sources."""
    size, width = hops_of(team).inner.size, x.shape[1]
    held = len(target if is_gradient else x)

    def cut(matrix: Array) -> Array:
        return jnp.pad(matrix, ((0, 0), (0, -width % size))).reshape(len(matrix) * size, -1)

    def run(_: Array, target: Array) -> Array:
        first, between, last = _plan(team, sources, held)
        if is_gradient:
            first, between, last = last.reversed(), between.reversed(), first.reversed()
        shape = (len(x) + len(target)) * size, -(-width // size)
        tiles = vary(jnp.zeros(shape, sum_dtype(x.dtype) if is_gradient else x.dtype), axes)
        step = functools.partial(_step, x.dtype, is_gradient)
        tiles = first.run(team, step, cut(x), tiles)
        tiles = between.run(team, step, tiles)
        return last.run(team, step, tiles, cut(target)).reshape(len(target), -1)[:, :width]

    if not width:
        return target
    axes = varying_axes(x) | varying_axes(sources)
    needed = _most_of_any_replica(team, (sources >= 0).any().astype(jnp.int32))
    return rounds.repeat(run, vary(target, axes), range(1), needed)


def _most_of_any_replica(team: Team, counts: Array) -> Array:
    """All positions on the mesh's other axes must run the same rounds.

    XLA makes one collective of their permutations, and ranks of one process launch kernels in step.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    others = tuple(axis for axis, size in sizes.items() if size > 1 and axis not in team.axes)
    if not others:
        return counts
    return lax.pmax(vary(after_inner_barrier(team, _CALL, counts), others), others)


Step = Callable[[Array, Array, Array, Array, Callable[[Array], Array]], Array]


def _step(
    dtype: jnp.dtype,
    adds: bool,
    source: Array,
    picks: Array,
    target: Array,
    places: Array,
    exchange: Callable[[Array], Array],
) -> Array:
    """Sends the rows `picks` of `source`, and puts what arrives at the `places` of `target`."""
    arrived = exchange(pick_rows(source, picks).astype(dtype)).astype(target.dtype)
    if not adds:
        return put(target, places, arrived)

    # Places may repeat, and a GPU's scatter would add those in any order.
    def add(sums: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        return sums.at[term[0]].add(term[1], mode="drop", wrap_negative_indices=False), None

    return lax.scan(add, target, (places, arrived))[0]


class _Within(NamedTuple):
    """A hop within each domain. In a round, a rank swaps one tile with each rank there."""

    picks: Array  # [ranks of a domain, the most rounds]
    places: Array
    needed: Array

    def reversed(self) -> "_Within":
        return _Within(self.places, self.picks, self.needed)

    def run(self, team: Team, step: Step, source: Array, target: Array) -> Array:
        inner = hops_of(team).inner

        def swap(tiles: Array) -> Array:
            pattern = Pattern("all_to_all", part_of=_CALL)
            return shuffles.run(inner, pattern, tiles.reshape(inner.size, -1)).reshape(tiles.shape)

        def one_round(index: Array, target: Array) -> Array:
            return step(source, self.picks[:, index], target, self.places[:, index], swap)

        return lax.platform_dependent(
            target,
            cpu=lambda target: step(source, self.picks.ravel(), target, self.places.ravel(), swap),
            default=lambda target: lax.fori_loop(jnp.int32(0), self.needed, one_round, target),
        )


class _Between(NamedTuple):
    """The hop between domains. Each array has an entry for every slot of the group."""

    senders: Array  # The domain that sends a tile for this slot, or -1.
    receivers: Array
    picks: Array
    places: Array

    def reversed(self) -> "_Between":
        return _Between(self.receivers, self.senders, self.places, self.picks)

    def run(self, team: Team, step: Step, tiles: Array) -> Array:
        inner, outer = hops_of(team)
        domains, own_domain = outer.size, lax.axis_index(team.axes) // inner.size
        pairs = jnp.where(self.senders >= 0, self.senders * domains + self.receivers, -1)
        turns = positions_in_buckets(pairs, domains**2)

        def schedule(sets: list[Pairs]) -> tuple[Array, Array]:
            """The set of each slot's pair, and the rounds that each set needs."""
            indices = np.array([[a * domains + b for a, b in pairs] for pairs in sets], np.int32)
            set_of = np.zeros(domains**2, np.int32)
            set_of[indices] = np.arange(len(sets))[:, None]
            needed = count(pairs, domains**2)[indices].max(1)
            return pick_rows(jnp.asarray(set_of), pairs, -1), _most_of_any_replica(team, needed)

        def send(seats: Array, room: int, tiles: Array, exchange: Callable[..., Array]) -> Array:
            def own(domain: Array, rows: Array) -> Array:
                none = jnp.full(room, -1, jnp.int32)
                return put(none, jnp.where(domain == own_domain, seats, -1), rows)

            picks, places = own(self.senders, self.picks), own(self.receivers, self.places)
            return step(tiles, picks, tiles, places, exchange)

        def in_a_loop(tiles: Array) -> Array:
            sets = sets_of_pairs(domains)
            set_of, needed = schedule(sets)
            numbers = jnp.where(set_of >= 0, exclusive_sum(needed)[set_of] + turns, -1)
            branches = [functools.partial(_permute, team, pairs) for pairs in sets]

            def one_round(number: Array, tiles: Array) -> Array:
                chosen = (lax.cumsum(needed) <= number).sum(dtype=jnp.int32)
                exchange = functools.partial(lax.switch, chosen, branches)
                return send(jnp.where(numbers == number, 0, -1), 1, tiles, exchange)

            return lax.fori_loop(jnp.int32(0), needed.sum(dtype=jnp.int32), one_round, tiles)

        def written_out(tiles: Array) -> Array:
            set_of, needed = schedule(sets := _by_distance(domains))
            for index, pairs in enumerate(sets):
                exchange = functools.partial(_permute_if, needed[index] > 0, team, pairs)
                tiles = send(
                    jnp.where(set_of == index, turns, -1), len(tiles) // 2, tiles, exchange
                )
            return tiles

        return lax.platform_dependent(tiles, cpu=written_out, default=in_a_loop)


def sets_of_pairs(domains: int) -> list[Pairs]:
    """The senders and receivers of each kind of round. XLA needs a branch for each kind.

    With few domains, a round is one pair's. With more, all domains send the same distance at once,
    and those with nothing to send fill their idle links with zeros.
    """
    if domains > _MOST_DOMAINS_BY_PAIR:
        return _by_distance(domains)
    return [[pair] for pairs in _by_distance(domains) for pair in pairs]


def _by_distance(domains: int) -> list[Pairs]:
    return [
        [(a, (a + distance) % domains) for a in range(domains)] for distance in range(1, domains)
    ]


def _permute(team: Team, pairs: Pairs, tiles: Array) -> Array:
    """Each rank of a sending domain sends to the one with its position."""
    size = hops_of(team).inner.size
    ranks = tuple((a * size + i, b * size + i) for a, b in pairs for i in range(size))
    return shuffles.run(dataclasses.replace(team, hops=None), Pattern("put", ranks), tiles)


def _permute_if(is_needed: Array, team: Team, pairs: Pairs, tiles: Array) -> Array:
    """On CPUs this keeps its place among the collectives only if the branch begins with its own."""
    permute = functools.partial(_permute, team, pairs)
    return from_bits(lax.cond(is_needed, permute, lambda bits: bits, to_bits(tiles)), tiles.dtype)


def _plan(team: Team, sources: Array, held: int) -> tuple[_Within, _Between, _Within]:
    """A rank's tiles are first those that its domain has dealt out, by (round, owner), and then
    those from other domains, by the first slot of this domain that wants each."""
    size, wanted = hops_of(team).inner.size, len(sources) // team.size
    rank = lax.axis_index(team.axes)
    peers, slots = lax.iota(jnp.int32, size)[:, None], lax.iota(jnp.int32, len(sources))

    def in_own_domain(by_rank: Array) -> Array:
        return by_rank.reshape(-1, size, by_rank.shape[1])[rank // size]

    def tiles_of(rows: Array) -> Array:
        return jnp.where(rows >= 0, rows * size + peers, -1)

    dealt, deals = _listed(count(sources, team.size * held).reshape(team.size, held) > 0)
    rounds_dealt = jnp.broadcast_to(lax.iota(jnp.int32, held), (size, held))
    dealt_tiles = pick_rows(deals.ravel(), sources) * size + sources // held % size

    senders, receivers = sources // (held * size), slots // (wanted * size)
    is_foreign = (sources >= 0) & (senders != receivers)
    no_slots = jnp.full((team.size // size, team.size * held), len(sources), jnp.int32)
    firsts = no_slots.at[receivers, sources].min(jnp.where(is_foreign, slots, len(sources)))
    firsts = firsts[receivers, sources]
    arrived_tiles = held * size + firsts % (wanted * size)
    senders, receivers = (jnp.where(firsts == slots, end, -1) for end in (senders, receivers))
    between = _Between(senders, receivers, dealt_tiles, arrived_tiles)

    filled, fills = _listed(sources.reshape(team.size, wanted) >= 0)
    tiles = jnp.where(is_foreign, arrived_tiles, dealt_tiles).reshape(team.size, wanted)
    tiles = jnp.where(filled >= 0, jnp.take_along_axis(tiles, filled, 1), -1)
    needed = _most_of_any_replica(team, jnp.stack([deals.max(), fills.max()]) + 1)
    deal = _Within(tiles_of(dealt[rank][None]), tiles_of(rounds_dealt), needed[0])
    collect = _Within(in_own_domain(tiles), tiles_of(filled[rank][None]), needed[1])
    return deal, between, collect


def _listed(is_used: Array) -> tuple[Array, Array]:
    """For each row, its used columns followed by -1, and each column's place in that list or -1."""
    places = jnp.where(is_used, exclusive_sum(is_used.astype(jnp.int32), 1), -1)
    rows, columns = (lax.broadcasted_iota(jnp.int32, is_used.shape, axis) for axis in (0, 1))
    return put(jnp.full_like(places, -1), (rows, places), columns), places
