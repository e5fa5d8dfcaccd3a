"""The calls that make or follow a placement."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_comm._base import constants
from jax_moe_comm._base.wires import FP8_KEPT, WIRES, Wire, arriving_shapes
from jax_moe_comm._plan import Path, Placement, sum_dtype
from jax_moe_comm._route import Route, route_shapes
from jax_moe_comm._transports.cuda.custom_call import custom_call
from jax_moe_comm._transports.cuda.rows import FLOAT_TYPES, Rows

Array = jax.Array


def dispatch(
    path: Path, experts: int, ids: Array, xs: Sequence[Array], wires: Sequence[Wire]
) -> tuple[Route, list[Array]]:
    shapes, structure = jax.tree.flatten(
        route_shapes(path.layout, path.team.size, ids.shape, experts)
    )
    options = {"shared": [], "experts": np.int64(experts), "by_splits": False}
    route, rows = _push("dispatch", path, [ids], shapes, xs, wires, **options)
    return jax.tree.unflatten(structure, route), rows


def dispatch_splits(
    path: Path, tokens: int, splits: Array, xs: Sequence[Array], wires: Sequence[Wire]
) -> tuple[Placement, Array, list[Array]]:
    shapes, structure = jax.tree.flatten(
        route_shapes(path.layout, path.team.size, (tokens, 1), splits.size)
    )
    own_shapes = [
        jax.ShapeDtypeStruct(shape, np.int32) for shape in [(tokens,), splits.shape[::-1]]
    ]
    options = {"shared": [], "experts": np.int64(splits.size), "by_splits": True}
    (_, arrived, *route), rows = _push(
        "dispatch", path, [splits], own_shapes + shapes, xs, wires, choices=(tokens, 1), **options
    )
    return jax.tree.unflatten(structure, route)._placement(), arrived, rows


def redispatch(
    path: Path, placement: Placement, xs: Sequence[Array], wires: Sequence[Wire]
) -> list[Array]:
    return _push(
        "redispatch", path, list(placement), [], xs, wires, shared=[placement.ranks, placement.rows]
    )[1]


def overwrite(path: Path, placement: Placement, x: Array, base: Array) -> Array:
    base = Rows.of(base, None, computes=False).data
    shared = [placement.ranks, placement.rows]
    return _push("redispatch", path, list(placement), [], [x], [None], shared=shared, base=base)[1][
        0
    ]


def weighted_redispatch(
    path: Path, placement: Placement, x: Array, weights: Array | None, y: Array | None, wire: Wire
) -> list[Array]:
    tokens = Rows.of(x, wire, computes=True)
    shared, private, shapes = [tokens.data], [], []
    if weights is not None:
        shared.append(weights)
        shapes.append(tokens.result(path.layout.rows))
    if y is not None:
        private.append(y.astype(tokens.data.dtype))
        shapes.append(jax.ShapeDtypeStruct(placement.ranks.shape, sum_dtype(x.dtype)))
    results = _call(
        "weighted_redispatch",
        path,
        [*placement, *shared, *private],
        shapes,
        [tokens],
        shared=[placement.ranks, placement.rows, *shared],
        staged=[len(x) * tokens.packed_row_bytes],
        gives_rows=weights is not None,
        gives_dots=y is not None,
    )
    if weights is not None:
        results[0] = tokens.restore(results[0])
    return results


def combine(path: Path, placement: Placement, y: Array, weights: Array | None, wire: Wire) -> Array:
    verbatim = path.combines_bits(placement)
    rows = Rows.as_words(y) if verbatim else Rows.of(y, wire, computes=True)
    tokens, top_k = placement.ranks.shape
    layout, is_collective = path.layout, path.collective is not None
    duplicates = constants.expects_duplicates(top_k, layout.kind, layout.groups, is_collective)
    staged_rows = constants.stages_sums(duplicates, WIRES.index(wire)) * constants.staging_rows(
        top_k, path.team.size
    )
    token_bytes = constants.staged_token_bytes(
        rows.row_bytes, rows.data.shape[1], WIRES.index(wire), staged_rows
    )
    shared = [rows.data] if weights is None else [rows.data, weights]
    (out,) = _call(
        "combine",
        path,
        [*placement, *shared],
        [rows.result(tokens)],
        [rows],
        shared=[placement.ranks, placement.rows, *shared],
        staged=[constants.staged_tokens(tokens, token_bytes) * token_bytes],
        weighted=weights is not None,
        verbatim=verbatim,
        narrow_format=_narrow_format(jnp.float32 if verbatim else y.dtype),
    )
    return rows.restore(out)[:, : y.shape[1]]


def call_for_small_batch(
    name: str,
    path: Path,
    choices: tuple[int, ...],
    x: Any,
    operands: list[Array],
    shapes: list[Any],
    **attributes: Any,
) -> list[Array]:
    """For tokens like `x`. Such a call shares no buffer with its peers."""
    fields = [Rows.of(x, None, computes=True)]
    return _call(name, path, operands, shapes, fields, choices, shared=[], **attributes)


def _push(
    name: str,
    path: Path,
    operands: list[Array],
    shapes: list[Any],
    xs: Sequence[Array],
    wires: Sequence[Wire],
    **options: Any,
) -> tuple[list[Array], list[Array]]:
    """Makes a call with `xs` after its own operands, and their rows after its own results.

    If `options` has a `base`, the first result takes over its buffer.
    """
    fields = [Rows.of(x, wire, computes=False) for x, wire in zip(xs, wires, strict=True)]
    arriving = [arriving_shapes(path.layout.rows, field.data, field.wire) for field in fields]
    operands = operands + [field.data for field in fields]
    if (base := options.pop("base", None)) is not None:
        operands, options["aliases"] = [*operands, base], {len(operands): 0}
    results = _call(
        name,
        path,
        operands,
        shapes + jax.tree.leaves(arriving),
        fields,
        staged=[len(field.data) * field.packed_row_bytes for field in fields],
        **options,
    )
    by_field = jax.tree.unflatten(jax.tree.structure(arriving), results[len(shapes) :])
    rows: list[Array] = []
    for field, parts in zip(fields, by_field, strict=True):
        rows += parts if field.wire == FP8_KEPT else [field.restore(*parts)]
    return results[: len(shapes)], rows


def _call(
    name: str,
    path: Path,
    operands: list[Array],
    shapes: list[Any],
    fields: list[Rows],
    choices: tuple[int, ...] | None = None,
    **options: Any,
) -> list[Array]:
    """`operands` starts with a `[T, k]` array unless `choices` gives that shape."""
    layout, (tokens, top_k) = path.layout, choices or operands[0].shape
    sizes = {"tokens": tokens, "top_k": top_k, "layout": layout.kind, "rows": layout.rows}
    sizes |= {"groups": layout.groups, "align": layout.align}
    # PlacementAttributes in ffi/xla/frame.h.
    options["placement"] = {key: np.int64(size) for key, size in sizes.items()} | {
        "pad_empty": layout.pad_empty,
        "zero_padding": layout.zero_padding,
        "must_fit": path.must_fit,
    }
    options |= {"moved_rows": min(layout.rows, tokens * top_k), "collective": path.collective}
    return custom_call(name, path.team, operands, shapes, fields, **options)


def _narrow_format(dtype: DTypeLike) -> np.ndarray:
    """The numbers of Rounding in ffi/rows/formats.h."""
    if dtype in FLOAT_TYPES:
        return np.zeros(4, np.float32)
    info = jnp.finfo(dtype)
    overflow = np.array(np.inf, np.float32).astype(dtype)
    return np.array([info.eps, info.smallest_normal, info.max, overflow], np.float32)
