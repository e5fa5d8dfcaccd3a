"""The Hopper kernel whose result is rows: rows times weights, or times transposed weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_moe_comm._matmul.hopper import pipeline
from jax_moe_comm._matmul.hopper.pipeline import CHUNK, Grid, Group, Ref, Tile, Tiling

Array = jax.Array


def multiply(
    rows: Sequence[Array],
    weights: Sequence[Sequence[Array]],
    sizes: Array,
    *,
    transpose: bool,
    zero_unused_rows: bool,
    tiling: Tiling,
    grid: Grid,
) -> Array:
    """The sum of the products of `rows[i]` and `weights[i]`, in one accumulator."""
    columns = weights[0][0].shape[1 if transpose else 2]
    # The unused rows are one more group, which takes no steps and so gives zeros.
    kernel = Rows(tiling, grid, len(sizes) + zero_unused_rows, columns)
    kernel.transposes_rhs = transpose
    result = jax.ShapeDtypeStruct((len(rows[0]), columns), rows[0].dtype)
    return kernel.launch([sizes, list(rows), list(map(list, weights))], [result])[0]


class Rows(pipeline.Kernel):
    """Tiles start at their group's first row.

    A group's last tile also multiplies the rows after the group, but no row of a product depends
    on another row of the operand, and those are not stored.
    """

    def bind(self, *refs: Ref) -> None:
        self._sizes, self._rows, self._weights, self._result = refs
        self._steps_per_product = self._rows[0].shape[1] // CHUNK

    def group(self, position: Array, previous_end: Array) -> Group:
        # Sizes are clipped here, because a launch for that would slow down decoding.
        groups, rows_left = self._sizes.shape[0], self._result.shape[0] - previous_end
        size = self._sizes[jnp.minimum(position, groups - 1)]
        size = jnp.minimum(jnp.maximum(size, 0), rows_left)
        return Group(position, previous_end, lax.select(position < groups, size, rows_left))

    def result_rows(self, group: Group) -> Array:
        return group.size

    def steps(self, group: Group) -> Array:
        steps = len(self._rows) * self._steps_per_product
        return jnp.where(group.number < self._sizes.shape[0], steps, 0)

    def load(self, tile: Tile, step: Array, stage: Array) -> None:
        def load_product(product: int) -> None:
            depth = pl.ds((step - product * self._steps_per_product) * CHUNK, CHUNK)
            columns = pl.ds(tile.column, self.tiling.columns)
            window = (columns, depth) if self.transposes_rhs else (depth, columns)
            pipeline.with_member(
                self._weights[product],
                tile.group.number,
                lambda matrix: self.load_rhs(matrix.at[window], stage),
            )
            for consumer in range(self.tiling.consumers):
                rows = pl.ds(tile.group.start + tile.consumer_row(consumer), CHUNK)
                self.load_lhs(self._rows[product].at[rows, depth], stage, consumer)

        branches = [lambda product=i: load_product(product) for i in range(len(self._rows))]
        lax.switch(lax.div(step, self._steps_per_product), branches)

    def store(self, tile: Tile, row: Array, column: Array, chunk: Ref) -> None:
        def copy(first: Array | int, count: int) -> None:
            rows = pl.ds(tile.group.start + row + first, count)
            destination = self._result.at[rows, pl.ds(column, CHUNK)]
            plgpu.copy_smem_to_gmem(chunk.at[pl.ds(first, count)], destination, commit_group=False)

        rows_left = tile.group.size - row
        lax.cond(
            rows_left >= CHUNK,
            lambda: copy(0, CHUNK),
            lambda: pipeline.for_each_run(0, rows_left, copy),
        )
