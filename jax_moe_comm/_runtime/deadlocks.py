"""Ends the rounds of processes that wait for each other, as for groups made in different orders."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jax_moe_comm._runtime.rounds import Round

RULE = "Every process of a mesh must make and reset the same groups, in the same order"

_DIRECTORY = "jax_moe_comm_waits"


class Wait(NamedTuple):
    process: int
    round_name: str
    processes: list[int]  # All that the round needs.
    purpose: str
    missed: str | None  # The verdict of an earlier try that this process came too late for.


@contextlib.contextmanager
def ending_any_deadlock(store: Any, wait: Wait) -> Iterator[None]:
    """Tells the others of `wait`. One look at theirs is enough, as the last to come sees them all.

    Threads may make a process's groups side by side, so only main threads count as stuck.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    key = f"{_DIRECTORY}/{wait.process}"
    store.key_value_set(key, json.dumps(wait), allow_overwrite=True)
    try:
        _end(store, cycle_from(wait, _open_waits(store)))
        yield
    finally:
        store.key_value_delete(key)


def out_of_order(purposes: Iterable[tuple[int, str]]) -> str:
    waits = "; ".join(f"process {process} waits to {purpose}" for process, purpose in purposes)
    return f"the processes wait for each other: {waits}. {RULE}"


def cycle_from(first: Wait, waits: Iterable[Wait]) -> list[Wait]:
    """Waits that each need the process of the next, the last that of `first`. Empty if none do."""
    unvisited = {wait.process: wait for wait in waits if wait.process != first.process}
    chains = [[first]]
    for chain in chains:
        last = chain[-1]
        if first.process in last.processes and last.round_name != first.round_name:
            return chain
        for process in last.processes:
            if process in unvisited and unvisited[process].round_name != last.round_name:
                chains.append([*chain, unvisited.pop(process)])
    return []


def _open_waits(store: Any) -> list[Wait]:
    """A process whose round has a verdict is about to leave it."""
    waits = [Wait(*json.loads(text)) for _, text in store.key_value_dir_get(_DIRECTORY)]
    names = {wait.round_name for wait in waits}
    undecided = {name for name in names if not Round(store, name).verdict()}
    return [wait for wait in waits if wait.round_name in undecided]


def _end(store: Any, cycle: list[Wait]) -> None:
    # A late process hopes for a second try, but here the others have gone on to something else.
    # If it alone fails, and as they did, it can follow them.
    verdicts = {wait.round_name: wait.missed for wait in cycle if wait.missed}
    if not verdicts:
        reason = out_of_order(sorted((wait.process, wait.purpose) for wait in cycle))
        verdicts = {wait.round_name: reason for wait in cycle}
    for name, verdict in verdicts.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The round may be over and deleted.
            Round(store, name).decide(verdict)
