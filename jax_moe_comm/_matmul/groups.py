"""What the implementations share: which rows belong to which group, and how sums are made."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._matmul.product import Product
from jax_moe_comm._plan import sum_dtype

Array = jax.Array


def group_bounds(sizes: Array, rows: int) -> tuple[Array, Array]:
    """Each group's first row and its end. Negative sizes count as 0, and groups stop at `rows`."""
    sizes = jnp.clip(sizes, 0, rows)
    if len(sizes) * rows <= jnp.iinfo(jnp.int32).max:
        ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), rows)
    else:  # A plain sum could overflow.
        ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    return jnp.pad(ends[:-1], (1, 0)), ends


def keep_rows(values: Array, start: Array | int, end: Array, others: Array | None = None) -> Array:
    """Takes the rows outside a range from `others`, or zeroes them, even where they are NaN."""
    row = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    others = jnp.zeros_like(values) if others is None else others
    return lax.select((start <= row) & (row < end), values, others)


def dot_options(product: Product, dtype: Any) -> dict[str, Any]:
    return {"precision": product.precision, "preferred_element_type": sum_dtype(dtype)}


def zero_unused(rows: Array, group_sizes: Array) -> Array:
    return keep_rows(rows, 0, group_sizes.sum(dtype=jnp.int32))


def row_biases(biases: Array, group_sizes: Array, rows: int) -> Array:
    """The bias of each row's group."""
    ends, row = lax.cumsum(group_sizes)[None], lax.iota(jnp.int32, rows)[:, None]
    # The gradient of a gather would add with atomics, in no fixed order and in 16 bits.
    is_own = ((row >= ends - group_sizes[None]) & (row < ends)).astype(biases.dtype)
    # The gradients of unused rows may be NaN, and the mask keeps them out of the matmul.
    return zero_unused(jnp.dot(is_own, biases, precision=lax.Precision.HIGHEST), group_sizes)
