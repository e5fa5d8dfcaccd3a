"""Independent calls that each take several rounds, which XLA's CPU runtime would run at once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe

import oracle
import rigs
from cases import assert_close, assert_same, by_rank, draw, draw_ragged, run

RANKS, TOKENS, EXPERTS, WIDTH = 6, 40, 10, 130

_rng = np.random.default_rng(73)
IDS = np.argsort(_rng.random((RANKS, TOKENS, EXPERTS)) + 0.3 * np.arange(EXPERTS))[..., :2]
ARGUMENTS = (
    IDS.astype(np.int32),
    draw(_rng, (RANKS, TOKENS, WIDTH)),
    draw(_rng, (RANKS, 2, RANKS * TOKENS, WIDTH)),
    draw(_rng, IDS.shape),
)


def independent_calls(ep, ids, x, y, weights):
    def both(x, y, weights):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=moe.PerExpert())
        return (rows, ep.combine(y, route, weights)), route

    results, pull_back, route = jax.vjp(both, x, y, weights, has_aux=True)
    return *results, *pull_back((y, x)), ep.redispatch(x, route, weights)


def check(rows, out, d_x, d_y, d_weights, again):
    _, x, y, weights = ARGUMENTS
    routing = oracle.Routing(IDS, EXPERTS, moe.PerExpert())
    assert_same(rows, routing.scatter(x))
    assert_close(out, routing.combine(y, weights))
    assert_close(d_x, routing.combine(y))
    assert_close(d_weights, routing.dots(x, y))
    for weighted in (d_y, again):
        assert_same(weighted, routing.scatter(x, weights))


def run_often():
    ep = moe.Group(Mesh(jax.devices()[:RANKS], ("ep",)), "ep", domain_size=2)
    program = jax.jit(by_rank(lambda *arrays: independent_calls(ep, *arrays), ep.mesh))
    results = [jax.block_until_ready(program(*ARGUMENTS)) for _ in range(30)]
    check(*map(np.asarray, results[-1]))


def test_with_threads_to_spare():
    """Unused devices leave the runtime idle threads, on which it starts further collectives."""
    flags = "--xla_cpu_collective_call_terminate_timeout_seconds=30"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "12", "XLA_FLAGS": flags}
    rigs.run_alone("-c", "import test_rounds; test_rounds.run_often()", **settings)


@pytest.mark.rigs("processes-direct", "processes-xla")
def test_over_nccl(rig):
    options = {"transport": rig.transport, "domain_size": 2}
    check(*run(rig, independent_calls, *ARGUMENTS, group_options=options))


@pytest.mark.parametrize("domain_size", [None, 2])
def test_no_loop_holds_a_collective_on_cpus(domain_size):
    ep = moe.Group(Mesh(jax.devices()[:RANKS], ("ep",)), "ep", domain_size=domain_size)
    lists = draw_ragged(np.random.default_rng(74), RANKS, 1, TOKENS, TOKENS)

    def calls(ids, x, y, weights, *lists):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS)
        mapped = jax.vmap(lambda weights: ep.combine(rows, route, weights))
        sliced = jax.vjp(lambda x: ep.ragged_all_to_all(x, x, *lists), x)
        return mapped(jnp.stack([weights, -weights])), sliced[0], sliced[1](x)

    lowered = jax.jit(by_rank(calls, ep.mesh)).lower(*ARGUMENTS, *lists)
    text = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
    others, _, entry = text.partition("\nENTRY ")
    collective = re.compile(r" all-(to-all|reduce|gather)\(")
    assert collective.search(entry)
    assert not collective.search(others)
