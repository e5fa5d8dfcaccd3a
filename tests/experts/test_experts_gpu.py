"""The checks of test_experts.py on a GPU, with each kind of kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rigs.one_gpu import gpu_process, with_all_kernels
from test_experts import FP8_TRANSFORMS, TRANSFORMS, Case, check, check_sorting, check_transform


@pytest.fixture(scope="module")
def on_gpu():
    with gpu_process() as run:
        yield run


GPU_CASES = [
    Case(1100, 8, 520, 840, (3, 3)),
    Case(2100, 3, 1608, 264, (2,), "relu"),
    Case(300, 2, 136, 200, (5,), "clamped", "float16"),
    Case(4200, 2, 776, 392, (2, 2), "clamped"),
    Case(9, 32, 64, 328, (70,), "relu", "float16"),
    Case(1, 1, 7, 3, (1,)),
    Case(5, 2, 8, 0, (2,)),
    Case(300, 2, 130, 203, (2, 2), "clamped", "float32"),
    Case(500, 3, 72, 264, (4,), "swiglu", "float32"),
    Case(1100, 4, 520, 328, (3, 3), "gelu", rank=16),
    Case(300, 2, 136, 200, (5,), "relu", "float16", rank=75),
    Case(700, 3, 264, 584, (2, 2), rank=168),
    Case(90, 2, 40, 72, (2, 1), "limited", "float32", rank=21),
    Case(1100, 4, 528, 400, (3, 3), rank=16, is_fp8=True),
    Case(300, 2, 136, 203, (5,), "relu", "float16", rank=75, is_fp8=True),
    Case(12, 2, 1040, 128, (4, 2), "gelu", is_fp8=True),
    Case(200, 2, 272, 144, (3,), "swiglu", "float32", rank=5, is_fp8=True),
    *(Case(60, 2, 24, 72, (2,), kind, "float32") for kind in ("limited silu", "gelu", "tanh gelu")),
]


@with_all_kernels
@pytest.mark.parametrize("case", GPU_CASES, ids=repr)
def test_gpu_matches_numpy(gpu, on_gpu, kernels, case):
    on_gpu(kernels, check, case)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (70, 3, 40, 50),
        (300, 3, 5, 900),
        (3000, 7, 4096, 30000),
        (40000, 8, 16, 40000),
    ],
    ids=str,
)
def test_gpu_sorts_choices_stably(gpu, on_gpu, sizes):
    on_gpu("fastest", check_sorting, *sizes)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gpu_transforms_match_dense_experts(gpu, on_gpu, transform):
    on_gpu("fastest", check_transform, transform)


@pytest.mark.parametrize("transform", FP8_TRANSFORMS)
def test_gpu_transforms_pass_straight_through_fp8(gpu, on_gpu, transform):
    on_gpu("fastest", check_transform, transform, True)


def both_passes(case):
    def run(ids, arrays):
        y, pull_back = jax.vjp(lambda arrays: case.call(ids, arrays), arrays)
        return y, *pull_back(arrays["x"])

    return jax.jit(run)


def check_same_bits():
    case, rng = Case(4096, 8, 1024, 768, (8,), rank=16), np.random.default_rng(0)
    operands = jax.device_put((np.int32(next(case.draw_ids(rng))), case.draw_arrays(rng)))
    run = both_passes(case)
    first = run(*operands)
    for _ in range(20):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(*operands), first))


@with_all_kernels
def test_gpu_repeats_its_bits(gpu, on_gpu, kernels):
    on_gpu(kernels, check_same_bits)


def check_scan_over_layers():
    """XLA passes each layer's weights, pre-activations and gradients as slices of their stacks."""
    case, rng = Case(256, 2, 256, 128, (4,)), np.random.default_rng(0)
    ids, layers = np.int32(next(case.draw_ids(rng))), [case.draw_arrays(rng) for _ in range(4)]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)

    def run(unroll, x, stack):
        def layer(x, arrays):
            return case.call(ids, arrays | {"x": x}), None

        y, pull_back = jax.vjp(lambda *both: jax.lax.scan(layer, *both, unroll=unroll)[0], x, stack)
        return y, pull_back(x)

    programs = (jax.jit(functools.partial(run, unroll)) for unroll in (False, True))
    looped, unrolled = (jax.device_get(program(layers[0]["x"], stack)) for program in programs)
    assert np.isfinite(looped[0]).all()
    jax.tree.map(np.testing.assert_array_equal, looped, unrolled)


def test_gpu_takes_slices_in_a_scan(gpu, on_gpu):
    on_gpu("fastest", check_scan_over_layers)


def check_far_offsets():
    """The last tokens and their rows lie past 2**31 values, and must fare as in a small batch."""
    small, large = (Case(tokens, 1, 2048, 64, (2,)) for tokens in (64, 2**20 + 64))
    arrays = small.draw_arrays(np.random.default_rng(0))

    @jax.jit
    def in_a_large_batch(arrays):
        before = ((large.tokens - small.tokens, 0), (0, 0))
        arrays = arrays | {name: jnp.pad(arrays[name], before) for name in ("x", "weights")}
        results = both_passes(large)(jnp.pad(jnp.ones((64, 1), int), before), arrays)
        return jax.tree.map(lambda array: array[-64:], results)

    expected = both_passes(small)(np.ones((64, 1), np.int32), arrays)
    jax.tree.map(np.testing.assert_array_equal, in_a_large_batch(arrays), expected)


@pytest.mark.alone
def test_gpu_takes_offsets_past_32_bits(gpu):
    with gpu_process(XLA_PYTHON_CLIENT_MEM_FRACTION="0.6") as run:
        for kernels in ("fastest", "mma_sync"):
            run(kernels, check_far_offsets)
