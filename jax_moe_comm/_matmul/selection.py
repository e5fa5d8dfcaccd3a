"""Which implementation a device and a shape get."""

from typing import Any

import jax.numpy as jnp

from jax_moe_comm._matmul.product import Implementation, Product
from jax_moe_comm._matmul.ragged_dot import RaggedDot
from jax_moe_comm._matmul.tile_loop import TileLoop, UsedTileLoop

_HOPPER, _BLACKWELL = 9, 10
_KERNEL_DTYPES = jnp.bfloat16, jnp.float16
_KERNEL_WIDTH = 64


def choose(platform: str | None, device: Any, product: Product, dtype: Any) -> Implementation:
    """`platform` is None for all but CPUs and GPUs. `device` may be the host's, in an export."""
    if platform is None:
        return RaggedDot()
    if platform == "cpu":
        return UsedTileLoop()
    is_odd = product.input_width % _KERNEL_WIDTH or product.output_width % _KERNEL_WIDTH
    if platform == "cuda" and dtype in _KERNEL_DTYPES and not is_odd:
        # Importing Pallas is slow, so only those who run its kernels do.
        if _generation(device) == _HOPPER:
            from jax_moe_comm._matmul.hopper import Hopper

            return Hopper(device.core_count)
        if _generation(device) == _BLACKWELL:
            from jax_moe_comm._matmul.blackwell import Blackwell

            return Blackwell()
    return TileLoop()


def describe(device: Any) -> str:
    """Says in a line what `grouped_matmul` runs on `device`."""
    if device.platform not in ("cpu", "gpu"):
        return "lax.ragged_dot"
    loop = "a loop of dense matmuls"
    return {
        _HOPPER: "Mosaic GPU kernels for Hopper (bfloat16 or float16, K and N multiples of "
        f"{_KERNEL_WIDTH}), otherwise {loop}",
        _BLACKWELL: "JAX's Mosaic GPU kernel for Blackwell (bfloat16 or float16, sizes that are "
        f"multiples of 256), otherwise and for the weights' gradient {loop}",
    }.get(_generation(device), loop)


def _generation(device: Any) -> int:
    """The major compute capability of an NVIDIA GPU, and 0 for any other device."""
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else 0
