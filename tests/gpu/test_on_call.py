"""What tells whoever runs a job which rank is slow or has failed, and how soon."""

import pickle
import platform
import re
import threading
import time

import jax
import numpy as np
import pytest
from jax import lax

import jax_moe_comm as moe
from jax_moe_comm._base.constants import LowLatency

from cases import assert_same, by_rank
from fused_cases import Case
from trouble import EXPERTS, IDS, RANKS, ROUTING, X, lined_up, own, round_trip

LATE = 1

pytestmark = pytest.mark.timed


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def assert_stands_out(waited, seconds, rank):
    """Processes that take turns on a GPU also wait for each other's time slices."""
    assert waited.shape == (RANKS,)
    assert waited[rank] == 0
    if rank != LATE:
        assert 0.7 * seconds < waited[LATE] < 1.5 * seconds, waited
    assert np.delete(waited, LATE).max() < 0.4 * seconds, waited


@pytest.mark.parametrize("call", ["dispatch", "combine", "small dispatch", "small combine"])
def test_a_late_rank_stands_out(rig, call):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        program, arguments = round_trip(ep, mesh), world.put(mesh, (X, IDS))
        if "combine" in call:
            rows, _, _, route = world.call(ep, program, *arguments)
            program, arguments = jax.jit(by_rank(ep.combine, mesh)), (rows, route)
        program = lined_up(ep, program, *arguments)
        world.call(ep, program, *arguments)
        ep.reset()
        (fresh,) = ep.stats().values()
        for _ in range(2):
            time.sleep(0.5 * (world.process == LATE))
            world.call(ep, program, *arguments)
        return fresh.calls, fresh.waited.sum(), {p: vars(each) for p, each in ep.stats().items()}

    rig.low_latency = LowLatency.WHERE_IT_FITS if "small" in call else LowLatency.NEVER
    for rank, (*fresh, stats) in enumerate(rig.run_each(job, RANKS)):
        assert fresh == [0, 0]
        assert list(stats) == [rank]
        assert stats[rank]["calls"] == (2 if "combine" in call else 4)
        assert_stands_out(stats[rank]["waited"], 1, rank)


@pytest.mark.rigs("direct")
def test_a_late_rank_stands_out_in_the_fused_layer(rig):
    case = Case(ranks=RANKS, tokens=400, hidden=264)

    def job(world):
        mesh = world.mesh()
        ep, given = world.group(mesh), world.put(mesh, case.draw())
        program = lined_up(ep, jax.jit(by_rank(lambda *a: case.step(ep, *a), mesh)), *given)
        world.call(ep, program, *given)
        ep.reset()
        time.sleep(2 * (world.process == LATE))
        world.call(ep, program, *given)
        (stats,) = ep.stats().values()
        return stats.calls, stats.waited

    outcomes = rig.run_each(job, RANKS)
    assert {calls for calls, _ in outcomes} == {outcomes[0][0]} != {0}
    for rank, (_, waited) in enumerate(outcomes):
        assert_stands_out(waited, 2, rank)


def test_a_stuck_call_shows_and_a_lower_timeout_ends_it(rig):
    def job(world):
        mesh = world.mesh()
        ep, seen = world.group(mesh, timeout=200), {}
        arguments = world.put(mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep, mesh), *arguments)
        for _ in range(5):  # From here on, XLA replays a graph.
            world.call(ep, program, *arguments)

        def watch():
            before = ep.stats()[world.process].waited[LATE]
            wait_until(lambda: ep.stats()[world.process].waited[LATE] > before + 1)
            seen.update(vars(ep.stats()[world.process]))
            time.sleep(0.5)  # The other rank looks too, before this one fails the group.
            seen["at"] = time.monotonic()
            ep.set_timeout(0.5)

        outcome = None
        if world.process != LATE:
            (watcher := threading.Thread(target=watch)).start()
            out = own(program(*arguments))[1]
            watcher.join()
            with pytest.raises(moe.CommError) as raised:
                ep.check()
            seconds = time.monotonic() - seen["at"]
            outcome = out, seen, seconds, raised.value, ep.stats()[world.process].calls
        ep.reset()
        ep.close()
        return outcome

    for outcome in filter(None, rig.run_each(job, RANKS)):
        out, seen, seconds, error, calls = outcome
        assert np.isnan(out).all()
        assert seen["calls"] == calls == 10
        assert 1 < seen["waited"][LATE] < 4
        assert seconds < 2
        assert error.rank == pickle.loads(pickle.dumps(error)).rank == LATE
        assert re.search(
            r"rank 1 did not make the call within 0.5 s. That was call 11 since the group was made "
            rf"or reset. Rank 1 is on host {platform.node()}, GPU \w+:\w+:\w+\.\d \(cuda:\d",
            str(error),
        )


def test_a_raised_timeout_holds_until_the_group_is_made_anew(rig):
    def job(world):
        mesh, messages = world.mesh(), []
        arguments = world.put(mesh, (X, IDS))
        for raises in (True, False):
            with world.group(mesh, timeout=0.7) as ep:
                ep.set_timeout(20)
                program = lined_up(ep, round_trip(ep, mesh), *arguments)
                world.call(ep, program, *arguments)
            with world.group(mesh, timeout=0.7) as ep:
                if raises:
                    ep.set_timeout(20)
                time.sleep(2 * (world.process == LATE))
                jax.block_until_ready(program(*arguments))
                messages.append(world.error_message(ep))
                ep.reset()
        return messages

    for raised, anew in rig.run_each(job, RANKS):
        assert raised == "no error"
        assert anew.endswith("rank 1 did not make the call within 0.7 s")


@pytest.mark.any_rig
@pytest.mark.rigs("threads")
def test_a_rank_that_is_late_within_a_program(own_rig):
    """One thread may launch the programs of all ranks, and then only this can hold one back."""

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=31)

        def dawdle(x, seconds):
            time.sleep(float(seconds))
            return x

        def calls(x, ids, seconds):
            seconds *= (lax.axis_index("ep") == LATE).astype(seconds.dtype)
            x = jax.pure_callback(dawdle, jax.ShapeDtypeStruct(x.shape, x.dtype), x, seconds)
            return ep.dispatch(x, ids, num_experts=EXPERTS)[0]

        def given(seconds):
            return world.put(mesh, (X, IDS, np.full(RANKS, seconds, np.float32)))

        program = lined_up(ep, jax.jit(by_rank(calls, mesh, check_vma=False)), *given(0))
        world.call(ep, program, *given(0))
        ep.reset()
        world.call(ep, program, *given(1))
        for rank, stats in ep.stats().items():
            assert_stands_out(stats.waited, 1, rank)
        ep.set_timeout(0.5)
        failed = jax.block_until_ready(program(*given(2)))
        with pytest.raises(moe.CommError, match=r"within 0\.5 s\. That was call 2 ") as raised:
            ep.check()
        ep.reset()
        ep.set_timeout(31)
        return failed, raised.value.rank, world.call(ep, program, *given(0))

    rig = own_rig(RANKS, JAX_PLATFORMS="cuda,cpu")  # A callback needs a CPU device.
    failed, culprit, again = rig.run(job, RANKS)
    assert np.isnan(failed).all()
    assert culprit == LATE
    assert_same(again, ROUTING.scatter(X))
