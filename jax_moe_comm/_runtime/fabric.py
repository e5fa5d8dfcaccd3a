"""NVLink domains that span hosts, as in GB200 racks, where memory is shared by fabric handles."""

import os
from typing import Any

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import devices, nvml, peers
from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.native import library


def fabric_of(device: Any) -> str | None:
    """The name of the NVLink fabric whose other hosts can map this device's pool, if any."""
    if os.environ.get("NCCL_MNNVL_ENABLE") == "0":
        return None
    try:
        devices.require_cuda(device)
        if name := nvml.fabric_of(devices.describe(device)[0]):
            # XLA allocates for fabric handles wherever the driver lets this user have them.
            pool = library().Region(*devices.memory_pool(device))
            library().export_allocation(device.local_hardware_id, pool, to_fabric=True)
    except RuntimeError:
        return None
    return name


def connect(bootstrap: Bootstrap, members: list[peers.Member], shares_pools: bool) -> None:
    """Collective. The handles are plain bytes, so they go through the key-value store."""

    def export() -> list[tuple[int, Any, list[Any]]]:
        return [
            (
                member.info["position"],
                member.endpoint.allocate_workspace(for_fabric=True),
                _export_pool(member) if shares_pools else [],
            )
            for member in members
        ]

    def map_peers() -> None:
        for member in members:
            peers.connect_workspaces(member, workspaces, shares_pools)
            for rank, peer in enumerate(member.team):
                for allocation in pools[peer["position"]]:
                    member.endpoint.map_pool(rank, *allocation)

    exported = [rank for ranks in bootstrap.run_everywhere(export).values() for rank in ranks]
    workspaces = {position: workspace for position, workspace, _ in exported}
    pools = {position: pool for position, _, pool in exported}
    bootstrap.run_everywhere(map_peers)
    peers.check_links(bootstrap, members)


def _export_pool(member: peers.Member) -> list[tuple[Any, int, int]]:
    """The handle, offset and size of each allocation that the pool has now."""
    allocations, has_ended = [], False

    def export(offset: int, size: int) -> None:
        if has_ended:
            raise CommError(
                "XLA's pool has grown, which other hosts cannot follow: close the group and make "
                "it again, or start with a larger XLA_PYTHON_CLIENT_MEM_FRACTION"
            )
        region = library().Region(member.info["pool"][0] + offset, size)
        ordinal = member.device.local_hardware_id
        allocations.append(
            (library().export_allocation(ordinal, region, to_fabric=True), offset, size)
        )

    member.endpoint.set_pool_sharer(export)
    member.endpoint.share_pool()
    has_ended = True
    return allocations
