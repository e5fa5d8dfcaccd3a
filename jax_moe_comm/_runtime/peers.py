"""Maps the memory of a host's ranks into each other, for `direct` and `stream`."""

import contextlib
import os
import secrets
from typing import Any, NamedTuple

from jax_moe_comm._runtime import handles
from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.topology import Card

# Ranks that share an address space reach each other's pools without mapping them again.
ADDRESS_SPACE = secrets.token_hex(8)


class Member(NamedTuple):
    """One of this process's ranks."""

    endpoint: Any
    device: Any
    card: Card
    team: list[Card]


def connect(bootstrap: Bootstrap, members: list[Member], shares_pools: bool) -> None:
    """Collective."""
    native = library()
    inboxes: list[handles.Inbox] = []

    def listen() -> dict[str, str]:
        inboxes.append(handles.Inbox(cleanup))
        return inboxes[0].address

    def offer() -> None:
        for endpoint, device, card, team in members:
            descriptors = [endpoint.allocate_workspace()]
            cleanup.callback(os.close, descriptors[-1])
            if shares_pools and any(peer["address_space"] != ADDRESS_SPACE for peer in team):
                pool = native.Region(*card["pool"])
                descriptors.append(native.export_allocation(device.local_hardware_id, pool))
                cleanup.callback(os.close, descriptors[-1])
            for process in {peer["process"] for peer in team}:
                handles.send(addresses[process], card["position"], descriptors)

    def memory(peer: Card, workspace: int, pool: int = -1) -> Any:
        region = native.Region(*(peer["pool"] if shares_pools else (0, 0)))
        is_mapped = peer["address_space"] == ADDRESS_SPACE
        return native.PeerMemory(workspace, -1 if is_mapped else pool, region)

    def accept() -> None:
        received = inboxes[0].collect({peer["position"] for own in members for peer in own.team})
        for own in members:
            own.endpoint.connect([memory(peer, *received[peer["position"]]) for peer in own.team])

    with contextlib.ExitStack() as cleanup:
        addresses = bootstrap.run_everywhere(listen)
        bootstrap.run_everywhere(offer)
        bootstrap.run_everywhere(accept)
