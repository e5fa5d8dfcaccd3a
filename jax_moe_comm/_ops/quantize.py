"""Quantising rows to fp8 on one rank, for a dispatch whose kernel does not do so itself."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_moe_comm._base.wires import FP8_KEPT, arriving_shapes
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._transports.xla import codec

Array = jax.Array


def quantize(x: Array) -> list[Array]:
    """The codes and the scales of the "fp8" wire."""
    return quantize_p.bind(x)


def refuse_derivative(*arguments: Any) -> NoReturn:
    raise TypeError(
        "dispatch(..., dequantize=False) cannot be differentiated with respect to a leaf that it "
        "quantises: the leaf's derivative would have to be rounded to fp8 and split between values "
        "and scales. Use dequantize=True, whose derivatives pass straight through, or apply "
        "jax.lax.stop_gradient to the leaf"
    )


def _shapes(x: Any) -> Shapes:
    return arriving_shapes(x.shape[0], x, FP8_KEPT)


def _run(x: Array) -> list[Array]:
    if x.size == 0:
        return [jnp.zeros(like.shape, like.dtype) for like in _shapes(x)]
    codes, scales = codec.quantize_fp8(x)
    return [lax.collapse(codes, 1)[:, : x.shape[1]], scales[..., 0]]


def _batch(axis: Any, operands: Any, dims: Any) -> tuple[list[Array], list[int | None]]:
    """Each row is quantised by itself, so a batch is only more rows."""
    if dims[0] is None:
        return quantize(operands[0]), [None, None]
    stacked = jnp.moveaxis(operands[0], dims[0], 0)
    results = quantize(lax.collapse(stacked, 0, 2))
    return [result.reshape(*stacked.shape[:2], result.shape[1]) for result in results], [0, 0]


quantize_p = define("quantize", _shapes, _run)
ad.primitive_jvps[quantize_p] = ad.primitive_transposes[quantize_p] = refuse_derivative
batching.fancy_primitive_batchers[quantize_p] = _batch
