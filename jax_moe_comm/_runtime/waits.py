"""Who waits for whom."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class WaitStats:
    """One rank's calls and waits since its group was made or last reset.

    Attributes:
      calls: how many exchanges its kernels have finished. A call of a layer makes several.
      waited: `[R]`, the seconds that it has spent waiting for each rank.
    """

    calls: int
    waited: np.ndarray

    def __add__(self, other: "WaitStats") -> "WaitStats":
        return WaitStats(self.calls + other.calls, self.waited + other.waited)
