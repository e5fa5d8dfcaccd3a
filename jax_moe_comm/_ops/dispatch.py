"""`dispatch`: it routes tokens by their expert ids, and sends them to their rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_moe_comm import _layouts
from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.constants import FP8_BLOCK
from jax_moe_comm._base.wires import FP8_KEPT, Wire, Wires, arriving_shapes
from jax_moe_comm._ops.names import name_route, name_rows
from jax_moe_comm._ops.payload import Payload
from jax_moe_comm._ops.primitive import Shapes, Values, define, is_zero, zero_tangent
from jax_moe_comm._ops.quantize import quantize, refuse_derivative
from jax_moe_comm._ops.redispatch_and_combine import (
    combine_cotangents,
    redispatch_rows,
    redispatch_tangents,
)
from jax_moe_comm._plan import Path, Team
from jax_moe_comm._quantized import Quantized
from jax_moe_comm._route import Route, route_shapes
from jax_moe_comm._transports import backend

Array = jax.Array


def dispatch(
    team: Team,
    x: Any,
    expert_ids: Any,
    num_experts: int,
    layout: _layouts.Layout,
    wire: Any,
    dequantize: bool = True,
) -> tuple[Any, Route]:
    experts = checks.integer("num_experts", num_experts, 1, checks.MAX_EXPERTS)
    ids = checked_ids(expert_ids, team.size)
    tokens, top_k = ids.shape
    rows_layout = _layouts.resolve(layout, team.size, tokens, top_k, experts).made_by(team)
    path = Path(team, rows_layout, must_fit=_layouts.must_fit(layout))
    payload = Payload(x, tokens, wire, counted_by=f"expert_ids, whose shape is {ids.shape}")
    # Each leaf varies over what the ids vary over, since one call produces them all.
    ids, matrices = sharding.vary_alike((ids, payload.as_matrices()), team.axes)
    if not checks.boolean("dequantize", dequantize):
        return _dispatch_quantized(path, experts, ids, payload, matrices)
    route, rows = dispatch_rows(path, experts, ids, matrices, payload.wires)
    rows = payload.from_matrices(name_rows(rows), path.layout.shape)
    return rows, name_route(route)


def checked_ids(expert_ids: Any, ranks: int) -> jax.Array:
    ids = sharding.with_explicit_spec(checks.int32_array("expert_ids", expert_ids))
    if ids.ndim != 2 or not 1 <= ids.shape[1] <= checks.MAX_TOP_K:
        raise ValueError(
            f"expert_ids must have shape [tokens, k] with k from 1 to {checks.MAX_TOP_K}, but has "
            f"shape {ids.shape}"
        )
    if ranks * ids.size > checks.MAX_ROWS:
        raise ValueError(
            f"expert_ids may hold at most {checks.MAX_ROWS} choices over all ranks, but {ranks} "
            f"ranks of shape {ids.shape} hold {ranks * ids.size}"
        )
    return ids


def _dispatch_quantized(
    path: Path, experts: int, ids: jax.Array, payload: Payload, matrices: list[jax.Array]
) -> tuple[Any, Route]:
    """Each leaf on a wire arrives as two matrices: codes, and then scales."""
    most = checks.MAX_LEAVES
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
        parts = [matrix] if wire is None or is_fused else quantize(matrix)
        sent += parts
        wires += [FP8_KEPT if is_fused else None] * len(parts)
    route, rows = dispatch_rows(path, experts, ids, sent[:most], tuple(wires[:most]))
    route = name_route(route)
    arrived = iter(name_rows(rows + redispatch_rows(path, route._placement(), sent[most:])))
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
        path.team.transport == "direct"
        and matrix.dtype == jnp.bfloat16
        and matrix.shape[1] % FP8_BLOCK == 0
        and 0 not in (matrix.size, path.layout.rows)
    )


# The primitive: `ids, *xs -> *the route's leaves, *rows`.


def dispatch_rows(
    path: Path, experts: int, ids: Array, xs: Sequence[Array], wires: Wires
) -> tuple[Route, list[Array]]:
    results = dispatch_p.bind(ids, *xs, path=path, experts=experts, wires=wires)
    leaves, structure = jax.tree.flatten(_route_like(path, experts, ids))
    return jax.tree.unflatten(structure, results[: len(leaves)]), results[len(leaves) :]


def _route_like(path: Path, experts: int, ids: Any) -> Route:
    return route_shapes(path.layout, path.team.size, ids.shape, experts)


def _shapes(ids: Any, *xs: Any, path: Path, experts: int, wires: Wires) -> Shapes:
    rows = [arriving_shapes(path.layout.rows, *pair) for pair in zip(xs, wires, strict=True)]
    return jax.tree.leaves((_route_like(path, experts, ids), rows))


def _run(ids: Array, *xs: Array, path: Path, experts: int, wires: Wires) -> list[Array]:
    return jax.tree.leaves(backend(path.team).dispatch(path, experts, ids, xs, wires))


def _by_result(tangents: Values, wires: Wires) -> list[Any]:
    """A matrix that stays quantised has two results, and must have no tangent."""
    repeated = []
    for tangent, wire in zip(tangents, wires, strict=True):
        if wire == FP8_KEPT and not is_zero(tangent):
            refuse_derivative()
        repeated += [tangent] * (2 if wire == FP8_KEPT else 1)
    return repeated


def _jvp(primals: Values, tangents: Values, *, path: Path, experts: int, wires: Wires) -> Any:
    route, rows = dispatch_rows(path, experts, primals[0], primals[1:], wires)
    route_leaves = jax.tree.leaves(route)
    by_result = _by_result(tangents[1:], wires)
    # The tangents use the route before the caller can give that a checkpoint name.
    row_tangents = redispatch_tangents(path, name_route(route._placement()), by_result, rows)
    return route_leaves + rows, [*map(zero_tangent, route_leaves), *row_tangents]


def _transpose(
    cotangents: Values, ids: Array, *xs: Any, path: Path, experts: int, wires: Wires
) -> Values:
    """Only `jax.linear_transpose` meets a call that both routes and moves. It routes again."""
    if FP8_KEPT in wires:
        refuse_derivative()
    route, _ = dispatch_rows(path, experts, ids, [], ())
    known = [None if ad.is_undefined_primal(x) else x for x in xs]
    return [None, *combine_cotangents(path, route._placement(), cotangents[-len(xs) :], known)]


dispatch_p = define("dispatch", _shapes, _run, lambda **_: slice(1, None))
ad.primitive_jvps[dispatch_p] = _jvp
ad.primitive_transposes[dispatch_p] = _transpose
