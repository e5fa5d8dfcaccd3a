"""Matrices of any dtype as whole unsigned integers, which nothing on their way will convert."""

import jax
import jax.numpy as jnp
import numpy as np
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


def poison(dtype: DTypeLike) -> np.ndarray:
    """What a failed call fills its rows with. It is what JAX reads past the end of an array."""
    if dtype == jnp.bool_:
        return np.array(True)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(np.nan).astype(dtype)
    limits = jnp.iinfo(dtype)
    return np.array(limits.min or limits.max, dtype)


def poison_bits(dtype: DTypeLike) -> np.ndarray:
    """One element of `to_bits` of a poisoned matrix."""
    value, bits = poison(dtype), jax.dtypes.itemsize_bits(dtype)
    word = value.view(f"uint{8 * value.itemsize}")
    if not is_packed(dtype):
        return word
    code = int(word) & (1 << bits) - 1
    return np.array(sum(code << shift for shift in range(0, 8, bits)), np.uint8)


def poisoned_unless(is_sound: jax.Array, matrix: jax.Array) -> jax.Array:
    """`is_sound` is a scalar, or broadcasts to the matrix.

    It selects among bits, because CPUs widen narrow floats to select, which changes their NaNs.
    """
    if not matrix.size:
        return matrix
    return from_bits(jnp.where(is_sound, to_bits(matrix), poison_bits(matrix.dtype)), matrix.dtype)


def as_stored(rows: jax.Array) -> jax.Array:
    """On GPUs, XLA skips the rounding of a value that is narrowed and then widened again."""
    return lax.optimization_barrier(rows)
