"""The calls that follow a route. Each is the other's transpose, so they share a file.

`redispatch` moves tokens to their rows, with or without weights, and `combine` adds rows up by
token. A weighted redispatch can also take each row's dot product with its token, which is the
gradient of the weights. So together they are closed under differentiation.

By default a cotangent of received rows has zero padding: whatever the layout leaves unspecified on
the way forward, nothing read those rows, so their gradient is zero. Derivatives pass straight
through a wire, so tangents and cotangents are never quantised.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.wires import Wire, Wires
from jax_moe_comm._ops.names import name_output, name_rows
from jax_moe_comm._ops.payload import Leaf, Payload
from jax_moe_comm._ops.primitive import Shapes, Values, define, is_zero, or_zeros, sum_of
from jax_moe_comm._plan import Kind, Path, Placement, Team, sum_dtype
from jax_moe_comm._route import Route, route_shapes
from jax_moe_comm._transports import backend

Array = jax.Array

_PLACEMENT_OPERANDS = len(Placement._fields)  # Each primitive here takes them first.


def redispatch(team: Team, x: Any, route: Route, weights: Any, wire: Any) -> Any:
    path, placement = _follow(team, route)
    payload = Payload(x, len(placement.ranks), wire, counted_by="the expert_ids that made route")
    weights = _checked_weights(weights, path, placement)
    placement, matrices, weights = sharding.vary_alike(
        (placement, payload.as_matrices(), weights), team.axes
    )
    if weights is None:
        rows = redispatch_rows(path, placement, matrices, payload.wires)
    else:
        for leaf in payload.leaves:
            checks.floating(leaf.name, leaf.original, " when there are weights")
        rows = [
            _weighted_rows(path, placement, matrix, weights.astype(sum_dtype(matrix.dtype)), wire)
            for matrix, wire in zip(matrices, payload.wires, strict=True)
        ]
    return payload.from_matrices(name_rows(rows), path.layout.shape)


def combine(
    team: Team, y: Any, route: Route, weights: Any, wire: Any, pads_cotangents: bool = True
) -> jax.Array:
    path, placement = _follow(team, route)
    path = dataclasses.replace(path, pads_cotangents=pads_cotangents)
    y = checks.array("y", y)
    checks.floating("y", y)
    checks.leading_shape("y", y, path.layout.shape, "like the rows that dispatch returned")
    leaf = Leaf("y", y, len(path.layout.shape))
    weights = _checked_weights(weights, path, placement)
    if weights is not None:
        weights = weights.astype(sum_dtype(y.dtype))
    placement, matrix, weights = sharding.vary_alike(
        (placement, leaf.as_matrix(), weights), team.axes
    )
    out = combine_rows(path, placement, matrix, weights, leaf.wire(wire))
    return leaf.from_matrix(name_output(out), placement.ranks.shape[:1])


def _follow(team: Team, route: Route) -> tuple[Path, Placement]:
    if not isinstance(route, Route):
        raise TypeError(f"route must be the Route that dispatch returned, but got {type(route)}")
    route = jax.tree.map(lambda leaf: checks.array("route", leaf), route)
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
    return Path(team, layout), jax.tree.map(sharding.with_explicit_spec, route._placement())


def _checked_weights(weights: Any, path: Path, placement: Placement) -> jax.Array | None:
    if weights is None:
        return None
    if path.layout.kind == Kind.PER_RANK:
        raise ValueError(
            "weights must be None with PerRank, where a token's choices on a rank share one row: "
            "dispatch them as a payload and apply them beside the experts"
        )
    weights = checks.array("weights", weights)
    checks.floating("weights", weights)
    if weights.shape != placement.ranks.shape:
        raise ValueError(
            f"weights must have the shape of expert_ids, {placement.ranks.shape}, but has shape "
            f"{weights.shape}"
        )
    return sharding.with_explicit_spec(weights)


# The primitives, for operands that have been checked.


def redispatch_rows(
    path: Path, placement: Placement, xs: Sequence[Array], wires: Wires = ()
) -> list[Array]:
    if not xs:
        return []
    return redispatch_p.bind(*placement, *xs, path=path, wires=wires or (None,) * len(xs))


def combine_rows(
    path: Path, placement: Placement, y: Array, weights: Array | None = None, wire: Wire = None
) -> Array:
    operands = [y] if weights is None else [y, weights]
    return combine_p.bind(*placement, *operands, path=path, wires=(wire,))[0]


def _weighted_rows(
    path: Path, placement: Placement, x: Array, weights: Array, wire: Wire = None
) -> Array:
    params = {"path": path, "gives_rows": True, "gives_dots": False, "wires": (wire,)}
    return weighted_redispatch_p.bind(*placement, x, weights, **params)[0]


def _dots(path: Path, placement: Placement, x: Array, y: Array) -> Array:
    params = {"path": path, "gives_rows": False, "gives_dots": True, "wires": (None,)}
    return weighted_redispatch_p.bind(*placement, x, y, **params)[0]


def split_placement(operands: Values) -> tuple[Placement, list[Any]]:
    return Placement(*operands[:_PLACEMENT_OPERANDS]), list(operands[_PLACEMENT_OPERANDS:])


def _transposing(rule: Callable[..., Values]) -> Callable[..., Values]:
    """Gives `rule` the operands after the placement, with None for those being transposed."""

    def transpose(cotangents: Values, *operands: Any, path: Path, **params: Any) -> Values:
        params.pop("wires", None)
        placement, rest = split_placement(operands)
        known = [None if ad.is_undefined_primal(operand) else operand for operand in rest]
        results = [None] * len(rest)
        if not all(map(is_zero, cotangents)):
            results = list(rule(path.for_cotangents(), placement, cotangents, known, **params))
        return [None] * len(placement) + results

    return transpose


# Redispatch without weights: `*xs -> *rows`.


def rows_like(path: Path, xs: Values) -> Shapes:
    return [jax.ShapeDtypeStruct((path.layout.rows, x.shape[1]), x.dtype) for x in xs]


def redispatch_tangents(
    path: Path, placement: Placement, tangents: Values, rows: Values
) -> list[Any]:
    moved = iter(redispatch_rows(path, placement, [t for t in tangents if not is_zero(t)]))
    return or_zeros([None if is_zero(tangent) else next(moved) for tangent in tangents], rows)


def combine_cotangents(path: Path, placement: Placement, cotangents: Values, xs: Values) -> Values:
    """The transpose of a redispatch. `xs` has None for each operand that is being transposed."""
    combined = functools.partial(combine_rows, path, placement)
    pairs = zip(xs, cotangents, strict=True)
    return [sum_of(combined, [cotangent]) if x is None else None for x, cotangent in pairs]


def _redispatch_shapes(*operands: Any, path: Path, wires: Wires) -> Shapes:
    return rows_like(path, split_placement(operands)[1])


def _run_redispatch(*operands: Array, path: Path, wires: Wires) -> list[Array]:
    return backend(path.team).redispatch(path, *split_placement(operands), wires)


def _redispatch_jvp(primals: Values, tangents: Values, *, path: Path, wires: Wires) -> Any:
    placement, xs = split_placement(primals)
    rows = redispatch_rows(path, placement, xs, wires)
    return rows, redispatch_tangents(path, placement, split_placement(tangents)[1], rows)


redispatch_p = define(
    "redispatch", _redispatch_shapes, _run_redispatch, lambda **_: slice(_PLACEMENT_OPERANDS, None)
)
ad.primitive_jvps[redispatch_p] = _redispatch_jvp
ad.primitive_transposes[redispatch_p] = _transposing(combine_cotangents)


# Weighted redispatch: `x, weights, y -> rows, dots`. Without `gives_rows` it lacks the weights and
# the rows, and without `gives_dots` it lacks `y` and the dots.


def _x_weights_and_y(operands: Values, gives_rows: bool, gives_dots: bool) -> tuple[Any, Any, Any]:
    return operands[0], operands[1] if gives_rows else None, operands[-1] if gives_dots else None


def _weighted_shapes(
    *operands: Any, path: Path, gives_rows: bool, gives_dots: bool, wires: Wires
) -> Shapes:
    placement, (x, *_) = split_placement(operands)
    dots = jax.ShapeDtypeStruct(placement.ranks.shape, sum_dtype(x.dtype))
    return rows_like(path, [x]) * gives_rows + [dots] * gives_dots


def _run_weighted(*operands: Array, path: Path, wires: Wires, **gives: bool) -> list[Array]:
    placement, rest = split_placement(operands)
    arrays = _x_weights_and_y(rest, **gives)
    return backend(path.team).weighted_redispatch(path, placement, *arrays, *wires)


def _weighted_jvp(
    primals: Values, tangents: Values, *, path: Path, wires: Wires, **gives: bool
) -> Any:
    placement, rest = split_placement(primals)
    x, weights, y = _x_weights_and_y(rest, **gives)
    dx, dw, dy = _x_weights_and_y(split_placement(tangents)[1], **gives)
    results = weighted_redispatch_p.bind(*primals, path=path, wires=wires, **gives)
    d_rows = sum_of(functools.partial(_weighted_rows, path, placement), (dx, weights), (x, dw))
    d_dots = sum_of(functools.partial(_dots, path, placement), (dx, y), (x, dy))
    present = [d_rows] * gives["gives_rows"] + [d_dots] * gives["gives_dots"]
    return results, or_zeros(present, results)


def _weighted_transpose(
    path: Path,
    placement: Placement,
    cotangents: Values,
    operands: Values,
    *,
    gives_rows: bool,
    gives_dots: bool,
) -> Values:
    x, weights, y = _x_weights_and_y(operands, gives_rows, gives_dots)
    ct_rows = cotangents[0] if gives_rows else None
    ct_dots = cotangents[-1] if gives_dots else None
    ct_x = ct_weights = ct_y = None
    if x is None:
        ct_x = sum_of(
            functools.partial(combine_rows, path, placement), (ct_rows, weights), (y, ct_dots)
        )
    if weights is None:
        ct_weights = sum_of(functools.partial(_dots, path, placement), (x, ct_rows))
    if y is None:
        ct_y = sum_of(functools.partial(_weighted_rows, path, placement), (x, ct_dots))
    return [ct_x] + [ct_weights] * gives_rows + [ct_y] * gives_dots


def _only_matrix(gives_dots: bool = False, **params: Any) -> slice:
    """A dot product would add up the columns of the whole batch."""
    return slice(0) if gives_dots else slice(_PLACEMENT_OPERANDS, _PLACEMENT_OPERANDS + 1)


weighted_redispatch_p = define("weighted_redispatch", _weighted_shapes, _run_weighted, _only_matrix)
ad.primitive_jvps[weighted_redispatch_p] = _weighted_jvp
ad.primitive_transposes[weighted_redispatch_p] = _transposing(_weighted_transpose)


# Combine: `y -> out`, or `y, weights -> out`.


def _combine_shapes(*operands: Any, path: Path, **params: Any) -> Shapes:
    placement, (y, *_) = split_placement(operands)
    return [jax.ShapeDtypeStruct((placement.ranks.shape[0], y.shape[1]), y.dtype)]


def _run_combine(*operands: Array, path: Path, wires: Wires) -> list[Array]:
    placement, (y, *weights) = split_placement(operands)
    return [backend(path.team).combine(path, placement, y, weights[0] if weights else None, *wires)]


def _combine_jvp(primals: Values, tangents: Values, *, path: Path, wires: Wires) -> Any:
    placement, operands = split_placement(primals)
    d_operands = split_placement(tangents)[1]
    combined = functools.partial(combine_rows, path, placement)
    (out,) = combine_p.bind(*primals, path=path, wires=wires)
    tangent: Array | None
    if len(operands) == 1:
        tangent = sum_of(combined, d_operands)
    elif any(map(is_zero, d_operands)):
        (y, weights), (dy, dw) = operands, d_operands
        tangent = sum_of(combined, (dy, weights), (y, dw))
    else:
        (tangent,) = combine_tangent_p.bind(*primals, *d_operands, path=path)
    return [out], or_zeros([tangent], [out])


def _combine_transpose(
    path: Path, placement: Placement, cotangents: Values, operands: Values
) -> Values:
    if len(operands) == 1:
        return redispatch_rows(path, placement, cotangents)
    (cotangent,), (y, weights) = cotangents, operands
    if y is None:
        return _weighted_rows(path, placement, cotangent, weights), None
    return None, _dots(path, placement, cotangent, y)


combine_p = define("combine", _combine_shapes, _run_combine, _only_matrix)
ad.primitive_jvps[combine_p] = _combine_jvp
ad.primitive_transposes[combine_p] = _transposing(_combine_transpose)


# The tangent of a weighted combine: `y, weights, dy, dw -> d_out`. It is one primitive so that it
# transposes to one call, which gives both gradients for the price of sending the cotangent once.


def _run_combine_tangent(*operands: Array, path: Path) -> list[Array]:
    placement, (y, weights, dy, dw) = split_placement(operands)
    return [combine_rows(path, placement, dy, weights) + combine_rows(path, placement, y, dw)]


def _combine_tangent_jvp(primals: Values, tangents: Values, *, path: Path) -> Any:
    placement, (y, weights, dy, dw) = split_placement(primals)
    y_dot, weights_dot, dy_dot, dw_dot = split_placement(tangents)[1]
    (out,) = combine_tangent_p.bind(*primals, path=path)
    terms = (dy_dot, weights), (dy, weights_dot), (y_dot, dw), (y, dw_dot)
    return [out], or_zeros(
        [sum_of(functools.partial(combine_rows, path, placement), *terms)], [out]
    )


def _combine_tangent_transpose(
    path: Path, placement: Placement, cotangents: Values, operands: Values
) -> Values:
    y, weights, dy, dw = operands
    params = {"path": path, "gives_rows": True, "gives_dots": True, "wires": (None,)}
    ct_dy, ct_dw = weighted_redispatch_p.bind(*placement, cotangents[0], weights, y, **params)
    return None, None, ct_dy if dy is None else None, ct_dw if dw is None else None


combine_tangent_p = define("combine_tangent", _combine_shapes, _run_combine_tangent)
ad.primitive_jvps[combine_tangent_p] = _combine_tangent_jvp
ad.primitive_transposes[combine_tangent_p] = _transposing(_combine_tangent_transpose)
