"""The native transports: each operation is one custom call to ffi/xla/handlers.cc."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jax_moe_comm import _constants
from jax_moe_comm._compat import varying_axes
from jax_moe_comm._plan import WIRES, Path, Plan, Team, Wire, sum_dtype
from jax_moe_comm._route import Route, route_shapes
from jax_moe_comm._runtime.native import target_name
from jax_moe_comm._sharding import vary
from jax_moe_comm._transports import overlap
from jax_moe_comm._transports.bits import from_bits, is_packed, poison_bits, to_bits
from jax_moe_comm._wires import FP8_KEPT, arriving_shapes

Array = jax.Array

FLOAT_TYPES = [jnp.dtype(float_type.name.lower()) for float_type in _constants.FloatType]

# Peers cannot read a constant, so the handler copies it to scratch memory. Whether an operand is
# one is known only then, so there is room for every operand up to this size.
_LARGEST_COPIED_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Rows:
    """A matrix in a dtype that the kernels have, and the way back to the caller's."""

    data: Array
    dtype: np.dtype
    wire: Wire
    is_words: bool = False

    @classmethod
    def of(cls, matrix: Array, wire: Wire, *, computes: bool) -> "Rows":
        data = matrix
        if (computes or wire) and matrix.dtype not in FLOAT_TYPES:
            data = matrix.astype(jnp.float32)
        elif is_packed(matrix.dtype):
            data = to_bits(matrix)
        return cls(data, matrix.dtype, wire)

    @classmethod
    def as_words(cls, matrix: Array) -> "Rows":
        """Rows of any dtype, padded so that the kernels can take their bits for float32."""
        padding = -matrix.shape[1] % max(32 // jax.dtypes.itemsize_bits(matrix.dtype), 1)
        padded = jnp.pad(matrix, ((0, 0), (0, padding))) if padding else matrix
        return dataclasses.replace(cls.of(padded, None, computes=False), is_words=True)

    @property
    def row_bytes(self) -> int:
        return self.data.shape[1] * self.data.dtype.itemsize

    @property
    def packed_row_bytes(self) -> int:
        """The scratch memory that a quantised row takes, or 0 if the rows need none."""
        return 0 if self.wire in (None, FP8_KEPT) else _constants.packed_room(self.data.shape[1])

    def format(self) -> list[int]:
        """RowFormat in ffi/xla/handlers.cc."""
        dtype = self.data.dtype
        taken_as = jnp.dtype(jnp.float32) if self.is_words else dtype
        float_type = FLOAT_TYPES.index(taken_as) if taken_as in FLOAT_TYPES else 0
        wire = _constants.KEPT_FP8 if self.wire == FP8_KEPT else WIRES.index(self.wire)
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
            poison = np.array(-1, np.int64)  # It is a NaN as fp8 codes and as their scales too.
        else:
            poison = poison_bits(self.dtype if self._is_bits(self.data) else dtype)
        eight_bytes = np.full(8 // poison.itemsize, poison).view(np.int64).item()
        return [self.row_bytes, eight_bytes, float_type, wire]

    def result(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, self.data.shape[1]), self.data.dtype)

    def restore(self, result: Array) -> Array:
        return from_bits(result, self.dtype) if self._is_bits(result) else result.astype(self.dtype)

    def _is_bits(self, matrix: Array) -> bool:
        return is_packed(self.dtype) and matrix.dtype == jnp.uint8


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
) -> tuple[Plan, Array, list[Array]]:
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
    return jax.tree.unflatten(structure, route)._plan(), arrived, rows


def copy(path: Path, plan: Plan, xs: Sequence[Array], wires: Sequence[Wire]) -> list[Array]:
    return _push("redispatch", path, list(plan), [], xs, wires, shared=[plan.ranks, plan.rows])[1]


def overwrite(path: Path, plan: Plan, x: Array, base: Array) -> Array:
    base = Rows.of(base, None, computes=False).data
    shared = [plan.ranks, plan.rows]
    return _push("redispatch", path, list(plan), [], [x], [None], shared=shared, base=base)[1][0]


def scale(
    path: Path, plan: Plan, x: Array, weights: Array | None, y: Array | None, wire: Wire
) -> list[Array]:
    tokens = Rows.of(x, wire, computes=True)
    shared, private, shapes = [tokens.data], [], []
    if weights is not None:
        shared.append(weights)
        shapes.append(tokens.result(path.layout.rows))
    if y is not None:
        private.append(y.astype(tokens.data.dtype))
        shapes.append(jax.ShapeDtypeStruct(plan.ranks.shape, sum_dtype(x.dtype)))
    results = exchange(
        "scale",
        path,
        [*plan, *shared, *private],
        shapes,
        [tokens],
        shared=[plan.ranks, plan.rows, *shared],
        staged=[len(x) * tokens.packed_row_bytes],
        scales=weights is not None,
        dots=y is not None,
    )
    if weights is not None:
        results[0] = tokens.restore(results[0])
    return results


def combine(path: Path, plan: Plan, y: Array, weights: Array | None, wire: Wire) -> Array:
    verbatim = path.combines_bits(plan)
    rows = Rows.as_words(y) if verbatim else Rows.of(y, wire, computes=True)
    tokens, top_k = plan.ranks.shape
    layout, is_collective = path.layout, path.collective is not None
    duplicates = _constants.expects_duplicates(top_k, layout.kind, layout.groups, is_collective)
    stages = _constants.stages_sums(duplicates, WIRES.index(wire))
    staged_rows = stages * _constants.staging_rows(top_k, path.team.size)
    token_bytes = staged_rows * (rows.packed_row_bytes or rows.row_bytes)
    shared = [rows.data] if weights is None else [rows.data, weights]
    (out,) = exchange(
        "combine",
        path,
        [*plan, *shared],
        [rows.result(tokens)],
        [rows],
        shared=[plan.ranks, plan.rows, *shared],
        staged=[_constants.staged_tokens(tokens, token_bytes) * token_bytes],
        weighted=weights is not None,
        verbatim=verbatim,
        narrow_format=_narrow_format(jnp.float32 if verbatim else y.dtype),
    )
    return rows.restore(out)[:, : y.shape[1]]


def _push(
    name: str,
    path: Path,
    operands: list[Array],
    shapes: list[Any],
    xs: Sequence[Array],
    wires: Sequence[Wire],
    **options: Any,
) -> tuple[list[Array], list[Array]]:
    """Makes a call with `xs` after its own operands, and their rows after its own results."""
    fields = [Rows.of(x, wire, computes=False) for x, wire in zip(xs, wires, strict=True)]
    arriving = [arriving_shapes(path.layout.rows, field.data, field.wire) for field in fields]
    results = exchange(
        name,
        path,
        operands + [field.data for field in fields],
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


def exchange(
    name: str,
    path: Path,
    operands: list[Array],
    shapes: list[Any],
    fields: list[Rows],
    *,
    shared: list[Array],
    staged: list[int],
    choices: tuple[int, ...] | None = None,
    base: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    """`operands` starts with a `[T, k]` array unless `choices` gives that shape.

    The first result takes over the buffer of `base`.
    On `direct`, peers read the `shared` ones, and the call stages areas of the `staged` sizes.
    """
    layout, (tokens, top_k) = path.layout, choices or operands[0].shape
    (transport,) = path.team.transports
    sizes = [operand.size * operand.dtype.itemsize for operand in shared]
    areas = [*staged, *(size for size in sizes if size <= _LARGEST_COPIED_BYTES)]
    is_direct = transport == "direct"
    # It is never empty, since the handler tells ranks that share a GPU apart by its address.
    scratch_bytes = 1 + is_direct * sum(area + _constants.SCRATCH_ALIGNMENT for area in areas)
    integers = {
        "group": path.team.key,
        "transport": _constants.Transport.DIRECT if is_direct else _constants.Transport.STREAM,
        "tag": zlib.crc32(" ".join(str(field.dtype) for field in fields).encode()),
        "tokens": tokens,
        "top_k": top_k,
        "layout": layout.kind,
        "rows": layout.rows,
        "groups": layout.groups,
        "align": layout.align,
    }
    call: dict[str, Any] = {key: np.int64(value) for key, value in integers.items()}
    call |= {"pad_empty": layout.pad_empty, "zero_padding": layout.zero_padding}
    call["must_fit"] = path.must_fit
    call["reported_as"] = path.collective or "a call"  # See ffi/runtime/error_message.h.
    # An attribute cannot be empty.
    formats = np.array([value for field in fields for value in field.format()] or [0], np.int64)
    position = _position_p.bind()
    if overlaps := path.team.overlap_sms > 0:
        position = overlap.announce(path.team, position)
    scratch = jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)
    arrays = [*operands, *([] if base is None else [base])]
    ffi_call = jax.ffi.ffi_call(
        target_name(transport, name + _handler_variant(path.team)),
        [scratch, *shapes],
        has_side_effect=True,
        input_output_aliases={} if base is None else {len(arrays): 1},
    )

    def run(*operands: Array) -> Sequence[Array]:
        return ffi_call(*operands, call=call, formats=formats, **attributes)[1:]

    if overlaps:
        row_bytes = min(layout.rows, tokens * top_k) * sum(field.row_bytes for field in fields)
        results = overlap.run(path.team, run, [position, *arrays], shapes, row_bytes)
    else:
        # The two barriers keep XLA's dynamic-slice fusion from taking the call in, which it would
        # try wherever an operand or a result is a slice, as in a scan. It would ignore the alias,
        # let an operand overlap a result, and leave the original call beside the fused one.
        results = lax.optimization_barrier(run(position, *lax.optimization_barrier(arrays)))
    # JAX takes a custom call's results to be alike on all ranks, which a loop's carry is not.
    return vary(list(results), varying_axes(operands[0]))


def _handler_variant(team: Team) -> str:
    """XLA may record a call in a graph only if nothing is to happen on the host around it."""
    if team.overlap_sms:
        return "_async"
    return "" if team.shares_a_process else "_capturable"


def _narrow_format(dtype: DTypeLike) -> np.ndarray:
    """The numbers of Rounding in ffi/rows/formats.h."""
    if dtype in FLOAT_TYPES:
        return np.zeros(4, np.float32)
    info = jnp.finfo(dtype)
    overflow = np.array(np.inf, np.float32).astype(dtype)
    return np.array([info.eps, info.smallest_normal, info.max, overflow], np.float32)


# The device's flat index in the running program's mesh. `lax.axis_index` would compute it from the
# same instruction, but in a kernel of its own.
_position_p = Primitive("moe_position")
_position_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(np.uint32)))
mlir.register_lowering(_position_p, lambda context: [stablehlo.partition_id()])
