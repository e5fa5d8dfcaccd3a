"""The persistent, warp-specialised matmul that both Hopper kernels are made of.

Each block works through its share of the result's tiles. Its producer warpgroup loads operands by
TMA into a ring of stages in shared memory, and runs ahead into the next tile. Each consumer
warpgroup multiplies 64 rows of the tile with WGMMA and stores them. One block adds up a whole tile,
in a fixed order, so results have the same bits every time.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.xla_metadata import set_xla_metadata

from jax_moe_comm._base.compat import ref_union

Array = jax.Array
Ref = Any

# WGMMA multiplies 64 rows at a time, and 64 elements of 16 bits fill the widest swizzle. So data
# moves in chunks of 64 x 64, and each step of the pipeline contracts 64 elements.
CHUNK = 64
SWIZZLE_BYTES = 128
SWIZZLE_ROWS = 8
# Tiles are visited in bands of so many rows, so that those that run together share operands in L2.
_BAND_ROWS = 2048
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_TURN_NANOSECONDS = 100_000


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's tile is `64 * consumers` by `columns`.

    Shared memory holds `stages` steps' operands, and `store_buffers` chunks of each consumer's
    result. The chunks in `columns` must be a multiple of `store_buffers`.
    """

    consumers: int
    columns: int
    stages: int
    store_buffers: int


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of a kernel that takes about `nanoseconds`.

    Each SM has one block, which stays until the kernel ends. But calls between ranks may need the
    `shared` SMs, so the tiles of each of those are split among several short blocks. The GPU
    starts them as SMs become free, and a call that is waiting goes first.
    """

    multiprocessors: int
    shared: int
    nanoseconds: int

    @property
    def turns(self) -> int:
        """How many blocks take turns on each shared SM."""
        return max(pl.cdiv(self.nanoseconds, _TURN_NANOSECONDS), 1)

    @property
    def blocks(self) -> int:
        return self.multiprocessors + self.shared * (self.turns - 1)

    def share_of(self, block: Array) -> tuple[Array, Array, Array | int]:
        """A block's place in a wave of tiles, its first wave, and how far apart its waves are."""
        if not self.shared:
            return block, jnp.int32(0), 1
        turn = lax.div(jnp.maximum(block - (self.multiprocessors - self.shared), 0), self.shared)
        is_short = block >= self.multiprocessors - self.shared
        return block - turn * self.shared, turn, jnp.where(is_short, self.turns, 1)


class Group(NamedTuple):
    number: Array
    start: Array
    size: Array


class Tile(NamedTuple):
    """A block's part of a group's result. `row` counts from the start of that result."""

    group: Group
    row: Array
    column: Array
    steps: Array

    def consumer_row(self, consumer: Array | int) -> Array:
        return self.row + consumer * CHUNK


class Views(NamedTuple):
    """The same shared memory as WGMMA needs it, as rows that TMA can address singly, and raw."""

    tiled: Ref
    rows: Ref
    raw: Ref


class Kernel(abc.ABC):
    """A subclass says what the groups are, and where a tile's operands and results lie."""

    transposes_lhs = False
    transposes_rhs = False

    def __init__(self, tiling: Tiling, grid: Grid, groups: int, columns: int) -> None:
        self.tiling = tiling
        self._grid = grid
        self._groups = groups
        self._columns = columns

    @abc.abstractmethod
    def bind(self, *refs: Ref) -> None:
        """Takes the operands and then the results, in global memory."""

    @abc.abstractmethod
    def group(self, position: Array, previous_end: Array) -> Group:
        """The group that is visited at this position."""

    @abc.abstractmethod
    def result_rows(self, group: Group) -> Array:
        """How many rows of the result to write for this group."""

    @abc.abstractmethod
    def steps(self, group: Group) -> Array:
        """How many steps each of the group's tiles takes. With none, it is filled with zeros."""

    @abc.abstractmethod
    def load(self, tile: Tile, step: Array, stage: Array) -> None:
        """Starts one call of `load_lhs` for each consumer, and one of `load_rhs`."""

    @abc.abstractmethod
    def store(self, tile: Tile, row: Array, column: Array, chunk: Ref) -> None:
        """Starts the copies of a chunk to global memory, without committing them."""

    def mask(self, tile: Tile, step: Array, stage: Array, consumer: Array) -> None:  # noqa: B027
        """Changes operands that have arrived, before they are multiplied."""

    def load_lhs(self, source: Ref, stage: Array, consumer: int) -> None:
        plgpu.copy_gmem_to_smem(source, self.lhs.rows.at[stage, consumer], self._full.at[stage])

    def load_rhs(self, source: Ref, stage: Array) -> None:
        plgpu.copy_gmem_to_smem(source, self.rhs.tiled.at[stage], self._full.at[stage])

    def launch(self, operands: Sequence[Any], results: list[jax.ShapeDtypeStruct]) -> list[Array]:
        consumers, columns, stages, buffers = dataclasses.astuple(self.tiling)
        dtype = results[0].dtype
        rhs_shape = (columns, CHUNK) if self.transposes_rhs else (CHUNK, columns)
        scratch = {
            "lhs": _shared((stages, consumers, CHUNK, CHUNK), dtype),
            "rhs": _shared((stages, *rhs_shape), dtype),
            "out": _shared((consumers, buffers, CHUNK, CHUNK), dtype),
            "full": plgpu.Barrier(num_arrivals=consumers + 1, num_barriers=stages),
            "empty": plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        }
        kernel = plgpu.kernel(
            lambda *refs, **scratch: self._run(*refs, **scratch),
            out_type=results,
            scratch_types=scratch,
            grid=(self._grid.blocks,),
            grid_names=("block",),
            num_threads=consumers + 1,
            thread_name="warpgroup",
            kernel_name=f"grouped_matmul_{type(self).__name__.lower()}",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            ),
        )
        if not self._grid.shared:
            return list(kernel(*operands))
        # This tells XLA's scheduler how many of these kernels it takes to hide a call.
        with set_xla_metadata(latency_metadata=self._grid.nanoseconds):
            return list(kernel(*operands))

    def _run(self, *refs: Ref, lhs: Ref, rhs: Ref, out: Ref, full: Ref, empty: Ref) -> None:
        self.bind(*refs)
        self.lhs, self.rhs, self._out = Views(*lhs), Views(*rhs), Views(*out)
        self._full, self._empty = full, empty
        warpgroup = lax.axis_index("warpgroup")
        is_producer = warpgroup == self.tiling.consumers
        lax.cond(is_producer, self._produce, lambda: self._consume(warpgroup))

    def _for_each_tile(self, visit: Callable[[Tile, Array], None]) -> None:
        """Calls `visit` with each tile of this block, and the stage of the tile's first step.

        The tiles of all groups are numbered in one sequence and given to the blocks in waves.
        Every other wave runs backwards, which evens the load when tiles get cheaper as it goes.
        """
        tiling, wave_size = self.tiling, self._grid.multiprocessors
        place, first_wave, wave_stride = self._grid.share_of(lax.axis_index("block"))
        tile_rows = CHUNK * tiling.consumers
        tiles_across, band = pl.cdiv(self._columns, tiling.columns), _BAND_ROWS // tile_rows

        def tile_number(wave: Array) -> Array:
            return wave * wave_size + lax.select(wave & 1 == 0, place, wave_size - 1 - place)

        def visit_group(position: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            previous_end, first_tile, *progress = state
            group = self.group(position, previous_end)
            tiles_down = ceil_div(self.result_rows(group), tile_rows)
            end_tile = first_tile + tiles_down * tiles_across

            def visit_tile(progress: list[Array]) -> list[Array]:
                wave, first_stage = progress
                number = tile_number(wave) - first_tile
                top = lax.div(number, band * tiles_across) * band
                number -= top * tiles_across
                height = jnp.minimum(band, tiles_down - top)
                row = (top + lax.rem(number, height)) * tile_rows
                column = lax.div(number, height) * tiling.columns
                tile = Tile(group, row, column, self.steps(group))
                visit(tile, first_stage)
                return [wave + wave_stride, self._stage(first_stage + tile.steps)]

            progress = lax.while_loop(lambda p: tile_number(p[0]) < end_tile, visit_tile, progress)
            return group.start + group.size, end_tile, *progress

        zero = jnp.int32(0)
        lax.fori_loop(0, self._groups, visit_group, (zero, zero, first_wave, zero))

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.tiling.stages)

    def _produce(self) -> None:
        if self.tiling.consumers > 1:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

        @self._for_each_tile
        def _(tile: Tile, first_stage: Array) -> None:
            @pl.loop(0, tile.steps)
            def _(step: Array) -> None:
                stage = self._stage(first_stage + step)
                plgpu.barrier_wait(self._empty.at[stage])
                self.load(tile, step, stage)

    def _consume(self, consumer: Array) -> None:
        if self.tiling.consumers > 1:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        for stage in range(self.tiling.stages):
            plgpu.barrier_arrive(self._empty.at[stage])

        @self._for_each_tile
        def _(tile: Tile, first_stage: Array) -> None:
            def compute() -> None:
                multiply = functools.partial(self._multiply, tile, first_stage, consumer)
                product = pl.run_scoped(multiply, plgpu.ACC((CHUNK, self.tiling.columns)))
                self._write(tile, consumer, product)

            def skip() -> None:
                @pl.loop(first_stage, first_stage + tile.steps)
                def _(step: Array) -> None:
                    plgpu.barrier_wait(self._full.at[self._stage(step)])
                    plgpu.barrier_arrive(self._empty.at[self._stage(step)])

            has_rows = tile.consumer_row(consumer) < self.result_rows(tile.group)
            lax.cond(has_rows, compute, skip)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _multiply(self, tile: Tile, first_stage: Array, consumer: Array, accumulator: Ref) -> Array:
        def release_stage_before(step: Array) -> None:
            @pl.when(step > 0)
            def _() -> None:
                plgpu.barrier_arrive(self._empty.at[self._stage(first_stage + step - 1)])

        @pl.loop(0, tile.steps)
        def _(step: Array) -> None:
            stage = self._stage(first_stage + step)
            plgpu.barrier_wait(self._full.at[stage])
            self.mask(tile, step, stage, consumer)
            lhs, rhs = self.lhs.tiled.at[stage, consumer], self.rhs.tiled.at[stage]
            plgpu.wgmma(
                accumulator,
                lhs.transpose((1, 0)) if self.transposes_lhs else lhs,
                rhs.transpose((1, 0)) if self.transposes_rhs else rhs,
            )
            # This step's WGMMA stays in flight, so only the stage before it is free.
            plgpu.wgmma_wait(1)
            release_stage_before(step)

        product = accumulator[...]
        release_stage_before(tile.steps)
        return product

    def _write(self, tile: Tile, consumer: Array, product: Array) -> None:
        buffers, row = self.tiling.store_buffers, tile.consumer_row(consumer)
        for offset in range(0, self.tiling.columns, CHUNK):
            buffer = offset // CHUNK % buffers
            plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
            chunk = product[:, offset : offset + CHUNK]
            self._out.tiled[consumer, buffer] = chunk.astype(self._out.tiled.dtype)
            plgpu.commit_smem()
            self.store(tile, row, tile.column + offset, self._out.rows.at[consumer, buffer])
            plgpu.commit_smem_to_gmem_group()


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """The members of a union start at one address, and the swizzle depends only on addresses."""
    swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract, unused-ignore]
    tiles = plgpu.TilingTransform((SWIZZLE_ROWS, CHUNK))  # type: ignore[abstract, unused-ignore]
    lines = *shape[:-2], shape[-2] * shape[-1] // CHUNK
    return ref_union(
        plgpu.SMEM(shape, dtype, transforms=(tiles, swizzle)),
        plgpu.SMEM((*lines, CHUNK), dtype, transforms=(swizzle,)),
        plgpu.SMEM((*lines, SWIZZLE_BYTES), jnp.int8),
    )


def ceil_div(value: Array, divisor: int) -> Array:
    return lax.div(value + (divisor - 1), divisor)


def for_each_run(start: Array | int, stop: Array, visit: Callable[[Array, int], None]) -> None:
    """Covers a range of rows with `visit(first, count)`, since a copy's size must be static.

    One end of the range must be a multiple of eight. Then every run of eight rows starts at one.
    """
    runs = lax.div(stop - start, SWIZZLE_ROWS)
    is_aligned = start & (SWIZZLE_ROWS - 1) == 0
    singles = stop - start - runs * SWIZZLE_ROWS
    first_run = jnp.where(is_aligned, start, start + singles)
    first_single = jnp.where(is_aligned, stop - singles, start)
    pl.loop(0, runs)(lambda run: visit(first_run + run * SWIZZLE_ROWS, SWIZZLE_ROWS))
    pl.loop(0, singles)(lambda row: visit(first_single + row, 1))


def with_member(members: Sequence[Ref], group: Array, use: Callable[[Ref], None]) -> None:
    """Calls `use` with a group's matrix, in arrays that are read as if concatenated."""
    first, *rest = members
    if not rest:
        return use(first.at[group])
    count = first.shape[0]
    lax.cond(
        group < count, lambda: use(first.at[group]), lambda: with_member(rest, group - count, use)
    )
