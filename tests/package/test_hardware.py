"""The suite cannot pass quietly where it fails to use the GPUs. nvidia-smi is a stand-in."""

import os
import subprocess
import sys

import pytest

import rigs
from rigs import hardware
from rigs.crew import CrewSpec, environment

SCRIPT = r"""#!/bin/sh
case "$1" in
  --query-gpu=name) printf 'NVIDIA H100\nNVIDIA H100\n';;
  --query-gpu=driver_version) printf '%s\n%s\n' $DRIVER $DRIVER;;
  topo) printf '\tGPU0\tGPU1\tNIC0\nGPU0\t X \tNV18\tSYS\nGPU1\tNV18\t X \tPIX\n\nLegend:\n';;
esac
"""


@pytest.fixture(autouse=True)
def two_listed_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(SCRIPT)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_gpu_that_jax_cannot_use_is_an_error_unless_it_is_hidden(monkeypatch):
    monkeypatch.setattr(hardware, "_PROBE", "raise SystemExit('the driver is too old')")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RuntimeError, match=r"(?s)lists NVIDIA H100.*the driver is too old"):
        hardware.probe()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.probe() == (0, 0)


@pytest.mark.parametrize(
    ("names", "gpus", "expected"),
    [
        (["hosts-by4-xla"], 2, "CPU devices, with xla; no GPU"),
        (["threads-direct-overlap"], 1, "1 x NVIDIA H100, no link between GPUs, with direct"),
        (["gpus-xla", "processes-stream"], 2, "2 x NVIDIA H100, links NV18, with stream, xla"),
    ],
)
def test_the_last_line_says_what_was_tested(names, gpus, expected):
    assert hardware.summary(names, gpus) == f"Exchanges were tested on: {expected}"


@pytest.mark.parametrize(
    ("driver", "extras"), [("575.57.08", "test,cuda12"), ("580.65.06", "test,cuda13"), ("", "test")]
)
def test_make_installs_the_plugin_that_the_driver_can_run(driver, extras, monkeypatch):
    monkeypatch.setenv("DRIVER", driver)
    command = ["make", "--dry-run", "--always-make", "test"]
    assert f'".[{extras}]"' in subprocess.check_output(command, cwd=rigs.ROOT, text=True)


COLLECT_WITH_EIGHT_GPUS = """
import sys, pytest, rigs.pool
rigs.pool._probe = lambda: (8, 80)
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_with_eight_gpus_every_rig_gets_the_faults_and_soaks():
    wanted = {
        "gpu/test_load.py": "test_a_long_run_of_mixed_calls",
        "gpu/test_lifetime.py": "test_a_hundred_groups_leak_nothing",
        "gpu/test_fused_faults.py": "test_random_delays_everywhere",
        "gpu/test_on_call.py": "test_a_rank_that_is_late_within_a_program",
        "layer/test_routed_experts.py": "",
    }
    command = [sys.executable, "-c", COLLECT_WITH_EIGHT_GPUS, *(f"tests/{file}" for file in wanted)]
    listed = subprocess.check_output(command, cwd=rigs.ROOT, env=environment(), text=True).split(
        "\n"
    )
    for file, test in wanted.items():
        own = " ".join(line for line in listed if line.startswith(f"tests/{file}::{test}"))
        assert all(f"[{kind}-direct" in own for kind in ("gpus", "processes", "slurm")), own


def test_where_processes_go(monkeypatch):
    def places(ranks, gpus, hides_other_gpus=False):
        spec = CrewSpec("processes", ranks, {}, (), gpus, False, hides_other_gpus)
        return [spec.place(rank) for rank in range(ranks)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert places(2, 3) == [({}, 0), ({}, 1)]  # So NCCL takes the link between them.
    assert places(2, 3, True) == [({"CUDA_VISIBLE_DEVICES": gpu}, 0) for gpu in "52"]
    assert places(3, 2) == [({"NCCL_HOSTID": f"host{rank // 2}"}, rank % 2) for rank in range(3)]
