"""Which transports a group takes, from what its ranks say about themselves."""

import pytest

import jax_moe_comm as moe
from jax_moe_comm._runtime import nccl, nvshmem, topology


def policy(level=None, setting=None, has_amd_cpu=False):
    return nccl.PeerPolicy(level=level, setting=setting, has_amd_cpu=has_amd_cpu)


DISABLED, ANY_PATH = policy("LOC", "NCCL_P2P_DISABLE"), policy("SYS", "NCCL_P2P_LEVEL=SYS")


def host(name="a", gpus=2, processes=1, link="nvlink", path="NVL", sees_peers=True, **more):
    return [
        {
            "host": name,
            "fabric": None,
            "address_space": f"{name}{gpu * processes // gpus}",
            "gpu": str(gpu),
            "sms": 132,
            "links": {str(peer): link for peer in range(gpus * sees_peers)} | {str(gpu): "self"},
            "paths": {str(peer): path for peer in range(gpus * sees_peers)} | {str(gpu): "LOC"},
            "pool_obstacle": None,
            "peer_policy": policy(),
        }
        | more
        for gpu in range(gpus)
    ]


TOPOLOGIES = {
    # name: teams, and for "auto", "direct" and "nvshmem" the transports or the obstacle
    "one process": ([host(gpus=8)], ("direct",), ("direct",), "one process per GPU"),
    "a process per GPU": ([host(gpus=8, processes=8)], ("direct",), ("direct",), ("nvshmem",)),
    "two GPUs a process": (
        [host(gpus=8, processes=4)],
        ("direct",),
        ("direct",),
        "a process has 2",
    ),
    "unknown peers": (
        [host(processes=2, sees_peers=False)],
        "NVML cannot say what joins GPUs . and .*NCCL_P2P_LEVEL=SYS",
        ("direct",),
        ("nvshmem",),
    ),
    "unknown peers, any path allowed": (
        [host(processes=2, sees_peers=False, peer_policy=ANY_PATH)],
        ("direct",),
        ("direct",),
        ("nvshmem",),
    ),
    "ranks on one GPU": ([host(gpus=1) * 4], ("direct",), ("direct",), "one process per GPU"),
    "PCIe switches": ([host(link="pcie", path="PXB")], ("direct",), ("direct",), "one process"),
    "a host bridge": (
        [host(link="pcie", path="PHB")],
        "GPUs . and . crosses a CPU's host bridge.*NCCL_P2P_LEVEL=PHB",
        ("direct",),
        "one process per GPU",
    ),
    "a host bridge, and no pool": (
        [host(link="pcie", path="PHB", pool_obstacle="no pool")],
        "host bridge",
        "no pool",
        "one process per GPU",
    ),
    "a host bridge between teams only": (
        [host(gpus=4, paths=dict.fromkeys("01", "PIX") | dict.fromkeys("23", "SYS"))[:2]],
        ("direct",),
        ("direct",),
        "one process per GPU",
    ),
    "two GPUs on AMD": (
        [host(link="pcie", path="SYS", peer_policy=policy(has_amd_cpu=True)) * 2],
        ("direct",),
        ("direct",),
        "one process per GPU",
    ),
    "three GPUs on AMD": (
        [host(gpus=3, link="pcie", path="SYS", peer_policy=policy(has_amd_cpu=True))],
        "host bridge",
        ("direct",),
        "one process per GPU",
    ),
    "peer access that NVML denies": (
        [host(link="pcie", path="DIS", peer_policy=ANY_PATH)],
        "NVML finds no peer access",
        ("direct",),
        "one process per GPU",
    ),
    "a level in one process only": (
        [host(path="PIX")[:1] + host(path="PIX", peer_policy=policy("NVL", "the level"))[1:]],
        "the level rules out peer access between GPUs 1 and 0, whose path is PIX",
        ("direct",),
        "one process per GPU",
    ),
    "no peer access": (
        [host(processes=2, link="none")],
        "peer access",
        "peer access",
        ("nvshmem",),
    ),
    "no pool": ([host(pool_obstacle="no pool")], ("stream",), "no pool", "one process per GPU"),
    "NCCL_P2P_DISABLE": (
        [host(processes=2, peer_policy=DISABLED)],
        "NCCL_P2P_DISABLE",
        ("direct",),
        ("nvshmem",),
    ),
    "NCCL_P2P_DISABLE, no peer": (
        [host(gpus=1, peer_policy=DISABLED)],
        ("direct",),
        ("direct",),
        ("nvshmem",),
    ),
    "72 GPUs": ([host(gpus=72, processes=72)], ("direct",), ("direct",), ("nvshmem",)),
    "a team on each host": (
        [host("a"), host("b")],
        ("direct",),
        ("direct",),
        "one process per GPU",
    ),
    "a team across hosts": (
        [host("a", processes=2) + host("b", processes=2)],
        "several hosts",
        "several hosts",
        ("nvshmem",),
    ),
    "a fabric across hosts": (
        [host("a", fabric="rack") + host("b", fabric="rack")],
        ("direct",),
        ("direct",),
        "one process per GPU",
    ),
    "two fabrics": (
        [host("a", fabric="rack") + host("b", fabric="another")],
        "several hosts",
        "several hosts",
        "one process per GPU",
    ),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_transports_follow_the_topology(name):
    teams, *outcomes = TOPOLOGIES[name]
    for asked, outcome in zip(["auto", "direct", "nvshmem"], outcomes, strict=True):
        for order in (1, -1):  # Whichever rank comes first.
            ordered = [team[::order] for team in teams[::order]]
            if isinstance(outcome, tuple):
                assert topology.transports_among(asked, ordered) == outcome
            else:
                with pytest.raises(moe.CommError, match=outcome):
                    topology.transports_among(asked, ordered)


@pytest.fixture
def nccl_files(tmp_path, monkeypatch):
    for name in ("NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE", "NCCL_CONF_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(nccl, "_SYSTEM_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(nccl, "_CPU_FILE", tmp_path / "cpuinfo")
    return tmp_path


@pytest.mark.parametrize(
    ("levels", "allowed"),
    [
        (["LOC", "0"], ""),
        (["NVL", "NVB"], "NVL"),
        (["PIX", "1"], "NVL PIX"),
        (["PXB", "2", "PXN", "", "sys", "-1"], "NVL PIX PXB"),  # NCCL ignores the last three.
        (["PHB", "3"], "NVL PIX PXB PHB"),
        (["SYS", "4", "5", "17"], "NVL PIX PXB PHB SYS"),
    ],
)
def test_auto_honours_the_level_of_nccl(nccl_files, monkeypatch, levels, allowed):
    def is_taken(path):
        teams = [host(path=path, peer_policy=nccl.peer_policy())]
        assert topology.transports_among("stream", teams) == ("stream",)
        try:
            return topology.transports_among("auto", teams) == ("direct",)
        except moe.CommError as error:
            assert "NCCL_P2P_LEVEL=" in str(error)
            return False

    for level in levels:
        monkeypatch.setenv("NCCL_P2P_LEVEL", level)
        assert [*filter(is_taken, ["NVL", "PIX", "PXB", "PHB", "SYS"])] == allowed.split(), level


def test_settings_take_precedence_as_in_nccl(nccl_files, monkeypatch):
    assert nccl.peer_policy() == policy()
    (nccl_files / "cpuinfo").write_text("processor\t: 0\nvendor_id\t: AuthenticAMD\n")
    assert nccl.peer_policy() == policy(has_amd_cpu=True)
    for file, level in {"nccl.conf": "NVL", ".nccl.conf": "PIX", "named": "PHB"}.items():
        (nccl_files / file).write_text(f"#NCCL_P2P_DISABLE=1\nNCCL_P2P_LEVEL={level}\n")
        if file == "named":
            monkeypatch.setenv("NCCL_CONF_FILE", str(nccl_files / file))
        assert nccl.peer_policy()["level"] == level
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")
    for disable, level in {"0": "SYS", "1": "LOC"}.items():
        monkeypatch.setenv("NCCL_P2P_DISABLE", disable)
        assert nccl.peer_policy()["level"] == level


def test_lines_stay_whole_only_on_known_links():
    assert topology.keeps_lines_whole([host(), host(gpus=1) * 8])
    assert topology.keeps_lines_whole([host("a", 1, fabric="rack") + host("b", fabric="rack")])
    assert not topology.keeps_lines_whole([host("a") + host("b")])
    assert not topology.keeps_lines_whole([host(), host(link="pcie")])
    assert not topology.keeps_lines_whole([host(sees_peers=False)])


def test_only_ranks_of_one_process_wait_for_each_other_on_the_host():
    assert topology.shares_a_process(list(zip(host("a"), host("b"), strict=True)))
    assert topology.shares_a_process([host(gpus=4, processes=2)])
    assert not topology.shares_a_process([host(gpus=4, processes=4)])
    assert not topology.shares_a_process([[info] for info in host()])


def test_only_ranks_that_run_side_by_side_divide_a_gpu():
    assert topology.sms_per_rank(host(gpus=1) * 8, None) == 16
    assert topology.sms_per_rank(host(), None) == 132
    assert topology.sms_per_rank(host("a", 1) + host("b", 1), 24) == 24


@pytest.mark.parametrize(
    ("environment", "added"),
    [
        ({}, {}),
        ({"NCCL_SOCKET_IFNAME": "eth"}, {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "eth"}),
        ({"NCCL_IB_HCA": "mlx5_0", "NVSHMEM_HCA_PE_MAPPING": "mlx5_1:1:8"}, {}),
        ({"NCCL_IB_GID_INDEX": "3", "NVSHMEM_IB_GID_INDEX": "1"}, {}),
        ({"NCCL_IB_DISABLE": "1"}, {"NVSHMEM_REMOTE_TRANSPORT": "none"}),
        ({"NCCL_IB_DISABLE": "0"}, {}),
        ({"NCCL_P2P_DISABLE": "1"}, {"NVSHMEM_DISABLE_P2P": "1"}),
    ],
)
def test_nvshmem_takes_unset_settings_from_nccl(environment, added):
    assert nvshmem.settings(environment) == added | {"NVSHMEM_DISABLE_NCCL": "1"}


def test_nvshmem_gets_the_whole_names_of_the_ports_that_nccl_would_use(tmp_path, monkeypatch):
    for port in ["mlx5_0/ports/1", "mlx5_1/ports/1", "mlx5_1/ports/2", "mlx5_10/ports/1"]:
        (tmp_path / port).mkdir(parents=True)
    monkeypatch.setattr(nvshmem, "_ADAPTERS", tmp_path)
    for pattern, ports in {
        "mlx5": "mlx5_0:1,mlx5_1:1,mlx5_1:2,mlx5_10:1",
        "mlx5_1": "mlx5_1:1,mlx5_1:2,mlx5_10:1",
        "=mlx5_1:2,mlx5_0,": "mlx5_0:1,mlx5_1:2",
        "^mlx5_1": "mlx5_0:1",
        "^=mlx5_0,mlx5_1:2": "mlx5_1:1,mlx5_10:1",
    }.items():
        assert nvshmem.settings({"NCCL_IB_HCA": pattern})["NVSHMEM_HCA_LIST"] == ports
    with pytest.warns(UserWarning, match="NCCL_IB_HCA==mlx5 matches no adapter"):
        assert "NVSHMEM_HCA_LIST" not in nvshmem.settings({"NCCL_IB_HCA": "=mlx5"})
