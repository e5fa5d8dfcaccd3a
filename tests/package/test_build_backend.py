"""When a build fetches NVIDIA's compiler."""

import runpy
import types

import pytest

import rigs

ON = {"JAX_MOE_COMM_CUDA": "on"}


@pytest.mark.parametrize(
    ("has_gpu", "nvcc", "environment", "fetches"),
    [
        (True, None, {}, True),
        (True, "12.0", {}, True),
        (True, "12.8", {}, False),
        (True, None, {"CUDACXX": "/opt/cuda/bin/nvcc"}, False),
        (True, None, {"JAX_MOE_COMM_CUDA": "OFF"}, False),
        (False, None, {}, False),
        (False, None, ON, True),
        (False, None, {"JAX_MOE_COMM_NVSHMEM": "ON"}, True),
        (False, "13.0", ON, False),
    ],
)
def test_the_compiler_is_fetched(monkeypatch, tmp_path, has_gpu, nvcc, environment, fetches):
    if nvcc:
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {nvcc}, V{nvcc}.1'")
        (tmp_path / "nvcc").chmod(0o755)
    hook = runpy.run_path(rigs.ROOT / "tools" / "build_backend.py")["get_requires_for_build_wheel"]
    hook.__globals__["_has_gpu"] = lambda: has_gpu
    hook.__globals__["build"] = types.SimpleNamespace(
        get_requires_for_build_wheel=lambda _: ["cmake"]
    )
    monkeypatch.setattr("os.environ", environment | {"PATH": str(tmp_path)})
    requirements = hook()
    assert "cmake" in requirements
    assert any("nvshmem" in name for name in requirements) == (
        "JAX_MOE_COMM_NVSHMEM" in environment
    )
    assert any(name.startswith("nvidia-cuda-nvcc") for name in requirements) == fetches
