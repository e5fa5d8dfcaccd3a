"""Keeps a trap from turning into a hang.

A trap ends the process's CUDA context. JAX then mostly raises, but a wait for an array may also
never return, and nothing can wake it.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from jax_moe_comm._runtime.failures import Failure

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 12  # XLA looks for dead contexts every 5 s.

_explainers: dict[Any, Callable[[Any], Failure | None]] = {}  # By endpoint.
_is_noticed = threading.Event()
_is_started = threading.Lock()


def watch(endpoint: Any, explain: Callable[[Any], Failure | None]) -> None:
    """For as long as the process lives, since programs outlive the groups that they use."""
    _explainers[endpoint] = explain
    if _is_started.acquire(blocking=False):
        threading.Thread(target=_keep_watch, name="jax_moe_comm watchdog", daemon=True).start()


def notice_trap() -> Failure | None:
    """Why a kernel of this process has trapped, if one has. Whoever learns that is not stuck."""
    if reason := _reason_for_trap():
        _is_noticed.set()
    return reason


def _reason_for_trap() -> Failure | None:
    watched = _explainers.copy().items()
    return next(
        (explain(endpoint) for endpoint, explain in watched if endpoint.has_trapped()), None
    )


def _keep_watch() -> None:
    while not (reason := _reason_for_trap()):
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError, ValueError):  # Nobody may be reading any more.
        print(
            f"jax_moe_comm: {reason.message}. A late write could not be ruled out, so this process "
            f"has given up its GPU. It ends in {_GRACE_SECONDS} s, unless it calls a group's "
            "check() or close().",
            file=sys.stderr,
            flush=True,
        )
    if not _is_noticed.wait(_GRACE_SECONDS):
        os._exit(1)
