"""A grouped matmul whose weights stay in fp8, with a scale for each block of 128 x 128.

It is a loop over tiles of rows, each of which widens only its own group's matrix. Weights lie as
`[groups, outputs, inputs]`, and get no gradient.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_moe_comm._base.constants import FP8_BLOCK
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._matmul.primitive import lower_on_each_device, register_rules
from jax_moe_comm._matmul.product import Product
from jax_moe_comm._matmul.tile_loop import TileLoop
from jax_moe_comm._ops.primitive import is_zero, typed_like
from jax_moe_comm._transports.xla.codec import Codec

Array = jax.Array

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


def multiply(rows: Array, members: Sequence[Array], scales: Array, sizes: Array) -> Array:
    """Float32 rows times their groups' matrices, in float32. `scales` has all members' groups."""
    outputs, inputs = members[0].shape[1:]
    product = Product("outputs", len(rows), inputs, outputs, tuple(map(len, members)), "highest", 0)
    return fp8_matmul_p.bind(*vary_alike((sizes, rows, scales, *members), ()), product=product)[0]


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


def _abstract_eval(sizes: Any, rows: Any, *weights: Any, product: Product) -> list[Any]:
    (shape,) = product.shapes(product.result)
    return [typed_like(rows, jax.ShapeDtypeStruct(shape, rows.dtype))]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, product: Product) -> Any:
    if not all(map(is_zero, tangents[2:])):
        raise TypeError("fp8 weights and their scales have no gradient: keep them in the state")
    bind = functools.partial(fp8_matmul_p.bind, product=product)
    return bind(*primals), bind(primals[0], tangents[1], *primals[2:])


def _transpose(cotangents: Any, sizes: Array, _: Any, *weights: Array, product: Product) -> Any:
    other = dataclasses.replace(
        product, result="outputs" if product.result == "inputs" else "inputs"
    )
    cotangent = ad.instantiate_zeros(cotangents[0])
    return (
        None,
        *fp8_matmul_p.bind(sizes, cotangent, *weights, product=other),
        *[None] * len(weights),
    )


def _lower(platform: str | None, context: Any, *operands: Any, product: Product) -> Any:
    if platform == "cuda":
        warnings.warn(
            "jax_moe_comm has no CUDA kernel for fp8 experts, so they take a loop of dense matmuls "
            "that the host waits for, which is slow",
            stacklevel=1,
        )

    def run(sizes: Array, rows: Array, scales: Array, *members: Array) -> list[Array]:
        return [_WideningLoop(scales).multiply(product, sizes, [rows], [list(members)])]

    return lower_on_each_device(run, jnp.float32, context, *operands)


register_rules(fp8_matmul_p, _abstract_eval, _jvp, _transpose, _lower)
