"""Making, closing and dropping groups hangs nothing and leaves nothing behind."""

import ctypes
import gc
import os
import re
import time

import pytest

import jax_moe_comm as moe

from cases import assert_same
from trouble import (
    IDS,
    RANKS,
    ROUTING,
    X,
    assert_poisoned,
    driver,
    lined_up,
    own,
    refusal,
    round_trip,
)


@pytest.mark.any_rig
def test_a_closed_group_fails_cleanly_and_an_equal_one_revives_its_programs(rig):
    def job(world):
        mesh = world.mesh()
        arguments = world.put(mesh, (X, IDS))
        with world.group(mesh, num_sms=6) as ep:
            program = round_trip(ep, mesh)
            world.group(mesh, num_sms=6).close()  # An equal group does not take this one with it.
            for _ in range(5):
                before = world.call(ep, program, *arguments)[0]
        refused = refusal(program, *arguments)
        with world.group(mesh, num_sms=6) as ep:
            after = world.call(ep, program, *arguments)[0]
        return before, "the group is closed" in refused, after

    before, was_refused, after = rig.run(job, RANKS)
    assert was_refused
    assert_same(before, ROUTING.scatter(X))
    assert_same(after, before)


@pytest.mark.any_rig
def test_a_group_on_other_types_of_axes_leaves_an_open_one_alone(rig):
    def job(world):
        mesh = world.mesh()
        arguments = world.put(mesh, (X, IDS))
        with world.group(mesh, num_sms=7) as ep:
            program = round_trip(ep, mesh)
            world.call(ep, program, *arguments)
            calls = [min(stats.calls for stats in ep.stats().values())]
            with world.group(world.mesh(explicit=True), num_sms=7):
                calls.append(min(stats.calls for stats in ep.stats().values()))
            return calls, world.call(ep, program, *arguments)[0]

    (calls_before, calls_after), rows = rig.run(job, RANKS)
    assert calls_after == calls_before > 0
    assert_same(rows, ROUTING.scatter(X))


def test_a_group_that_one_rank_closes_fails_the_others_at_once(rig):
    def job(world):
        mesh = world.mesh()
        with world.group(mesh, num_sms=5) as ep:
            arguments = world.put(mesh, (X, IDS))
            program = lined_up(ep, round_trip(ep, mesh), *arguments)
            world.call(ep, program, *arguments)
            if world.process == 1:
                return None
            start = time.monotonic()
            return own(program(*arguments)), time.monotonic() - start, world.error_message(ep)

    for rank, outcome in enumerate(rig.run_each(job, RANKS)):
        if rank != 1:
            assert_poisoned(*outcome[0])
            assert outcome[1] < 5
            assert outcome[2] == f"dispatch failed on rank {rank}: rank 1 has closed the group"


@pytest.mark.rigs("processes")
@pytest.mark.any_rig
def test_a_dropped_group_still_runs_and_exits_cleanly(own_rig, tmp_path):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        arguments = world.put(mesh, (X, IDS))
        program = lined_up(ep, round_trip(ep, mesh), *arguments)
        if world.devices[1] in world.own_devices:
            del ep
            gc.collect()
        return program(*arguments)[0]

    rig = own_rig(RANKS, TMPDIR=str(tmp_path))
    assert_same(rig.run(job, RANKS), ROUTING.scatter(X))
    assert set(rig.finish()) == {0}
    assert not list(tmp_path.glob("jax_moe_comm*"))


def free_bytes(world):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver(world).cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


@pytest.mark.alone
@pytest.mark.rigs("processes")
@pytest.mark.any_rig
def test_a_hundred_groups_leak_nothing(own_rig):
    def job(world):
        mesh = world.mesh()
        anchor = world.group(mesh)
        usage = []
        for first, count in [(30, 3), (40, 100)]:
            for timeout in range(first, first + count):
                world.group(mesh, timeout=timeout).close()
            anchor.reset()  # The other process has closed its groups too.
            usage.append((free_bytes(world), len(os.listdir("/proc/self/fd"))))
            anchor.reset()
        return usage

    for (free, descriptors), (free_after, descriptors_after) in own_rig(2).run_each(job, 2):
        assert free - free_after <= 4 << 20  # The driver's pages are 2 MiB, in each process.
        assert descriptors_after == descriptors


@pytest.mark.alone
@pytest.mark.rigs("processes-stream", "processes-nvshmem")
def test_a_workspace_that_does_not_fit(own_rig):
    def job(world):
        mesh = world.mesh()
        world.group(mesh)
        cuda, size = driver(world), 1 << 36
        while size >= 4 << 20:
            if cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)) != 0:
                size //= 2
        with pytest.raises(moe.CommError) as raised:
            world.group(mesh, timeout=30)
        return str(raised.value)

    assert re.search(r"allocating a workspace of \d{7,} bytes", own_rig(1).run(job, 1))
