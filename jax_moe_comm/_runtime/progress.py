"""Notices a domain that falls behind, for which the others would wait in NCCL with no deadline.

All ranks of a group make the same calls of the kernels within their domains, and one of those comes
before each hop between domains. So a process whose calls have come to a stop posts their number in
the key-value store. If they still stand there after the timeout, it reads the others' numbers. Any
rank with fewer is as late as one that a kernel would have given up on.
"""

import dataclasses
import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from jax_moe_comm._runtime.bootstrap import Bootstrap

_DIRECTORY = "jax_moe_comm_progress"
# A process posts a number once it has seen it twice. A kernel's own error, which names the very
# rank, is also announced within this time.
_POLLS_TO_POST = 3


class Lag(NamedTuple):
    rank: int  # One of this process, which has finished `calls`.
    calls: int
    late_rank: int
    late_position: int


@dataclasses.dataclass
class _Stop:
    calls: int
    since: float
    is_settled: bool = False  # Whether all others are known to have come as far.
    suspicions: int = 0


class Progress:
    """It lasts from when a group is made or reset until it is reset or closed.

    Args:
      teams: flat mesh positions by rank, for each set of ranks that exchange rows.
      calls: gives how many calls each of this process's positions has finished.
      timeout: gives the group's present timeout.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        teams: list[list[int]],
        calls: Callable[[], dict[int, int]],
        timeout: Callable[[], float],
    ) -> None:
        self._bootstrap, self._teams, self._calls, self._timeout = bootstrap, teams, calls, timeout
        self._prefix = f"{_DIRECTORY}/{bootstrap.round_name()}/"
        self._posted = calls()
        self._stops = {position: _Stop(0, 0, is_settled=True) for position in self._posted}
        self._lock = threading.Lock()  # Guards posting, and the next one.
        self._has_left = False

    def find_lag(self) -> Lag | None:
        """All processes call it at the same intervals."""
        calls, now = self._calls(), time.monotonic()
        if any(n == self._stops[each].calls != self._posted[each] for each, n in calls.items()):
            self.post()
        for position, number in calls.items():
            stop = self._stops[position]
            if number != stop.calls:
                self._stops[position] = _Stop(number, now)
            elif not stop.is_settled and now - stop.since > self._timeout():
                lag = self._compare(position, calls)
                stop.is_settled, stop.suspicions = not lag, stop.suspicions + 1
                # The whole job may have been suspended, and the others then need time to post.
                if stop.suspicions > _POLLS_TO_POST:
                    return lag
        return None

    def post(self, is_last: bool = False) -> None:
        """A process also does this as it leaves, since it then stops calling `find_lag`."""
        with self._lock:
            if not self._has_left and (store := self._bootstrap.store()):
                calls = self._calls()
                text = json.dumps(list(calls.items()))
                store.key_value_set(self._own_key, text, allow_overwrite=True)
                self._posted, self._has_left = calls, is_last

    def delete(self) -> None:
        if any(self._posted.values()) and (store := self._bootstrap.store()):
            store.key_value_delete(self._own_key)

    @property
    def _own_key(self) -> str:
        return f"{self._prefix}{self._bootstrap.process}"

    def _compare(self, position: int, own: dict[int, int]) -> Lag | None:
        if not (store := self._bootstrap.store()):
            return None
        entries = store.key_value_dir_get(self._prefix)
        calls = dict(pair for _, text in entries for pair in json.loads(text)) | own
        (team,) = (team for team in self._teams if position in team)
        last = min(team, key=lambda each: calls.get(each, 0))
        if calls.get(last, 0) >= own[position]:
            return None
        return Lag(team.index(position), own[position], team.index(last), last)
