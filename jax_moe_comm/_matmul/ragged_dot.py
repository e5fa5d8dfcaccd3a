"""The implementation for TPUs: `lax.ragged_dot`, once for each member of the weights."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._matmul.groups import dot_options, group_bounds, keep_rows
from jax_moe_comm._matmul.product import Product

Array = jax.Array

_CONTRACT_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


class RaggedDot:
    """`lax.ragged_dot` may mask by multiplying, so it gets zeros for whatever may hold NaNs.

    Those are the unused rows, and the weights of empty groups.
    """

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        def ragged_dot(values: Array, matrices: Array, own_sizes: Array) -> Array:
            matrices = jnp.where(own_sizes[:, None, None] > 0, matrices, 0)
            return lax.ragged_dot(values, matrices, own_sizes, **dot_options(product, values.dtype))

        return multiply_by_member(ragged_dot, product, sizes, rows, weights)

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        def gradient(start: Array | None, own_sizes: Array) -> Array:
            lhs, rhs = (_own_rows(values, start, own_sizes) for values in (inputs, outputs))
            options = dot_options(product, inputs.dtype)
            return lax.ragged_dot_general(lhs, rhs, own_sizes, _CONTRACT_ROWS, **options)

        return [gradient(*member).astype(inputs.dtype) for member in _members(product, sizes)]


def multiply_by_member(
    ragged_dot: Callable[[Array, Array, Array], Array],
    product: Product,
    sizes: Array,
    rows: list[Array],
    weights: list[list[Array]],
) -> Array:
    """Makes do with a `ragged_dot` that takes one array of weights, and groups from row 0 on."""
    terms = []
    for member, (start, own_sizes) in enumerate(_members(product, sizes)):
        for values, members in zip(rows, weights, strict=True):
            matrices = members[member].mT if product.result == "inputs" else members[member]
            term = ragged_dot(_own_rows(values, start, own_sizes), matrices, own_sizes)
            term = keep_rows(term, 0, own_sizes.sum(dtype=jnp.int32))
            terms.append(term if start is None else jnp.roll(term, start, 0))
    return functools.reduce(lax.add, terms).astype(rows[0].dtype)


def _members(product: Product, sizes: Array) -> list[tuple[Array | None, Array]]:
    """Each member's first row, which is None for the first member, and the sizes of its groups."""
    starts, ends = group_bounds(sizes, product.rows)
    return [
        (starts[first] if first else None, (ends - starts)[first:end])
        for first, end in product.member_ranges()
    ]


def _own_rows(values: Array, start: Array | None, own_sizes: Array) -> Array:
    values = values if start is None else jnp.roll(values, -start, 0)
    return keep_rows(values, 0, own_sizes.sum(dtype=jnp.int32))
