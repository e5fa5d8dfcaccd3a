"""A grouped matmul whose weights stay in fp8, with a scale for each block of 128 x 128.

Weights lie as `[groups, outputs, inputs]`, and get no gradient. On CUDA, codes are multiplied by
codes, and derivatives by weights that the kernel widens as it loads them. Elsewhere it is a loop
over tiles of rows, each of which widens only its own group's matrix.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_moe_comm._base.constants import FP8_BLOCK, FP8_WIDTH_MULTIPLE, PassRole
from jax_moe_comm._base.constants import MatmulRole as Role
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._matmul import cuda
from jax_moe_comm._matmul.primitive import lower_on_each_device, register_rules
from jax_moe_comm._matmul.product import Kind, Product
from jax_moe_comm._matmul.selection import takes_kernels
from jax_moe_comm._matmul.tile_loop import TileLoop
from jax_moe_comm._ops.primitive import is_zero, typed_like
from jax_moe_comm._transports.xla.codec import Codec

Array = jax.Array
Like = jax.ShapeDtypeStruct

NO_GRADIENT = "fp8 weights and their scales have no gradient: keep them in the state"

fp8_matmul_p = Primitive("moe_fp8_matmul")
fp8_matmul_p.multiple_results = True


@jax.custom_jvp
def as_quantized(rows: Array) -> Array:
    """The float32 values that the rows have on the fp8 wire. Derivatives pass straight through.

    Rows that have crossed that wire already keep their codes.
    """
    codec = Codec("fp8", jnp.float32, rows.shape[1])
    return codec.restore(codec.pack(rows))


as_quantized.defjvps(lambda change, *_: change.astype(jnp.float32))


def multiply(
    rows: Array, members: Sequence[Array], scales: Array, sizes: Array, dtype: Any
) -> Array:
    """Float32 rows times their groups' matrices, in `dtype`. `scales` has all members' groups.

    Each row must be one of `as_quantized`, or a multiple of one.
    """
    return _bind("outputs", rows, members, scales, sizes, dtype)


def multiply_transposed(
    cotangent: Array, members: Sequence[Array], scales: Array, sizes: Array
) -> Array:
    """The float32 gradient of the rows of `multiply`."""
    return _bind("inputs", cotangent, members, scales, sizes, cotangent.dtype)


def _bind(
    result: Kind, rows: Array, members: Sequence[Array], scales: Array, sizes: Array, dtype: Any
) -> Array:
    outputs, inputs = members[0].shape[1:]
    product = Product(result, len(rows), inputs, outputs, tuple(map(len, members)), "highest", 0)
    operands = vary_alike((sizes, rows, scales, *members), ())
    params = {"product": product, "dtype": jnp.dtype(dtype), "has_codes": result == "outputs"}
    return fp8_matmul_p.bind(*operands, **params)[0]


def quantize_on_kernels(rows: Array) -> tuple[Array, Array]:
    """The codes and the scales that the rows have on the fp8 wire."""
    wide = cuda.padded(rows, 1, FP8_WIDTH_MULTIPLE)
    likes = cuda.quantized_like(wide)
    table = {PassRole.TOKENS: wide, PassRole.CODES: likes[0], PassRole.SCALES: likes[1]}
    codes, scales = cuda.call_with_roles("quantize", table)(likes)
    return codes[:, : rows.shape[1]], scales


def quantize_matrix(matrix: Array) -> tuple[Array, Array]:
    """Its codes and its scales."""
    padded = jnp.pad(matrix.astype(jnp.float32), [(0, -size % FP8_BLOCK) for size in matrix.shape])
    blocks = padded.reshape(len(padded) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
    most = float(jnp.finfo(jnp.float8_e4m3fn).max)
    largest = abs(blocks).max((1, 3))
    scales = jnp.where(largest > 0, largest / most, 1)
    scaled = matrix.astype(jnp.float32) / _for_each_value(scales, matrix.shape)
    return jnp.clip(scaled, -most, most).astype(jnp.float8_e4m3fn), scales


def _for_each_value(scales: Array, shape: tuple[int, ...]) -> Array:
    return scales.repeat(FP8_BLOCK, 0).repeat(FP8_BLOCK, 1)[: shape[0], : shape[1]]


@dataclasses.dataclass
class _WideningLoop(TileLoop):
    scales: Array

    def _matrix(self, product: Product, members: list[Array], group: Array) -> Array:
        codes = super()._matrix(product, members, group)
        scales = lax.dynamic_index_in_dim(self.scales, group, keepdims=False)
        return (codes.astype(jnp.float32) * _for_each_value(scales, codes.shape)).T


# The primitive. Its inputs are float32, and its outputs have `dtype`, whichever it computes.
# `has_codes` says that quantising its operand loses nothing, which does not hold for derivatives.


def _result_like(product: Product, dtype: Any) -> Like:
    (shape,) = product.shapes(product.result)
    return Like(shape, jnp.dtype(jnp.float32 if product.result == "inputs" else dtype))


def _abstract_eval(
    sizes: Any, rows: Any, *_: Any, product: Product, dtype: Any, has_codes: bool
) -> list[Any]:
    return [typed_like(rows, _result_like(product, dtype))]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    if not all(map(is_zero, tangents[2:])):
        raise TypeError(NO_GRADIENT)
    changes = fp8_matmul_p.bind(
        primals[0], tangents[1], *primals[2:], **params | {"has_codes": False}
    )
    return fp8_matmul_p.bind(*primals, **params), changes


def _transpose(
    cotangents: Any, sizes: Array, _: Any, *weights: Array, product: Product, **params: Any
) -> Any:
    other = dataclasses.replace(
        product, result="outputs" if product.result == "inputs" else "inputs"
    )
    operands = sizes, ad.instantiate_zeros(cotangents[0]), *weights
    gradient = fp8_matmul_p.bind(*operands, product=other, **params | {"has_codes": False})
    return None, *gradient, *[None] * len(weights)


def _on_kernels(
    product: Product,
    dtype: Any,
    has_codes: bool,
    sizes: Array,
    rows: Array,
    scales: Array,
    members: list[Array],
) -> Array:
    if product.result == "outputs" and not has_codes:  # Only forward mode needs this copy.
        scales, members = scales.mT, [member.mT for member in members]
    operands = {Role.WEIGHTS: members, Role.WEIGHT_SCALES: [scales]}
    if has_codes:
        codes, own_scales = quantize_on_kernels(rows)
        operands |= {Role.INPUTS: [codes], Role.INPUT_SCALES: [own_scales]}
    else:
        operands[Role.OUTPUTS] = [rows.astype(dtype)]
    role = Role.OUTPUTS if has_codes else Role.INPUTS
    likes = {role: [Like(product.shapes(product.result)[0], dtype)]}
    product = dataclasses.replace(product, result="outputs" if has_codes else "inputs")
    return cuda.grouped_matmul(product, dtype, sizes, operands, likes, projections=1)[role][0]


def _lower(
    platform: str | None,
    context: Any,
    *operands: Any,
    product: Product,
    dtype: Any,
    has_codes: bool,
) -> Any:
    is_empty = any(aval.size == 0 for aval in context.avals_in)
    has_kernels = not is_empty and dtype in cuda.DTYPES and takes_kernels(platform, context)

    def run(sizes: Array, rows: Array, scales: Array, *members: Array) -> list[Array]:
        if has_kernels:
            result = _on_kernels(product, dtype, has_codes, sizes, rows, scales, list(members))
        else:
            wide = rows.astype(jnp.float32)
            result = _WideningLoop(scales).multiply(product, sizes, [wide], [list(members)])
        return [result.astype(_result_like(product, dtype).dtype)]

    return lower_on_each_device(run, dtype, context, *operands)


register_rules(fp8_matmul_p, _abstract_eval, _jvp, _transpose, _lower)
