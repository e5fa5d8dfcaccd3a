"""Lets the processes of a failed group agree on the last execution that they all run.

A program that raises on one process and runs on another would leave the second waiting for ever in
the program's NCCL collectives. So when a group fails, each process announces how many executions it
has begun, in the key-value store of `jax.distributed`. All of them run as many as the one that is
furthest ahead, with NaN results, and all of them raise in the next.
"""

import atexit
import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import jax

from jax_moe_comm._runtime.bootstrap import Bootstrap
from jax_moe_comm._runtime.progress import Lag, Progress

_DIRECTORY = "jax_moe_comm_failures"
_POLL_SECONDS = 0.25
_MOST_POLLS_A_SECOND = 500  # Over all processes, since one server answers them.
# A process that has not answered by then is taken to have died, or to have closed the group.
_ANSWER_SECONDS = 10.0

Entries = list[tuple[str, str]]


class Failure(NamedTuple):
    message: str
    rank: int  # The one at fault.


class Network(NamedTuple):
    """For a group that uses NCCL too. Its main thread may wait for ever, so failures are logged."""

    progress: Progress
    explain: Callable[[Lag], Failure]
    finish_work: Callable[[], Any]  # Waits for what is queued on this process's devices.


class _Announcement(TypedDict):
    executions: int
    reason: Failure | None  # None from a process that has only heard of the failure.


class FailureAgreement:
    """It lasts from when a group is made or reset until it is reset or closed."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        endpoints: Sequence[Any],
        error_of: Callable[[Any], Failure | None],
        network: Network | None = None,
    ) -> None:
        self._network = network
        self._lag: Failure | None = None
        self._bootstrap = bootstrap
        self._error_of = error_of
        self._endpoints = endpoints
        self._prefix = f"{_DIRECTORY}/{bootstrap.round_name()}/"
        self._lock = threading.Lock()
        self._own: _Announcement | None = None
        self._announced_at = 0.0
        self._agreed: list[_Announcement] = []
        self._has_ended = False
        for endpoint in endpoints:
            endpoint.count_executions_anew(self._refusal)
        if len(bootstrap.processes) > 1:
            _agreements.add(self)
            _start_answering()

    def local_reason(self) -> Failure | None:
        return next(filter(None, map(self._error_of, self._endpoints)), self._lag)

    def reason(self) -> Failure | None:
        """Why the group has failed, here or in a process that has announced it."""
        self._announce_own_failure()
        return self.local_reason() or _first_reason(self._announcements(_entries))

    def seconds_known(self) -> float:
        """For how long this process has known of a failure. It asks no other process."""
        self._announce_own_failure()
        return time.monotonic() - self._announced_at if self._own else 0.0

    def end(self, *, everywhere: bool) -> None:
        """`everywhere` says that no process will read the announcements again."""
        if not everywhere:
            self._announce_own_failure()
            self._post_progress()
        elif self._network:
            self._network.progress.delete()
        with self._lock:
            self._has_ended = True
        _agreements.discard(self)
        if everywhere and self._own and (store := self._bootstrap.store()):
            store.key_value_delete(f"{self._prefix}{self._bootstrap.process}")

    def _announce_own_failure(self) -> None:
        """At once, since this process may leave before its thread has looked again."""
        if self.local_reason():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._announce()

    def _post_progress(self) -> None:
        if self._network:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The job may be ending.
                self._network.progress.post(is_last=True)

    def _leave_at_exit(self) -> None:
        """Calls that are still queued will be made, and the others must not miss them."""
        if self._network:
            with contextlib.suppress(RuntimeError):  # Work that failed is over too.
                self._network.finish_work()
            self._post_progress()

    def _answer(self, entries: Callable[[Any], Entries]) -> None:
        if self._network and not (self._own or self._announcements(entries)):
            lag = self._network.progress.find_lag()
            self._lag = self._network.explain(lag) if lag else self._lag
        if self._own is None and (self.local_reason() or self._announcements(entries)):
            self._announce()
            reason = self.local_reason() or _first_reason(self._announcements(entries))
            if reason and self._network and not self._has_ended:
                logging.getLogger("jax_moe_comm").error("jax_moe_comm: %s", reason.message)

    def _refusal(self, execution: int) -> str | None:
        """XLA's threads call it before each execution, once this process knows of a failure."""
        self._announce()
        deadline = time.monotonic() + _ANSWER_SECONDS + self._poll_seconds()
        while not self._agreed:
            found = self._announcements(_entries) or [self._own or _NOTHING_BEGUN]
            if len(found) == len(self._bootstrap.processes) or time.monotonic() > deadline:
                self._agreed = found
            else:
                time.sleep(self._poll_seconds() / 4)
        if execution <= max(announcement["executions"] for announcement in self._agreed):
            return None
        reason = self.local_reason() or _first_reason(self._agreed)
        return reason.message if reason else "the group has failed"

    def _announce(self) -> None:
        with self._lock:
            if self._own or self._has_ended:
                return
            executions = max(endpoint.pause_executions() for endpoint in self._endpoints)
            self._announced_at = time.monotonic()
            self._own = own = _Announcement(executions=executions, reason=self.local_reason())
            if store := self._bootstrap.store():
                store.key_value_set(f"{self._prefix}{self._bootstrap.process}", json.dumps(own))

    def _announcements(self, entries: Callable[[Any], Entries]) -> list[_Announcement]:
        found = entries(store) if (store := self._bootstrap.store()) else []
        return [json.loads(value) for key, value in found if key.startswith(self._prefix)]

    def _poll_seconds(self) -> float:
        return max(_POLL_SECONDS, len(self._bootstrap.processes) / _MOST_POLLS_A_SECOND)


_NOTHING_BEGUN = _Announcement(executions=0, reason=None)
_agreements: set[FailureAgreement] = set()


def _entries(store: Any) -> Entries:
    return store.key_value_dir_get(_DIRECTORY)


def _first_reason(announcements: Sequence[_Announcement]) -> Failure | None:
    return next((Failure(*each["reason"]) for each in announcements if each["reason"]), None)


@functools.cache
def _start_answering() -> None:
    """A thread answers for the process, whose main thread may be asleep or waiting for its GPU."""
    is_exiting = threading.Event()

    def keep_answering() -> None:
        pause = _POLL_SECONDS
        while not is_exiting.wait(pause):
            entries = functools.cache(_entries)  # One request serves all groups.
            for agreement in _agreements.copy():
                pause = max(pause, agreement._poll_seconds())
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # The job may be ending.
                    agreement._answer(entries)

    def stop() -> None:
        for agreement in _agreements.copy():
            agreement._leave_at_exit()
        is_exiting.set()  # A request that returned while Python exits would abort the process.
        thread.join(1)

    thread = threading.Thread(target=keep_answering, name="jax_moe_comm failures", daemon=True)
    thread.start()
    atexit.register(stop)
