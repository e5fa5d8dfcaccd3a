"""Where NCCL would use peer access, by its defaults and by the user's settings."""

import os
import pathlib
import re
from typing import TypedDict

# NCCL's types of path between two GPUs, from the nearest to the farthest.
_PATHS = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_NUMBERED_PATHS = ("LOC", "PIX", "PXB", "PHB", "SYS")
# NCCL's type for no path at all. Here it means that NVML finds no peer access.
DISCONNECTED = "DIS"

_SYSTEM_FILE = pathlib.Path("/etc/nccl.conf")
_CPU_FILE = pathlib.Path("/proc/cpuinfo")


class PeerPolicy(TypedDict):
    level: str | None  # The farthest path that the user allows.
    setting: str | None  # How they said so.
    has_amd_cpu: bool


def peer_policy() -> PeerPolicy:
    settings = _settings()
    level = setting = None
    if settings.get("NCCL_P2P_DISABLE", "0") != "0":
        level, setting = "LOC", "NCCL_P2P_DISABLE"
    elif level := _level_named(text := settings.get("NCCL_P2P_LEVEL", "")):
        setting = f"NCCL_P2P_LEVEL={text}"
    return PeerPolicy(level=level, setting=setting, has_amd_cpu="AuthenticAMD" in _read(_CPU_FILE))


def objection(policy: PeerPolicy, path: str | None, gpus_on_host: int, pair: str) -> str | None:
    """Why NCCL would not use peer access between `pair`, if so. An unknown path is None."""
    if policy["level"] == "LOC":
        return f"{policy['setting']} is set, and the kernels need peer access"
    if path == DISCONNECTED:
        return f"NVML finds no peer access between {pair}"
    if path is None:
        if policy["level"] == "SYS":
            return None
        return (
            f"NVML cannot say what joins {pair}, so it may be a CPU's host bridge, across which "
            "NCCL declines peer access. Set NCCL_P2P_LEVEL=SYS to allow any path"
        )
    default = "SYS" if policy["has_amd_cpu"] and gpus_on_host <= 2 else "PXB"
    if _PATHS.index(path) <= _PATHS.index(policy["level"] or default):
        return None
    if policy["level"]:
        return f"{policy['setting']} rules out peer access between {pair}, whose path is {path}"
    return (
        f"the path between {pair} crosses a CPU's host bridge, where NCCL declines peer access "
        f"too. Set NCCL_P2P_LEVEL={path} to allow it"
    )


def _level_named(text: str) -> str | None:
    """NCCL ignores what is neither a name, in capitals, nor a number."""
    if number := re.match("[0-9]+", text):
        return _NUMBERED_PATHS[min(int(number[0]), len(_NUMBERED_PATHS) - 1)]
    return text if text in _PATHS else None


def _settings() -> dict[str, str]:
    """The environment, and what NCCL adds to it from its files. The first mention counts."""
    settings = dict(os.environ)
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in (pathlib.Path(own_file), _SYSTEM_FILE):
        for name, value in re.findall(r"^(NCCL_\w+)=(.*)", _read(file), re.MULTILINE):
            settings.setdefault(name, value)
    return settings


def _read(file: pathlib.Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
