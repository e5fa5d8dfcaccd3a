"""Limits, and the checks of arguments that more than one call shares.

The checks of numbers return Python's own types. Use what they return: a NumPy scalar would keep its
narrow dtype in the arithmetic on sizes, and overflow.
"""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_comm._base import constants
from jax_moe_comm._base.compat import detach_if_empty

MAX_RANKS = constants.MAX_RANKS
MAX_TOP_K = constants.MAX_TOP_K
MAX_EXPERTS = constants.MAX_EXPERTS
MAX_LEAVES = constants.MAX_FIELDS
# Rows and choices are numbered in int32, with room to add two such numbers.
MAX_ROWS = 2**30


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, but got {value!r}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, but got {value}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, but got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, but got {value}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r}")
    return bool(value)


def array(name: str, value: Any) -> jax.Array:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, but got {type(value).__name__}")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise TypeError(
            f"{name} must have a static shape, from which buffers are sized, but has the symbolic "
            f"shape {value.shape}. Export a program for each size, and pad batches with tokens "
            "that are masked or whose ids are -1"
        )
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def int32_array(name: str, value: Any) -> jax.Array:
    """Integers of any dtype. Those beyond int32 become its extremes, and so stay out of range."""
    if isinstance(value, np.ndarray) and value.dtype in (np.int64, np.uint64):
        # Without jax_enable_x64, JAX would wrap them.
        value = value.clip(max(np.iinfo(value.dtype).min, -(2**31)), 2**31 - 1)
    integers = array(name, value)
    if not jnp.issubdtype(integers.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, but has {integers.dtype}")
    integers = detach_if_empty(integers)
    own, narrow = jnp.iinfo(integers.dtype), jnp.iinfo(jnp.int32)
    if own.max > narrow.max:
        integers = jnp.clip(integers, max(own.min, narrow.min), narrow.max)
    return integers.astype(jnp.int32)


def one_per_rank(name: str, value: Any, ranks: int) -> jax.Array:
    counts = int32_array(name, value)
    if counts.shape != (ranks,):
        raise ValueError(
            f"{name} must have shape ({ranks},), a count for each rank, but has shape "
            f"{counts.shape}"
        )
    return counts


def leading_shape(name: str, value: jax.Array, shape: tuple[int, ...], meaning: str) -> None:
    if value.shape[: len(shape)] != shape:
        needed = ", ".join(map(str, shape))
        raise ValueError(
            f"{name} must have shape [{needed}, ...] ({meaning}), but has shape {value.shape}"
        )


def floating(name: str, value: jax.Array, context: str = "") -> None:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype{context}, but has {value.dtype}")


def result_like(name: str, value: Any, shape: tuple[int, ...], operands: str) -> jax.Array:
    """What a user's function has returned for the `operands` that are described."""
    result = array(f"the result of {name}", value)
    if result.shape != shape:
        raise ValueError(
            f"{name} must return shape {shape} for {operands}, but returned {result.shape}"
        )
    return result
