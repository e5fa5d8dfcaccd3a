"""Rows that stay in fp8 after a dispatch."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_moe_comm._base.bits import as_stored
from jax_moe_comm._base.constants import FP8_BLOCK


class Quantized(NamedTuple):
    """Rows as they crossed the "fp8" wire, from `dispatch(..., dequantize=False)`.

    Attributes:
      values: `float8_e4m3fn`, with the shape that the rows would have had.
      scales: float32, with the rows' leading dimensions and then one scale for every 128 values of
        a row, whose trailing dimensions count as flattened. The last block may be shorter.
    """

    values: jax.Array
    scales: jax.Array

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        """Each value times its scale in float32, rounded to `dtype`.

        With the dtype that was dispatched, these are the bits of `dequantize=True`.
        """
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float dtype, but got {dtype!r}")
        values, scales = jnp.asarray(self.values), jnp.asarray(self.scales)
        leading = values.shape[: max(scales.ndim - 1, 0)]
        width = math.prod(values.shape[len(leading) :])
        if scales.shape != (*leading, -(-width // FP8_BLOCK)):
            raise ValueError(
                f"scales must have the leading dimensions of values and then an entry for every "
                f"{FP8_BLOCK} values of a row, but the shapes are {scales.shape} and {values.shape}"
            )
        if values.size == 0:  # JAX cannot reshape empty arrays that have an Explicit sharding.
            return jnp.zeros_like(values, dtype)
        by_block = lax.broadcast_in_dim(scales, (*scales.shape, FP8_BLOCK), range(scales.ndim))
        by_value = lax.collapse(by_block, len(leading))[..., :width].reshape(values.shape)
        return as_stored((values.astype(jnp.float32) * by_value).astype(dtype))


jax.export.register_namedtuple_serialization(Quantized, serialized_name="jax_moe_comm.Quantized")
