"""Starts NVSHMEM among a mesh's processes, and gives their groups symmetric memory."""

import dataclasses
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.peers import Member

_NCCL_NAMES = {
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "NCCL_SOCKET_IFNAME",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY": "NCCL_SOCKET_FAMILY",
    "NVSHMEM_IB_GID_INDEX": "NCCL_IB_GID_INDEX",
    "NVSHMEM_IB_SL": "NCCL_IB_SL",
    "NVSHMEM_IB_TRAFFIC_CLASS": "NCCL_IB_TC",
}
_ADAPTERS = pathlib.Path("/sys/class/infiniband")


@dataclasses.dataclass
class _Workspace:
    address: int
    endpoint: Any  # None once this process has closed it.


@dataclasses.dataclass
class _Session:
    native: Any
    processes: list[int]  # In the order of their PEs.
    workspaces: list[_Workspace]  # In the same order in every process.


_sessions: list[_Session] = []  # At most one: NVSHMEM cannot start again among other processes.


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `environment` before NVSHMEM starts."""
    wanted = {own: environment[nccl] for own, nccl in _NCCL_NAMES.items() if nccl in environment}
    # A list of adapters would override a user's mapping of them.
    has_own_adapters = environment.keys() & {"NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING"}
    if environment.get("NCCL_IB_DISABLE", "0") != "0":
        wanted["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    elif (pattern := environment.get("NCCL_IB_HCA")) and not has_own_adapters:
        if ports := _ports_matching(pattern):
            wanted["NVSHMEM_HCA_LIST"] = ",".join(ports)
        else:
            warnings.warn(
                f"NCCL_IB_HCA={pattern} matches no adapter in {_ADAPTERS}, so NVSHMEM will choose "
                "its own; set NVSHMEM_HCA_LIST to choose for it",
                stacklevel=2,
            )
    if environment.get("NCCL_P2P_DISABLE", "0") != "0":
        wanted["NVSHMEM_DISABLE_P2P"] = "1"
    wanted["NVSHMEM_DISABLE_NCCL"] = "1"  # It serves only collectives, which go unused.
    return {name: value for name, value in wanted.items() if name not in environment}


def _ports_matching(pattern: str) -> list[str]:
    """This host's ports that NCCL would use, by their whole names, which NVSHMEM needs.

    NCCL takes a list of `name` or `name:port`. A leading ^ excludes those, and names are prefixes
    unless an = comes next.
    """
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    entries = [f"{entry}:".split(":")[:2] for entry in pattern.split(",") if entry]

    def is_listed(adapter: str, port: str) -> bool:
        return any(
            (adapter == name if is_exact else adapter.startswith(name)) and number in ("", port)
            for name, number in entries
        )

    ports = sorted((path.parents[1].name, path.name) for path in _ADAPTERS.glob("*/ports/*"))
    return [f"{adapter}:{port}" for adapter, port in ports if is_listed(adapter, port) != excludes]


def connect(bootstrap: Bootstrap, member: Member) -> None:
    """Collective. NVSHMEM's own waits have no deadline, so each follows a round that has one."""
    device, size = member.device.local_hardware_id, member.endpoint.workspace_bytes()
    bootstrap.run_everywhere(lambda: library("nvshmem").Session.require_room(device, size))
    if not any(bootstrap.run_everywhere(lambda: bool(_sessions)).values()):
        _start(bootstrap, device)

    def list_closed() -> list[bool]:
        if not _sessions or _sessions[0].processes != bootstrap.processes:
            raise CommError(
                "every nvshmem group of a process must be on a mesh of the same processes; name "
                "some of that mesh's axes to get a subgroup"
            )
        flush()
        return [workspace.endpoint is None for workspace in _sessions[0].workspaces]

    def allocate() -> None:
        session = _sessions[0]
        for workspace, *closed in list(zip(session.workspaces, *lists, strict=True)):
            if all(closed):
                session.native.release(workspace.address)
                session.workspaces.remove(workspace)
        address = session.native.allocate(size)
        session.workspaces.append(_Workspace(address, member.endpoint))
        pes = [session.processes.index(peer["process"]) for peer in member.team]
        member.endpoint.connect(address, pes)

    lists = bootstrap.run_everywhere(list_closed).values()
    bootstrap.run_everywhere(allocate)


def disconnect(endpoint: Any) -> None:
    """Freeing would wait for all processes, so the next group that they make does it."""
    for session in _sessions:
        for workspace in session.workspaces:
            if workspace.endpoint is endpoint:
                workspace.endpoint = None


def flush() -> None:
    _sessions[0].native.flush()


def _start(bootstrap: Bootstrap, device: int) -> None:
    session_class, processes = library("nvshmem").Session, bootstrap.processes
    pe = processes.index(bootstrap.process)
    os.environ.update(settings(os.environ))

    def join() -> None:
        native = session_class(device, ids[processes[0]], pe, len(processes))
        _sessions.append(_Session(native, processes, []))

    ids = bootstrap.run_everywhere(lambda: session_class.make_id() if pe == 0 else None)
    bootstrap.run_everywhere(join)
