"""Keeps what the doctor prints in one file, with the findings of every process of a job."""

import contextlib
import io
import pathlib
import sys
from collections.abc import Callable
from typing import TextIO

import jax

from jax_moe_comm._runtime.bootstrap import Bootstrap

_TIMEOUT = 300.0
_KEY = 0  # Of the bootstrap's messages. A group's key is a hash.


class _Copying(io.StringIO):
    """Writes through at once, so that the file is of use even after a crash or a hang."""

    def __init__(self, *targets: TextIO) -> None:
        super().__init__()
        self._targets = targets

    def write(self, text: str) -> int:
        for target in self._targets:
            print(text, end="", file=target, flush=True)
        return super().write(text)


def write_report(path: pathlib.Path, process: int, examine: Callable[[], bool]) -> bool:
    """Process 0 writes its own findings, and then those of each process where all is not well."""
    with path.open("w") if process == 0 else io.StringIO() as file:
        with contextlib.redirect_stdout(_Copying(sys.stdout, file)) as printed:
            is_well = examine()
        if not jax.distributed.is_initialized():
            return is_well
        own = None if is_well else printed.getvalue()
        troubles = Bootstrap(jax.devices(), _KEY, _TIMEOUT).run_everywhere(lambda: own)
        for other, text in troubles.items():
            if other and text:
                print(f"\nProcess {other} reports:\n{text}", file=file)
        well = sum(text is None for text in troubles.values())
        print(f"{well} of {len(troubles)} processes passed.", file=file)
    return well == len(troubles)
