"""Groups of two domains on GPUs: which transports their hops take, and how they fail."""

import os
import re
import signal
import subprocess
import threading
import time

import jax
import numpy as np
import pytest

import jax_moe_comm as moe
from jax_moe_comm._doctor import diagnosis, layer_timing, report
from jax_moe_comm._runtime import devices

import oracle
from cases import assert_close, assert_route, assert_same, by_rank, draw, draw_ids
from trouble import lined_up, own, refusal

RANKS, EXPERTS, TIMEOUT, CULPRIT = 4, 8, 2.0, 3

_rng = np.random.default_rng(71)
X, IDS = draw(_rng, (RANKS, 20, 256)), draw_ids(_rng, RANKS, 20, 3, EXPERTS)
ROUTING = oracle.Routing(IDS, EXPERTS, moe.Ragged())


def round_trip(ep):
    def calls(x, ids):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS)
        return rows, ep.combine(rows, route), route

    return jax.jit(by_rank(calls, ep.mesh))


@pytest.mark.overlap
@pytest.mark.rigs("processes-direct")
def test_auto_takes_kernels_within_hosts_and_nccl_between_them(rig):
    def job(world):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "host_id", lambda: f"host {world.process // 2}")
            ep = world.group(world.mesh(), transport="auto", timeout=33)
        with ep:
            return ep.transports, *world.call(ep, round_trip(ep), *world.put(ep.mesh, (X, IDS)))

    transports, rows, out, route = rig.run(job, RANKS)
    assert transports == ("direct", "xla")
    assert_same(rows, ROUTING.scatter(X))
    assert_close(out, 3 * X)
    assert_route(route, ROUTING)


@pytest.mark.timed
@pytest.mark.rigs("processes-direct", "processes-nvshmem")
def test_check_names_a_late_rank_while_nccl_still_waits_for_it(rig):
    def job(world):
        ep = world.group(world.mesh(), transport=world.transport, timeout=TIMEOUT, domain_size=2)
        arguments = world.put(ep.mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep), *arguments)
        before = world.call(ep, program, *arguments)  # NCCL connects in the first execution.
        time.sleep((TIMEOUT + 4) * (world.process == CULPRIT))
        start = time.monotonic()
        failed = program(*arguments)
        message, seconds = world.error_message(ep), time.monotonic() - start
        failed = own(failed[1])
        refused = refusal(program, *arguments)
        ep.reset()
        after = world.call(ep, program, *arguments)
        return ep.transports, own(before[1]), failed, message, seconds, refused, own(after[1])

    for rank, outcome in enumerate(rig.run_each(job, RANKS)):
        transports, before, failed, message, seconds, refused, after = outcome
        assert transports == ("direct", "nvshmem" if rig.transport == "nvshmem" else "xla")
        assert_close(before, 3 * X[rank])
        assert_same(after, before)
        assert "rank 3 did not make the call within 2 s" in message
        assert "rank 3 did not make the call" in refused
        assert seconds < TIMEOUT + 3
        # No token that chose an expert in the failed domain looks like a result.
        assert np.isnan(failed[(IDS[rank] >= EXPERTS // 2).any(1)]).all()
        assert (np.isnan(failed) | (failed == before)).all()


@pytest.mark.timed
@pytest.mark.rigs("processes-direct")
def test_check_names_a_whole_domain_that_is_late(rig):
    """No kernel waits for it. The program has no dispatch, and so begins with the outer hop."""

    def job(world):
        ep = world.group(world.mesh(), transport="direct", timeout=TIMEOUT, domain_size=2)
        x, ids = world.put(ep.mesh, (X, IDS))
        route = round_trip(ep)(x, ids)[2]
        program = lined_up(ep, jax.jit(by_rank(ep.redispatch, ep.mesh)), x, route)
        jax.block_until_ready(program(x, route))
        time.sleep(TIMEOUT + 1.5)
        ep.check()  # A pause of all ranks is no failure.
        time.sleep((TIMEOUT + 3) * (world.process >= 2))
        start = time.monotonic()
        rows = program(x, route)
        with pytest.raises(moe.CommError) as error:
            ep.check()
        seconds, rows, refused = time.monotonic() - start, own(rows), refusal(program, x, route)
        ep.reset()
        after = own(world.call(ep, program, x, route))
        return error.value.rank, [str(error.value), refused], seconds, [rows, after]

    for rank, (culprit, messages, seconds, results) in enumerate(rig.run_each(job, RANKS)):
        assert culprit == 2 and seconds < TIMEOUT + 3
        assert all("domain of rank 2 did not make the call within 2 s" in m for m in messages)
        for rows in results:
            assert_same(rows, ROUTING.scatter(X)[rank])


@pytest.mark.timed
@pytest.mark.rigs("processes-direct")
def test_check_raises_in_every_domain_when_a_rank_has_died(own_rig):
    def job(world):
        ep = world.group(world.mesh(), transport="direct", timeout=TIMEOUT, domain_size=2)
        arguments = world.put(ep.mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep), *arguments)
        world.call(ep, program, *arguments)
        ep.reset()  # All ranks are through with that execution.
        if world.process == CULPRIT:
            os.kill(os.getpid(), signal.SIGKILL)
        start = time.monotonic()
        program(*arguments)
        return world.error_message(ep), time.monotonic() - start

    for message, seconds in own_rig(RANKS).run_each(job, RANKS, victim=CULPRIT):
        assert "rank 3 did not make the call within 2 s" in message
        assert seconds < TIMEOUT + 3


@pytest.mark.timed
@pytest.mark.rigs("processes-direct")
def test_all_hear_of_a_rank_that_stalls_while_experts_cross(rig):
    """Their main threads are waiting in XLA's loops, so they only log what `check` would raise."""
    weights, plan = draw(_rng, (RANKS, 24, 512)), np.arange(RANKS * 24)[::-1]

    def job(world):
        ep = world.group(world.mesh(), transport="direct", timeout=TIMEOUT, domain_size=2)
        on_device, heard = world.put(ep.mesh, weights), []
        program = lined_up(
            ep, jax.jit(by_rank(lambda w: ep.move_experts(w, plan), ep.mesh)), on_device
        )
        for _ in range(2):  # NCCL connects in the first execution.
            ep.reset()
            start = time.monotonic()
            before = own(world.call(ep, program, on_device))
            calm = time.monotonic() - start

        def listen():
            while not ep._connection.failure() and time.monotonic() < start + 30:
                time.sleep(0.05)
            heard.append(time.monotonic() - start - calm)

        ep.reset()
        start, pid = time.monotonic(), os.getpid()
        (listener := threading.Thread(target=listen)).start()
        if world.process == CULPRIT:
            script = f"sleep {calm / 4}; kill -STOP {pid}; sleep {calm + 6}; kill -CONT {pid}"
            stopper = subprocess.Popen(["sh", "-c", script])
        failed = own(program(on_device))
        listener.join()
        if world.process == CULPRIT:
            stopper.wait()
        message = world.error_message(ep)
        ep.reset()
        return before, failed, heard[0], message, own(world.call(ep, program, on_device))

    outcomes = rig.run_each(job, RANKS)
    assert "rank 3 did not make the call" in outcomes[2][3]
    assert np.isnan(outcomes[2][1]).any()
    for rank, (before, failed, seconds, _, after) in enumerate(outcomes):
        assert rank == CULPRIT or seconds < TIMEOUT + 2
        assert (np.isnan(failed) | (failed == before)).all()
        assert_same(before, weights[::-1, ::-1][rank])
        assert_same(after, before)


@pytest.mark.timed  # Its one job makes many calls, each of which waits for a time slice.
@pytest.mark.rigs("processes-nvshmem")
def test_the_doctor_checks_and_times_every_transport(rig, tmp_path):
    def job(world):
        world.group(world.mesh()).close()  # The rig keeps other rigs from starting NVSHMEM with it.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layer_timing, "_HIDDEN", 64)  # The rig's pool is small.
            return report.write_report(path, world.process, lambda: diagnosis.examine(2, [1]))

    path = tmp_path / "report.txt"
    outcomes, text = rig.run_each(job, RANKS), path.read_text()
    assert outcomes == [True] * RANKS, text
    assert len(re.findall(r"training step.*: \d+ us fused, \d+ us in turn", text)) == 1
    assert re.findall(r"  (.*): works.*\n +1 token\(s\) a rank: [\d.]+ us", text) == [
        "direct",
        "direct within domains, xla between",
        "stream",
        "stream within domains, xla between",
        "xla",
        "xla within domains, xla between",
        "nvshmem",
        "direct within domains, nvshmem between",
    ]
