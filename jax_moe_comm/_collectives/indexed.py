"""`all_to_all_indexed`: an `all_to_all_v` between two local picks of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.indexing import are_runs_within, count, put
from jax_moe_comm._collectives.splits import dispatch_splits
from jax_moe_comm._collectives.whole import agree, shuffle
from jax_moe_comm._ops.names import name_route, name_rows
from jax_moe_comm._ops.payload import Payload, leading_size
from jax_moe_comm._ops.pick import pick
from jax_moe_comm._plan import Kind, Path, Pattern, RowLayout, Team

Array = jax.Array

_NAME = "all_to_all_indexed"


class _Side(NamedTuple):
    """The sending or the receiving half of the arguments."""

    indices: Array  # -1 where an entry is unused or out of range
    counts: Array
    is_sound: Array


def all_to_all_indexed(
    team: Team, x: Any, send: tuple[Any, Any], receive: tuple[Any, Any], capacity: int, wire: Any
) -> Any:
    capacity = checks.integer("capacity", capacity, 0, checks.MAX_ROWS)
    tokens = leading_size("x", x, checks.MAX_ROWS)
    payload = Payload(x, tokens, wire)
    sides = _side("send", *send, team.size, tokens), _side("recv", *receive, team.size, capacity)
    (sent, received), matrices = sharding.vary_alike((sides, payload.as_matrices()), team.axes)
    announced = shuffle(team, Pattern("all_to_all", part_of=_NAME), sent.counts[:, None])
    announced = name_route(announced)
    is_sound = agree(
        team,
        sent.is_sound
        & received.is_sound
        & (count(received.indices, capacity) <= 1).all()
        & (announced[:, 0] == received.counts).all(),
    )
    placement, _, arrived = dispatch_splits(
        Path(team, RowLayout(Kind.RAGGED, (len(received.indices),), 1, False), _NAME),
        len(sent.indices),
        jnp.where(is_sound, sent.counts, -1)[:, None],  # A negative split stops all rows.
        [pick(matrix, sent.indices, is_sound) for matrix in matrices],
        payload.wires,
    )
    is_complete, arrived = name_route(placement.is_sound), name_rows(arrived)
    entries = lax.iota(jnp.int32, len(received.indices))
    entry_of_row = put(jnp.full(capacity, -1, jnp.int32), received.indices, entries)
    rows = [pick(matrix, entry_of_row, is_complete) for matrix in arrived]
    return payload.from_matrices(rows, (capacity,))


def _side(name: str, indices: Any, counts: Any, ranks: int, rows: int) -> _Side:
    indices = sharding.with_explicit_spec(checks.int32_array(f"{name}_indices", indices))
    counts = sharding.with_explicit_spec(checks.one_per_rank(f"{name}_counts", counts, ranks))
    most = checks.MAX_ROWS // ranks
    if indices.ndim != 1 or len(indices) > most:
        raise ValueError(
            f"{name}_indices must be a vector of at most {most} entries, but has shape "
            f"{indices.shape}"
        )
    is_used = jnp.arange(len(indices), dtype=jnp.int32) < counts.sum(dtype=jnp.int32)
    is_in_range = (indices >= 0) & (indices < rows)
    return _Side(
        indices=jnp.where(is_used & is_in_range, indices, -1),
        counts=counts,
        is_sound=are_runs_within(counts, len(indices)) & (is_in_range | ~is_used).all(),
    )
