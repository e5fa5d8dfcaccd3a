"""How ranks hand each other their memory. The endpoints are stand-ins, and the memory is files."""

import contextlib
import os
import threading
import types

import jax
import pytest

import jax_moe_comm as moe
from jax_moe_comm._runtime import handles, peers
from jax_moe_comm._runtime.bootstrap import Bootstrap

POOL_BYTES = 100


def export(name):
    descriptor = os.memfd_create("memory")
    os.write(descriptor, name.encode())
    return descriptor


def name_of(descriptor):
    return os.pread(descriptor, 100, 0).decode()


def open_descriptors():
    """Of memory and of sockets, but for the sockets of jax.distributed, which come and go."""
    with open("/proc/net/unix") as sockets:
        ours = [f"socket:[{row.split()[6]}]" for row in sockets if row.split()[4] == "0005"]
    targets = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return sum("memfd:memory" in target for target in targets), sum(t in ours for t in targets)


class Endpoint:
    def __init__(self, position):
        self.position, self.pools, self.has_room = position, [], True

    def allocate_workspace(self):
        return export(f"workspace {self.position}")

    def connect(self, descriptors):
        self.workspaces = [*map(name_of, descriptors)]

    def set_pool_sharer(self, sharer):
        self.sharer = sharer

    def share_pool(self):
        self.sharer(0, 8)

    def map_pool(self, rank, descriptor, offset, size):
        if not self.has_room:
            raise RuntimeError("out of addresses")
        self.pools.append((rank, name_of(descriptor), offset, size))


@contextlib.contextmanager
def connected(devices, teams):
    library = types.SimpleNamespace(
        Region=lambda address, size: address,
        PeerMemory=lambda descriptor, *_: descriptor,
        export_allocation=lambda _, address: export(f"pool at {address}"),
    )
    infos = [
        {"position": p, "process": d.process_index, "pool": (p * POOL_BYTES, POOL_BYTES)}
        | {"address_space": "any"}
        for p, d in enumerate(devices)
    ]
    members = [
        peers.Member(Endpoint(p), devices[p], infos[p], [infos[peer] for peer in team])
        for team in teams
        for p in team
        if devices[p].process_index == jax.process_index()
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(peers.PeerMappings(members)) as mappings,
    ):
        patch.setattr(peers, "library", lambda: library)
        patch.setattr(peers, "check_links", lambda *_: None)
        mappings.connect(Bootstrap(devices, 6, 10), shares_pools=True)
        yield mappings, [member.endpoint for member in members]


# On the hosts rig, even positions are in one process and odd ones in the other.
@pytest.mark.rigs("cpu-xla", "hosts-xla")
@pytest.mark.parametrize("teams", [[[0, 1, 2, 3]], [[0, 2], [1, 3]], [[3, 0], [2, 1]]], ids=str)
def test_each_rank_maps_its_team_and_only_other_processes_take_a_socket(rig, teams):
    def job(world):
        with connected(world.devices, teams) as (_, endpoints):
            for endpoint in endpoints:  # The pool grows, which XLA's threads find.
                endpoint.thread = threading.Thread(target=endpoint.sharer, args=(8, 4))
                endpoint.thread.start()
            for endpoint in endpoints:
                endpoint.thread.join(10)
            Bootstrap(world.devices, 6, 10).run_everywhere(lambda: None)
            servers = sum(thread.name == "jax_moe_comm peers" for thread in threading.enumerate())
            held = *open_descriptors(), servers
            Bootstrap(world.devices, 6, 10).run_everywhere(lambda: None)
        mapped = {e.position: (e.workspaces, sorted(e.pools)) for e in endpoints}
        return mapped, held, open_descriptors()

    spans_processes = rig.kind == "hosts" and teams != [[0, 2], [1, 3]]
    everywhere = {}
    for mapped, held, left in rig.run_each(job, 4):
        everywhere |= mapped
        assert held == ((0, 2, 1) if spans_processes else (0, 0, 0))
        assert left == (0, 0)
    for team in teams:
        pools = [
            (rank, f"pool at {peer * POOL_BYTES + offset}", offset, size)
            for rank, peer in enumerate(team)
            for offset, size in [(0, 8), (8, 4)]
        ]
        for position in team:
            assert everywhere[position] == ([f"workspace {peer}" for peer in team], pools)


def test_one_process_needs_nowhere_to_listen(monkeypatch):
    monkeypatch.delattr(handles, "Listener")
    with connected(jax.devices()[:2], [[0, 1]]) as (_, endpoints):
        assert endpoints[0].workspaces == ["workspace 0", "workspace 1"]


def test_new_memory_that_a_rank_of_the_same_process_cannot_map():
    with connected(jax.devices()[:2], [[0, 1]]) as (_, endpoints):
        for has_room in (False, True):  # Executions go on raising.
            endpoints[1].has_room = has_room
            with pytest.raises(moe.CommError, match=r"process 0 could not map .*out of addresses"):
                endpoints[0].sharer(8, 4)
        assert open_descriptors()[0] == 0


def test_nothing_is_mapped_into_a_closed_group():
    with connected(jax.devices()[:2], [[0, 1]]) as (mappings, endpoints):
        late_sharer = endpoints[0].sharer
        mappings.close()
        late_sharer(8, 4)
    assert [len(endpoint.pools) for endpoint in endpoints] == [2, 2]
    assert open_descriptors()[0] == 0
