"""Matrices of 8-bit floats in which each block has a scale. Blocks at the edges may be short."""

import ml_dtypes
import numpy as np

from jax_moe_comm._base.constants import FP8_BLOCK

Block = tuple[int, ...]

SQUARE = FP8_BLOCK, FP8_BLOCK  # The block of a layer's own fp8 experts.


def grid(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of the scales."""
    return *shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True))


def dequantize(codes: np.ndarray, scales: np.ndarray, block: Block = SQUARE) -> np.ndarray:
    return codes.astype(np.float32) * scale_of_each(codes, scales, block)


def scale_of_each(codes: np.ndarray, scales: np.ndarray, block: Block = SQUARE) -> np.ndarray:
    """An array like `codes`, in float32."""
    widened = _as_floats(scales).reshape(grid(codes.shape, block)).astype(np.float32)
    return _for_each_value(widened, codes, block)


def quantize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes in e4m3, and float32 scales for square blocks."""
    codes = np.zeros(values.shape, ml_dtypes.float8_e4m3fn)
    scales = np.ones(grid(values.shape, SQUARE), np.float32)
    update(codes, scales, SQUARE, values.astype(np.float32), powers_of_two=False)
    return codes, scales


def update(
    codes: np.ndarray, scales: np.ndarray, block: Block, values: np.ndarray, powers_of_two: bool
) -> None:
    """Makes `codes` and `scales` hold the values. A block that already does keeps its bits."""
    is_changed = _largest_by_block(values != dequantize(codes, scales, block), block)
    most = float(ml_dtypes.finfo(codes.dtype).max)
    largest = _largest_by_block(np.abs(values), block)
    stored = _as_floats(scales).reshape(is_changed.shape)
    wanted = np.where(largest > 0, largest / most, 1)
    wanted = np.maximum(wanted, float(ml_dtypes.finfo(stored.dtype).smallest_normal))
    if powers_of_two or stored.dtype.itemsize == 1:
        wanted = np.exp2(np.ceil(np.log2(wanted)))
    stored[is_changed] = wanted[is_changed].astype(stored.dtype)
    # A scale that was rounded down would take the largest value out of range, which gives NaN.
    scaled = np.clip(values / _for_each_value(stored.astype(np.float32), codes, block), -most, most)
    np.copyto(codes, scaled.astype(codes.dtype), where=_for_each_value(is_changed, codes, block))


def _as_floats(scales: np.ndarray) -> np.ndarray:
    return scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales


def _for_each_value(by_block: np.ndarray, codes: np.ndarray, block: Block) -> np.ndarray:
    repeated = by_block.repeat(block[1], -1).repeat(block[0], -2)
    return repeated[..., : codes.shape[-2], : codes.shape[-1]]


def _largest_by_block(values: np.ndarray, block: Block) -> np.ndarray:
    for axis, step in zip((-2, -1), block, strict=True):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], step), axis)
    return values
