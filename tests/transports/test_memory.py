"""How the temporaries of compiled programs grow, on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

from cases import by_rank

RANKS = 8


@pytest.fixture(scope="module")
def ep():
    return moe.Group(Mesh(jax.devices()[:RANKS], ("ep",)), "ep")


def temporary_bytes(ep, function, *shapes_and_dtypes):
    arguments = [
        jax.ShapeDtypeStruct((RANKS, *shape), dtype, sharding=NamedSharding(ep.mesh, P("ep")))
        for shape, dtype in shapes_and_dtypes
    ]
    lowered = jax.jit(by_rank(function, ep.mesh)).lower(*arguments)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    return compiled.memory_analysis().temp_size_in_bytes


def test_the_gradient_of_ragged_all_to_all_keeps_nothing_for_each_slice_and_row(ep):
    def gradient(x, *lists):
        return jax.vjp(lambda x, base: ep.ragged_all_to_all(x, base, *lists), x, x)[1](x)

    rows, slices = 32768, 2560
    used = temporary_bytes(ep, gradient, ((rows, 8), np.float32), *[((slices,), np.int32)] * 4)
    assert used <= 6 * rows * 8 * 4


def test_move_experts_grows_in_line_with_the_slots(ep):
    def value_and_gradient(weights, new, old):
        moved, pull_back = jax.vjp(lambda weights: ep.move_experts(weights, new, old), weights)
        return pull_back(moved)

    slots = 4096
    weights, plan = ((slots // RANKS, 1), np.float32), ((slots,), np.int32)
    assert temporary_bytes(ep, value_and_gradient, weights, plan, plan) <= 200 * slots


def test_a_round_trip_takes_memory_in_line_with_its_dtype(ep):
    def round_trip(x, ids, weights):
        layout = moe.Ragged(capacity_factor=1.25)
        return ep.combine(*ep.dispatch(x, ids, num_experts=64, layout=layout), weights)

    choices = ((256, 8), np.int32), ((256, 8), np.float32)
    for dtype in map(np.dtype, (jnp.bfloat16, np.float16, np.float32)):
        row_buffer = 1.25 * 256 * 8 * 1024 * dtype.itemsize
        assert temporary_bytes(ep, round_trip, ((256, 1024), dtype), *choices) <= 3 * row_buffer
