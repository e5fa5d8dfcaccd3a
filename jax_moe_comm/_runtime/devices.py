"""What a group needs to know about one of its local devices, and to do to it."""

import ctypes
import os
import pathlib
import platform
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_moe_comm._base.compat import is_compile_only, outside_any_trace
from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import watchdog
from jax_moe_comm._runtime.native import library, target_name

_POLL_SECONDS = 1e-4


def require_cuda(device: Any) -> None:
    # A compile-only client has no driver whose version it could give.
    is_cuda = is_compile_only(device) or "cuda" in device.client.platform_version
    if device.platform != "gpu" or not is_cuda:
        raise CommError(f"it needs NVIDIA GPUs, but the devices are of kind {device.device_kind!r}")


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as in 13000 for 13.0, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value or None


def host_id() -> str:
    """The same in all containers of a host. Only Linux has the file, and there names may repeat."""
    boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text() if boot_id.exists() else platform.node()


def cuda_name(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def describe(device: Any) -> tuple[str, int, dict[str, str]]:
    """The GPU's bus id, its SMs, and CUDA's view of its link to each GPU that it can see."""
    built, driver = library().CUDA_VERSION, driver_version() or 0
    # Kernels run on any driver of their major version, and the library needs 12.8's functions.
    if driver < (needed := max(built // 1000 * 1000, 12080)):
        raise CommError(
            f"the NVIDIA driver is too old: it supports {cuda_name(driver)}, and kernels built "
            f"with {cuda_name(built)} need {cuda_name(needed)}. Update it, or for a driver from "
            "CUDA 12.8 on, reinstall with the cuda12 extra and an nvcc of CUDA 12 on PATH"
        )
    return library().describe_device(device.local_hardware_id)


def memory_pool(device: Any) -> tuple[int, int]:
    """The address and size of the range that holds all of XLA's buffers on `device`.

    Raises:
      CommError: if there is no such range, or if peers cannot map it.
    """
    native, ordinal = library(), device.local_hardware_id
    with outside_any_trace():
        marker = _marker(device)
        low, high = map(int, jax.device_get(_address_of_a_temporary(marker)))
    try:
        limit = (device.memory_stats() or {})["bytes_limit"]
        pool = native.reservation_around(ordinal, marker.unsafe_buffer_pointer())
        os.close(native.export_allocation(ordinal, pool))
        # XLA rounds the limit. If it cannot get that much it takes 10% less, and may add more
        # later, at other addresses. A pool that is meant to grow has its addresses reserved.
        is_one_range = 0 < 0.95 * limit <= pool.bytes
    except (KeyError, RuntimeError):  # Each of the other allocators fails in one of these steps.
        is_one_range = False
    if not is_one_range:
        raise CommError(
            "XLA's GPU memory is not one preallocated pool; unset XLA_PYTHON_CLIENT_PREALLOCATE "
            "and XLA_PYTHON_CLIENT_ALLOCATOR, and leave XLA_PYTHON_CLIENT_MEM_FRACTION room"
        )
    if not 0 <= (high << 32 | low) - pool.address < pool.bytes:
        raise CommError(
            "XLA keeps its temporary buffers outside its pool, where peers cannot map them; take "
            "--xla_gpu_temp_buffer_use_separate_color out of XLA_FLAGS"
        )
    return pool.address, pool.bytes


def drain(devices: Iterable[Any], gives_up: Callable[[], bool] = lambda: False) -> bool:
    """Waits for the work queued on `devices`, by queueing more behind it. False if it gave up."""
    _raise_if_trapped()
    places = list(devices)
    if len(places) > 1 and places[0].platform == "cpu":
        # There, programs on several devices have a queue of their own.
        places.append(NamedSharding(Mesh(places, ("all",)), PartitionSpec()))
    with outside_any_trace():
        markers: list[Any] = [~_marker(place) for place in places]
    # It polls, because after a trap JAX's own wait may never end.
    while not all(marker.is_ready() for marker in markers):
        _raise_if_trapped()
        if gives_up():
            return False
        time.sleep(_POLL_SECONDS)
    jax.block_until_ready(markers)  # Raises if the work failed.
    return True


def _raise_if_trapped() -> None:
    if reason := watchdog.notice_trap():
        raise CommError(reason)


def _marker(place: Any) -> jax.Array:
    return jax.device_put(np.zeros(1, np.int32), place)


@jax.jit
def _address_of_a_temporary(marker: jax.Array) -> jax.Array:
    shapes = jax.ShapeDtypeStruct((1024,), np.uint8), jax.ShapeDtypeStruct((2,), np.uint32)
    return jax.ffi.ffi_call(target_name("direct", "locate"), shapes)(marker)[1]
