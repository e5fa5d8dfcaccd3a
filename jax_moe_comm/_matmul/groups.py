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
