"""Which implementation a device and a dtype get."""

import functools
import os
import warnings
from typing import Any

import jax.numpy as jnp

from jax_moe_comm._base.compat import is_compile_only, is_exporting, lowering_device
from jax_moe_comm._base.constants import MatmulKernels
from jax_moe_comm._base.errors import CommError
from jax_moe_comm._matmul import cuda
from jax_moe_comm._matmul.product import Implementation
from jax_moe_comm._matmul.ragged_dot import RaggedDot
from jax_moe_comm._matmul.tile_loop import TileLoop
from jax_moe_comm._runtime import devices
from jax_moe_comm._runtime.native import library

_LOOP = "a loop of dense matmuls"


def choose(platform: str | None, context: Any, dtype: Any) -> Implementation:
    """For a lowering rule. `platform` is None for all but CPUs and GPUs."""
    if platform is None:
        return RaggedDot()
    if dtype != jnp.float64 and takes_kernels(platform, context):
        return cuda.Kernels()
    return TileLoop()


def takes_kernels(platform: str | None, context: Any, beside_kernels: bool = False) -> bool:
    """`beside_kernels` says that the program needs the CUDA library anyway, for its exchanges."""
    if platform != "cuda":
        return False
    if obstacle := _obstacle_in(context, beside_kernels):
        message = (
            f"jax_moe_comm's grouped matmul is {_LOOP} here, which is slow, because {obstacle}"
        )
        warnings.warn(message, stacklevel=1)
    return not obstacle


def _obstacle_in(context: Any, beside_kernels: bool) -> str | None:
    """Why a program for CUDA that is being lowered cannot call the kernels."""
    # `jax.export` refuses a custom call that its caller has not allowed.
    if is_exporting(context) and not (beside_kernels or os.environ.get(cuda.KERNELS_VARIABLE)):
        return (
            f"the program is exported. For the CUDA kernels, set {cuda.KERNELS_VARIABLE}=fastest "
            "and allow their custom calls in disabled_checks"
        )
    device = lowering_device(context)
    return _obstacle(device) if device.platform == "gpu" else None


def describe(device: Any) -> str:
    """Says in a line what `grouped_matmul` runs on `device`."""
    if device.platform != "gpu":
        return _LOOP if device.platform == "cpu" else "lax.ragged_dot"
    if obstacle := _obstacle(device):
        return f"{_LOOP}, because {obstacle}"
    has_wgmma = library().prepare_kernels(device.local_hardware_id)
    if has_wgmma and cuda.wanted_kernels() == MatmulKernels.FASTEST:
        return "CUDA kernels: wgmma for bfloat16 and float16, and mma.sync for float32"
    return "CUDA kernels with mma.sync"


@functools.cache
def _obstacle(device: Any) -> str | None:
    """Why the kernels cannot run on a GPU. If they can, they are loaded and known to XLA."""
    try:
        devices.require_cuda(device)
        native = library()
        if not is_compile_only(device):
            devices.describe(device)  # This checks the driver.
            # A GPU that loaded them in mid-program could wait for its own NCCL kernel, and hold up
            # the launches of the peer that this kernel waits for.
            for local in device.client.local_devices():
                native.prepare_kernels(local.local_hardware_id)
    except (CommError, RuntimeError) as error:
        return str(error)
    return None
