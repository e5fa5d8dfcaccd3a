"""One small problem that the tests of faults share, and what a failed call must return."""

import ctypes

import jax
import numpy as np

import jax_moe_comm as moe

import oracle
from cases import by_rank, draw, draw_ids

RANKS, TOKENS, TOP_K, EXPERTS = 3, 20, 3, 9

_rng = np.random.default_rng(8)
X = draw(_rng, (RANKS, TOKENS, 256))
IDS = draw_ids(_rng, RANKS, TOKENS, TOP_K, EXPERTS)
ROUTING = oracle.Routing(IDS, EXPERTS, moe.Ragged())


def round_trip(ep, mesh):
    def calls(x, ids):
        (rows, integers), route = ep.dispatch((x, ids), ids, num_experts=EXPERTS)
        return rows, ep.combine(rows, route), integers, route

    return jax.jit(by_rank(calls, mesh))


def lined_up(ep, program, *arguments):
    """Compiles `program`, and returns once every rank has."""
    compiled = program.lower(*arguments).compile()
    ep.reset()
    return compiled


def driver(world):
    """The CUDA driver, with the context of the job's first own GPU current."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert (
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), world.own_devices[0].local_hardware_id)
        == 0
    )
    assert cuda.cuCtxSetCurrent(context) == 0
    return cuda


def own(tree):
    return jax.tree.map(lambda array: np.asarray(array.addressable_data(0))[0], tree)


def refusal(program, *arguments):
    try:
        jax.block_until_ready(program(*arguments))
    except Exception as error:
        return str(error)
    return "it ran"


def assert_poisoned(rows, out, integers, route):
    assert np.isnan(rows).all()
    assert np.isnan(out).all()
    assert (integers == np.iinfo(integers.dtype).min).all()
    for name in ROUTING.route():
        assert not getattr(route, name).any(), name
