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


def from_bits(matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    if dtype == jnp.bool_:
        return matrix != 0
    return lax.collapse(lax.bitcast_convert_type(matrix, dtype), 1)


def poisoned_unless(is_sound: jax.Array, matrix: jax.Array) -> jax.Array:
    """What a failed call returns: NaN floats, and zeros of everything else."""
    if not matrix.size:
        return matrix
    if jnp.issubdtype(matrix.dtype, jnp.floating):
        return _nan_unless(is_sound, matrix)
    return jnp.where(is_sound, matrix, jnp.zeros_like(matrix))


@jax.custom_jvp
def _nan_unless(is_sound: jax.Array, matrix: jax.Array) -> jax.Array:
    """Selects among bits, because CPUs widen narrow floats to select, which changes their NaNs."""
    nans = jnp.full(matrix.shape, jnp.nan, matrix.dtype)
    return from_bits(jnp.where(is_sound, to_bits(matrix), to_bits(nans)), matrix.dtype)


_nan_unless.defjvps(None, lambda tangent, _, is_sound, matrix: jnp.where(is_sound, tangent, 0))
