"""A rank that is late, stuck or dead fails the others in time, and they say which it was."""

import contextlib
import os
import signal
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_moe_comm._base.constants import DelayPoint, LowLatency

from cases import assert_close, assert_same, by_rank
from trouble import (
    EXPERTS,
    IDS,
    RANKS,
    ROUTING,
    TOP_K,
    X,
    assert_poisoned,
    lined_up,
    own,
    refusal,
    round_trip,
)

TIMEOUT = 2.0
CULPRIT = 1

pytestmark = pytest.mark.timed


def test_a_rank_that_is_just_in_time(rig):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=2 * TIMEOUT)
        arguments = world.put(mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep, mesh), *arguments)
        world.call(ep, program, *arguments)
        time.sleep(1.8 * TIMEOUT * (world.process == CULPRIT))
        return program(*arguments)[0], world.error_message(ep)

    rows, message = rig.run(job, RANKS)
    assert message == "no error"
    assert_same(rows, ROUTING.scatter(X))


def plant_canaries(device, freed):
    """Arrays that take over the memory at `freed`, a list of addresses and sizes."""
    canaries = [
        jax.device_put(np.full(size, 0x5A, np.uint8), device)
        for _, size in freed
        for _ in range(40)
    ]
    spans = [(canary.unsafe_buffer_pointer(), canary.size) for canary in canaries]
    assert all(any(a < start + size and start < a + b for a, b in spans) for start, size in freed)
    return canaries


@pytest.mark.overlap
def test_a_late_rank_writes_nothing_and_reset_mends_the_group(rig):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=TIMEOUT)
        arguments = world.put(mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep, mesh), *arguments)
        for _ in range(5):  # From here on, XLA replays a graph.
            jax.block_until_ready(program(*arguments))
        if world.process == CULPRIT:
            time.sleep(TIMEOUT + 1.5)
        start = time.monotonic()
        results = jax.block_until_ready(program(*arguments))
        seconds = time.monotonic() - start
        failed = jax.tree.map(np.copy, own(results))
        rows = results[0].addressable_data(0)
        freed = [(rows.unsafe_buffer_pointer(), rows.nbytes)]
        del rows, results
        canaries = plant_canaries(world.devices[world.process], freed)
        refused, message = refusal(program, *arguments), world.error_message(ep)
        ep.reset()  # Also waits for the late rank.
        are_alive = all((np.asarray(canary) == 0x5A).all() for canary in canaries)
        return (
            failed,
            seconds,
            refused,
            message,
            are_alive,
            own(program(*arguments))[0],
            world.error_message(ep),
        )

    for rank, outcome in enumerate(rig.run_each(job, RANKS)):
        failed, seconds, refused, message, are_alive, rows, after = outcome
        if rank != CULPRIT:
            assert TIMEOUT - 0.5 < seconds < TIMEOUT + 1
        assert_poisoned(*failed)
        assert message == f"dispatch failed on rank {rank}: rank 1 did not make the call within 2 s"
        assert message in refused
        assert are_alive
        assert_same(rows, ROUTING.scatter(X)[rank])
        assert after == "no error"


def test_a_late_rank_fails_even_if_all_its_rows_have_come(rig):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=TIMEOUT)
        x = world.put(mesh, X[:, :RANKS])
        program = lined_up(ep, jax.jit(by_rank(ep.all_to_all, mesh)), x)
        world.call(ep, program, x)
        time.sleep((TIMEOUT + 1.5) * (world.process == CULPRIT))
        outcome = own(program(x)), world.error_message(ep)
        ep.reset()
        return outcome

    for rank, (out, message) in enumerate(rig.run_each(job, RANKS)):
        assert np.isnan(out).all()
        assert message.startswith(f"all_to_all failed on rank {rank}: rank 1 did not make")


def test_a_loop_that_never_checks_stops_after_one_timeout(rig):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=TIMEOUT)
        x, ids = world.put(mesh, (X, IDS))
        trip = round_trip(ep, mesh)

        def layers(x, ids):  # Enough calls for XLA to put them in a graph.
            return trip(trip(trip(x, ids)[1], ids)[1], ids)[1] / 27

        step = lined_up(ep, jax.jit(layers), x, ids)
        for _ in range(8):
            x = step(x, ids)
        # These steps are not timed, as each of their calls waits for other processes' time slices.
        jax.block_until_ready(x)
        start, stopped_by = time.monotonic(), "nothing"
        try:
            for _ in range(0 if world.process == CULPRIT else 20_000):
                x = step(x, ids)
            jax.block_until_ready(x)
        except Exception as error:
            stopped_by = str(error)
        seconds = time.monotonic() - start
        ep.reset()
        return stopped_by, seconds

    for rank, (stopped_by, seconds) in enumerate(rig.run_each(job, RANKS)):
        if rank != CULPRIT:
            assert f"dispatch failed on rank {rank}: rank 1 did not make the call" in stopped_by
            assert seconds < 2 * TIMEOUT


@pytest.mark.rigs("processes")
@pytest.mark.parametrize("teams", [1, 2])
def test_a_step_with_a_collective_fails_on_all_ranks_and_hangs_on_none(rig, teams):
    """A rank that raised instead of running a step would leave the others waiting in NCCL."""
    x, ids, axes = np.tile(X[:2], (teams, 1, 1)), np.tile(IDS[:2], (teams, 1, 1)), ("data", "ep")

    def job(world):
        mesh = world.mesh((teams, 2), axes)
        ep = world.group(mesh, timeout=TIMEOUT)

        def calls(x, ids):
            out = ep.combine(*ep.dispatch(x, ids, num_experts=EXPERTS))
            return jax.lax.pcast(jax.lax.psum(out, axes), axes, to="varying")

        arguments = world.put(mesh, (x, ids), P(axes))
        step = lined_up(ep, jax.jit(by_rank(calls, mesh, axes)), *arguments)
        before = own(world.call(ep, step, *arguments))
        ep.reset()
        time.sleep(2 * TIMEOUT * (world.process == CULPRIT))
        queued = [step(*arguments) for _ in range(3)]
        outcome = own(queued), world.error_message(ep), refusal(step, *arguments)
        ep.reset()
        return before, *outcome, own(world.call(ep, step, *arguments))

    for before, queued, message, refused, after in rig.run_each(job, 2 * teams):
        assert np.isnan(queued).all()
        assert "rank 1 did not make the call within 2 s" in message
        assert "rank 1 did not make the call within 2 s" in refused
        assert_close(before, teams * TOP_K * X[:2].sum(0))
        assert_same(after, before)


def prepare_to_die(world, ep, when):
    if world.process == CULPRIT:
        world.inject_faults(
            ep,
            [DelayPoint.AFTER_HANDSHAKE, DelayPoint.IN_FIFO_STEP],
            fixed_ns=int(3 * TIMEOUT * 1e9),
        )
        threading.Timer(
            TIMEOUT / 2 * (when == "during"), os.kill, [os.getpid(), signal.SIGKILL]
        ).start()
        time.sleep(60 * (when == "before"))


@pytest.mark.rigs("processes")
@pytest.mark.parametrize("call", ["dispatch", "combine"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_killed_rank(own_rig, delays, when, call):
    check_killed_rank(own_rig(RANKS), when, call, LowLatency.NEVER)


@pytest.mark.rigs("processes-direct")
@pytest.mark.parametrize("call", ["dispatch", "combine"])
def test_a_rank_killed_in_a_low_latency_call_makes_none_trap(own_rig, delays, call):
    check_killed_rank(own_rig(RANKS), "during", call, LowLatency.WHERE_IT_FITS)


def check_killed_rank(rig, when, call, low_latency):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=TIMEOUT)
        program, arguments = round_trip(ep, mesh), world.put(mesh, (X, IDS))
        if call == "combine":
            rows, _, _, route = world.call(ep, lined_up(ep, program, *arguments), *arguments)
            program, arguments = jax.jit(by_rank(ep.combine, mesh)), (rows, route)
        program = lined_up(ep, program, *arguments)
        prepare_to_die(world, ep, when)
        start = time.monotonic()
        results, message = program(*arguments), world.error_message(ep)
        (endpoint,) = ep._connection.endpoints.values()
        return None if endpoint.has_trapped() else own(results), time.monotonic() - start, message

    rig.low_latency = low_latency
    # Only there can a peer that stops be about to write to XLA's buffers.
    traps = (rig.transport, when, low_latency) == ("direct", "during", LowLatency.NEVER)
    fault = "did not make the call" if when == "before" else "began the call but did not finish it"
    for rank, (results, seconds, message) in zip(
        [0, 2], rig.run_each(job, RANKS, CULPRIT), strict=True
    ):
        assert message == f"{call} failed on rank {rank}: rank 1 {fault} within 2 s"
        assert seconds < TIMEOUT + 1
        if traps:
            assert results is None
        elif call == "dispatch":
            assert_poisoned(*results)
        else:
            assert np.isnan(results).all()


@pytest.mark.rigs("processes-direct")
def test_a_process_that_is_stuck_after_a_trap_says_why_and_ends(own_rig, delays, capfd):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=TIMEOUT)
        arguments = world.put(mesh, (X[:2], IDS[:2]))
        program = lined_up(ep, round_trip(ep, mesh), *arguments)
        prepare_to_die(world, ep, "during")
        with contextlib.suppress(Exception):
            own(program(*arguments))  # This copy to the host raises, or never returns.
        time.sleep(60)

    rig = own_rig(2)
    rig.low_latency = LowLatency.NEVER
    with pytest.raises(EOFError):
        rig.run_each(job, 2, CULPRIT)
    assert "dispatch failed on rank 0: rank 1 began the call but" in capfd.readouterr().err
