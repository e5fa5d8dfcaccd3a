"""Asks NVML what joins two GPUs. CUDA knows less of that, and nothing of a GPU that is hidden."""

import ctypes
import functools

# Values of nvmlGpuP2PCapsIndex_t.
_READ, _WRITE, _NVLINK, _ATOMICS = 0, 1, 2, 3
# Values of nvmlReturn_t and nvmlGpuP2PStatus_t.
_SUCCESS, _SUPPORTED, _UNKNOWN = 0, 0, 6
_FABRIC_STATE_COMPLETED = 3
# NCCL's name for each nvmlGpuTopologyLevel_t. To NCCL, the host bridges of a NUMA node are one.
_PCI_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "PHB", 50: "SYS"}


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health", ctypes.c_uint),
    )


def link_between(gpu: str, peer: str) -> str | None:
    """For two PCI bus ids: "nvlink", "pcie" or "none", or None if NVML does not know."""

    def status(capability: int) -> int | None:
        return _ask_about_pair("nvmlDeviceGetP2PStatus", gpu, peer, capability)

    access = {status(_READ), status(_WRITE)}
    if access == {_SUPPORTED}:
        return "nvlink" if status(_NVLINK) == status(_ATOMICS) == _SUPPORTED else "pcie"
    return "none" if access - {_SUPPORTED, _UNKNOWN, None} else None


def pci_path(gpu: str, peer: str) -> str | None:
    """For two PCI bus ids: how far apart they are on PCIe, or None if NVML does not know."""
    level = _ask_about_pair("nvmlDeviceGetTopologyCommonAncestor", gpu, peer)
    return None if level is None else _PCI_PATHS.get(level)


def fabric_of(gpu: str) -> str | None:
    """For a PCI bus id: a name shared by all GPUs that NVLink joins it to, on any host."""
    nvml, handle = _library(), ctypes.c_void_p()
    info = _FabricInfo(version=ctypes.sizeof(_FabricInfo) | 2 << 24)
    if (
        nvml is None
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.encode(), ctypes.byref(handle)) != _SUCCESS
        or nvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info)) != _SUCCESS
        or (info.state, info.status) != (_FABRIC_STATE_COMPLETED, _SUCCESS)
        or not any(info.cluster)  # The NVSwitches of a single host have no cluster.
    ):
        return None
    return f"{bytes(info.cluster).hex()}/{info.clique}"


def _ask_about_pair(function: str, gpu: str, peer: str, *arguments: int) -> int | None:
    nvml, handles, answer = _library(), [ctypes.c_void_p(), ctypes.c_void_p()], ctypes.c_int()
    if nvml is None:
        return None
    for bus_id, handle in zip((gpu, peer), handles, strict=True):
        # A container may have been given only its own GPU.
        if nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_id.encode(), ctypes.byref(handle)) != _SUCCESS:
            return None
    result = getattr(nvml, function)(*handles, *arguments, ctypes.byref(answer))
    return answer.value if result == _SUCCESS else None


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return nvml if nvml.nvmlInit_v2() == _SUCCESS else None
