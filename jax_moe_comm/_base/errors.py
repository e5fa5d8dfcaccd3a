"""The package's exception, and its warnings."""

import inspect
import traceback
import warnings


class CommError(RuntimeError):
    """A group could not be set up, has failed, or is closed.

    Attributes:
      rank: the rank at fault, or None where there is none.
    """

    def __init__(self, *arguments: object, rank: int | None = None) -> None:
        super().__init__(*arguments)
        self.rank = rank


def warn_caller(message: str) -> None:
    """Warns at the user's own line, however many frames of this package and of Flax lie between."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    outside = (i for i, name in enumerate(packages, 1) if name not in ("jax_moe_comm", "flax"))
    warnings.warn(message, stacklevel=next(outside, 1))
