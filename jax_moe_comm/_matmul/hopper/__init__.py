"""The implementation for Hopper GPUs, and the tiles that each shape gets.

JAX's own kernels cannot take a tuple of weights, or keep a NaN in an unused row out of a gradient.
"""

import dataclasses

import jax
from jax.experimental.pallas import cdiv

from jax_moe_comm._matmul.hopper import rows as rows_kernel
from jax_moe_comm._matmul.hopper import weights as weights_kernel
from jax_moe_comm._matmul.hopper.pipeline import Grid, Tiling
from jax_moe_comm._matmul.product import Product

Array = jax.Array

# These were the fastest on an H100, and each fills most of a block's shared memory. Clusters that
# share their loads by multicast gained nothing with uneven groups.
_ROWS = Tiling(consumers=2, columns=256, stages=3, store_buffers=4)
_WEIGHTS = Tiling(consumers=2, columns=256, stages=4, store_buffers=2)
_NARROW = Tiling(consumers=2, columns=128, stages=6, store_buffers=2)
# With few rows, a call takes 5 to 8 µs longer than reading its weights does. That time is fixed:
# deeper steps, a producer of one warp and programmatic dependent launch do not shorten it.
_FEW_ROWS = Tiling(consumers=1, columns=128, stages=8, store_buffers=2)
_FEW_ROWS_NARROW = Tiling(consumers=1, columns=64, stages=13, store_buffers=1)
_FLOPS_PER_NS_AND_SM = 4500
_ROWS_PER_READ = 160


@dataclasses.dataclass(frozen=True)
class Hopper:
    multiprocessors: int

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        return rows_kernel.multiply(
            rows,
            weights,
            sizes,
            transpose=product.result == "inputs",
            zero_unused_rows=product.zero_unused_rows,
            tiling=self._rows_tiling(product),
            grid=self._grid(product, len(rows)),
        )

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        spares = 0 if product.zero_empty_spares else product.members[-1]
        return weights_kernel.multiply(
            inputs,
            outputs,
            sizes,
            members=product.members,
            zeroed_groups=product.groups - spares,
            tiling=_WEIGHTS if _suits_wide_tiles(product.output_width) else _NARROW,
            grid=self._grid(product, terms=1),
        )

    def _grid(self, product: Product, terms: int) -> Grid:
        # With few rows, reading the weights takes as long as multiplying that many would.
        rows = max(product.rows, _ROWS_PER_READ * min(product.rows, product.groups))
        flops = 2 * terms * rows * product.input_width * product.output_width
        nanoseconds = flops // (_FLOPS_PER_NS_AND_SM * self.multiprocessors)
        shared = min(product.shared_sms, self.multiprocessors // 2)
        return Grid(self.multiprocessors, shared, nanoseconds)

    def _rows_tiling(self, product: Product) -> Tiling:
        rows, columns = product.shapes(product.result)[0]
        large_tiles = cdiv(rows, 128) * cdiv(columns, 256)
        if rows > 64 * product.groups and large_tiles >= self.multiprocessors // 2:
            return _ROWS if _suits_wide_tiles(columns) else _NARROW
        # Reading the weights takes the time here, and most multiprocessors must take part in it.
        small_tiles = max(min(rows, product.groups), rows // 64) * cdiv(columns, 128)
        return _FEW_ROWS if small_tiles >= 0.7 * self.multiprocessors else _FEW_ROWS_NARROW


def _suits_wide_tiles(columns: int) -> bool:
    """Tiles of 256 columns are faster than those of 128, unless the last is largely padding."""
    return 256 * cdiv(columns, 256) <= 1.15 * 128 * cdiv(columns, 128)
