"""Where in a checkpoint one matrix or vector of a layer lies."""

import dataclasses
from types import EllipsisType

import numpy as np

from jax_moe_comm._checkpoints.checkpoint import Checkpoint, check_shape
from jax_moe_comm._checkpoints.sources import Source

Index = int | slice | EllipsisType


@dataclasses.dataclass(frozen=True)
class Location:
    """`view(tensor[index])` is the array, for the tensor of this name."""

    name: str
    index: Index = ...
    is_transposed: bool = False
    outputs: slice | None = None

    def view(self, stored: np.ndarray) -> np.ndarray:
        oriented = stored.T if self.is_transposed else stored
        return oriented if self.outputs is None else oriented[..., self.outputs]


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """One of a layer's weights. With a number of `experts`, each has an array of this `shape`."""

    checkpoint: Checkpoint
    source: Source  # With its full name.
    shape: tuple[int, ...]
    experts: int | None

    def locate(self, expert: int = 0) -> Location:
        """Opens the file that holds it, and checks the tensor's shape."""
        source, (*inputs, outputs) = self.source, self.shape
        name = source.name.format(expert)
        tensor, stored = (
            self.checkpoint.tensor(name),
            (*inputs, outputs * (2 if source.part else 1)),
        )
        is_transposed = source.is_transposed
        if is_transposed is None:
            is_transposed = tensor.shape[-2:] != stored or stored == stored[::-1]
        stored = stored[::-1] if is_transposed else stored

        index: Index = ...
        if source.is_flat and self.experts:
            if tensor.quantization:
                raise ValueError(f"{name} joins its experts, so it is read only if not quantised")
            index = slice(expert * stored[0], (expert + 1) * stored[0])
            stored = self.experts * stored[0], *stored[1:]
        elif self.experts and "{}" not in source.name:
            index, stored = expert, (self.experts, *stored)
        elif tensor.shape == (1, outputs) and not inputs:  # ERNIE stores its bias as a row.
            index, stored = 0, tensor.shape
        check_shape(name, tensor.shape, stored)
        parts = {
            None: None,
            "first half": slice(outputs),
            "second half": slice(outputs, None),
            "even": slice(0, None, 2),
            "odd": slice(1, None, 2),
        }
        return Location(name, index, is_transposed, parts[source.part])
