"""The calls that make or follow a placement.

A token crosses to a rank once. `all_to_all` needs the same static room for every pair of ranks, and
room for the worst case would be R * T rows however few of them move. So the room is a little more
than even routing needs, and skewed routing takes more rounds.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm._base.bits import from_bits, poisoned_unless, to_bits
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.constants import FAULTY
from jax_moe_comm._base.indexing import (
    are_runs_within,
    bucket_of,
    pick_rows,
    positions_in_buckets,
    put,
)
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._base.wires import Wire
from jax_moe_comm._plan import Kind, Path, Placement, Team, Traffic, local_experts, sum_dtype
from jax_moe_comm._route import Route
from jax_moe_comm._transports.xla import rounds, routing
from jax_moe_comm._transports.xla.codec import Codec

Array = jax.Array
State = TypeVar("State")
Redispatch = Callable[[Path, Placement, Sequence[Array], Sequence[Wire]], list[Array]]

_HEADROOM = 1.25
_SPARE_SEATS = 8  # Small batches stray furthest from their mean.


def dispatch(
    path: Path,
    experts: int,
    ids: Array,
    xs: Sequence[Array],
    wires: Sequence[Wire],
    send: Redispatch | None = None,
) -> tuple[Route, list[Array]]:
    """`send` moves the rows along the placement, in place of this module's `redispatch`."""
    send = send or redispatch
    route = routing.route(path, experts, ids)
    if path.layout.kind != Kind.PER_RANK:
        return route, send(path, route._placement(), xs, wires)
    # Shifted by one, so that the zeros of unused rows stand for no expert.
    *rows, shifted = send(
        path, route._placement(), [*xs, jnp.where(route.kept, ids + 1, 0)], [*wires, None]
    )
    per_rank = local_experts(experts, path.team.size)
    local = shifted - 1 - lax.axis_index(path.team.axes) * per_rank
    local = jnp.where((local >= 0) & (local < per_rank), local, -1)
    return dataclasses.replace(route, expert_ids=local.reshape(path.team.size, *ids.shape)), rows


def dispatch_splits(
    path: Path,
    tokens: int,
    splits: Array,
    xs: Sequence[Array],
    wires: Sequence[Wire],
    send: Redispatch | None = None,
) -> tuple[Placement, Array, list[Array]]:
    is_sound = on_all_ranks(path.team, are_runs_within(splits, tokens))
    splits = jnp.where(is_sound, splits, 0)
    ids = bucket_of(lax.cumsum(splits.ravel()), tokens)
    placement = routing.route(path, splits.size, ids[:, None])._placement()
    arrived = lax.all_to_all(splits, path.team.axes, 0, 0, tiled=True).T
    placement = placement.refused_unless(is_sound)
    return placement, arrived, (send or redispatch)(path, placement, xs, wires)


def redispatch(
    path: Path, placement: Placement, xs: Sequence[Array], wires: Sequence[Wire]
) -> list[Array]:
    def step(turn: _Round, rows: list[Array]) -> list[Array]:
        seats = turn.by_row(turn.own_seats(), -1)
        return [
            pick_rows(turn.send_tokens(x), seats, old) for x, old in zip(sent, rows, strict=True)
        ]

    # Zeros restore to zeros, so rows stay packed until they are all in place.
    codecs = [
        Codec.of(x, wire if path.layout.rows else None) for x, wire in zip(xs, wires, strict=True)
    ]
    sent = [codec.pack(x) for codec, x in zip(codecs, xs, strict=True)]
    rows = [jnp.zeros((path.layout.rows, x.shape[1]), x.dtype) for x in sent]
    rows = _in_rounds(path, placement, step, rows)
    pairs = zip(codecs, rows, strict=True)
    return [unless_refused(path, placement, codec.restore(packed)) for codec, packed in pairs]


def weighted_redispatch(
    path: Path, placement: Placement, x: Array, weights: Array | None, y: Array | None, wire: Wire
) -> list[Array]:
    wide = sum_dtype(x.dtype)
    codec = Codec.of(x, wire)
    sent = codec.pack(x)

    def step(turn: _Round, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weighted, dots = state
        seats = turn.by_row(turn.own_seats(), -1)
        tokens = pick_rows(codec.restore(turn.send_tokens(sent)).astype(wide), seats)
        if weights is not None:
            products = turn.by_row(turn.send_choices(weights, 0), 0)[:, None] * tokens
            weighted = jnp.where(seats[:, None] >= 0, products.astype(x.dtype), weighted)
        if y is not None:
            dots = turn.return_choices(pick_rows((tokens * y.astype(wide)).sum(1), turn.rows), dots)
        return weighted, dots

    zeros = (
        jnp.zeros((path.layout.rows, x.shape[1]), x.dtype),
        jnp.zeros(placement.ranks.shape, wide),
    )
    weighted, dots = _in_rounds(path, placement, step, zeros)
    return [weighted] * (weights is not None) + [dots_unless_lost(placement, dots)] * (
        y is not None
    )


def combine(path: Path, placement: Placement, y: Array, weights: Array | None, wire: Wire) -> Array:
    if not path.combines_bits(placement):
        return sums_unless_faulty(path, placement, _add_up(path, placement, y, weights, wire))
    bits = to_bits(y)

    def step(turn: _Round, out: Array) -> Array:
        return pick_rows(turn.swap(pick_rows(bits, turn.rows[:, 0])), turn.seats[:, 0], out)

    out = _in_rounds(
        path, placement, step, jnp.zeros((len(placement.ranks), bits.shape[1]), bits.dtype)
    )
    return unless_refused(path, placement, from_bits(out, y.dtype))


def on_all_ranks(team: Team, condition: Array) -> Array:
    return lax.pmin(condition.astype(jnp.int32), team.axes) != 0


def room_per_rank(most: int, even_share: float) -> int:
    """The rows that a round carries between two ranks, which never have over `most` to carry."""
    return min(most, math.ceil(_HEADROOM * even_share) + _SPARE_SEATS)


def swap(team: Team, by_rank: Array) -> Array:
    """Sends each of R equal parts to its rank. An empty array needs no collective."""
    if not by_rank.size:
        return by_rank
    return lax.all_to_all(by_rank, team.axes, 0, 0, tiled=True, axis_index_groups=_subgroups(team))


def _subgroups(team: Team) -> list[list[int]] | None:
    if not team.stride:
        return None
    ranks = np.arange(lax.axis_size(team.axes)).reshape(-1, team.size, team.stride)
    return ranks.swapaxes(1, 2).reshape(-1, team.size).tolist()


def unless_refused(path: Path, placement: Placement, result: Array) -> Array:
    """Only row collectives refuse their placements, and they do so on all ranks."""
    if path.follows_kernels:
        return poisoned_unless(on_all_ranks(path.team, placement.is_sound), result)
    return poisoned_unless(placement.is_sound, result) if path.collective else result


def sums_unless_faulty(path: Path, placement: Placement, sums: Array) -> Array:
    """A token that has lost a choice gets NaN, and not the sum of its other choices."""
    if path.collective is None:
        sums = poisoned_unless((placement.rows != FAULTY).all(1, keepdims=True), sums)
    return unless_refused(path, placement, sums)


def dots_unless_lost(placement: Placement, dots: Array) -> Array:
    return poisoned_unless(placement.rows != FAULTY, dots)


def _add_up(path: Path, placement: Placement, y: Array, weights: Array | None, wire: Wire) -> Array:
    wide = sum_dtype(y.dtype)
    codec = Codec.of(y, wire if placement.ranks.size else None)
    tokens, top_k = placement.ranks.shape
    # Each token's leading choices, by rank: the order in which the ranks' sums are added.
    leading = routing.leading_ranks(placement.ranks)
    by_rank = jnp.argsort(jnp.where(leading < 0, path.team.size, leading), axis=1)
    by_rank = by_rank[:, : min(top_k, path.team.size)]

    def step(turn: _Round, parts: Array) -> Array:
        factors = None if weights is None else turn.send_choices(weights, 0)
        if path.layout.kind == Kind.PER_RANK:
            sent = codec.pack(pick_rows(y, turn.rows.max(1)))
        else:
            sums = jnp.zeros((len(turn.rows), y.shape[1]), wide)
            for j in range(top_k):
                term = pick_rows(y, turn.rows[:, j]).astype(wide)
                sums += term if factors is None else factors[:, j, None] * term
            sent = _computed_once(codec.pack(sums.astype(y.dtype)), turn.rows.max(1) >= 0)
        seats = jnp.take_along_axis(jnp.where(leading < 0, -1, turn.seats), by_rank, axis=1)
        return pick_rows(turn.swap(sent), seats.T.ravel(), parts)

    packed = jax.eval_shape(codec.pack, jax.ShapeDtypeStruct((by_rank.size, y.shape[1]), y.dtype))
    parts = codec.restore(_in_rounds(path, placement, step, jnp.zeros(packed.shape, packed.dtype)))
    parts = parts.reshape(by_rank.shape[1], tokens, y.shape[1])
    out = jnp.zeros((tokens, y.shape[1]), wide)
    for part, used in zip(parts, jnp.take_along_axis(leading, by_rank, axis=1).T >= 0, strict=True):
        out += jnp.where(used[:, None], part.astype(wide), 0)
    return out.astype(y.dtype)


def _computed_once(by_seat: Array, is_used: Array) -> Array:
    """The used seats unchanged, in a form that keeps the CPU compiler from repeating their sums.

    It cuts the operand of an `all_to_all` up by rank. It would fuse a bare sum into every cut, and
    store each of the k terms whole for that, but it does not repeat a gather.
    """
    used = jnp.where(is_used, lax.iota(jnp.int32, len(is_used)), -1)
    return lax.platform_dependent(by_seat, used, cpu=pick_rows, default=lambda rows, _: rows)


class _Round:
    """One `all_to_all`'s worth of tokens. A seat is a row of its buffers."""

    def __init__(self, path: Path, placement: Placement, seats: Array, seat_count: int) -> None:
        self._path = path
        self._seat_count = seat_count
        self.seats = seats  # [T, k]: each choice's seat, or -1 if it is not in this round.
        # [seats, k]: each arrival's rows here, or -1.
        self.rows = self.send_choices(placement.rows, -1)

    def swap(self, by_seat: Array) -> Array:
        """Sends seats to their ranks, or back."""
        return swap(self._path.team, by_seat)

    def send_tokens(self, x: Array) -> Array:
        tokens = lax.broadcasted_iota(jnp.int32, self.seats.shape, 0)
        return self.swap(x[put(jnp.zeros(self._seat_count, jnp.int32), self.seats, tokens)])

    def send_choices(self, values: Array, fill: int) -> Array:
        empty = jnp.full((self._seat_count, values.shape[1]), fill, values.dtype)
        return self.swap(put(empty, (self.seats, self._columns()), values))

    def return_choices(self, values: Array, others: Array) -> Array:
        return jnp.where(self.seats >= 0, self.swap(values)[self.seats, self._columns()], others)

    def own_seats(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.rows.shape, 0)

    def by_row(self, values: Array, fill: int) -> Array:
        """Moves a value for each arrived choice to the index of its row."""
        return put(jnp.full(self._path.layout.rows, fill, values.dtype), self.rows, values)

    def _columns(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.seats.shape, 1)


def _in_rounds(
    path: Path, placement: Placement, step: Callable[[_Round, State], State], state: State
) -> State:
    team, (tokens, top_k) = path.team, placement.ranks.shape
    if tokens == 0 or path.layout.rows == 0:
        return state
    traffic = path.traffic or Traffic(tokens, tokens * min(top_k, team.size) / team.size)
    room = room_per_rank(*traffic)

    moves = (placement.ranks >= 0) & (placement.ranks < team.size)
    leading = routing.leading_ranks(jnp.where(moves, placement.ranks, -1))
    positions = positions_in_buckets(leading, team.size)
    positions = jnp.take_along_axis(positions, routing.first_duplicate(placement.ranks), axis=1)

    def run_round(index: Array | int, state: State) -> State:
        in_round = moves & (positions // room == index)
        seats = jnp.where(in_round, placement.ranks * room + positions % room, -1)
        return step(_Round(path, placement, seats, team.size * room), state)

    if room == traffic.most:
        return run_round(0, state)
    needed = lax.pmax(jnp.where(moves, positions, 0).max() // room + 1, team.axes)
    state = vary(state, varying_axes(placement.ranks))
    return rounds.repeat(run_round, state, range(-(-traffic.most // room)), needed)
