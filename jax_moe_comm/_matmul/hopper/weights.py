"""The Hopper kernel for the weights' gradient: each group's transposed rows times other rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_moe_comm._matmul.groups import group_bounds
from jax_moe_comm._matmul.hopper import pipeline
from jax_moe_comm._matmul.hopper.pipeline import (
    CHUNK,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    Grid,
    Group,
    Ref,
    Tile,
    Tiling,
)

Array = jax.Array


def multiply(
    lhs: Array,
    rhs: Array,
    sizes: Array,
    *,
    members: Sequence[int],
    zeroed_groups: int,
    tiling: Tiling,
    grid: Grid,
) -> list[Array]:
    """Returns an array for each member. Empty groups from `zeroed_groups` on are not written."""
    starts, ends = group_bounds(sizes, len(lhs))
    if padding := -len(rhs) % SWIZZLE_ROWS:
        rhs = jnp.pad(rhs, ((0, padding), (0, 0)))
    kernel = Weights(tiling, grid, len(sizes), rhs.shape[1])
    kernel.zeroed_groups = zeroed_groups
    shapes = [(groups, lhs.shape[1], rhs.shape[1]) for groups in members]
    results = [jax.ShapeDtypeStruct(shape, lhs.dtype) for shape in shapes]
    return kernel.launch([_largest_first(starts, ends - starts), lhs, rhs], results)


def _largest_first(starts: Array, sizes: Array) -> Array:
    """A tile's time grows with its group, so this order lets the blocks finish together."""
    _, *fields = lax.sort((-sizes, jnp.arange(len(sizes)), starts, sizes), num_keys=2)
    return jnp.stack(fields, axis=1)


class Weights(pipeline.Kernel):
    """Steps run over a group's rows, from the multiple of eight at which TMA can start a tile."""

    transposes_lhs = True
    zeroed_groups: int

    def bind(self, *refs: Ref) -> None:
        self._table, self._left, self._right, *self._results = refs

    def group(self, position: Array, previous_end: Array) -> Group:
        return Group(*(self._table[position, field] for field in range(self._table.shape[1])))

    def result_rows(self, group: Group) -> Array:
        is_written = (group.size > 0) | (group.number < self.zeroed_groups)
        return jnp.where(is_written, self._left.shape[1], 0)

    def steps(self, group: Group) -> Array:
        steps = pipeline.ceil_div(_rows_before(group) + group.size, CHUNK)
        return jnp.where(group.size > 0, steps, 0)

    def load(self, tile: Tile, step: Array, stage: Array) -> None:
        rows = pl.ds(tile.group.start - _rows_before(tile.group) + step * CHUNK, CHUNK)
        self.load_rhs(self._right.at[rows, pl.ds(tile.column, self.tiling.columns)], stage)
        for consumer in range(self.tiling.consumers):
            columns = pl.ds(tile.consumer_row(consumer), CHUNK)
            self.load_lhs(self._left.at[rows, columns], stage, consumer)

    def mask(self, tile: Tile, step: Array, stage: Array, consumer: Array) -> None:
        """Overwrites the rows of other groups with zeros, in both operands, as either may be NaN.

        Each consumer zeroes all those of the operand that they share, so neither has to wait.
        """
        chunks = self.tiling.columns // CHUNK

        def zero(first: Array, count: int) -> None:
            zeros = jnp.zeros((count, SWIZZLE_BYTES), jnp.int8)
            self.lhs.raw[stage, consumer, pl.ds(first, count)] = zeros
            # The wider operand holds eight rows of each of its chunks, then the next eight.
            within = first & (SWIZZLE_ROWS - 1)
            for chunk in range(chunks):
                line = (first - within) * chunks + chunk * SWIZZLE_ROWS + within
                self.rhs.raw[stage, pl.ds(line, count)] = zeros

        start = _rows_before(tile.group) - step * CHUNK
        end = start + tile.group.size

        @pl.when((start > 0) | (end < CHUNK))
        def _() -> None:
            pipeline.for_each_run(0, jnp.maximum(start, 0), zero)
            pipeline.for_each_run(jnp.minimum(end, CHUNK), jnp.int32(CHUNK), zero)
            plgpu.commit_smem()

    def store(self, tile: Tile, row: Array, column: Array, chunk: Ref) -> None:
        def copy(matrix: Ref) -> None:
            destination = matrix.at[pl.ds(row, CHUNK), pl.ds(column, CHUNK)]
            plgpu.copy_smem_to_gmem(chunk, destination, commit_group=False)

        pipeline.with_member(self._results, tile.group.number, copy)


def _rows_before(group: Group) -> Array:
    return group.start & (SWIZZLE_ROWS - 1)
