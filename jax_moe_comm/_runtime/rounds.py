"""One swap of messages through the key-value store, which ends alike for all of its processes.

A process that has given up leaves its message behind, so the messages alone cannot say whether all
are still there. Each round therefore has a verdict, which the store lets only one process write,
and no process leaves a round before it has one.
"""

import contextlib
import dataclasses
import json
from typing import Any

import jax

ALL_CAME = "all came"  # Any other verdict is the reason why the round was given up.

_DIRECTORY = "jax_moe_comm"


@dataclasses.dataclass(frozen=True)
class Round:
    store: Any
    name: str

    def post(self, process: int, message: Any) -> None:
        self.store.key_value_set(self._key(f"messages/{process}"), json.dumps([process, message]))

    def messages(self) -> dict[int, Any]:
        """Those that have been posted so far, in the order of their processes."""
        entries = self.store.key_value_dir_get(self._key("messages"))
        return dict(sorted(json.loads(text) for _, text in entries))

    def verdict(self) -> str | None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return self.store.key_value_try_get(self._key("verdict"))
        return None

    def await_verdict(self, seconds: float) -> str | None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return self.store.blocking_key_value_get(self._key("verdict"), int(seconds * 1e3))
        return None

    def decide(self, verdict: str) -> str:
        """Returns the verdict that stands, which is another process's if that came first."""
        try:
            self.store.key_value_set(self._key("verdict"), verdict)
        except jax.errors.JaxRuntimeError:
            if earlier := self.verdict():
                return earlier
            raise
        return verdict

    def delete(self) -> None:
        self.store.key_value_delete(f"{_DIRECTORY}/{self.name}")

    def _key(self, part: str) -> str:
        return f"{_DIRECTORY}/{self.name}/{part}"
