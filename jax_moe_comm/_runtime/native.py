"""Loads the CUDA libraries, which an install may lack."""

import ctypes
import functools
import importlib
import importlib.resources
from typing import Any

import jax

from jax_moe_comm._base.errors import CommError


def target_name(transport: str, handler: str) -> str:
    return f"jax_moe_comm_{'nvshmem_' * (transport == 'nvshmem')}{handler}"


_EXCHANGES = (
    "dispatch",
    "redispatch",
    "weighted_redispatch",
    "combine",
    "lend",
    "fused",
    "small_dispatch",
    "small_combine",
)
_LOCAL_CALLS = (
    "locate",
    "choose_slots",
    "grouped_matmul",
    "sort_choices",
    "sum_by_token",
    "quantize",
    "forward_pass",
)

# Every custom call that a program can hold, known also to an install with no kernels.
CUSTOM_CALLS = tuple(target_name("direct", name) for name in _LOCAL_CALLS) + tuple(
    target_name(transport, name + variant)
    for transport in ("direct", "nvshmem")
    for name in _EXCHANGES
    for variant in ("", "_capturable", "_async")
)


def library(transport: str = "direct") -> Any:
    """The extension module of a transport, with its handlers known to XLA."""
    return _nvshmem_library() if transport == "nvshmem" else _core_library()


@functools.cache
def _core_library() -> Any:
    try:
        module = importlib.import_module("_jax_moe_comm_cuda")
    except ImportError as error:
        raise CommError(
            f"this install has no CUDA kernels ({error}); reinstall with JAX_MOE_COMM_CUDA=ON"
        ) from error
    _register("direct", module.handlers() | module.local_handlers())
    return module


@functools.cache
def _nvshmem_library() -> Any:
    try:
        ctypes.CDLL(str(importlib.resources.files("nvidia.nvshmem") / "lib/libnvshmem_host.so.3"))
        module = importlib.import_module("_jax_moe_comm_nvshmem")
    except (ImportError, OSError) as error:
        raise CommError(
            f"this install has no NVSHMEM kernels ({error}); reinstall with the nvshmem extra and "
            "JAX_MOE_COMM_NVSHMEM=ON"
        ) from error
    _register("nvshmem", module.handlers())
    return module


def _register(transport: str, handlers: dict[str, Any]) -> None:
    for name, stages in handlers.items():
        jax.ffi.register_ffi_target(target_name(transport, name), stages, platform="CUDA")
