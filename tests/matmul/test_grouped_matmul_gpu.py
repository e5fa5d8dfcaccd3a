"""`grouped_matmul` against NumPy, on a GPU."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import jax_moe_comm as moe

import rigs
from test_grouped_matmul import (
    Case,
    check,
    check_transform,
    gradients,
    patched,
    sharded,
    small_operands,
    two_layers,
)


@pytest.fixture(scope="module")
def gpu_process():
    with contextlib.closing(rigs.Rig("gpus", "xla")) as rig:
        yield lambda function, *arguments: rig.run(lambda _: function(*arguments), 1)


# On Hopper, these reach every tiling and the loop of dense matmuls.
GPU_CASES = [
    Case(4500, 320, 832, (3, 2)),
    Case(4352, 512, 512, (2, 4), projections=2, zeroes=False),
    Case(203, 192, 384, (40,), "float16"),
    Case(1, 64, 64, (1, 1)),
    Case(700, 70, 33, (2, 3), "float32"),
]


@pytest.mark.parametrize("case", GPU_CASES, ids=repr)
def test_gpu_matches_numpy(gpu, gpu_process, case):
    gpu_process(check, case)


def check_with_short_blocks(case):
    """On Hopper there are then 12 SMs, and three blocks take turns on each of the last 5."""
    from jax_moe_comm._matmul import hopper

    with patched(hopper, "Grid", lambda *_: hopper.pipeline.Grid(12, 5, 250_000)):
        assert hopper.Grid().turns == 3
        check(case)


def test_gpu_gives_every_tile_to_one_block_when_it_shares_sms(gpu, gpu_process):
    gpu_process(check_with_short_blocks, GPU_CASES[0])


def check_bits_and_isolation():
    """Random floats give the same bits each time, and a group's NaNs stay in that group."""
    rng = np.random.default_rng(0)
    sizes = np.int32([1003, 61, 2, 2500, 530])
    shapes = (4096, 1024), (5, 1024, 1024)
    rows, weights = (rng.normal(size=shape).astype("bfloat16") for shape in shapes)

    def run():
        return [np.asarray(x).view(np.uint16) for x in program(rows, weights, sizes)]

    program = jax.jit(gradients(moe.grouped_matmul))
    d_rows, d_weights = first = run()
    for _ in range(5):
        np.testing.assert_equal(run(), first)
    rows[1003:1064] = weights[1] = np.nan
    new_d_rows, new_d_weights = run()
    assert set(np.flatnonzero((new_d_rows != d_rows).any(1))) == set(range(1003, 1064))
    assert list(np.flatnonzero((new_d_weights != d_weights).any((1, 2)))) == [1]


def test_gpu_repeats_its_bits_and_keeps_groups_apart(gpu, gpu_process):
    gpu_process(check_bits_and_isolation)


def check_kernels_in_shard_map_and_scan():
    def transform(matmul, *operands):
        return sharded(functools.partial(two_layers, matmul), *operands)

    check_transform(transform, *small_operands(64, "bfloat16"), tolerance=0.02)


def test_gpu_runs_inside_shard_map_and_scan(gpu, gpu_process):
    gpu_process(check_kernels_in_shard_map_and_scan)
