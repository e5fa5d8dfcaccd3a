"""Two-level routing, for groups whose ranks form several domains with a slow link between them.

The placement is a flat group's, and only the way of the rows differs. The outer hop takes a token
once to each domain that it chose. It arrives at its relay, the rank there with the sender's
position. The inner hop takes it from the relay to its rows. Each hop is a call of a flat transport,
along a placement that is cut from the whole one.

A relay has room for a little more than even routing sends it, so that its memory does not grow with
the number of domains. Skewed routing takes further rounds of both hops.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.bits import from_bits, poisoned_unless, to_bits
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.constants import MAX_FIELDS
from jax_moe_comm._base.indexing import positions_in_buckets
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._base.wires import Wire
from jax_moe_comm._plan import Hops, Kind, Path, Placement, RowLayout, Team, Traffic, sum_dtype
from jax_moe_comm._route import Route
from jax_moe_comm._transports import cuda, xla
from jax_moe_comm._transports.xla import rounds
from jax_moe_comm._transports.xla.calls import (
    dots_unless_lost,
    room_per_rank,
    sums_unless_faulty,
    unless_refused,
)
from jax_moe_comm._transports.xla.routing import leading_ranks

Array = jax.Array
Result = TypeVar("Result")

# NCCL sends a buffer whole, and mostly few tokens are left after the first round. So it takes this
# many further rounds to carry as much.
FURTHER_ROUNDS_PER_FIRST = 4


def dispatch(
    path: Path, experts: int, ids: Array, xs: Sequence[Array], wires: Sequence[Wire]
) -> tuple[Route, list[Array]]:
    ids = after_inner_barrier(path.team, path.collective or "dispatch", ids)
    route, rows = xla.dispatch(path, experts, ids, xs, wires, redispatch)
    if route.expert_ids is None or path.layout.zero_padding:
        return route, rows
    # The ids travel like any rows, so those of unused rows are unspecified so far.
    is_used = lax.broadcasted_iota(jnp.int32, path.layout.shape, 1) < route.recv_counts[:, None]
    expert_ids = jnp.where(is_used[:, :, None], route.expert_ids, -1)
    return dataclasses.replace(route, expert_ids=expert_ids), rows


def dispatch_splits(
    path: Path, tokens: int, splits: Array, xs: Sequence[Array], wires: Sequence[Wire]
) -> tuple[Placement, Array, list[Array]]:
    splits = after_inner_barrier(path.team, path.collective, splits)
    return xla.dispatch_splits(path, tokens, splits, xs, wires, redispatch)


def redispatch(
    path: Path, placement: Placement, xs: Sequence[Array], wires: Sequence[Wire]
) -> list[Array]:
    if not xs or _moves_nothing(path, placement):
        return xla.redispatch(path, placement, xs, wires) if xs else []

    def run(turn: _Round) -> list[Array]:
        # The relay restores quantised rows, so they are rounded once, as in a flat group.
        return turn.inner.redispatch(turn.outer.redispatch(xs, wires), [None] * len(xs))

    rows = _in_rounds(path, placement, run, _Round.merge_rows)
    return [unless_refused(path, placement, matrix) for matrix in rows]


def weighted_redispatch(
    path: Path, placement: Placement, x: Array, weights: Array | None, y: Array | None, wire: Wire
) -> list[Array]:
    if _moves_nothing(path, placement):
        return xla.weighted_redispatch(path, placement, x, weights, y, wire)

    def run(turn: _Round) -> tuple[list[Array], list[Array]]:
        given = [x] if weights is None else [x, weights]
        tokens, *factors = turn.outer.redispatch(given, [wire, None][: len(given)])
        results = turn.inner.weighted_redispatch(tokens, factors[0] if factors else None, y)
        # A relay's dots are zero for the choices in other domains, so adding them up is exact.
        dots = [turn.outer.combine(own, None, None) for own in results[len(factors) :]]
        return results[: len(factors)], dots

    def merge(
        turn: _Round, old: tuple[list[Array], list[Array]], new: tuple[list[Array], list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        return turn.merge_rows(old[0], new[0]), jax.tree.map(jnp.add, old[1], new[1])

    rows, dots = _in_rounds(path, placement, run, merge)
    return rows + [dots_unless_lost(placement, own) for own in dots]


def combine(path: Path, placement: Placement, y: Array, weights: Array | None, wire: Wire) -> Array:
    if _moves_nothing(path, placement):
        return xla.combine(path, placement, y, weights, wire)
    is_bits = path.combines_bits(placement)

    def run(turn: _Round) -> Array:
        factors = None if weights is None else turn.outer.redispatch([weights], [None])[0]
        out = turn.outer.combine(turn.inner.combine(y, factors, None), None, wire)
        return to_bits(out) if is_bits else out.astype(sum_dtype(y.dtype))

    # A round gives zeros for the tokens that are not in it.
    out = _in_rounds(path, placement, run, lambda _, old, new: old | new if is_bits else old + new)
    return sums_unless_faulty(
        path, placement, from_bits(out, y.dtype) if is_bits else out.astype(y.dtype)
    )


def after_inner_barrier(team: Team, collective: str | None, value: Array) -> Array:
    """`value`, once the ranks of this domain have all made the call, or the group has failed.

    XLA's collectives wait without a deadline. If one over the whole group came first, an absent
    rank would hold all others in it, and no kernel would get the chance to time out and name it.
    The call also tells the host that this domain has come, as _runtime/progress.py needs.
    """
    if not team.has_kernels:
        return value
    empty = Path(hops_of(team).inner, RowLayout(Kind.PER_RANK, (1,), 1, True), collective)
    # The placement moves nothing. It depends on `value`, which keeps the barrier beside its call.
    value, nowhere = lax.optimization_barrier((value, jnp.full_like(value, -1, jnp.int32, (1, 1))))
    done = cuda.redispatch(empty, Placement(nowhere, nowhere, nowhere[0] + 1), [nowhere], [None])[0]
    # XLA removes optimization barriers before it schedules, so this has to be a use of the result.
    # That is zero, or after a failure negative.
    return jnp.where(done[0, 0] <= 0, value, 0)


@dataclasses.dataclass(frozen=True)
class _Hop:
    path: Path
    placement: Placement

    def redispatch(self, xs: Sequence[Array], wires: Sequence[Wire]) -> list[Array]:
        """The user's arrays alone may be as many as one call of the kernels can take."""
        send = functools.partial(_backend(self.path.team).redispatch, self.path, self.placement)
        parts = [slice(first, first + MAX_FIELDS) for first in range(0, len(xs), MAX_FIELDS)]
        return [rows for part in parts for rows in send(xs[part], wires[part])]

    def onto_zeros(self, x: Array) -> Array:
        """The kernels would zero only the rows that `placement.filled` says no round will write."""
        if _backend(self.path.team) is xla:
            return self.redispatch([x], [None])[0]
        zeros = jnp.zeros_like(x, shape=(self.path.layout.rows, x.shape[1]))
        return cuda.overwrite(self.path, self.placement, x, zeros)

    def weighted_redispatch(self, x: Array, weights: Array | None, y: Array | None) -> list[Array]:
        return _backend(self.path.team).weighted_redispatch(
            self.path, self.placement, x, weights, y, None
        )

    def combine(self, y: Array, weights: Array | None, wire: Wire) -> Array:
        return _backend(self.path.team).combine(self.path, self.placement, y, weights, wire)


class _Round:
    """Both hops of the tokens that fit the relays at one time.

    `domains` lists each token's domains, and `places` its place among those for each that this
    round takes, which are the ones from 0 to `room`.
    """

    def __init__(
        self, path: Path, placement: Placement, domains: Array, places: Array, room: int
    ) -> None:
        inner, outer = hops_of(path.team)
        own_domain = lax.axis_index(path.team.axes) // inner.size
        is_due = (domains >= 0) & (places >= 0) & (places < room)
        relay_rows = RowLayout(Kind.PER_RANK, (outer.size * room,), 1, zero_padding=False)
        self.outer = _Hop(
            Path(outer, relay_rows, path.collective, traffic=Traffic(room, room)),
            Placement(
                jnp.where(is_due, domains, -1),
                jnp.where(is_due, own_domain * room + places, -1),
                jnp.full_like(places, relay_rows.rows, shape=1),
            ),
        )
        # A token's choices go along with it, shifted so that a row of zeros stands for no token.
        # A failed call makes them negative.
        arrived = self.outer.onto_zeros(jnp.hstack([placement.ranks + 1, placement.rows]))
        shifted_ranks, rows = jnp.split(arrived, 2, axis=1)
        ranks = shifted_ranks - 1 - own_domain * inner.size
        is_here = (ranks >= 0) & (ranks < inner.size)
        may_fail = _backend(outer) is cuda
        traffic = Traffic(relay_rows.rows, placement.ranks.size / inner.size)
        # Only the whole call answers for a refused placement, so that the error is not put on a
        # hop.
        filled = jnp.maximum(placement.filled, 0)
        relayed = Placement(jnp.where(is_here, ranks, -1), jnp.where(is_here, rows, -1), filled)
        self.inner = _Hop(
            Path(inner, path.layout, path.collective, may_fail, traffic=traffic),
            relayed.refused_unless(arrived[0, 0] >= 0) if may_fail else relayed,
        )

    def merge_rows(self, old: list[Array], new: list[Array]) -> list[Array]:
        """The rows that this round has written, and those of earlier rounds."""
        if not new:
            return []
        ranks = self.inner.placement.ranks
        marks = self.inner.onto_zeros(jnp.ones_like(ranks, jnp.float32, (len(ranks), 1)))
        merged = [
            from_bits(jnp.where(marks == 1, to_bits(written), to_bits(kept)), kept.dtype)
            for kept, written in zip(old, new, strict=True)
        ]
        return [poisoned_unless(~jnp.isnan(marks[0, 0]), rows) for rows in merged]


def _in_rounds(
    path: Path,
    placement: Placement,
    run: Callable[[_Round], Result],
    merge: Callable[[_Round, Result, Result], Result],
) -> Result:
    (inner, outer), (tokens, top_k) = hops_of(path.team), placement.ranks.shape
    ranks = after_inner_barrier(path.team, path.collective, placement.ranks)
    moves = (ranks >= 0) & (ranks < path.team.size)
    domains = leading_ranks(jnp.where(moves, ranks // inner.size, -1))
    domains = jnp.sort(domains, axis=1)[:, -min(top_k, outer.size) :]
    places = positions_in_buckets(domains, outer.size)
    room = room_per_domain(tokens, top_k, outer.size, path.team.top_groups, path.team.num_groups)

    # The first round is mostly the only one. Outside the loop it needs no pass to merge its rows.
    first = run(_Round(path, placement, domains, places, room))
    if room == tokens:
        return first

    # CPUs run every round that could be needed, so there the rounds stay few.
    further = room if path.team.is_on_cpus else -(-room // FURTHER_ROUNDS_PER_FIRST)

    def run_further(index: Array, result: Result) -> Result:
        turn = _Round(path, placement, domains, places - room - (index - 1) * further, further)
        return merge(turn, result, run(turn))

    needed = (jnp.where(domains >= 0, places, 0).max(initial=room - 1) - room) // further + 2
    needed = lax.pmax(needed, path.team.axes)
    first = vary(first, varying_axes(placement.ranks))
    return rounds.repeat(run_further, first, range(1, 1 + -((room - tokens) // further)), needed)


def room_per_domain(
    tokens: int, top_k: int, domains: int, top_groups: int = 1, num_groups: int = 1
) -> int:
    """The rows that the first round carries to each domain.

    They are enough if tokens choose `top_groups` at random, and then their experts within those.
    """
    # A domain has this part of each of so many groups.
    held = -(-num_groups // domains)
    part = num_groups / (domains * held)

    def chance_with(chosen: int) -> float:
        ways = math.comb(held, chosen) * math.comb(num_groups - held, top_groups - chosen)
        misses_domain = (1 - chosen * part / top_groups) ** top_k
        return ways / math.comb(num_groups, top_groups) * (1 - misses_domain)

    return room_per_rank(tokens, tokens * sum(map(chance_with, range(min(held, top_groups) + 1))))


def _moves_nothing(path: Path, placement: Placement) -> bool:
    return len(placement.ranks) == 0 or path.layout.rows == 0


def hops_of(team: Team) -> Hops:
    assert team.hops is not None
    return team.hops


def _backend(hop: Team) -> ModuleType:
    return xla if hop.transport == "xla" else cuda
