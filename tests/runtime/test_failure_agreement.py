"""The processes of a failed group stop at the same execution. The endpoints here are stand-ins."""

import time

import pytest

from jax_moe_comm._runtime import failures
from jax_moe_comm._runtime.bootstrap import Bootstrap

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
