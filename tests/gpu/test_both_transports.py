"""What only shows when `direct` and `stream` are set side by side, or FIFOs run full."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe_comm as moe

import oracle
from cases import assert_close, assert_route, assert_same, by_rank, draw, draw_ids

EXPERTS = 16

# These tests name their transports, so they run once per kind of rig.
pytestmark = pytest.mark.rigs("stream")


def problem(ranks, tokens, width, style="messy"):
    rng = np.random.default_rng(15)
    ids = draw_ids(rng, ranks, tokens, 4, EXPERTS, style)
    return draw(rng, (ranks, tokens, width), jnp.bfloat16), ids, draw(rng, ids.shape)


def there_and_back(ep, x, ids, weights):
    rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=moe.Ragged(len(x) * 4 * ep.size))
    out, pull_back = jax.vjp(lambda y, w: ep.combine(y, route, w), rows, weights)
    return rows, out, *pull_back(out), route


def assert_matches_oracle(results, x, ids, weights):
    routing = oracle.Routing(ids, EXPERTS, moe.Ragged(ids.size))
    rows, out, dy, *_ = results
    assert_same(rows, routing.scatter(x))
    assert_same(out, routing.combine(rows, weights))
    assert_same(dy, routing.scatter(out, weights))


@pytest.mark.any_rig
def test_same_bits(rig):
    problems = [problem(4, 50, 2200), problem(4, 20, 301)]

    def job(world):
        mesh = world.mesh()
        arguments, results = world.put(mesh, problems), []
        for transport in ("direct", "stream"):
            ep = world.group(mesh, transport=transport)
            program = by_rank(lambda *all, ep=ep: [there_and_back(ep, *a) for a in all], mesh)
            results.append(world.call(ep, jax.jit(program), *arguments))
        return results

    jax.tree.map(assert_same, *rig.run(job, 4))


def test_auto_takes_direct_alone_and_has_no_fifos(rig):
    problems = [problem(3, 2, 64), problem(3, 100, 8192), problem(3, 1, 512)]

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, transport="auto")
        program = jax.jit(by_rank(lambda *all: [there_and_back(ep, *a) for a in all], mesh))
        arguments = world.put(mesh, problems)
        (endpoint,) = ep._connection.endpoints.values()
        return ep.transports, endpoint.workspace_bytes(), world.call(ep, program, *arguments)

    transports, workspace_bytes, results = rig.run(job, 3)
    assert transports == ("direct",)
    assert workspace_bytes < 20 << 20  # Cells take 16 MiB, and FIFOs would add 27.
    for result, arguments in zip(results, problems, strict=True):
        assert_matches_oracle(result, *arguments)


@pytest.mark.rigs("stream", "nvshmem")
@pytest.mark.parametrize("fenced", [False, True], ids=["LL128", "fenced"])
@pytest.mark.parametrize("style", ["messy", "one expert"])
def test_fifos_wrap_and_wait_for_a_slow_receiver(rig, style, fenced):
    """One block gives each warp about 100 steps a call, through FIFOs of three entries.

    The last rank starts late. With one expert it also has all the rows to store and add up.
    """
    arguments = problem(2, 200, 8000, style)

    def job(world):
        mesh = world.mesh()
        os.environ["JAX_MOE_COMM_FENCED"] = str(int(fenced))
        # The choice is made once for a group, so each needs an identity of its own.
        ep = world.group(mesh, num_sms=1, timeout=21 + fenced)
        ep.reset()
        os.environ.pop("JAX_MOE_COMM_FENCED", None)
        program = jax.jit(by_rank(lambda *a: there_and_back(ep, *a), mesh))
        on_device = world.put(mesh, arguments)
        time.sleep(0.3 * world.process)
        results = program(*on_device)
        ep.check()
        (endpoint,) = ep._connection.endpoints.values()
        ep.reset()
        return results, endpoint.is_fenced()

    results, was_fenced = rig.run(job, 2)
    assert was_fenced or not fenced
    assert_matches_oracle(results, *arguments)


@pytest.mark.rigs("stream", "nvshmem")
def test_ranks_in_several_windows(rig):
    """Past 32 ranks, each warp serves a window of them. Here a window is three."""
    problems = [problem(8, 40, 1400), problem(8, 3, 9)]

    def calls(ep, x, ids, weights):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=moe.PerRank())
        return there_and_back(ep, x, ids, weights), rows, route

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=23)
        world.inject_faults(ep, window=3)
        program = jax.jit(by_rank(lambda *all: [calls(ep, *a) for a in all], mesh))
        return world.call(ep, program, *world.put(mesh, problems))

    for (results, rows, route), (x, ids, weights) in zip(rig.run(job, 8), problems, strict=True):
        assert_matches_oracle(results, x, ids, weights)
        routing = oracle.Routing(ids, EXPERTS, moe.Ragged(ids.size))
        assert_close(results[3], routing.dots(results[1], results[0]))
        assert_route(results[4], routing)
        routing = oracle.Routing(ids, EXPERTS, moe.PerRank())
        assert_same(rows, routing.scatter(x))
        assert_route(route, routing)


def test_workspace_of_eight_ranks_is_at_most_128_mib(rig):
    def job(world):
        ep = world.group(world.mesh(), transport="stream")
        return max(endpoint.workspace_bytes() for endpoint in ep._connection.endpoints.values())

    assert 0 < rig.run(job, 8) <= 128 << 20
