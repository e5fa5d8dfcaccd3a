"""Processes that come late, or in another order, while they make and reset groups."""

import concurrent.futures
import contextlib
import time

import pytest

import jax_moe_comm as moe
from jax_moe_comm._base.compat import distributed_store
from jax_moe_comm._runtime import bootstrap, connection, devices

pytestmark = pytest.mark.rigs("hosts-xla")

SHORT, LONG = 1.0, 20.0


@contextlib.contextmanager
def short_timeouts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bootstrap, "_SHORTEST_TIMEOUT", 0)
        distributed_store().wait_at_barrier("start", 60_000)
        yield patch


def tell(event):
    distributed_store().key_value_set(f"events/{event}", "done")


def hear(event):
    distributed_store().blocking_key_value_get(f"events/{event}", 60_000)
    distributed_store().key_value_delete(f"events/{event}")


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except moe.CommError as error:
        return str(error)
    return "done"


def make(world, timeout, **options):
    return outcome(moe.Group, world.mesh(), "ep", timeout=timeout, **options)


def resettable(world, **options):
    """CPU groups have no connection to reset. This one has no endpoints, and every round."""
    return connection.Connection(moe.Group(world.mesh(), "ep", **options)._spec)


@pytest.mark.parametrize(("late", "misses"), [(0, 1), (1, 2)])
def test_a_late_process_joins_the_next_try(rig, late, misses):
    def job(world):
        with short_timeouts():
            if world.process == late:
                hear("gave up")
                failed = []
            else:
                failed = [make(world, SHORT) for _ in range(misses)]
                tell("gave up")
                time.sleep(0.2 * late)  # Either may come to that try first.
            return failed, [make(world, SHORT) for _ in range(2)]

    outcomes = rig.run_each(job, 2)
    assert [joined for _, joined in outcomes] == [["done"] * 2] * 2
    absent = f"process {late} did not answer within 1 s"
    assert [absent in message for message in outcomes[1 - late][0]] == [True] * misses


def test_the_error_has_a_rank_of_the_absent_process(rig):
    def job(world):
        with short_timeouts():
            if world.process == 1:
                return hear("gave up")
            # Process 1 has every second device, so its first is rank 0 of the second team.
            mesh = world.mesh((2, 4), ("ep", "data"))
            ranks = []
            for axes in ("ep", "data"):
                with pytest.raises(moe.CommError) as raised:
                    moe.Group(mesh, axes, timeout=SHORT)
                ranks.append(raised.value.rank)
            tell("gave up")
            return ranks

    assert rig.run_each(job, 8)[0] == [0, 1]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_late_process_gets_no_group_that_the_other_has_given_up(rig, goes_on):
    def job(world):
        with short_timeouts():
            if world.process == 1:
                hear("gave up")
            first = make(world, SHORT)
            if world.process == 0:
                tell("gave up")
            return first, make(world, LONG) if goes_on else "done"

    for first, second in rig.run_each(job, 2):
        assert "did not answer within 1 s" in first
        assert second == "done"


def test_a_process_that_stalls_halfway_fails_too_and_the_next_tries_join(rig):
    def job(world):
        stalls = [lambda: hear("gave up")] * world.process

        def fabric_of(device):
            while stalls:
                stalls.pop()()

        with short_timeouts() as patch:
            patch.setattr(devices, "host_id", lambda: f"host {world.process}")
            patch.setattr(connection.fabric, "fabric_of", fabric_of)
            first = make(world, SHORT)
            if world.process == 0:
                tell("gave up")
            return first, make(world, SHORT)

    for first, second in rig.run_each(job, 2):
        assert "process 1 did not answer" in first
        assert second == "done"


def test_a_late_process_joins_the_next_reset(rig):
    def job(world):
        with short_timeouts(), contextlib.closing(resettable(world, timeout=SHORT)) as group:
            if world.process == 1:
                hear("gave up")
                return None, outcome(group.reset), group._failures._prefix
            first = outcome(group.reset)
            tell("gave up")
            return first, outcome(group.reset), group._failures._prefix

    (first, *early), (_, *late) = rig.run_each(job, 2)
    assert "process 1 did not answer within 1 s, while process 0 waited to reset Group(" in first
    assert early == late == ["done", early[1]]


@pytest.mark.parametrize("other", ["another group", "its reset", "the same group's reset"])
def test_different_orders_fail_at_once_and_leave_nothing_behind(rig, other):
    def job(world):
        with short_timeouts():
            group = resettable(world, timeout=LONG, num_sms=3 if other == "its reset" else 2)
            steps = [
                lambda: make(world, LONG, num_sms=2),
                lambda: (
                    make(world, LONG, num_sms=3)
                    if other == "another group"
                    else outcome(group.reset)
                ),
            ]
            start = time.monotonic()
            message, seconds = steps[world.process](), time.monotonic() - start
            in_order = [step() for step in steps]
            group.close()
            return message, seconds, in_order

    for message, seconds, in_order in rig.run_each(job, 2):
        first, second = message.split("; ")
        assert "process 0 waits to make Group(" in first and "num_sms=2" in first
        assert f"process 1 waits to {'reset' if 'reset' in other else 'make'} Group(" in second
        assert "in the same order" in second
        assert seconds < LONG / 2
        assert in_order == ["done"] * 2


def test_threads_may_make_groups_in_any_order(rig):
    def job(world):
        def make_in_turn(turn):
            time.sleep(3 * bootstrap._USUAL_SECONDS * (turn != world.process))
            return make(world, LONG + turn)

        with short_timeouts(), concurrent.futures.ThreadPoolExecutor(2) as threads:
            return list(threads.map(make_in_turn, range(2)))

    assert rig.run_each(job, 2) == [["done"] * 2] * 2


def test_the_store_keeps_only_the_latest_round(rig):
    def job(world):
        own = bootstrap.Bootstrap(world.devices, 5, LONG)
        for turn in range(3):
            time.sleep(1.5 * bootstrap._USUAL_SECONDS * world.process * (turn == 0))
            sizes = own.run_everywhere(lambda: "x" * (3 << 20))  # Past gRPC's usual limit in all.
        distributed_store().wait_at_barrier("done", 60_000)
        kept = [distributed_store().key_value_dir_get(f"jax_moe_comm{d}") for d in ("/5", "_waits")]
        return list(sizes), [len(entries) for entries in kept]

    assert rig.run_each(job, 2) == [([0, 1], [3, 0])] * 2
