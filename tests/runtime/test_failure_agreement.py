"""The processes of a failed group stop at the same execution. The endpoints here are stand-ins."""

import time

import pytest

from jax_moe_comm._runtime import failures
from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.progress import Progress

pytestmark = pytest.mark.rigs("hosts")


class Endpoint:
    def __init__(self, executions, message=None):
        self.executions, self.reason = executions, message

    def count_executions_anew(self, refusal):
        self.refusal = refusal

    def pause_executions(self):
        return self.executions

    def failure(self):
        return self.reason and failures.Failure(self.reason, 7)


def test_all_run_as_many_executions_as_the_one_that_is_furthest_ahead(rig):
    def job(world):
        bootstrap = Bootstrap(world.devices, 1, 10)
        bootstrap.run_everywhere(lambda: None)
        # The process that is ahead has not failed itself, and its main thread is busy.
        own = [Endpoint(1, "a reason" if world.process else None), Endpoint(3 - world.process)]
        agreement = failures.FailureAgreement(bootstrap, own, Endpoint.failure)
        if world.process == 0:
            bootstrap.run_everywhere(lambda: None)
        outcome = [own[0].refusal(execution) for execution in (3, 4, 5)], agreement.reason()
        if world.process == 1:
            bootstrap.run_everywhere(lambda: None)
        bootstrap.run_everywhere(lambda: None)
        agreement.end(everywhere=True)
        bootstrap.run_everywhere(lambda: None)
        after_reset = failures.FailureAgreement(bootstrap, [Endpoint(0)], Endpoint.failure)
        after_reset.end(everywhere=False)
        return outcome, after_reset.reason(), failures._entries(bootstrap.store())

    assert (
        rig.run_each(job, 2) == [(([None, "a reason", "a reason"], ("a reason", 7)), None, [])] * 2
    )


def test_a_process_that_closes_at_once_still_tells_the_others(rig):
    def job(world):
        bootstrap = Bootstrap(world.devices, 3, 10)
        bootstrap.run_everywhere(lambda: None)
        endpoint = Endpoint(1, "a reason" if world.process else None)
        agreement = failures.FailureAgreement(bootstrap, [endpoint], Endpoint.failure)
        if world.process == 1:
            agreement.end(everywhere=False)
        bootstrap.run_everywhere(lambda: None)
        reason = agreement.reason()
        bootstrap.run_everywhere(lambda: None)
        agreement.end(everywhere=True)
        return reason

    assert rig.run_each(job, 2) == [("a reason", 7)] * 2


def test_a_process_that_never_answers_is_not_awaited_for_ever(rig):
    def job(world):
        bootstrap = Bootstrap(world.devices, 2, 10)
        bootstrap.run_everywhere(lambda: None)
        if world.process == 1:
            return None
        endpoint, start = Endpoint(1, "a reason"), time.monotonic()
        agreement = failures.FailureAgreement(bootstrap, [endpoint], Endpoint.failure)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(failures, "_ANSWER_SECONDS", 0.1)
            refusal = endpoint.refusal(2)
        agreement.end(everywhere=True)
        return refusal, time.monotonic() - start < 5

    assert rig.run_each(job, 2) == [("a reason", True), None]


LAG = "(0, 5, 1, 1)", 1
PROGRESS = {
    # name: each process's calls, the teams, how process 1 leaves, and the failure
    "behind": ((5, 4), [[0, 1]], None, LAG),
    "never came": ((5, 0), [[0, 1]], None, LAG),
    "closed too soon": ((5, 4), [[0, 1]], "close", LAG),
    "closed": ((5, 5), [[0, 1]], "close", None),
    "exits with a call queued": ((5, 4), [[0, 1]], "exit", None),
    "idle": ((5, 5), [[0, 1]], None, None),
    "another team": ((5, 4), [[0], [1]], None, None),
}


@pytest.mark.parametrize("name", PROGRESS)
def test_all_hear_of_a_domain_that_falls_behind_and_of_no_other(rig, name):
    finished, teams, leaves, failure = PROGRESS[name]

    def job(world):
        bootstrap, calls = Bootstrap(world.devices, 4, 10), {world.process: 0}
        bootstrap.run_everywhere(lambda: None)
        network = failures.Network(
            Progress(bootstrap, teams, calls.copy, lambda: 0.5),
            explain=lambda lag: failures.Failure(str(lag[:]), lag.late_rank),
            finish_work=lambda: calls.update({1: 5}),
        )
        agreement = failures.FailureAgreement(bootstrap, [Endpoint(1)], Endpoint.failure, network)
        start, calls[world.process] = time.monotonic(), finished[world.process]
        if world.process == 1 and leaves:
            agreement.end(everywhere=False) if leaves == "close" else agreement._leave_at_exit()
        while not agreement.reason() and time.monotonic() < start + (10 if failure else 2.2):
            time.sleep(0.05)
        outcome = agreement.reason(), time.monotonic() > start + 0.5
        bootstrap.run_everywhere(lambda: None)
        agreement.end(everywhere=True)
        return outcome

    assert rig.run_each(job, 2) == [(failure, True)] * 2
