"""The grouped matmul with weights in fp8, and its derivatives, against NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jax_moe_comm._matmul import fp8

import layer_oracle
from cases import assert_close, draw
from rigs.one_gpu import gpu_process, with_all_kernels

# Hopper adds the products of a block with about 14 bits.
TOLERANCES = {"bfloat16": 8e-3, "float16": 2e-3, "float32": 1e-3}


def check(rows, inputs, outputs, members, dtype):
    """The last rows are in no group, and one group is empty."""
    rng, groups = np.random.default_rng(170), sum(members)
    sizes = np.int32([0, *rng.multinomial(rows * 7 // 8, np.full(groups - 1, 1 / (groups - 1)))])
    codes = draw(rng, (groups, outputs, inputs), ml_dtypes.float8_e4m3fn)
    codes[0] = codes[-1, -1, -1] = np.nan
    codes[1, 0, :4] = 448, -448, 2**-9, -(2**-7)
    scales = np.float32(rng.uniform(0.01, 0.1, (groups, -(-outputs // 128), -(-inputs // 128))))
    x, change = draw(rng, (2, rows, inputs)) * np.float32(rng.uniform(0.5, 2, (rows, 1)))
    cotangent = draw(rng, (rows, outputs), jnp.dtype(dtype))

    @jax.jit
    def all_ways(x, change, cotangent, members, scales, sizes):
        def multiply(x):
            return fp8.multiply(fp8.as_quantized(x), members, scales, sizes, dtype)

        return *jax.jvp(multiply, (x,), (change,)), *jax.vjp(multiply, x)[1](cotangent)

    parts = np.split(codes, np.cumsum(members)[:-1])
    results = jax.device_get(all_ways(x, change, cotangent, parts, scales, sizes))
    expected = [np.zeros(result.shape, np.float32) for result in results]
    for group, end in enumerate(np.cumsum(sizes)):
        own, matrix = (
            slice(end - sizes[group], end),
            layer_oracle.widened(codes[group], scales[group]),
        )
        if sizes[group]:
            expected[0][own] = layer_oracle.fp8_product(x[own], codes[group], scales[group])[0]
            expected[1][own], expected[2][own] = (
                change[own] @ matrix,
                np.float32(cotangent[own]) @ matrix.T,
            )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(wanted))
        # The largest code's products would hide all others.
        for part in (np.s_[:, :4], np.s_[:, 4:]):
            assert_close(
                *(np.nan_to_num(np.float32(a[part])) for a in (result, wanted)), TOLERANCES[dtype]
            )


def test_it_matches_numpy():
    check(40, 136, 200, (2, 1), "bfloat16")


@pytest.fixture(scope="module")
def on_gpu():
    with gpu_process() as run:
        yield run


@with_all_kernels
@pytest.mark.parametrize(
    "sizes",
    [
        (9, 7, 5, (3,), "float32"),
        (900, 1168, 400, (2, 2, 1), "bfloat16"),
        (9000, 384, 1296, (4,), "float16"),
        (300, 272, 528, (3, 3), "float32"),
    ],
    ids=str,
)
def test_gpu_matches_numpy(gpu, on_gpu, kernels, sizes):
    on_gpu(kernels, check, *sizes)
