"""The Hopper kernel for the weights' gradient: each group's transposed rows times other rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_moe_comm._grouped_matmul.groups import group_bounds
from jax_moe_comm._grouped_matmul.hopper import pipeline
from jax_moe_comm._grouped_matmul.hopper.pipeline import (
    CHUNK,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    Grid,
    Group,
    Ref,
    Tile,
    Tiling,
)
from jax_moe_comm._grouped_matmul.product import Chunk

Array = jax.Array


def multiply(
    chunks: Sequence[Chunk],
    *,
    members: Sequence[int],
    zeroed_groups: int,
    tiling: Tiling,
    grid: Grid,
) -> list[Array]:
    """Returns an array for each member. Empty groups from `zeroed_groups` on are not written."""
    bounds = [group_bounds(chunk.sizes, len(chunk.inputs)) for chunk in chunks]
    lhs, rhs = [chunk.inputs for chunk in chunks], [chunk.outputs for chunk in chunks]
    if padding := -len(rhs[0]) % SWIZZLE_ROWS:
        rhs = [jnp.pad(rows, ((0, padding), (0, 0))) for rows in rhs]
    kernel = Weights(tiling, grid, len(chunks[0].sizes), rhs[0].shape[1])
    kernel.zeroed_groups = zeroed_groups
    shapes = [(groups, lhs[0].shape[1], rhs[0].shape[1]) for groups in members]
    results = [jax.ShapeDtypeStruct(shape, lhs[0].dtype) for shape in shapes]
    table = _largest_first([field for starts, ends in bounds for field in (starts, ends - starts)])
    return kernel.launch([table, lhs, rhs], results)


def _largest_first(starts_and_sizes: list[Array]) -> Array:
    """A tile's time grows with its group, so this order lets the blocks finish together."""
    sizes = functools.reduce(lax.add, starts_and_sizes[1::2])
    _, *fields = lax.sort((-sizes, jnp.arange(len(sizes)), *starts_and_sizes), num_keys=2)
    return jnp.stack(fields, axis=1)


class Weights(pipeline.Kernel):
    """Steps run over a group's rows, from the multiple of eight at which TMA can start a tile.

    They do so for each chunk of the batch in turn.
    """

    transposes_lhs = True
    zeroed_groups: int

    def bind(self, *refs: Ref) -> None:
        self._table, self._left, self._right, *self._results = refs

    def group(self, position: Array, previous_end: Array) -> Group:
        number, *fields = (self._table[position, field] for field in range(self._table.shape[1]))
        first, *others = (Group(number, *fields[i : i + 2]) for i in range(0, len(fields), 2))
        return first._replace(others=tuple(others))

    def result_rows(self, group: Group) -> Array:
        size = functools.reduce(lax.add, [other.size for other in group.others], group.size)
        is_written = (size > 0) | (group.number < self.zeroed_groups)
        return jnp.where(is_written, self._left[0].shape[1], 0)

    def steps(self, group: Group) -> Array:
        return functools.reduce(lax.add, map(_own_steps, (group, *group.others)))

    def load(self, tile: Tile, step: Array, stage: Array) -> None:
        def load_from(chunk: int, group: Group, step: Array) -> None:
            rows = pl.ds(group.start - _rows_before(group) + step * CHUNK, CHUNK)
            columns = pl.ds(tile.column, self.tiling.columns)
            self.load_rhs(self._right[chunk].at[rows, columns], stage)
            for consumer in range(self.tiling.consumers):
                columns = pl.ds(tile.consumer_row(consumer), CHUNK)
                self.load_lhs(self._left[chunk].at[rows, columns], stage, consumer)

        _with_chunk_of((tile.group, *tile.group.others), step, load_from)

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
        end, group = start + tile.group.size, tile.group
        for following in tile.group.others:
            step -= _own_steps(group)
            own_start, group = _rows_before(following) - step * CHUNK, following
            start = lax.select(step >= 0, own_start, start)
            end = lax.select(step >= 0, own_start + following.size, end)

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


def _with_chunk_of(
    groups: Sequence[Group], step: Array, use: Callable[[int, Group, Array], None], chunk: int = 0
) -> None:
    """Calls `use` with the chunk that a step belongs to, its rows, and the step's number in it."""
    if chunk == len(groups) - 1:
        return use(chunk, groups[chunk], step)
    steps = _own_steps(groups[chunk])
    lax.cond(
        step < steps,
        lambda: use(chunk, groups[chunk], step),
        lambda: _with_chunk_of(groups, step - steps, use, chunk + 1),
    )


def _own_steps(group: Group) -> Array:
    steps = pipeline.ceil_div(_rows_before(group) + group.size, CHUNK)
    return jnp.where(group.size > 0, steps, 0)


def _rows_before(group: Group) -> Array:
    return group.start & (SWIZZLE_ROWS - 1)
