"""Fused calls keep the promises of an exchange: under delays, beside other work and in failures."""

import contextlib
import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_moe_comm._base.constants import DelayPoint
from jax_moe_comm._parts.weights import MATRICES

from cases import assert_same, by_rank
from fused_cases import Case
from test_fused import assert_near
from test_load import long_matmuls
from trouble import lined_up, own

pytestmark = pytest.mark.rigs("direct")

CASE = Case(ranks=3, tokens=400, hidden=264)
WITH_ADAPTERS = dataclasses.replace(CASE, rank=8, frozen=MATRICES)
in_both_cases = pytest.mark.parametrize("case", [CASE, WITH_ADAPTERS], ids=["weights", "adapters"])


def count_right_steps(rig, case, steps, points, beside=None, group_options=(), **delays):
    """Takes turns between two problems, so that a row that is read too early is a wrong one."""
    problems = [case.draw(seed) for seed in range(2)]

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=23, **dict(group_options))
        on_device = world.put(mesh, problems)
        separate = jax.jit(by_rank(lambda *given: case.step(ep, *given, is_fused=False), mesh))
        expected = [world.call(ep, separate, *problem) for problem in on_device]
        world.inject_faults(ep, points, **delays)

        def step(tally, problem, expected):
            same = jax.tree.map(lambda a, b: (a == b).all(), case.step(ep, *problem), expected)
            return tally + jnp.stack(jax.tree.leaves(same)).all().astype(tally.dtype)

        program, tally = (
            jax.jit(by_rank(step, mesh)),
            world.put(mesh, np.zeros(case.ranks, np.int32)),
        )
        with beside(world, ep) if beside else contextlib.nullcontext():
            for index in range(steps):
                tally = world.call(ep, program, tally, on_device[index % 2], expected[index % 2])
        return tally

    return rig.run(job, case.ranks)


@pytest.mark.timed
@pytest.mark.any_rig
@in_both_cases
def test_random_delays_everywhere(rig, delays, case):
    case = dataclasses.replace(case, ranks=max(rig.most_side_by_side(), 3))
    steps = 6 if rig.takes_turns(case.ranks) else 300
    assert (count_right_steps(rig, case, steps, list(DelayPoint), random_ns=40_000) == steps).all()


@pytest.mark.rigs("threads-direct")
@pytest.mark.parametrize(
    "point",
    [DelayPoint.BEFORE_ARRIVAL, DelayPoint.BEFORE_TILES, DelayPoint.BEFORE_LENDING],
    ids=lambda point: point.name,
)
@pytest.mark.any_rig
@in_both_cases
def test_each_kernel_waits_for_the_other(rig, delays, point, case):
    case = dataclasses.replace(case, style="one expert")  # Most rows are then in spare slots.
    assert (count_right_steps(rig, case, 4, [point], fixed_ns=300_000) == 4).all()


@pytest.mark.rigs("threads-direct")
@pytest.mark.any_rig
def test_one_block_may_do_all_of_the_exchange(rig, delays):
    assert (count_right_steps(rig, CASE, 4, [DelayPoint.BEFORE_TICKETS], fixed_ns=10**6) == 4).all()


@pytest.mark.timed
@pytest.mark.rigs("threads-direct")
@in_both_cases
def test_beside_a_long_matmul(rig, case):
    assert (count_right_steps(rig, case, 4, [], beside=long_matmuls) == 4).all()


@pytest.mark.rigs("processes-direct")
@pytest.mark.any_rig
def test_in_a_loop_beside_nccl_and_another_group(rig):
    """Each process replays the loop from a graph."""
    case = dataclasses.replace(CASE, ranks=2)
    ids, cotangent, arrays = case.draw()

    def job(world):
        mesh = world.mesh()
        groups = [world.group(mesh), world.group(mesh, num_sms=2)]

        def steps(is_fused, ids, cotangent, arrays):
            def step(x, _):
                one, other = (case.step(ep, ids, x, arrays, is_fused) for ep in groups)
                return jnp.sin(one["x"] + other["x"]), (one, lax.psum(x, "ep") + x)

            return lax.scan(step, cotangent, length=4)

        program = jax.jit(by_rank(lambda *given: [steps(f, *given) for f in (True, False)], mesh))
        return world.call(groups, program, *world.put(mesh, (ids, cotangent, arrays)))

    fused, separate = rig.run(job, case.ranks)
    assert np.isfinite(np.float32(fused[0])).all()
    jax.tree.map(assert_same, fused, separate)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("trouble", "case"),
    [
        ("absent", CASE),
        ("stalled", dataclasses.replace(CASE, kind="clamped")),
        ("other widths", CASE),
        ("other widths", WITH_ADAPTERS),
    ],
    ids=["absent", "stalled", "other widths", "other widths of adapters"],
)
def test_a_failure_names_the_rank_and_poisons_every_result(rig, delays, trouble, case):
    """Rank 1 takes part in the routing, so the first call to fail is fused, or lends adapters."""
    timeout = {"absent": 2.1, "stalled": 0.2, "other widths": 2.3}[trouble]
    arguments, wider = case.draw(), dataclasses.replace(case, inner=80).draw()

    def job(world):
        mesh, is_odd = world.mesh(), world.process == 1
        ep = world.group(mesh, timeout=timeout)
        given = world.put(mesh, arguments)

        def compiled(step, given):
            return lined_up(ep, jax.jit(by_rank(step, mesh)), *given)

        def of_routing(ids, cotangent, arrays):
            return case.layer_with_usage(ep, ids, arrays)[1].rows

        def of_all(*given):
            return case.step(ep, *given)

        if is_odd and trouble == "stalled":
            world.inject_faults(ep, [DelayPoint.BEFORE_LENDING], fixed_ns=400_000_000)
        odd_given = world.put(mesh, wider) if is_odd and trouble == "other widths" else given
        program = compiled(of_routing if is_odd and trouble == "absent" else of_all, odd_given)
        start = time.monotonic()
        results, message = own(program(*odd_given)), world.error_message(ep)
        seconds = time.monotonic() - start
        ep.reset()
        world.inject_faults(ep)
        again = own(compiled(of_all, given)(*given)) if trouble != "stalled" else {}
        return results, message, seconds, again

    expected = case.dense_step(*arguments)["y"]
    for rank, (results, message, seconds, again) in enumerate(rig.run_each(job, case.ranks)):
        if again:
            assert_near({"y": again["y"]}, {"y": expected[rank]}, 0.02)
        if again and not case.rank:  # Adapters make the values too large for this bound.
            np.testing.assert_allclose(np.float32(again["y"]), expected[rank], atol=0.2)
        if rank == 1:
            continue
        call = "lending experts" if case.rank else "dispatch"
        assert message.startswith(f"{call} failed"), message
        assert {
            "absent": "rank 1 did not make the call",
            "stalled": "rank 1 began the call but did not finish it",
            "other widths": "disagree on the call",
        }[trouble] in message
        assert seconds < timeout + 2
        for name, result in results.items():
            assert np.isnan(np.float32(result)).all(), name
