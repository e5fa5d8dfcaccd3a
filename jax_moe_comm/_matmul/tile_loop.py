"""The implementation for any device, dtype and size: a loop of dense matmuls over tiles of rows.

On CPUs and GPUs `lax.ragged_dot` multiplies every row by every group and masks one operand, so its
cost is their product and a NaN in one group reaches the others. Here each tile is in one group.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._matmul.groups import dot_options, group_bounds, keep_rows
from jax_moe_comm._matmul.product import Product

Array = jax.Array
State = TypeVar("State")

# A tile with fewer rows takes no less time, which goes to reading its weights. One with more would
# make small groups pay for rows that they do not have.
_TILE_ROWS = 128


class _Tile(NamedTuple):
    """The window of rows at `offset`, of which those from `start` to `end` are the tile's own."""

    group: Array
    offset: Array
    start: Array
    end: Array
    is_first_of_group: Array


class TileLoop:
    """Unused rows and empty groups take no steps. On a GPU, the host waits for each step."""

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        height = min(product.rows, _TILE_ROWS)
        dtype, options = rows[0].dtype, dot_options(product, rows[0].dtype)
        stored = self._stored_dtype(dtype)

        def step(result: Array, tile: _Tile) -> Array:
            def term(values: Array, members: list[Array]) -> Array:
                matrix = self._matrix(product, members, tile.group)
                window = self._slice(values, tile.offset, height)
                return lax.dot(
                    window, matrix.T if product.result == "inputs" else matrix, **options
                )

            new = functools.reduce(lax.add, map(term, rows, weights)).astype(dtype)
            old = lax.dynamic_slice_in_dim(result, tile.offset, height)
            window = keep_rows(new.view(stored), tile.start, tile.end, old)
            return lax.dynamic_update_slice_in_dim(result, window, tile.offset, 0)

        zeros = jnp.zeros(product.shapes(product.result)[0], stored)
        return self._loop(step, zeros, _tiles(product, sizes, height)).view(dtype)

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        height = min(product.rows, _TILE_ROWS)
        dtype, options = inputs.dtype, dot_options(product, inputs.dtype)
        stored = self._stored_dtype(dtype)

        def step(state: tuple[Array, list[Array]], tile: _Tile) -> tuple[Array, list[Array]]:
            total, members = state
            lhs, rhs = (
                keep_rows(self._slice(x, tile.offset, height), tile.start, tile.end)
                for x in (inputs, outputs)
            )
            total = jnp.where(tile.is_first_of_group, 0, total) + lax.dot(lhs.T, rhs, **options)

            def update(member: Array, bounds: tuple[int, int]) -> Array:
                index = jnp.clip(tile.group - bounds[0], 0, len(member) - 1)
                is_own = (index == tile.group - bounds[0]) & (tile.start < tile.end)
                old = lax.dynamic_index_in_dim(member, index, keepdims=False)
                new = lax.select(is_own, total.astype(dtype).view(stored), old)
                return lax.dynamic_update_index_in_dim(member, new, index, 0)

            return total, list(map(update, members, product.member_ranges()))

        matrix = product.input_width, product.output_width
        members = [jnp.zeros((groups, *matrix), stored) for groups in product.members]
        total = jnp.zeros(matrix, options["preferred_element_type"])
        _, members = self._loop(step, (total, members), _tiles(product, sizes, height))
        return [member.view(dtype) for member in members]

    def _matrix(self, product: Product, members: list[Array], group: Array) -> Array:
        matrix = self._slice(members[0], group, 1)
        for member, (first, _) in list(zip(members, product.member_ranges(), strict=True))[1:]:
            own = self._slice(member, jnp.maximum(group - first, 0), 1)
            matrix = lax.select(group >= first, own, matrix)
        return matrix[0]

    def _slice(self, values: Array, start: Array, count: int) -> Array:
        # Without the barrier, XLA would move the view out of the loop, where it is a whole copy.
        values, start = lax.optimization_barrier((values, start))
        bits = values.view(self._stored_dtype(values.dtype))
        return lax.dynamic_slice_in_dim(bits, start, count).view(values.dtype)

    def _stored_dtype(self, dtype: Any) -> Any:
        """To read or write a slice of these floats, XLA may widen the whole array in each step."""
        bits = jax.dtypes.itemsize_bits(dtype)
        return jnp.dtype(f"uint{bits}") if dtype == jnp.bfloat16 or bits == 8 else dtype

    def _loop(self, step: Callable[[State, _Tile], State], state: State, tiles: _Tile) -> State:
        def visit(number: Array, state: State) -> State:
            return step(state, _Tile(*(field[number] for field in tiles)))

        return lax.fori_loop(0, (tiles.start < tiles.end).sum(dtype=jnp.int32), visit, state)


def _tiles(product: Product, sizes: Array, height: int) -> _Tile:
    """As many tiles as any sizes need. Those left over come last, and own no rows."""
    rows, groups = product.rows, product.groups
    most_groups = min(groups, rows)
    number = jnp.arange(most_groups + (rows - most_groups) // height, dtype=jnp.int32)

    starts, ends = group_bounds(sizes, rows)
    counts = -((starts - ends) // height)
    tile_ends = jnp.cumsum(counts, dtype=jnp.int32)
    groups_ended = jnp.zeros_like(number).at[tile_ends].add(1, mode="drop")
    group = jnp.minimum(jnp.cumsum(groups_ended, dtype=jnp.int32), groups - 1)
    place = jnp.minimum(number - (tile_ends - counts)[group], rows // height + 1)
    start = jnp.minimum(starts[group] + place * height, ends[group])
    offset = jnp.minimum(start, rows - height)
    return _Tile(group, offset, start - offset, ends[group] - offset, place == 0)
