"""`grouped_matmul` against NumPy, on a GPU, with each kind of kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe_comm as moe

from rigs.one_gpu import gpu_process, with_all_kernels
from test_grouped_matmul import (
    Case,
    batched,
    check,
    check_nans_and_infinities,
    check_transform,
    gradients,
    second_order,
    sharded,
    small_operands,
    two_layers,
)


@pytest.fixture(scope="module")
def on_gpu():
    with gpu_process() as run:
        yield run


# These reach every width of a tile, both heights, and both ways to hand out tiles.
GPU_CASES = [
    Case(4500, 320, 832, (3, 2)),
    Case(2352, 512, 200, (2, 1, 3, 1, 1), projections=2),
    Case(203, 200, 392, (70,), "float16"),
    Case(9000, 776, 16, (5,)),
    Case(1, 8, 8, (1, 1)),
    Case(700, 70, 33, (2, 3), "float32"),
    Case(9, 4, 3, (3,), "float8_e4m3fn"),
]


@with_all_kernels
@pytest.mark.parametrize("case", GPU_CASES, ids=repr)
def test_gpu_matches_numpy(gpu, on_gpu, kernels, case):
    on_gpu(kernels, check, case)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gpu_keeps_a_nan_or_infinity_in_its_group(gpu, on_gpu, dtype):
    on_gpu("fastest", check_nans_and_infinities, dtype)


def check_float32_precision():
    """TF32 rounds to 11 bits, so it takes 1 + 2**-11 + 2**-20 up to 1 + 2**-10."""
    value = 1 + 2.0**-11 + 2.0**-20
    operands = np.full((3, 8), value, "f4"), np.eye(8, dtype="f4")[None], np.int32([3])
    for precision, expected in {"highest": value, None: 1 + 2.0**-10}.items():
        with jax.default_matmul_precision(precision):
            np.testing.assert_array_equal(moe.grouped_matmul(*operands), np.full((3, 8), expected))


def test_gpu_follows_the_default_precision_in_float32(gpu, on_gpu):
    on_gpu("fastest", check_float32_precision)


def check_bits_and_isolation():
    """Random floats give the same bits each time, and a group's NaNs stay in that group.

    The kernels are long enough for the blocks on shared SMs to take several turns.
    """
    rng = np.random.default_rng(0)
    sizes = np.int32([1003, 61, 2, 12500, 2818])
    shapes = (16384, 2048), (5, 2048, 2048)
    rows, weights = (rng.standard_normal(shape, "f4").astype("bfloat16") for shape in shapes)

    def run(program):
        return [np.asarray(x).view(np.uint16) for x in program(rows, weights, sizes)]

    plain, sharing = (
        jax.jit(gradients(functools.partial(moe.grouped_matmul, shared_sms=sms))) for sms in (0, 60)
    )
    d_rows, d_weights = first = run(plain)
    for program in (plain, sharing, sharing):
        assert all(map(np.array_equal, run(program), first))
    rows[1003:1064] = weights[1] = np.nan
    new_d_rows, new_d_weights = run(plain)
    assert set(np.flatnonzero((new_d_rows != d_rows).any(1))) == set(range(1003, 1064))
    assert list(np.flatnonzero((new_d_weights != d_weights).any((1, 2)))) == [1]


@with_all_kernels
def test_gpu_repeats_its_bits_and_keeps_groups_apart(gpu, on_gpu, kernels):
    on_gpu(kernels, check_bits_and_isolation)


def check_transforms():
    def in_shard_map_and_scan(matmul, *operands):
        return sharded(functools.partial(two_layers, matmul), *operands)

    for transform in (in_shard_map_and_scan, second_order, batched):
        check_transform(transform, *small_operands(64, "bfloat16"), tolerance=0.02)


def test_gpu_runs_under_transforms(gpu, on_gpu):
    on_gpu("fastest", check_transforms)


def check_result_in_place_of_the_rows():
    """Each turn of the loop replaces its rows, which later tiles of the same matmul still need."""
    rng, sizes = np.random.default_rng(0), np.int32([3000, 1096])
    rows, weights = (
        rng.integers(-1, 2, shape).astype("bfloat16")
        for shape in [(3, 4096, 2048), (3, 2, 2048, 2048)]
    )

    @jax.jit
    def in_place(rows, weights):
        def turn(i, rows):
            product = moe.grouped_matmul(
                *(jax.lax.dynamic_index_in_dim(a, i, keepdims=False) for a in (rows, weights)),
                sizes,
            )
            return jax.lax.dynamic_update_index_in_dim(rows, product, i, 0)

        return jax.lax.fori_loop(0, len(rows), turn, rows)

    for got, *operands in zip(in_place(rows, weights), rows, weights, strict=True):
        assert jnp.array_equal(got, moe.grouped_matmul(*operands, sizes))


def test_gpu_lets_a_result_replace_its_rows(gpu, on_gpu):
    on_gpu("fastest", check_result_in_place_of_the_rows)


def check_far_offsets(rows, width, groups):
    """Only the last group has operands that are not zero, and it lies past 2**31 values."""
    sizes = np.int32([rows - 100, *[0] * (groups - 2), 100])

    @jax.jit
    def run(value):
        x = jnp.zeros((rows, width), value.dtype).at[-100:].set(value)
        weights = jnp.zeros((groups, width, width), value.dtype).at[-1].set(value)
        y, pull_back = jax.vjp(lambda x, w: moe.grouped_matmul(x, w, sizes), x, weights)
        d_x, d_weights = pull_back(x)
        parts = (y, 100), (d_x, 100), (d_weights, 1)
        return [(a[-n:].min(), a[-n:].max(), abs(a[:-n]).max()) for a, n in parts]

    expected = [(width, width, 0), (width, width, 0), (100, 100, 0)]
    np.testing.assert_array_equal(np.float32(run(jnp.bfloat16(1))), expected)


@pytest.mark.alone
def test_gpu_takes_offsets_past_32_bits(gpu):
    with gpu_process(XLA_PYTHON_CLIENT_MEM_FRACTION="0.6") as run:
        for kernels in ("fastest", "mma_sync"):
            run(kernels, check_far_offsets, 2**23 + 256, 256, 2)
            run(kernels, check_far_offsets, 256, 1024, 2**11 + 1)
