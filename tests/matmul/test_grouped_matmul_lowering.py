"""The program that `grouped_matmul` becomes on each kind of device, and the work that it does."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._matmul import describe, primitive

from test_grouped_matmul import gradients, patched


def gpu_like(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, core_count=132)


def lower(capability, members, dtype="bfloat16", platform="cuda", depth=64, **options):
    mesh = AbstractMesh((2,), ("ep",), axis_types=(AxisType.Auto,))
    matmul = jax.shard_map(
        functools.partial(moe.grouped_matmul, **options),
        mesh=mesh,
        in_specs=(P("ep"), P(), P()),
        out_specs=P("ep"),
    )
    like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
    weights = tuple(like((groups, depth, 256), dtype) for groups in members)
    traced = jax.jit(gradients(matmul)).trace(
        like((512, depth), dtype), weights, like((sum(members),), "int32")
    )
    with patched(primitive, "lowering_device", lambda _: gpu_like(capability)):
        return traced.lower(lowering_platforms=(platform,)).as_text()


def test_hopper_gets_three_kernels_and_no_copy_of_the_weights():
    text = lower("9.0", (2, 3))
    assert text.count("@mosaic_gpu") == 3
    makers = re.findall(r"= \"?stablehlo\.(\w+).*x64x256xbf16>\)?$", text, re.MULTILINE)
    assert set(makers) == {"custom_call"}
    assert "Hopper" in describe(gpu_like("9.0"))


def test_the_product_and_both_gradients_share_up_to_half_of_the_sms():
    from jax_moe_comm._matmul import hopper

    shared = []

    def record(*arguments):
        shared.append((grid := hopper.pipeline.Grid(*arguments)).shared)
        return grid

    with patched(hopper, "Grid", record):
        lower("9.0", (2,), shared_sms=100)
    assert shared == [66] * 3


def test_blackwell_gets_the_kernel_of_jax(monkeypatch):
    # That kernel asks the local devices, and Mosaic GPU the default one, which are CPUs here.
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu_like("10.0")])
    monkeypatch.setattr(
        "jax.experimental.mosaic.gpu.core._infer_arch", lambda: (10, 0), raising=False
    )
    monkeypatch.setattr(
        "jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (10, 0), raising=False
    )
    text = lower("10.0", (2, 3), depth=256)
    assert (text.count("@mosaic_gpu"), text.count("stablehlo.while")) == (4, 1)
    assert "Blackwell" in describe(gpu_like("10.0"))


@pytest.mark.parametrize(
    ("capability", "dtype", "platform"),
    [("9.0", "float32", "cuda"), ("8.0", "bfloat16", "cuda"), ("gfx942", "bfloat16", "rocm")],
)
def test_other_gpus_and_dtypes_get_loops(capability, dtype, platform):
    text = lower(capability, (2, 3), dtype, platform)
    assert (text.count("@mosaic_gpu"), text.count("stablehlo.while")) == (0, 3)
    assert describe(gpu_like(capability)).endswith("a loop of dense matmuls")


def test_tpus_get_ragged_dot():
    assert "ragged_dot" in lower("", (2, 3), platform="tpu")
    assert describe(types.SimpleNamespace(platform="tpu")) == "lax.ragged_dot"


def test_cpus_get_loops():
    assert lower("", (2, 3), platform="cpu").count("stablehlo.while") == 3
    assert describe(jax.devices()[0]) == "a loop of dense matmuls"


@pytest.mark.parametrize(
    ("shared", "nanoseconds"), [(0, 250_000), (5, 0), (5, 250_000), (6, 10**6)]
)
def test_a_grid_gives_each_place_in_each_wave_to_one_block(shared, nanoseconds):
    from jax_moe_comm._matmul.hopper.pipeline import Grid

    grid, waves = Grid(12, shared, nanoseconds), 23
    owners = np.zeros((waves, 12), int)
    for block in range(grid.blocks):
        place, first_wave, stride = map(int, grid.share_of(jnp.int32(block)))
        owners[first_wave::stride, place] += 1
        # Only the blocks of the shared SMs, which start last, leave before the kernel ends.
        assert stride == (1 if block < 12 - shared else grid.turns)
    assert (owners == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("result", ["product", "d_rows", "d_weights"])
def test_a_cpu_copies_no_operand(dtype, result):
    """Its temporaries are a few tiles and matrices, and for some dtypes the result's bits."""
    rows, groups, width = 2**16, 512, 128

    def run(x, weights, cotangents, sizes):
        y, pull_back = jax.vjp(lambda x, weights: moe.grouped_matmul(x, weights, sizes), x, weights)
        return dict(zip(("d_rows", "d_weights"), pull_back(cotangents), strict=True), product=y)

    x = jax.ShapeDtypeStruct((rows, width), dtype)
    weights = (jax.ShapeDtypeStruct((groups // 2, width, width), dtype),) * 2
    program = jax.jit(lambda *operands: run(*operands)[result])
    compiled = program.lower(x, weights, x, jax.ShapeDtypeStruct((groups,), "int32")).compile()
    memory = compiled.memory_analysis()
    bits = 0 if dtype in ("float32", "float16") else memory.output_size_in_bytes
    assert memory.temp_size_in_bytes <= bits + 2**20


@pytest.mark.parametrize(("sizes", "steps"), [([0, 0, 0], 0), ([1, 0, 2], 2), ([0, 300, 128], 4)])
def test_a_cpu_multiplies_only_the_tiles_that_have_rows(sizes, steps):
    heights, dot = [], jax.lax.dot

    def counted_dot(lhs, rhs, **options):
        jax.debug.callback(lambda: heights.append(max(lhs.shape)))
        return dot(lhs, rhs, **options)

    operands = np.ones((4096, 2), "f4"), np.ones((3, 2, 2), "f4"), np.int32(sizes)
    with patched(jax.lax, "dot", counted_dot):
        jax.block_until_ready(jax.jit(gradients(moe.grouped_matmul))(*operands))
        jax.effects_barrier()
    assert heights == [128] * (3 * steps)
