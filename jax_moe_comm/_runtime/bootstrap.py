"""How the processes of a mesh swap small messages while they set a group up."""

import collections
import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_moe_comm._base.compat import distributed_store
from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import deadlocks
from jax_moe_comm._runtime.rounds import ALL_CAME, Round
from jax_moe_comm._runtime.spec import GroupSpec

# Key-value stores by PJRT client, for clients that were not made through `jax.distributed`.
stores: dict[Any, Any] = {}

# Processes reach set-up at different times, whatever timeout suits their calls.
_SHORTEST_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6
# Most rounds are over by then, and need not look for a deadlock.
_USUAL_SECONDS = 0.5


@dataclasses.dataclass
class _Numbers:
    """Of a group's rounds."""

    latest: int = 0
    oldest_in_store: int = 1


@dataclasses.dataclass
class _Attempt:
    purpose: str
    rounds: int = 0


_numbers: dict[tuple[Any, int], _Numbers] = collections.defaultdict(_Numbers)
_attempt: contextvars.ContextVar[_Attempt | None] = contextvars.ContextVar("attempt", default=None)


@contextlib.contextmanager
def attempt_to(purpose: str) -> Iterator[None]:
    """Marks the rounds of one collective operation. Within another, it is a part of that one.

    A process that comes to the first round after the others have given up waits for their next
    try. In a later round it fails as they did, since they will begin again with the first.
    """
    token = _attempt.set(_attempt.get() or _Attempt(purpose))
    try:
        yield
    finally:
        _attempt.reset(token)


@contextlib.contextmanager
def attempt_on(spec: GroupSpec, verb: str) -> Iterator[None]:
    """`attempt_to` make or reset a group. An error over an absent process gets one of its ranks."""
    with attempt_to(f"{verb} {spec}"):
        try:
            yield
        except PeerAbsentError as error:
            # Processes share a round's verdict as text.
            if absent := re.match(r"process (\d+) did not answer", str(error)):
                error.rank = spec.first_rank_of(int(absent[1]))
            raise


class Bootstrap:
    def __init__(self, devices: Sequence[Any], group_key: int, timeout: float) -> None:
        self._client = devices[0].client
        self._group_key = group_key
        self._numbers = _numbers[self._client, group_key]
        self._timeout = min(max(timeout, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
        self.processes = sorted({device.process_index for device in devices})
        self.process: int = self._client.process_index()

    def store(self) -> Any:
        """The key-value store, or None if the mesh has one process or the job has shut it down."""
        if len(self.processes) == 1:
            return None
        return stores.get(self._client) or distributed_store()

    def round_name(self) -> str:
        """Names the latest call of `run_everywhere` for this group, alike in every process."""
        return self._round(self._numbers.latest).name

    def run_everywhere(self, step: Callable[[], Any]) -> dict[int, Any]:
        """Runs `step` and returns its JSON result on each process.

        If it fails on any process, all of them raise the same CommError, so they stay in step.
        """
        try:
            outcome = {"result": step()}
        except (RuntimeError, OSError) as error:
            outcome = {"error": str(error)}
        outcomes = self._all_gather(outcome)
        for process, outcome in outcomes.items():
            if "error" in outcome:
                where = f"in process {process}, " if len(outcomes) > 1 else ""
                raise CommError(where + outcome["error"])
        return {process: outcome["result"] for process, outcome in outcomes.items()}

    def _all_gather(self, message: Any) -> dict[int, Any]:
        if len(self.processes) == 1:
            return {self.process: message}
        attempt = _attempt.get() or _Attempt("swap messages")
        attempt.rounds += 1
        try:
            messages = self._meet(attempt, [attempt.purpose, attempt.rounds, message])
        except jax.errors.JaxRuntimeError as error:
            raise PeerAbsentError(f"the coordinator of jax.distributed failed: {error}") from error
        # One process stands for all that are at its step.
        steps = {(purpose, step): process for process, (purpose, step, _) in messages.items()}
        if len(steps) > 1:
            purposes = [(process, f"{goal} (step {n})") for (goal, n), process in steps.items()]
            raise PeerAbsentError(deadlocks.out_of_order(purposes))
        return {process: content for process, (*_, content) in messages.items()}

    def _meet(self, attempt: _Attempt, message: Any) -> dict[int, Any]:
        current, missed = self._next_round(), None
        while attempt.rounds == 1 and (verdict := current.verdict()):
            current, missed = self._next_round(), verdict
        current.post(self.process, message)
        if len(current.messages()) == len(self.processes):
            current.decide(ALL_CAME)
        if not (verdict := current.await_verdict(_USUAL_SECONDS)):
            wait = deadlocks.Wait(
                self.process, current.name, self.processes, attempt.purpose, missed
            )
            with deadlocks.ending_any_deadlock(current.store, wait):
                verdict = current.await_verdict(self._timeout) or self._give_up(current, attempt)
        if verdict != ALL_CAME:
            raise PeerAbsentError(verdict)
        self._delete_earlier_rounds()
        return current.messages()

    def _give_up(self, current: Round, attempt: _Attempt) -> str:
        """Returns the verdict, by which the last process may have come just in time."""
        absent = sorted(set(self.processes) - current.messages().keys())
        if not absent:
            return current.decide(ALL_CAME)
        return current.decide(
            f"process {absent[0]} did not answer within {self._timeout:g} s, while process "
            f"{self.process} waited to {attempt.purpose}. {deadlocks.RULE}"
        )

    def _delete_earlier_rounds(self) -> None:
        """All processes have come to the latest round, and so have left those."""
        if self.process == self.processes[0]:
            for number in range(self._numbers.oldest_in_store, self._numbers.latest):
                self._round(number).delete()
        self._numbers.oldest_in_store = self._numbers.latest

    def _next_round(self) -> Round:
        self._numbers.latest += 1
        return self._round(self._numbers.latest)

    def _round(self, number: int) -> Round:
        return Round(self.store(), f"{self._group_key}/{number}")


class PeerAbsentError(CommError):
    """The processes are not at the same step, so no fallback can be agreed on."""
