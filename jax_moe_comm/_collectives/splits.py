"""`all_to_all_v` and its kin: dispatches whose tokens are already sorted by expert."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm import _checks, _primitives, _sharding
from jax_moe_comm._payload import Payload, leading_size
from jax_moe_comm._plan import Kind, Path, Plan, RowLayout, Team
from jax_moe_comm._serialization import serializable
from jax_moe_comm._transports.indexing import exclusive_sum

Array = jax.Array


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Received:
    """What arrived in `all_to_all_v` or `all_to_all_v_2d`, and the way back.

    It is a pytree of int32 arrays. Like a `Route`, it can be saved and used any number of times,
    and it can leave one `shard_map` and enter another under `P(axis_name)`.

    Attributes:
      splits: the rows of each run, as if there were no capacity. `[R]` by source for
        `all_to_all_v`, and `[L, R]` by local expert and source for `all_to_all_v_2d`.
      offsets: where each run starts, also as if there were no capacity.
      dropped: `[1]`, the rows that this rank had no room for.
    """

    splits: Array
    offsets: Array
    dropped: Array
    _ranks: Array = dataclasses.field(repr=False)
    _rows: Array = dataclasses.field(repr=False)
    _filled: Array = dataclasses.field(repr=False)
    _layout: RowLayout = dataclasses.field(repr=False, metadata={"static": True})


def all_to_all_v(team: Team, x: Any, splits: Any, capacity: int) -> tuple[Any, Received]:
    splits = _checks.one_per_rank("splits", splits, team.size)
    out, received = _exchange(team, "all_to_all_v", x, splits[:, None], capacity, 1, False)
    return out, dataclasses.replace(
        received, splits=received.splits[0], offsets=received.offsets[0]
    )


def all_to_all_v_2d(
    team: Team, x: Any, splits: Any, capacity: int, align: int, pad_empty: bool
) -> tuple[Any, Received]:
    splits = _checks.int32_array("splits", splits)
    most = _checks.MAX_EXPERTS // team.size
    if splits.ndim != 2 or len(splits) != team.size or not 1 <= splits.shape[1] <= most:
        raise ValueError(
            f"splits must have shape [{team.size}, local experts], with from 1 to {most} local "
            f"experts, but has shape {splits.shape}"
        )
    align = _checks.integer("align", align, 1, _checks.MAX_ROWS // splits.shape[1])
    pad_empty = _checks.boolean("pad_empty", pad_empty)
    return _exchange(team, "all_to_all_v_2d", x, splits, capacity, align, pad_empty)


def inverse(team: Team, y: Any, received: Received, capacity: int) -> Any:
    capacity = _checks.integer("capacity", capacity, 0, _checks.MAX_ROWS)
    plan = _plan_of(received, team.size)
    received._layout.check_origin("received", team)
    rows = leading_size("y", y, _checks.MAX_ROWS)
    payload = Payload(y, rows, None, "y")
    plan, matrices = _sharding.vary_alike((plan, payload.as_matrices()), team.axes)
    layout = dataclasses.replace(received._layout, shape=(rows,))
    path = Path(team, layout, "all_to_all_v_2d_inverse")
    if rows < received._layout.rows:
        plan = plan.refused_unless(_primitives.agree(team, (plan.rows < rows).all()))
    outs = [_resized(_primitives.combine(path, plan, m), capacity, plan) for m in matrices]
    return payload.from_matrices(_primitives.name_output(outs), (capacity,))


def _exchange(
    team: Team, name: str, x: Any, splits: Array, capacity: int, align: int, pad_empty: bool
) -> tuple[Any, Received]:
    capacity = _checks.integer("capacity", capacity, 0, _checks.MAX_ROWS)
    tokens = leading_size("x", x, _checks.MAX_ROWS // team.size)
    payload = Payload(x, tokens, None)
    layout = RowLayout(Kind.RAGGED, (capacity,), splits.shape[1], True, align, pad_empty)
    splits, matrices = _sharding.vary_alike(
        (_sharding.with_explicit_spec(splits), payload.as_matrices()), team.axes
    )
    plan, arrived, rows = _primitives.dispatch_splits(
        Path(team, layout, name), tokens, splits, matrices, payload.wires
    )
    plan, arrived = _primitives.name_route((plan, arrived))
    loads = arrived.sum(1, dtype=jnp.int32)
    offsets = exclusive_sum(layout.padded(loads))[:, None] + exclusive_sum(arrived, 1)
    dropped = (loads - jnp.maximum(plan.filled, 0)).sum(dtype=jnp.int32, keepdims=True)
    received = Received(arrived, offsets, dropped, *plan, layout.made_by(team))
    return payload.from_matrices(_primitives.name_rows(rows), (capacity,)), received


def _resized(matrix: Array, rows: int, plan: Plan) -> Array:
    if rows <= len(matrix):
        return matrix[:rows]
    indices = lax.iota(jnp.int32, rows)
    return _primitives.pick(matrix, jnp.where(indices < len(matrix), indices, -1), plan.is_sound)


def _plan_of(received: Received, ranks: int) -> Plan:
    if not isinstance(received, Received):
        raise TypeError(
            f"received must be what all_to_all_v_2d returned, but got {type(received).__name__}"
        )
    parts = received._ranks, received._rows, received._filled
    plan = Plan(*(_checks.int32_array("received", part) for part in parts))
    groups, column = received._layout.groups, (*plan.ranks.shape[:1], 1)
    if [part.shape for part in plan] != [column, column, (groups,)] or (
        received.splits.shape not in [(groups, ranks), (ranks,)]
    ):
        raise ValueError(
            f"received must be one rank's share of an exchange among {ranks} ranks with {groups} "
            f"local experts, but its leaves have shapes {jax.tree.map(jnp.shape, received)}"
        )
    return jax.tree.map(_sharding.with_explicit_spec, plan)
