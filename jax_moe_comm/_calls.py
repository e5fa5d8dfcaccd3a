"""Checks the arguments of dispatch, redispatch and combine, and hands them to the primitives."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm import _checks, _layouts, _primitives, _sharding
from jax_moe_comm._constants import FP8_BLOCK
from jax_moe_comm._payload import Leaf, Payload
from jax_moe_comm._plan import Kind, Path, Plan, Team, Wire, sum_dtype
from jax_moe_comm._quantized import Quantized
from jax_moe_comm._route import Route, route_shapes
from jax_moe_comm._wires import FP8_KEPT


def dispatch(
    team: Team,
    x: Any,
    expert_ids: Any,
    num_experts: int,
    layout: _layouts.Layout,
    wire: Any,
    dequantize: bool = True,
) -> tuple[Any, Route]:
    experts = _checks.integer("num_experts", num_experts, 1, _checks.MAX_EXPERTS)
    ids = checked_ids(expert_ids, team.size)
    tokens, top_k = ids.shape
    rows_layout = _layouts.resolve(layout, team.size, tokens, top_k, experts).made_by(team)
    path = Path(team, rows_layout, must_fit=_layouts.must_fit(layout))
    payload = Payload(x, tokens, wire, counted_by=f"expert_ids, whose shape is {ids.shape}")
    # Each leaf varies over what the ids vary over, since one call produces them all.
    ids, matrices = _sharding.vary_alike((ids, payload.as_matrices()), team.axes)
    if not _checks.boolean("dequantize", dequantize):
        return _dispatch_quantized(path, experts, ids, payload, matrices)
    route, rows = _primitives.dispatch(path, experts, ids, matrices, payload.wires)
    rows = payload.from_matrices(_primitives.name_rows(rows), path.layout.shape)
    return rows, _primitives.name_route(route)


def redispatch(team: Team, x: Any, route: Route, weights: Any, wire: Any) -> Any:
    path, plan = _follow(team, route)
    payload = Payload(x, len(plan.ranks), wire, counted_by="the expert_ids that made route")
    weights = _checked_weights(weights, path, plan)
    plan, matrices, weights = _sharding.vary_alike(
        (plan, payload.as_matrices(), weights), team.axes
    )
    if weights is None:
        rows = _primitives.copy(path, plan, matrices, payload.wires)
    else:
        for leaf in payload.leaves:
            _checks.floating(leaf.name, leaf.original, " when there are weights")
        rows = [
            _primitives.scale(path, plan, matrix, weights.astype(sum_dtype(matrix.dtype)), wire)
            for matrix, wire in zip(matrices, payload.wires, strict=True)
        ]
    return payload.from_matrices(_primitives.name_rows(rows), path.layout.shape)


def combine(team: Team, y: Any, route: Route, weights: Any, wire: Any) -> jax.Array:
    path, plan = _follow(team, route)
    y = _checks.array("y", y)
    _checks.floating("y", y)
    _checks.leading_shape("y", y, path.layout.shape, "like the rows that dispatch returned")
    leaf = Leaf("y", y, len(path.layout.shape))
    weights = _checked_weights(weights, path, plan)
    if weights is not None:
        weights = weights.astype(sum_dtype(y.dtype))
    plan, matrix, weights = _sharding.vary_alike((plan, leaf.as_matrix(), weights), team.axes)
    out = _primitives.combine(path, plan, matrix, weights, leaf.wire(wire))
    return leaf.from_matrix(_primitives.name_output(out), plan.ranks.shape[:1])


def checked_ids(expert_ids: Any, ranks: int) -> jax.Array:
    ids = _sharding.with_explicit_spec(_checks.int32_array("expert_ids", expert_ids))
    if ids.ndim != 2 or not 1 <= ids.shape[1] <= _checks.MAX_TOP_K:
        raise ValueError(
            f"expert_ids must have shape [tokens, k] with k from 1 to {_checks.MAX_TOP_K}, but has "
            f"shape {ids.shape}"
        )
    if ranks * ids.size > _checks.MAX_ROWS:
        raise ValueError(
            f"expert_ids may hold at most {_checks.MAX_ROWS} choices over all ranks, but {ranks} "
            f"ranks of shape {ids.shape} hold {ranks * ids.size}"
        )
    return ids


def _dispatch_quantized(
    path: Path, experts: int, ids: jax.Array, payload: Payload, matrices: list[jax.Array]
) -> tuple[Any, Route]:
    """Each leaf on a wire arrives as two matrices: codes, and then scales."""
    most = _checks.MAX_LEAVES
    fits_one_call = sum(2 if wire else 1 for wire in payload.wires) <= most
    sent: list[jax.Array] = []
    wires: list[Wire] = []
    for leaf, matrix, wire in zip(payload.leaves, matrices, payload.wires, strict=True):
        if wire not in (None, "fp8"):
            raise ValueError(
                f"wire must be None or 'fp8' for {leaf.name} when dequantize is False, but got "
                f"{wire!r}"
            )
        is_fused = wire is not None and fits_one_call and _kernel_quantizes(path, matrix)
        parts = [matrix] if wire is None or is_fused else _primitives.quantize(matrix)
        sent += parts
        wires += [FP8_KEPT if is_fused else None] * len(parts)
    route, rows = _primitives.dispatch(path, experts, ids, sent[:most], tuple(wires[:most]))
    route = _primitives.name_route(route)
    arrived = iter(_primitives.name_rows(rows + _primitives.copy(path, route._plan(), sent[most:])))
    leaves: list[Any] = []
    for leaf, wire in zip(payload.leaves, payload.wires, strict=True):
        values = leaf.from_matrix(next(arrived), path.layout.shape)
        if wire is None:
            leaves.append(values)
        else:
            scales = next(arrived)
            leaves.append(Quantized(values, scales.reshape(*path.layout.shape, scales.shape[1])))
    return payload.unflatten(leaves), route


def _kernel_quantizes(path: Path, matrix: jax.Array) -> bool:
    """Whether the dispatch kernel can itself turn these rows into codes and scales."""
    return (
        path.team.transports == ("direct",)
        and matrix.dtype == jnp.bfloat16
        and matrix.shape[1] % FP8_BLOCK == 0
        and 0 not in (matrix.size, path.layout.rows)
    )


def _follow(team: Team, route: Route) -> tuple[Path, Plan]:
    if not isinstance(route, Route):
        raise TypeError(f"route must be the Route that dispatch returned, but got {type(route)}")
    route = jax.tree.map(lambda leaf: _checks.array("route", leaf), route)
    layout = route._layout
    choices = route.kept.shape
    if layout.kind == Kind.PER_RANK:
        choices = (layout.shape[1], *choices[1:])
    needed = route_shapes(layout, team.size, choices, route.expert_load.size)
    for (key_path, leaf), like in zip(
        jax.tree.leaves_with_path(route), jax.tree.leaves(needed), strict=True
    ):
        if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"route must be one rank's share of a dispatch among {team.size} ranks: "
                f"route{jax.tree_util.keystr(key_path)} should be {like.dtype}{list(like.shape)}, "
                f"but is {leaf.dtype}{list(leaf.shape)}"
            )
    layout.check_origin("route", team)
    return Path(team, layout), jax.tree.map(_sharding.with_explicit_spec, route._plan())


def _checked_weights(weights: Any, path: Path, plan: Plan) -> jax.Array | None:
    if weights is None:
        return None
    if path.layout.kind == Kind.PER_RANK:
        raise ValueError(
            "weights must be None with PerRank, where a token's choices on a rank share one row: "
            "dispatch them as a payload and apply them beside the experts"
        )
    weights = _checks.array("weights", weights)
    _checks.floating("weights", weights)
    if weights.shape != plan.ranks.shape:
        raise ValueError(
            f"weights must have the shape of expert_ids, {plan.ranks.shape}, but has shape "
            f"{weights.shape}"
        )
    return _sharding.with_explicit_spec(weights)
