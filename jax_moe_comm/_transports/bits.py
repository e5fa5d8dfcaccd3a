"""Matrices of any dtype as whole unsigned integers, which nothing on their way will convert."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def is_packed(dtype: DTypeLike) -> bool:
    return jax.dtypes.itemsize_bits(dtype) < 8


def to_bits(matrix: jax.Array) -> jax.Array:
    if matrix.dtype == jnp.bool_:
        return matrix.astype(jnp.uint8)
    bits = jax.dtypes.itemsize_bits(matrix.dtype)
    if is_packed(matrix.dtype):
        height, width = matrix.shape
        matrix = matrix.reshape(height, width * bits // 8, 8 // bits)
    return lax.bitcast_convert_type(matrix, jnp.dtype(f"uint{max(bits, 8)}"))


def poisoned_unless(is_sound: jax.Array, matrix: jax.Array) -> jax.Array:
    """What a failed call returns: NaN floats, and zeros of everything else."""
    poison = jnp.nan if jnp.issubdtype(matrix.dtype, jnp.floating) else 0
    return jnp.where(is_sound, matrix, jnp.array(poison, matrix.dtype)) if matrix.size else matrix


def from_bits(matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    if dtype == jnp.bool_:
        return matrix != 0
    return lax.collapse(lax.bitcast_convert_type(matrix, dtype), 1)
