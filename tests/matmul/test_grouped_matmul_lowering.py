"""The program that `grouped_matmul` becomes on each kind of device, and the work that it does."""

import functools
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._matmul import describe, selection

from test_grouped_matmul import gradients, patched


def traced(members, dtype="bfloat16", depth=64):
    mesh = AbstractMesh((2,), ("ep",), axis_types=(AxisType.Auto,))
    specs = {"in_specs": (P("ep"), P(), P()), "out_specs": P("ep")}
    like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
    weights = tuple(like((groups, depth, 256), dtype) for groups in members)
    program = jax.jit(gradients(jax.shard_map(moe.grouped_matmul, mesh=mesh, **specs)))
    return program, (like((512, depth), dtype), weights, like((sum(members),), "int32"))


def lower(members, dtype="bfloat16", platform="cuda", depth=64):
    program, operands = traced(members, dtype, depth)
    return program.trace(*operands).lower(lowering_platforms=(platform,)).as_text()


def kernels_and_loops(text):
    return text.count("@jax_moe_comm_grouped_matmul"), text.count("stablehlo.while")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("depth", [64, 8, 776])
def test_a_gpu_gets_three_kernels_and_no_copy_of_the_weights(dtype, depth):
    text = lower((2, 3, 1), dtype, depth=depth)
    assert kernels_and_loops(text) == (3, 0)
    assert not re.search(
        rf"stablehlo\.(pad|slice|concatenate|transpose|convert).*x{depth}x256x", text
    )


@pytest.mark.parametrize(("dtype", "depth"), [("bfloat16", 7), ("float8_e4m3fn", 64)])
def test_odd_widths_and_narrow_floats_get_the_kernels_too(dtype, depth):
    assert kernels_and_loops(lower((2,), dtype, depth=depth)) == (3, 0)


def test_float64_and_other_makers_gpus_get_loops():
    assert kernels_and_loops(lower((2, 3), platform="rocm")) == (0, 3)
    with jax.enable_x64(True):
        assert kernels_and_loops(lower((2, 3), "float64")) == (0, 3)


def test_an_export_has_the_kernels_only_when_it_asks_for_them(monkeypatch):
    program, operands = traced((2, 3))
    with pytest.warns(match="because the program is exported"):
        exported = jax.export.export(program, platforms=["cuda"])(*operands)
    kernels, loops = kernels_and_loops(exported.mlir_module())
    assert kernels == 0
    assert loops >= 3  # jax 0.11 also exports its cumulative sums as loops.

    monkeypatch.setenv("JAX_MOE_COMM_MATMUL", "fastest")
    program, operands = traced((2, 4))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_moe_comm_grouped_matmul")]
    exported = jax.export.export(program, platforms=["cuda"], disabled_checks=allowed)(*operands)
    assert kernels_and_loops(exported.mlir_module()) == (3, 0)


def test_a_gpu_without_the_kernels_says_why_it_is_slow():
    class Gpu:
        platform, device_kind = "gpu", "a GPU"
        client = types.SimpleNamespace(runtime_type="", platform_version="rocm")

    reason = "a loop of dense matmuls.*because it needs NVIDIA GPUs"
    with patched(selection, "lowering_device", lambda _: Gpu), pytest.warns(match=reason):
        assert kernels_and_loops(lower((2,))) == (0, 3)
    assert re.match(reason, describe(Gpu))


def test_the_environment_chooses_the_kernels(monkeypatch):
    for name, kernels in {"": "0", "mma_sync": "1"}.items():
        monkeypatch.setenv("JAX_MOE_COMM_MATMUL", name)
        jax.clear_caches()
        assert re.findall(r"kernels = (\d)", lower((2,))) == [kernels] * 3
    monkeypatch.setenv("JAX_MOE_COMM_MATMUL", "wmma")
    jax.clear_caches()
    with pytest.raises(ValueError, match=r"JAX_MOE_COMM_MATMUL must be one of .* but is 'wmma'"):
        lower((2,))


def test_tpus_get_ragged_dot():
    assert "ragged_dot" in lower((2, 3), platform="tpu")
    assert describe(types.SimpleNamespace(platform="tpu")) == "lax.ragged_dot"


def test_cpus_get_loops():
    assert lower((2, 3), platform="cpu").count("stablehlo.while") == 3
    assert describe(jax.devices()[0]) == "a loop of dense matmuls"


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
