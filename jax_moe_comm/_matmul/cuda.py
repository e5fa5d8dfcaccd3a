"""The implementation for NVIDIA GPUs: the kernels of ffi/mma, whose calls.h says what they do."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_moe_comm._base import constants
from jax_moe_comm._base.constants import (
    CHUNK_COLUMNS,
    FP8_WIDTH_MULTIPLE,
    MATMUL_WIDTH_MULTIPLE,
    ActivationKind,
    MatmulKernels,
    MatmulResult,
)
from jax_moe_comm._base.constants import MatmulRole as Role
from jax_moe_comm._matmul.product import Product
from jax_moe_comm._matmul.roles import Table, call_by_roles
from jax_moe_comm._runtime.native import target_name

Array = jax.Array
Like = jax.ShapeDtypeStruct
# Activation in ffi/mma/calls.h.
Activation = tuple[ActivationKind, float, float]

NO_ACTIVATION: Activation = ActivationKind.NONE, 0, 0
DTYPES = jnp.bfloat16, jnp.float16, jnp.float32

KERNELS_VARIABLE = "JAX_MOE_COMM_MATMUL"
_TF32_PRECISIONS = None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"
# The dimensions that are widths, for the arrays that have any.
_WIDTHS = {
    **dict.fromkeys((Role.WEIGHTS, Role.ADAPTERS, Role.NARROWING), 2),
    **dict.fromkeys((Role.INPUTS, Role.OUTPUTS, Role.BIASES, Role.NARROW), 1),
    **dict.fromkeys((Role.ACTIVATED, Role.HIDDEN, Role.HIDDEN_GRADIENTS), 1),
}
_FLOPS_PER_NS = 600_000
# With few rows, reading the weights takes as long as multiplying this many would.
_ROWS_PER_READ = 160


class Kernels:
    """Floats of 8 bits or less are widened to float32, whose kernel multiplies them exactly."""

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        # If the rows are a slice of an array that the result goes back into, XLA would give both
        # the same memory. The barrier prevents that, but also keeps exchanges from running beside
        # the call. Without it, the handler refuses such a call.
        rows = rows if product.shared_sms else lax.optimization_barrier(rows)
        gives_inputs = product.result == "inputs"
        operands = {
            Role.OUTPUTS if gives_inputs else Role.INPUTS: rows,
            Role.WEIGHTS: [member for members in weights for member in members],
        }
        shapes = product.shapes(product.result)[:1]
        return self._call(product, sizes, operands, shapes, len(weights))[0]

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        shapes = product.shapes("weights")[: len(product.members)]
        operands = {Role.INPUTS: [inputs], Role.OUTPUTS: [outputs]}
        return self._call(product, sizes, operands, shapes, 1)

    def _call(
        self,
        product: Product,
        sizes: Array,
        operands: dict[Role, list[Array]],
        shapes: list[tuple[int, ...]],
        projections: int,
    ) -> list[Array]:
        dtype, role = jax.tree.leaves(operands)[0].dtype, Role[product.result.upper()]
        wide = dtype if dtype in DTYPES else jnp.float32
        operands = jax.tree.map(lambda array: array.astype(wide), operands)
        likes = {role: [Like(shape, wide) for shape in shapes]}
        results = grouped_matmul(product, wide, sizes, operands, likes, projections=projections)
        return [result.astype(dtype) for result in results[role]]


def grouped_matmul(
    product: Product,
    dtype: Any,
    sizes: Array,
    operands: Mapping[Role, Sequence[Array]],
    results: Mapping[Role, Sequence[Like]],
    *,
    projections: int,
    activation: Activation = NO_ACTIVATION,
    zeroes_unused_rows: bool = True,
    zeroes_empty_spares: bool = True,
    launch: Callable[..., list[Array]] | None = None,
) -> dict[Role, list[Array]]:
    """One launch. Widths that the kernels cannot take are padded with zeros, which copies.

    `launch(operands, results, **attributes)` may make it a part of another custom call.
    """
    expected_rows = product.expected_rows or product.rows
    multiple = FP8_WIDTH_MULTIPLE if Role.WEIGHT_SCALES in operands else MATMUL_WIDTH_MULTIPLE
    attributes = matmul_attributes(
        product, dtype, projections, activation, zeroes_unused_rows, zeroes_empty_spares
    )
    given = [(role, array) for role in operands for array in operands[role]]
    given.append((Role.GROUP_SIZES, sizes))
    wanted = [(role, like) for role in results for like in results[role]]
    counters = 1 + (Role.NARROWING in operands) * (product.groups + product.rows // CHUNK_COLUMNS)
    wanted.append((Role.TILE_COUNTER, Like((counters,), np.int32)))

    rows = max(expected_rows, _ROWS_PER_READ * min(expected_rows, product.groups))
    flops = 2 * projections * rows * product.input_width * product.output_width
    launch = launch or functools.partial(
        call,
        "grouped_matmul",
        nanoseconds=flops // _FLOPS_PER_NS if product.shared_sms else None,
        places=np.arange(len(given) + len(wanted), dtype=np.int32),
    )
    arrays = launch(
        [padded(array, _WIDTHS.get(role, 0), multiple) for role, array in given],
        [
            Like(padded_shape(like.shape, _WIDTHS.get(role, 0), multiple), like.dtype)
            for role, like in wanted
        ],
        roles=np.array([role for role, _ in (*given, *wanted)], np.int32),
        matmul=attributes,
    )
    by_role: dict[Role, list[Array]] = {role: [] for role in (*results, Role.TILE_COUNTER)}
    for (role, like), array in zip(wanted, arrays, strict=True):
        by_role[role].append(array[tuple(map(slice, like.shape))])
    return by_role


def matmul_attributes(
    product: Product,
    dtype: Any,
    projections: int,
    activation: Activation = NO_ACTIVATION,
    zeroes_unused_rows: bool = False,
    zeroes_empty_spares: bool = True,
) -> dict[str, Any]:
    """MatmulAttributes in ffi/xla/matmul_frame.h."""
    kind, limit, alpha = activation
    return {
        "result": np.int32(MatmulResult[product.result.upper()]),
        "type": np.int32(constants.FloatType[jnp.dtype(dtype).name.upper()]),
        "projections": np.int32(projections),
        "activation": np.int32(kind),
        "limit": np.float32(limit),
        "alpha": np.float32(alpha),
        "zeroes_unused_rows": zeroes_unused_rows,
        "zeroes_empty_spares": zeroes_empty_spares,
        "allows_tf32": product.precision in _TF32_PRECISIONS,
        "expected_rows": np.int32(product.expected_rows or product.rows),
        "shared_sms": np.int32(min(product.shared_sms, np.iinfo(np.int32).max)),
        "kernels": np.int32(wanted_kernels()),
    }


def quantized_like(rows: Any) -> tuple[Like, Like]:
    """The codes and the scales of a matrix of that shape."""
    height, width = rows.shape
    blocks = -(-width // constants.FP8_BLOCK)
    return Like((height, width), jnp.float8_e4m3fn), Like((height, blocks), np.float32)


def call_with_roles(handler: str, table: Table, **attributes: Any) -> Callable[[Any], Any]:
    """As `call_by_roles`, for a handler of ffi/xla/expert_handlers.cc with one table."""
    return call_by_roles(functools.partial(call, handler, **attributes), {"": table})


def call(
    handler: str,
    operands: list[Array],
    results: list[Like],
    nanoseconds: int | None = None,
    **attributes: Any,
) -> list[Array]:
    """Calls a handler of ffi/xla/expert_handlers.cc.

    XLA passes it slices without copying them, such as one layer's weights in a scan.
    `nanoseconds` tells XLA's scheduler how many such kernels it takes to hide an exchange.
    """
    ffi_call = jax.ffi.ffi_call(target_name("direct", handler), results)
    with set_xla_metadata(**({} if nanoseconds is None else {"latency_metadata": nanoseconds})):
        return list(ffi_call(*operands, **attributes))


def padded_shape(
    shape: tuple[int, ...], widths: int, multiple: int = MATMUL_WIDTH_MULTIPLE
) -> tuple[int, ...]:
    first = len(shape) - widths
    return shape[:first] + tuple(n + -n % multiple for n in shape[first:])


def padded(array: Array, widths: int, multiple: int = MATMUL_WIDTH_MULTIPLE) -> Array:
    """With zeros after each of the last `widths` dimensions, up to what the kernels can take."""
    shape = padded_shape(array.shape, widths, multiple)
    paddings = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return array if shape == array.shape else jnp.pad(array, paddings)


def wanted_kernels() -> MatmulKernels:
    name = os.environ.get(KERNELS_VARIABLE) or "fastest"
    if name.upper() not in MatmulKernels.__members__:
        names = tuple(kernels.name.lower() for kernels in MatmulKernels)
        raise ValueError(f"{KERNELS_VARIABLE} must be one of {names}, but is {name!r}")
    return MatmulKernels[name.upper()]
