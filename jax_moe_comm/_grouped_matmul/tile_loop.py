"""The implementation for any GPU, dtype and size: a loop of dense matmuls over tiles of rows.

On GPUs `lax.ragged_dot` multiplies every row by every group. Here each tile belongs to one group.
The loop's length is static, because XLA would have the host wait for a count on the device.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._grouped_matmul.groups import dot_options, group_bounds, keep_rows
from jax_moe_comm._grouped_matmul.product import Product

Array = jax.Array

# A tile with fewer rows takes no less time, which goes to reading its weights.
_MIN_TILE_ROWS = 128


class _Tile(NamedTuple):
    """The window of rows at `offset`, of which those from `start` to `end` are the tile's own."""

    group: Array
    offset: Array
    start: Array
    end: Array
    is_first_of_group: Array


class TileLoop:
    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        height, tiles = _tiles(product, sizes)
        dtype, options = rows[0].dtype, dot_options(product, rows[0].dtype)

        def step(result: Array, tile: _Tile) -> tuple[Array, None]:
            def term(values: Array, members: list[Array]) -> Array:
                matrix = _matrix(product, members, tile.group)
                window = lax.dynamic_slice_in_dim(values, tile.offset, height)
                return lax.dot(
                    window, matrix.T if product.result == "inputs" else matrix, **options
                )

            new = functools.reduce(lax.add, map(term, rows, weights)).astype(dtype)
            old = lax.dynamic_slice_in_dim(result, tile.offset, height)
            window = keep_rows(new, tile.start, tile.end, old)
            return lax.dynamic_update_slice_in_dim(result, window, tile.offset, 0), None

        return lax.scan(step, jnp.zeros(product.shapes(product.result)[0], dtype), tiles)[0]

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        height, tiles = _tiles(product, sizes)
        dtype, options = inputs.dtype, dot_options(product, inputs.dtype)

        def step(state: tuple[Array, list[Array]], tile: _Tile) -> tuple[tuple, None]:
            total, members = state
            lhs, rhs = (
                keep_rows(lax.dynamic_slice_in_dim(x, tile.offset, height), tile.start, tile.end)
                for x in (inputs, outputs)
            )
            total = jnp.where(tile.is_first_of_group, 0, total) + lax.dot(lhs.T, rhs, **options)

            def update(member: Array, bounds: tuple[int, int]) -> Array:
                index = jnp.clip(tile.group - bounds[0], 0, len(member) - 1)
                is_own = (index == tile.group - bounds[0]) & (tile.start < tile.end)
                old = lax.dynamic_index_in_dim(member, index, keepdims=False)
                new = lax.select(is_own, total.astype(dtype), old)
                return lax.dynamic_update_index_in_dim(member, new, index, 0)

            return (total, list(map(update, members, product.member_ranges()))), None

        matrix = product.input_width, product.output_width
        members = [jnp.zeros((groups, *matrix), dtype) for groups in product.members]
        total = jnp.zeros(matrix, options["preferred_element_type"])
        return lax.scan(step, (total, members), tiles)[0][1]


def _tiles(product: Product, sizes: Array) -> tuple[int, _Tile]:
    """The tiles' height, and as many of them as any sizes need. Those left over own no rows."""
    rows, groups = product.rows, product.groups
    # With half the mean group, the unused parts of the tiles add half to the arithmetic.
    height = min(rows, max(1, rows // (2 * groups * _MIN_TILE_ROWS)) * _MIN_TILE_ROWS)
    most_groups = min(groups, rows)
    number = jnp.arange(most_groups + (rows - most_groups) // height, dtype=jnp.int32)

    starts, ends = group_bounds(sizes, rows)
    counts = -((starts - ends) // height)
    tile_ends = jnp.cumsum(counts, dtype=jnp.int32)
    group = jnp.minimum((tile_ends[None] <= number[:, None]).sum(1, dtype=jnp.int32), groups - 1)
    place = jnp.minimum(number - (tile_ends - counts)[group], rows // height + 1)
    start = jnp.minimum(starts[group] + place * height, ends[group])
    offset = jnp.minimum(start, rows - height)
    return height, _Tile(group, offset, start - offset, ends[group] - offset, place == 0)


def _matrix(product: Product, members: list[Array], group: Array) -> Array:
    matrix = lax.dynamic_index_in_dim(members[0], group, keepdims=False)
    for member, (first, _) in list(zip(members, product.member_ranges(), strict=True))[1:]:
        own = lax.dynamic_index_in_dim(member, jnp.maximum(group - first, 0), keepdims=False)
        matrix = lax.select(group >= first, own, matrix)
    return matrix
