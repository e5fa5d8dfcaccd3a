"""Maps the memory of a host's ranks into each other, for `direct` and `stream`."""

import contextlib
import functools
import os
import secrets
import selectors
import socket
import threading
from typing import Any, NamedTuple

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import handles
from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.topology import RankInfo

# Ranks that share an address space reach each other's pools without mapping them again.
ADDRESS_SPACE = secrets.token_hex(8)


class Member(NamedTuple):
    """One of this process's ranks."""

    endpoint: Any
    device: Any
    info: RankInfo
    team: list[RankInfo]


class PeerMappings:
    """Handles go straight to this process's ranks, and to those of others through sockets.

    The sockets stay open, because XLA's pool may grow.
    """

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._outgoing: dict[int, socket.socket] = {}  # By process.
        self._incoming: list[socket.socket] = []
        self._workspaces: dict[int, int] = {}  # Descriptors, by position.
        self._sending = threading.Lock()
        self._mapping = threading.Lock()  # Never held while waiting for another process.
        self._error: str | None = None
        self._server = threading.Thread(target=self._serve, name="jax_moe_comm peers", daemon=True)

    def connect(self, bootstrap: Bootstrap, shares_pools: bool) -> None:
        """Collective."""
        self._open_sockets(bootstrap)
        bootstrap.run_everywhere(self._send_workspaces)
        bootstrap.run_everywhere(lambda: self._map_workspaces(shares_pools))
        if shares_pools:
            bootstrap.run_everywhere(self._share_pools)
        check_links(bootstrap, self._members)

    def close(self) -> None:
        for member in self._members:
            member.endpoint.set_pool_sharer(None)
        with self._mapping:  # One of XLA's threads may still be sharing its pool.
            self._members = []
        for connection in self._incoming:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._server.is_alive():
            self._server.join()
        for connection in [*self._incoming, *self._outgoing.values()]:
            connection.close()
        self._close_workspace_descriptors()

    def _open_sockets(self, bootstrap: Bootstrap) -> None:
        others = {peer["process"] for member in self._members for peer in member.team}
        others.discard(bootstrap.process)
        listeners: list[handles.Listener] = []

        def listen() -> handles.Address | None:
            if not others:
                return None
            listeners.append(handles.Listener(cleanup))
            return listeners[0].address

        def call() -> None:
            for process in others:
                self._outgoing[process] = handles.connect(addresses[process])

        def answer() -> None:
            if others:
                self._incoming = listeners[0].accept()
                self._server.start()

        # A process whose teams are all its own still takes part, as others of the mesh may differ.
        with contextlib.ExitStack() as cleanup:
            addresses = bootstrap.run_everywhere(listen)
            bootstrap.run_everywhere(call)
            bootstrap.run_everywhere(answer)

    def _send_workspaces(self) -> None:
        for member in self._members:
            self._send(member, member.endpoint.allocate_workspace(), {"kind": "workspace"})

    def _map_workspaces(self, shares_pools: bool) -> None:
        for member in self._members:
            connect_workspaces(member, self._workspaces, shares_pools)
        self._close_workspace_descriptors()

    def _share_pools(self) -> None:
        for member in self._members:
            member.endpoint.set_pool_sharer(functools.partial(self._send_allocation, member))
            member.endpoint.share_pool()

    def _send_allocation(self, member: Member, offset: int, size: int) -> None:
        """Once the pool has grown, XLA's thread calls it before the group's next execution."""
        region = library().Region(member.info["pool"][0] + offset, size)
        descriptor = library().export_allocation(member.device.local_hardware_id, region)
        self._send(member, descriptor, {"kind": "pool", "offset": offset, "size": size})

    def _send(self, member: Member, descriptor: int, message: dict[str, Any]) -> None:
        """Closes the descriptor, once each process of the member's team has dealt with it."""
        message |= {"position": member.info["position"]}
        with self._sending, contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            for process in {peer["process"] for peer in member.team}:
                if self._error:  # Nothing more is sent, as a late reply could pass for the next.
                    break
                if process == member.info["process"]:
                    error = self._accept(descriptor, **message)
                else:
                    error = self._request(process, message, descriptor)
                self._error = error and f"process {process} could not map a peer's memory: {error}"
        if self._error:
            raise CommError(self._error)

    def _request(self, process: int, message: dict[str, Any], descriptor: int) -> str | None:
        try:
            handles.send(self._outgoing[process], message, [descriptor])
            return handles.receive(self._outgoing[process])[0]
        except ConnectionError:  # A process that has gone needs no mapping. The next call says so.
            return None
        except OSError as error:
            return str(error)

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            for connection in self._incoming:
                selector.register(connection, selectors.EVENT_READ, connection)
            while selector.get_map():
                for key, _ in selector.select():
                    try:
                        handles.send(key.data, self._reply_to(*handles.receive(key.data)))
                    except OSError:
                        selector.unregister(key.data)

    def _reply_to(self, message: dict[str, Any], descriptors: list[int]) -> str | None:
        if not descriptors:
            return "it has too many open files to receive a handle"
        (descriptor,) = descriptors
        try:
            return self._accept(descriptor, **message)
        finally:
            os.close(descriptor)

    def _accept(self, descriptor: int, kind: str, position: int, **part: int) -> str | None:
        """Returns what went wrong, if anything did. The caller closes the descriptor."""
        try:
            if kind == "workspace":
                self._workspaces[position] = os.dup(descriptor)
            else:
                self._map_allocation(descriptor, position, **part)
        except (RuntimeError, OSError) as error:
            return str(error)
        return None

    def _map_allocation(self, descriptor: int, position: int, offset: int, size: int) -> None:
        with self._mapping:
            for member in self._members:
                for rank, peer in enumerate(member.team):
                    if peer["position"] == position:
                        member.endpoint.map_pool(rank, descriptor, offset, size)

    def _close_workspace_descriptors(self) -> None:
        while self._workspaces:
            os.close(self._workspaces.popitem()[1])


def connect_workspaces(member: Member, workspaces: dict[int, Any], shares_pools: bool) -> None:
    """`workspaces` has the handle of each, by position."""
    native = library()

    def memory(peer: RankInfo) -> Any:
        pool = native.Region(*(peer["pool"] if shares_pools else (0, 0)))
        is_here = peer["address_space"] == ADDRESS_SPACE
        return native.PeerMemory(workspaces[peer["position"]], pool, is_here)

    member.endpoint.connect([memory(peer) for peer in member.team])


def check_links(bootstrap: Bootstrap, members: list[Member]) -> None:
    """Collective. Raises unless each rank's stores reach its peers, and its loads come back."""
    pairs = [
        (member, member.endpoint, member.team.index(member.info), other)
        for member in members
        for other in range(len(member.team))
    ]

    def require(is_intact: bool, source: RankInfo, access: str, target: RankInfo) -> None:
        if not is_intact:
            raise CommError(
                f"peer access is broken on this host: GPU {source['gpu']} failed a test of "
                f"{access} GPU {target['gpu']}. An IOMMU or PCIe ACS is the usual cause"
            )

    def write() -> None:
        for _, endpoint, _, other in pairs:
            endpoint.write_test_pattern(other)

    def check_stores() -> None:
        for member, endpoint, rank, other in pairs:
            has_arrived = endpoint.has_test_pattern(rank, other)
            require(has_arrived, member.team[other], "stores to", member.info)

    def check_loads() -> None:
        for member, endpoint, rank, other in pairs:
            has_come_back = endpoint.has_test_pattern(other, rank)
            require(has_come_back, member.info, "loads from", member.team[other])

    for step in (write, check_stores, check_loads):
        bootstrap.run_everywhere(step)
