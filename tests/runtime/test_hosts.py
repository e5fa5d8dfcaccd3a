"""What a group makes of drivers, links and containers that we have only as stand-ins."""

import contextlib
import json
import os
import socket
import stat
import struct
import tempfile
import types

import jax
import pytest

import jax_moe_comm as moe
from jax_moe_comm._doctor import diagnosis
from jax_moe_comm._runtime import (
    connection,
    devices,
    fabric,
    handles,
    links,
    nccl,
    nvml,
    peers,
    selection,
)
from jax_moe_comm._runtime.spec import GroupSpec

ONE_PROCESS = types.SimpleNamespace(run_everywhere=lambda step: step())


@pytest.fixture
def listener(tmp_path, monkeypatch):
    directory = tmp_path / ("longer than a socket's path may be " * 4)
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    descriptors_before = len(os.listdir("/proc/self/fd"))
    with contextlib.ExitStack() as cleanup:
        yield handles.Listener(cleanup)
    assert not list(directory.iterdir())
    assert len(os.listdir("/proc/self/fd")) == descriptors_before


ELSEWHERE = {"name": "\0jax_moe_comm_of_another_container", "directory": "/of/another/container"}


@pytest.mark.parametrize("unshared", ELSEWHERE)
def test_handles_pass_between_containers_that_share_a_network_or_a_directory(listener, unshared):
    assert stat.S_IMODE(os.stat(listener.address["directory"]).st_mode) == 0o700
    address = listener.address | {unshared: ELSEWHERE[unshared]}
    with handles.connect(address) as sender, open(__file__) as file:
        handles.send(sender, {"position": 3}, [file.fileno()])
        (receiver,) = listener.accept()
        message, (descriptor,) = handles.receive(receiver)
        assert (message, os.path.sameopenfile(descriptor, file.fileno())) == ({"position": 3}, True)
    with pytest.raises(ConnectionError):
        handles.receive(receiver)
    receiver.close()
    os.close(descriptor)


def test_containers_that_share_neither_are_told_so(listener):
    with pytest.raises(moe.CommError, match="their network namespace or TMPDIR"):
        handles.connect(listener.address | ELSEWHERE)


def test_handles_go_only_to_the_same_user_and_come_only_with_the_secret(listener, monkeypatch):
    with (
        handles.connect(listener.address | {"secret": "0"}),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent,
    ):
        silent.connect(listener.address["name"])
        assert listener.accept() == []
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with pytest.raises(moe.CommError, match="the same user"):
        handles.connect(listener.address)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (None, None),
        ("store", "GPU 2 failed a test of stores to GPU 0"),
        ("load", "GPU 2 failed a test of loads from GPU 0"),
    ],
)
def test_links_are_tried_with_data(lost, message):
    written, team = set(), [{"gpu": str(rank)} for rank in range(3)]

    def member(rank):
        def write(owner):
            if (lost, rank, owner) != ("store", 2, 0):
                written.add((owner, rank))

        def read(owner, writer):
            return (owner, writer) in written and (lost, rank, owner) != ("load", 2, 0)

        endpoint = types.SimpleNamespace(write_test_pattern=write, has_test_pattern=read)
        return peers.Member(endpoint, None, team[rank], team)

    with pytest.raises(moe.CommError, match=message) if lost else contextlib.nullcontext():
        peers.check_links(ONE_PROCESS, [member(rank) for rank in range(3)])
    assert len(written) == 9 - (lost == "store")


def pretend_nvml(monkeypatch, read=0, write=0, nvlink=5, atomics=0, ancestor=20, lacks=None):
    """The numbers are those of nvml.h, where 0 is support. It `lacks` a GPU, or "itself"."""

    def answer_with(value, answer):
        answer._obj.value = value or 0
        return 3 * (value is None)

    library = types.SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId_v2=lambda bus_id, _: 6 * (bus_id.decode() == lacks),
        nvmlDeviceGetP2PStatus=lambda gpu, peer, capability, answer: answer_with(
            [read, write, nvlink, atomics][capability], answer
        ),
        nvmlDeviceGetTopologyCommonAncestor=lambda gpu, peer, answer: answer_with(ancestor, answer),
        nvmlDeviceGetGpuFabricInfoV=lambda gpu, info: 3,
    )
    monkeypatch.setattr(nvml, "_library", lambda: None if lacks == "itself" else library)


@pytest.mark.parametrize(
    ("by_cuda", "by_nvml", "link", "path"),
    [
        ("nvlink", {"nvlink": 0, "ancestor": 50}, "nvlink", "NVL"),
        ("nvlink", {}, "pcie", "PXB"),  # Atomics over PCIe.
        ("nvlink", {"nvlink": None}, "pcie", "PXB"),
        ("nvlink", {"nvlink": 0, "lacks": "itself"}, "pcie", None),
        ("nvlink", {"nvlink": 0, "lacks": "b"}, "pcie", None),
        ("pcie", {"nvlink": 0}, "pcie", "PXB"),
        ("pcie", {"ancestor": 0}, "pcie", "PIX"),
        ("pcie", {"ancestor": 10}, "pcie", "PIX"),
        ("pcie", {"ancestor": 30}, "pcie", "PHB"),
        ("pcie", {"ancestor": 40}, "pcie", "PHB"),
        ("pcie", {"ancestor": 50}, "pcie", "SYS"),
        ("pcie", {"ancestor": 25}, "pcie", None),
        ("pcie", {"ancestor": None}, "pcie", None),
        ("pcie", {"read": 4}, "pcie", "DIS"),
        ("none", {"nvlink": 0}, "none", "PXB"),
        # CUDA_VISIBLE_DEVICES hides the peer.
        (None, {"nvlink": 0}, "nvlink", "NVL"),
        (None, {"nvlink": 0, "atomics": 5}, "pcie", "PXB"),
        (None, {}, "pcie", "PXB"),
        (None, {"write": 1}, "none", "DIS"),
        (None, {"read": 6, "write": 6}, None, None),
        (None, {"nvlink": 0, "lacks": "b"}, None, None),
    ],
)
def test_cuda_and_nvml_together_tell_a_link(monkeypatch, by_cuda, by_nvml, link, path):
    pretend_nvml(monkeypatch, **by_nvml)
    kinds, paths = links.survey("a", {"b": by_cuda} if by_cuda else {}, ["a", "b"])
    assert (kinds["a"], paths["a"], kinds.get("b"), paths.get("b")) == ("self", "LOC", link, path)


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Rank r is on GPU `gpus[r]`, with peer atomics. Groups get as far as their endpoints."""

    def obtain_endpoint(**options):
        raise moe.CommError(f"it came to an endpoint with fenced={options['fenced']}")

    def pretend(gpus):
        by_cuda = dict.fromkeys(gpus, "nvlink")
        monkeypatch.setattr(devices, "describe", lambda device: (gpus[device.id], 8, by_cuda))
        return jax.sharding.Mesh(jax.devices()[: len(gpus)], ("ep",))

    library = types.SimpleNamespace(obtain_endpoint=obtain_endpoint, prepare_kernels=lambda _: True)
    monkeypatch.setattr(connection, "library", lambda _: library)
    monkeypatch.setattr(devices, "require_cuda", lambda _: None)
    monkeypatch.setattr(devices, "memory_pool", lambda _: (64, 32))
    monkeypatch.setattr(nccl, "_settings", dict)
    return pretend


@pytest.mark.parametrize(
    ("gpus", "by_nvml", "transport", "outcome"),
    [
        ("abc", {"nvlink": 0}, "auto", "fenced=False"),
        ("abc", {}, "auto", "fenced=True"),
        ("abc", {"ancestor": 30}, "auto", "GPUs a and b crosses a CPU's host bridge"),
        ("abc", {"ancestor": 30}, "direct", "fenced=True"),
        ("abc", {"lacks": "itself"}, "auto", "NVML cannot say what joins GPUs a and b"),
        ("abc", {"lacks": "itself"}, "stream", "fenced=True"),
        ("aaa", {"lacks": "itself"}, "auto", "fenced=False"),
    ],
)
def test_a_connection_asks_nvml(monkeypatch, pretend_gpus, gpus, by_nvml, transport, outcome):
    pretend_nvml(monkeypatch, **by_nvml)
    spec = GroupSpec(pretend_gpus(gpus), ("ep",), transport, None, 10.0)
    with pytest.raises(moe.CommError, match=outcome):
        connection.Connection(spec).open()


@pytest.mark.parametrize("domain_size", [None, 4])
def test_the_doctor_says_why_auto_declines(monkeypatch, capsys, pretend_gpus, domain_size):
    def join_flat(spec):
        """Only "auto" looks at the links. The named transports seem to work."""
        if spec.transport != "auto":
            return selection._portable(spec), None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(selection, "_has_gpus", lambda _: True)
            return real_join_flat(spec)

    pretend_nvml(monkeypatch, ancestor=50)
    pretend_gpus("abcdefgh")
    real_join_flat = selection._join_flat
    monkeypatch.setattr(selection, "_join_flat", join_flat)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(diagnosis, "_exchange", lambda *_: 1.0)
    assert diagnosis.examine(domain_size)
    report = capsys.readouterr().out
    assert "a, 8 SMs; links: pcie (SYS) to b, pcie (SYS) to c" in report
    assert "because the path between GPUs a and b crosses a CPU's host bridge" in report


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({}, "07" * 16 + "/5"),
        ({"state": 2}, None),
        ({"status": 999}, None),
        ({"cluster": bytes(16)}, None),
        ({"result": 3}, None),
        ({"has_imex_channel": False}, None),
        ({"NCCL_MNNVL_ENABLE": "0"}, None),
    ],
)
def test_a_gpu_is_in_a_fabric_if_it_has_joined_one_and_can_export_to_it(monkeypatch, change, name):
    facts = {"cluster": b"\7" * 16, "status": 0, "state": 3, "result": 0} | change

    def fabric_info(gpu, info):
        """Writes the bytes of nvmlGpuFabricInfo_v2_t, as nvml.h lays them out."""
        assert struct.unpack_from("I", info._obj) == (0x02000024,)
        struct.pack_into(
            "16siIB", info._obj, 4, facts["cluster"], facts["status"], 5, facts["state"]
        )
        return facts["result"]

    def export_allocation(device, region, to_fabric):
        if to_fabric and not facts.get("has_imex_channel", True):
            raise RuntimeError("exporting a memory handle failed: invalid argument")

    library = types.SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId_v2=lambda *_: 0,
        nvmlDeviceGetGpuFabricInfoV=fabric_info,
        Region=lambda *region: region,
        export_allocation=export_allocation,
    )
    monkeypatch.setenv("NCCL_MNNVL_ENABLE", facts.get("NCCL_MNNVL_ENABLE", "1"))
    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(fabric, "library", lambda: library)
    monkeypatch.setattr(devices, "require_cuda", lambda _: None)
    monkeypatch.setattr(devices, "describe", lambda _: ("a", 1, {}))
    monkeypatch.setattr(devices, "memory_pool", lambda _: (64, 32))
    assert fabric.fabric_of(jax.devices()[0]) == name


def test_ranks_of_a_fabric_map_each_others_memory(monkeypatch):
    class Endpoint:
        def __init__(self, rank):
            self.rank, self.pools = rank, []

        def allocate_workspace(self, for_fabric):
            return [self.rank, for_fabric]

        def set_pool_sharer(self, sharer):
            self.sharer = sharer

        def share_pool(self):
            self.sharer(0, 8)
            self.sharer(8, 4)

        def connect(self, memories):
            self.memories = memories

        def map_pool(self, *allocation):
            self.pools.append(allocation)

    library = types.SimpleNamespace(
        Region=lambda *region: region,
        PeerMemory=lambda *memory: memory,
        export_allocation=lambda _, region, to_fabric: [*region, to_fabric],
    )
    for module in (fabric, peers):
        monkeypatch.setattr(module, "library", lambda: library)
    tested = []
    monkeypatch.setattr(peers, "check_links", lambda _, members: tested.extend(members))
    team = [{"position": 4 + r, "pool": (100 * r, 16), "address_space": "far"} for r in range(2)]
    members = [peers.Member(Endpoint(r), jax.devices()[r], team[r], team) for r in range(2)]
    store = types.SimpleNamespace(run_everywhere=lambda step: {0: json.loads(json.dumps(step()))})
    fabric.connect(store, members, shares_pools=True)
    endpoint = members[0].endpoint
    assert endpoint.memories == [([0, True], (0, 16), False), ([1, True], (100, 16), False)]
    assert endpoint.pools[2:] == [(1, [100, 8, True], 0, 8), (1, [108, 4, True], 8, 4)]
    assert tested == members
    with pytest.raises(moe.CommError, match="pool has grown"):
        endpoint.sharer(12, 4)


@pytest.mark.parametrize(
    ("built", "driver", "needed"),
    [(13000, 12080, "13.0"), (12090, 12040, "12.8"), (13020, 13000, None), (12090, 13000, None)],
)
def test_a_driver_that_is_too_old(monkeypatch, capsys, built, driver, needed):
    library = types.SimpleNamespace(CUDA_VERSION=built, describe_device=lambda _: ("a", 1, {}))
    monkeypatch.setattr(devices, "library", lambda: library)
    monkeypatch.setattr(devices, "driver_version", lambda: driver)
    if needed is None:
        assert devices.describe(jax.devices()[0]) == ("a", 1, {})
        return
    monkeypatch.setattr(devices, "require_cuda", lambda _: None)
    monkeypatch.setattr(diagnosis, "_exchange", lambda *_: 1.0)
    diagnosis.examine()
    report = capsys.readouterr().out
    assert "direct: cannot work here: the NVIDIA driver is too old" in report
    assert f"need CUDA {needed}" in report
    assert moe.available_transports() == ("xla",)


def test_the_doctor_explains_a_backend_that_does_not_start(monkeypatch, capsys):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(jax, "devices", fail)
    assert not diagnosis.examine()
    assert "Not well: JAX cannot start its backend" in capsys.readouterr().out


def test_the_doctor_notices_a_gpu_that_jax_does_not_use(monkeypatch, capsys):
    monkeypatch.setattr(devices, "driver_version", lambda: 12040)
    monkeypatch.setattr(diagnosis, "_exchange", lambda *_: 1.0)
    monkeypatch.setattr(diagnosis, "_chosen_platforms", lambda: None)
    assert not diagnosis.examine()
    assert "there is an NVIDIA driver, but JAX uses no GPU" in capsys.readouterr().out
