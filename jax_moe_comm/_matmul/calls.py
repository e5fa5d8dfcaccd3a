"""The calls, with the checks of their arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._base import checks
from jax_moe_comm._base.compat import default_matmul_precision, detach_if_empty
from jax_moe_comm._base.sharding import vary_alike, with_explicit_spec
from jax_moe_comm._matmul.primitive import compute
from jax_moe_comm._matmul.product import Product

Array = jax.Array
Weights = Array | Sequence[Array]


def grouped_matmul(
    rows: Array, weights: Weights, group_sizes: Array, *, shared_sms: int = 0
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Sums are in float32, or in float64 for that dtype. It is differentiable to any order.

    >>> rows = jnp.ones((4, 1))
    >>> weights = jnp.array([[[2.0]], [[3.0]]])
    >>> grouped_matmul(rows, weights, jnp.array([1, 2]))[:, 0]
    Array([2., 3., 3., 0.], dtype=float32)

    Args:
      rows: `[M, K]` floats. Those past the last group may hold anything, even NaN.
      weights: `[G, K, N]` floats, or a tuple of such arrays, which are read as if concatenated
        along G but not copied. An empty group's weights may hold anything.
      group_sizes: `[G]` integers. A negative size counts as 0, and groups are cut off at row M.
      shared_sms: beside the calls of a `Group(overlap=True)`, pass that group's `num_sms`. The
        CUDA kernels, which otherwise hold every SM until they end, then give that many up to a
        call that is waiting, up to half of the GPU. It changes no result.

    Returns:
      `[M, N]`, with zeros past the last group, in the common dtype of `rows` and `weights`.
    """
    rows = checks.array("rows", rows)
    checks.floating("rows", rows)
    if rows.ndim != 2 or len(rows) > checks.MAX_ROWS:
        raise ValueError(
            f"rows must have shape [M, K] with M at most {checks.MAX_ROWS}, but has shape "
            f"{rows.shape}"
        )
    members = _checked_members(weights, rows.shape[1])
    counts = [len(member) for member in members]
    sizes = checks.int32_array("group_sizes", group_sizes)
    if sizes.shape != (sum(counts),):
        raise ValueError(
            f"group_sizes must have shape ({sum(counts)},), a size for each matrix of weights, "
            f"but has shape {sizes.shape}"
        )

    # Kernels cannot take an array of no groups.
    kept = [member for member in members if len(member)] or members[:1]
    product = Product(
        result="outputs",
        rows=rows.shape[0],
        input_width=rows.shape[1],
        output_width=members[0].shape[2],
        members=tuple(map(len, kept)),
        precision=default_matmul_precision(),
        shared_sms=checks.integer("shared_sms", shared_sms, 0),
    )
    return _project(product, _common_dtype(rows, members), sizes, rows, *kept)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _project(product: Product, dtype: Any, sizes: Array, *operands: Array) -> Array:
    arrays = [sizes, *(detach_if_empty(operand).astype(dtype) for operand in operands)]
    sizes, *arrays = vary_alike([with_explicit_spec(array) for array in arrays], ())
    return compute(product, sizes, product.split(arrays))[0]


def _checked_members(weights: Any, width: int) -> list[Array]:
    if not isinstance(weights, tuple | list):
        named = {"weights": weights}
    elif not (named := {f"weights[{i}]": member for i, member in enumerate(weights)}):
        raise ValueError(f"weights must hold at least one array, but got {weights!r}")
    members: list[Array] = []
    for name, value in named.items():
        member = checks.array(name, value)
        checks.floating(name, member)
        columns = members[0].shape[2] if members else "N"
        if member.ndim != 3 or member.shape[1] != width or columns not in ("N", member.shape[2]):
            raise ValueError(
                f"{name} must have shape [G, {width}, {columns}], since rows are {width} wide"
                f"{' and weights[0] gives the last size' if members else ''}, but has shape "
                f"{member.shape}"
            )
        members.append(member)
    return members


def _common_dtype(rows: Array, weights: list[Array]) -> Any:
    try:
        return jnp.result_type(rows, *weights)
    except ValueError as error:
        dtypes = " and ".join(sorted({member.dtype.name for member in weights}))
        raise TypeError(
            f"rows and weights must have dtypes that JAX promotes to one, but rows has "
            f"{rows.dtype} and weights {dtypes}"
        ) from error
