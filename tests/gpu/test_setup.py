"""Choosing a transport on a GPU, and what XLA makes of the calls."""

import re

import jax
import numpy as np
import pytest

import jax_moe_comm as moe

import rigs
from cases import by_rank

WITHOUT_A_POOL = """
import runpy, sys
import jax, jax_moe_comm as moe
demo = runpy.run_path(sys.argv[1])
demo["main"]()
print(moe.available_transports())
try:
    moe.Group(jax.make_mesh((jax.device_count(),), ("ep",)), "ep", transport="direct")
except moe.CommError as error:
    print(error)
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


@pytest.mark.parametrize("allocator", ["default", "platform", "cuda_async"])
def test_any_allocator_streams(gpu, allocator):
    output = rigs.run_alone(
        "-c",
        WITHOUT_A_POOL,
        rigs.ROOT / "examples" / "demo.py",
        **NO_POOL,
        XLA_PYTHON_CLIENT_ALLOCATOR=allocator,
    )
    assert "transport: stream\n" in output
    assert "It matches the dense layer." in output
    assert re.search(r"\('stream', ('nvshmem', )?'xla'\)", output)
    assert "transport='direct' cannot work here: XLA's GPU memory is not one preallocated" in output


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
        assert len(re.findall(r" custom-call\(", text)) == 2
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
