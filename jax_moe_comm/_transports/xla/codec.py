"""Rows as they cross on the `xla` transport. ffi/rows/codec.cuh has the same arithmetic."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_moe_comm._base.bits import as_stored, from_bits, to_bits
from jax_moe_comm._base.constants import FP8_BLOCK, NVFP4_BLOCK
from jax_moe_comm._base.wires import Wire

Array = jax.Array

_E4M3, _E2M1 = jnp.float8_e4m3fn, jnp.float4_e2m1fn
_BLOCKS = {"fp8": FP8_BLOCK, "nvfp4": NVFP4_BLOCK}


@dataclasses.dataclass(frozen=True)
class Codec:
    """Packs rows like those of one matrix into unsigned integers, and restores them."""

    wire: Wire
    dtype: DTypeLike
    width: int

    @classmethod
    def of(cls, matrix: Array, wire: Wire) -> "Codec":
        return cls(wire if matrix.size else None, matrix.dtype, matrix.shape[1])

    def pack(self, rows: Array) -> Array:
        if self.wire is None:
            return to_bits(rows)
        if self.wire == "fp8":
            codes, scales = quantize_fp8(rows)
            return _join(scales, codes)
        values, sizes = _in_blocks(rows, NVFP4_BLOCK)
        row_scales = _divide(sizes.max(1, keepdims=True), _largest(_E4M3) * _largest(_E2M1))
        scales = _round(_divide(_divide(sizes, _largest(_E2M1)), row_scales), _E4M3)
        quotients = _divide(values, scales * row_scales)
        codes = _to_e2m1(jnp.where(jnp.isnan(quotients), _largest(_E2M1), quotients))
        # e2m1 has no NaN, so the block's scale has to say it.
        scales = jnp.where(jnp.isfinite(values).all(2, keepdims=True), scales, jnp.nan)
        return _join(row_scales, scales.astype(_E4M3), codes)

    def restore(self, packed: Array) -> Array:
        if self.wire is None:
            return from_bits(packed, self.dtype)
        blocks = -(-self.width // _BLOCKS[self.wire])
        if self.wire == "fp8":
            scales, codes = jnp.split(packed, [4 * blocks], axis=1)
            values = _floats(codes, _E4M3, blocks) * _floats(scales, jnp.float32, blocks)
        else:
            row_scales, scales, codes = jnp.split(packed, [4, 4 + blocks], axis=1)
            steps = _floats(scales, _E4M3, blocks) * _floats(row_scales, jnp.float32, 1)
            values = _from_e2m1(codes).reshape(len(codes), blocks, -1)
            values = jnp.where(values == 0, values, values * steps)  # Also beside a NaN.
        return as_stored(lax.collapse(values, 1)[:, : self.width].astype(self.dtype))


def quantize_fp8(rows: Array) -> tuple[Array, Array]:
    """Codes `[rows, blocks, 128]`, with zeros after a row's end, and scales `[rows, blocks, 1]`."""
    values, sizes = _in_blocks(rows, FP8_BLOCK)
    scales = _divide(sizes, _largest(_E4M3))
    return _round(_divide(values, scales), _E4M3).astype(_E4M3), scales


def _in_blocks(rows: Array, block: int) -> tuple[Array, Array]:
    """The rows as float32 blocks, and each block's largest finite magnitude."""
    values = jnp.pad(as_stored(rows).astype(jnp.float32), ((0, 0), (0, -rows.shape[1] % block)))
    values = values.reshape(len(rows), -1, block)
    return values, jnp.where(jnp.isfinite(values), abs(values), 0).max(2, keepdims=True)


def _largest(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).max)


def _divide(values: Array, scales: Array | float) -> Array:
    """A scale that is zero or subnormal gives a zero of the value's sign.

    A value that is not finite gives NaN.
    """
    # XLA would multiply by the reciprocal of a constant or a broadcast, which rounds otherwise.
    divisors = lax.optimization_barrier(jnp.broadcast_to(jnp.float32(scales), values.shape))
    quotients = jnp.where(
        divisors >= jnp.finfo(jnp.float32).tiny,
        lax.platform_dependent(values, divisors, cuda=_divide_in_float64, default=lax.div),
        jnp.copysign(jnp.zeros_like(values), values),
    )
    return jnp.where(jnp.isfinite(values), quotients, jnp.nan)


def _divide_in_float64(values: Array, divisors: Array) -> Array:
    """On GPUs, XLA's float32 division is up to two places off."""
    with jax.enable_x64(True):
        # LLVM would narrow a plain quotient again. This one is still close enough to round alike.
        reciprocals = 1 / divisors.astype(jnp.float64)
        return (values.astype(jnp.float64) * reciprocals).astype(jnp.float32)


def _round(values: Array, dtype: DTypeLike) -> Array:
    """Rounds once and saturates, where a bare conversion may round twice and overflow to NaN."""
    info = jnp.finfo(dtype)
    values = jnp.clip(values, -_largest(dtype), _largest(dtype))
    subnormal_step = float(info.smallest_subnormal)
    return jnp.where(
        abs(values) < float(info.smallest_normal),
        jnp.rint(values / subnormal_step) * subnormal_step,
        lax.reduce_precision(values, exponent_bits=8, mantissa_bits=info.nmant),
    )


def _to_e2m1(values: Array) -> Array:
    """Two codes to a byte. Some of XLA's CPU emitters cannot bitcast 4-bit floats in a fusion."""
    sizes = abs(_round(values, _E2M1))
    codes = jnp.minimum(jnp.minimum(2 * sizes, sizes + 2), 7)
    codes = jnp.where(jnp.signbit(values), codes + 8, codes)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(jnp.uint8)


def _from_e2m1(packed: Array) -> Array:
    codes = jnp.stack([packed & 15, packed >> 4], axis=-1)
    steps = (codes & 7).astype(jnp.float32)
    sizes = jnp.maximum(jnp.maximum(steps / 2, steps - 2), 2 * steps - 8)
    return jnp.where(codes < 8, sizes, -sizes)


def _join(*parts: Array) -> Array:
    words = [to_bits(lax.collapse(part, 1)) for part in parts]
    return jnp.hstack([lax.collapse(lax.bitcast_convert_type(w, jnp.uint8), 1) for w in words])


def _floats(packed: Array, dtype: DTypeLike, blocks: int) -> Array:
    """Bytes as `[rows, blocks, values]` of float32."""
    if dtype == jnp.float32:
        packed = packed.reshape(len(packed), -1, 4)
    return from_bits(packed, dtype).astype(jnp.float32).reshape(len(packed), blocks, -1)
