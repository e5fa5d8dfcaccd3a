"""Choosing a transport on a GPU, and what XLA makes of the calls."""

import re
import subprocess
import time
import warnings

import jax
import numpy as np
import pytest

import jax_moe_comm as moe
from jax_moe_comm._runtime import selection

import rigs
from cases import assert_same, by_rank
from mixed import flags_with

WITHOUT_A_POOL = """
import runpy, sys, warnings
import jax, jax_moe_comm as moe
from jax_moe_comm._doctor import diagnosis
warnings.simplefilter("always")
demo = runpy.run_path(sys.argv[1])
demo["main"]()
demo["main"]()
print(moe.available_transports())
try:
    moe.Group(jax.make_mesh((jax.device_count(),), ("ep",)), "ep", transport="direct")
except moe.CommError as error:
    print(error)
diagnosis.examine()
"""

WITHOUT_KERNELS = """
import sys, warnings
sys.modules["_jax_moe_comm_cuda"] = None
import jax, jax_moe_comm as moe
warnings.simplefilter("always")
mesh = jax.make_mesh((jax.device_count(),), ("ep",))
print(moe.available_transports(), *(moe.Group(mesh, "ep").transports for _ in range(2)))
"""

NO_POOL = rigs.ENVIRONMENTS["gpus"] | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


SEPARATE_TEMPORARIES = flags_with("--xla_gpu_temp_buffer_use_separate_color=true")
OUTSIDE_A_POOL = {
    **{
        name: (NO_POOL | {"XLA_PYTHON_CLIENT_ALLOCATOR": name}, "XLA's GPU memory is not one")
        for name in ("default", "platform", "cuda_async")
    },
    "separate temporaries": (
        rigs.ENVIRONMENTS["gpus"] | {"XLA_FLAGS": SEPARATE_TEMPORARIES},
        "XLA keeps its temporary buffers outside its pool",
    ),
}


@pytest.mark.parametrize("name", OUTSIDE_A_POOL)
def test_any_allocator_streams_and_says_why_once(gpu, name):
    settings, reason = OUTSIDE_A_POOL[name]
    output = rigs.run_alone("-c", WITHOUT_A_POOL, rigs.ROOT / "examples" / "demo.py", **settings)
    assert "transport: stream\n" in output
    assert output.count("It matches the dense layer.") == 2
    assert output.count(f"slower 'stream' transport on GPUs, because {reason}") == 1
    assert re.search(r"\('stream', ('nvshmem', )?'xla'\)", output)
    assert f"transport='direct' cannot work here: {reason}" in output
    assert f"'auto' takes the slower stream, because {reason}" in output
    assert "All is well" not in output


@pytest.mark.alone
def test_direct_works_with_the_default_memory_settings(gpu):
    output = rigs.run_alone(rigs.ROOT / "examples" / "demo.py", JAX_PLATFORMS="cuda")
    assert "transport: direct" in output
    assert "It matches the dense layer." in output


@pytest.mark.rigs("direct")
def test_buffers_past_the_memory_that_the_pool_began_with(own_rig):
    """From jax 0.12.1 on the pool may grow. Before, this only fills a pool of a fixed size."""
    may_grow = jax.__version_info__ >= (0, 12, 1)

    def job(world):
        mesh, device = world.mesh(), world.devices[world.process]
        ep, x = world.group(mesh), np.random.default_rng(11).random((2, 2, 3 << 21), np.float32)
        program, sizes, results = jax.jit(by_rank(ep.all_to_all, mesh)), [], []
        # XLA takes temporaries from the first memory only. This keeps large arrays out of it.
        _at_its_end = jax.device_put(np.zeros(1), device)
        for _ in range(3):
            sizes.append(device.memory_stats()["pool_bytes"])
            # Rank 0 has to map the other's new memory while its own kernel is already waiting.
            time.sleep(0.3 * world.process)
            on_device = world.put(mesh, x)
            results.append((on_device, world.call(ep, program, on_device)))
        for _, result in results:
            assert_same(np.asarray(result.addressable_data(0))[0], x[:, world.process])
        return len({*sizes, device.memory_stats()["pool_bytes"]})

    # That is less than one of the arrays, on a GPU of up to 180 GiB.
    flags = flags_with("--xla_gpu_memory_fraction_policy=0.00025+" * may_grow)
    rig = own_rig(2, XLA_FLAGS=flags, XLA_PYTHON_CLIENT_MEM_FRACTION="0.01")
    assert [count > 2 for count in rig.run_each(job, 2)] == [may_grow] * 2


@pytest.mark.rigs("direct")
def test_a_link_that_loses_stores_is_found(rig):
    def job(world):
        with world.group(world.mesh(), timeout=25) as ep:
            (endpoint,) = ep._connection.endpoints.values()
            before = endpoint.has_test_pattern(1, 0)
            ep._connection._bootstrap.run_everywhere(lambda: None)
            ep._connection._bootstrap.run_everywhere(lambda: endpoint.write_test_pattern(1))
            after = [endpoint.has_test_pattern(owner, 0) for owner in (0, 1)]
            ep.reset()
        return before, after

    assert rig.run_each(job, 2) == [(False, [False, True])] * 2


def test_nvml_knows_a_gpu_by_the_name_that_cuda_gives_it(gpu):
    code = (
        "import ctypes, jax; from jax_moe_comm._runtime import devices, nvml\n"
        "name, handle = devices.describe(jax.devices()[0])[0], ctypes.c_void_p()\n"
        "find = nvml._library().nvmlDeviceGetHandleByPciBusId_v2\n"
        "print('found:', find(name.encode(), ctypes.byref(handle)) == 0)\n"
        "print('unknown:', nvml.link_between(name, 'FFFF:FF:1F.0'))\n"
        "print('path:', nvml.pci_path(name, name))"
    )
    output = rigs.run_alone("-c", code, **NO_POOL)
    # NVML does not document the path from a GPU to itself, but asking shows that the call exists.
    assert re.search(r"found: True\nunknown: None\npath: (None|PIX|PXB|PHB|SYS)\n", output)


@pytest.mark.rigs("processes-direct")
def test_auto_honours_the_level_of_nccl_in_any_process(rig):
    def job(world):
        with (
            pytest.MonkeyPatch.context() as patch,
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            patch.setattr(selection, "_reasons_given", set())
            patch.setenv("NCCL_P2P_LEVEL", ["SYS", "LOC"][world.process])
            with (
                moe.Group(world.mesh(), "ep", timeout=26) as auto,
                world.group(world.mesh(), timeout=26) as named,
            ):
                return auto.transports, named.transports, [str(one.message) for one in caught]

    for auto, named, warned in rig.run_each(job, 2):
        assert (auto, named) == (("xla",), ("direct",))
        assert sum("because NCCL_P2P_LEVEL=LOC is set" in text for text in warned) == 1


def test_xla_on_gpus_warns_once(gpu):
    output = rigs.run_alone("-c", WITHOUT_KERNELS, **NO_POOL)
    assert "('xla',) ('xla',) ('xla',)" in output
    assert output.count("slower 'xla' transport on GPUs, because this install has no CUDA") == 1


def test_no_kernels_run_beside_the_calls(rig):
    x, ids = np.zeros((2, 64, 256), np.float32), np.zeros((2, 64, 4), np.int32)

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)

        def calls(x, ids, weights):
            return ep.combine(*ep.dispatch(x, ids, num_experts=8), weights)

        arguments = world.put(mesh, (x, ids, x[..., :4]))
        return jax.jit(by_rank(calls, mesh)).lower(*arguments).compile().as_text()

    for text in rig.run_each(job, 2):
        calls = re.findall(r'custom_call_target="jax_moe_comm_(?:nvshmem_)?(\w+)', text)
        # Ranks that share a process wait for each other on the host, which no graph can do.
        variant = "" if rig.kind == "threads" else "_capturable"
        assert calls == [f"dispatch{variant}", f"combine{variant}"]
        assert not re.search(r" (fusion|copy)\(", text), text


def test_transports_share_routes(rig):
    """One rank needs no NCCL, so both transports can run in any rig."""
    ids = np.random.default_rng(10).integers(-1, 9, (1, 50, 3)).astype(np.int32)

    def job(world):
        mesh = world.mesh()
        native, portable = world.group(mesh), moe.Group(mesh, "ep", transport="xla")

        def calls(ids):
            layouts = moe.Ragged(100, align=4), moe.PerExpert(12), moe.PerRank()
            return [
                [ep.dispatch(ids, ids, num_experts=8, layout=layout) for layout in layouts]
                for ep in (native, portable)
            ]

        return world.call(native, jax.jit(by_rank(calls, mesh)), world.put(mesh, ids))

    jax.tree.map(np.testing.assert_array_equal, *rig.run(job, 1))


def test_kernels_launch_in_the_remote_memory_domain(gpu, tmp_path):
    capability = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    if float(subprocess.check_output(capability)) < 9:
        pytest.skip("memory synchronization domains came with sm_90")
    source, program = rigs.ROOT / "tests" / "gpu" / "launch_domain.cu", tmp_path / "domain"
    options = "-std=c++17", "-arch=native", f"-I{rigs.ROOT / 'ffi'}"
    subprocess.run(["nvcc", *options, "-o", program, source], check=True)
    assert subprocess.check_output(program, text=True) == "remote\n"
