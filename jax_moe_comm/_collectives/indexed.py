"""`all_to_all_indexed`: an `all_to_all_v` between two local picks of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm import _checks, _primitives, _sharding
from jax_moe_comm._payload import Payload, leading_size
from jax_moe_comm._plan import Kind, Path, Pattern, RowLayout, Team
from jax_moe_comm._transports.indexing import are_runs_within, count, put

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
    capacity = _checks.integer("capacity", capacity, 0, _checks.MAX_ROWS)
    tokens = leading_size("x", x, _checks.MAX_ROWS)
    payload = Payload(x, tokens, wire)
    sides = _side("send", *send, team.size, tokens), _side("recv", *receive, team.size, capacity)
    (sent, received), matrices = _sharding.vary_alike((sides, payload.as_matrices()), team.axes)
    announced = _primitives.shuffle(
        team, Pattern("all_to_all", part_of=_NAME), sent.counts[:, None]
    )
    announced = _primitives.name_route(announced)
    is_sound = _primitives.agree(
        team,
        sent.is_sound
        & received.is_sound
        & (count(received.indices, capacity) <= 1).all()
        & (announced[:, 0] == received.counts).all(),
    )
    plan, _, arrived = _primitives.dispatch_splits(
        Path(team, RowLayout(Kind.RAGGED, (len(received.indices),), 1, False), _NAME),
        len(sent.indices),
        jnp.where(is_sound, sent.counts, -1)[:, None],  # A negative split stops all rows.
        [_primitives.pick(matrix, sent.indices, is_sound) for matrix in matrices],
        payload.wires,
    )
    is_complete, arrived = _primitives.name_route(plan.is_sound), _primitives.name_rows(arrived)
    entries = lax.iota(jnp.int32, len(received.indices))
    entry_of_row = put(jnp.full(capacity, -1, jnp.int32), received.indices, entries)
    rows = [_primitives.pick(matrix, entry_of_row, is_complete) for matrix in arrived]
    return payload.from_matrices(rows, (capacity,))


def _side(name: str, indices: Any, counts: Any, ranks: int, rows: int) -> _Side:
    indices = _sharding.with_explicit_spec(_checks.int32_array(f"{name}_indices", indices))
    counts = _sharding.with_explicit_spec(_checks.one_per_rank(f"{name}_counts", counts, ranks))
    most = _checks.MAX_ROWS // ranks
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
