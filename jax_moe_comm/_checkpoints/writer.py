"""Writes a checkpoint again with some values replaced.

Names, shapes and dtypes stay, and with them every file's header. So the files are copied, and each
new matrix is written over the old one. Memory holds no more than one expert or one other tensor.
"""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_moe_comm._base.errors import warn_caller
from jax_moe_comm._checkpoints import block_fp8, files
from jax_moe_comm._checkpoints.block import Block
from jax_moe_comm._checkpoints.checkpoint import Checkpoint, check_shape, listed
from jax_moe_comm._checkpoints.draft import Draft
from jax_moe_comm._checkpoints.keys import evaluate
from jax_moe_comm._checkpoints.location import Index, Location, StoredWeight
from jax_moe_comm._checkpoints.reader import check_kind
from jax_moe_comm._parts.weights import Table


class Writer:
    """Say what is to be replaced, copy all files, write the values, and finish the `draft`."""

    def __init__(self, destination: str | os.PathLike[str], source: str | os.PathLike[str]) -> None:
        self.draft, self._source = Draft(destination), Checkpoint(source, layer=0)
        self._blocks: dict[int, dict[str, StoredWeight]] = {}
        self._names_in_blocks: set[str] = set()

    def expect_block(
        self, layer: int, table: Table, sizes: Mapping[str, int], arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` are those of the layer that no tensor shows."""
        checkpoint = self._source.for_layer(layer)
        block = Block(checkpoint)
        self._blocks[layer] = block.weights(table, sizes, options=())
        self._names_in_blocks |= block.full_names
        for weight in self._blocks[layer].values():
            for expert in range(weight.experts or 1):
                self._check_writable(weight.locate(expert).name)
        for name, value in arguments.items():
            # What loading refuses can only have been loaded with an option in its place.
            with contextlib.suppress(TypeError, ValueError):
                if value != (stored := evaluate(block.model.terms[name], checkpoint.config)):
                    warn_caller(
                        f"layer {layer} has {name}={value}, but config.json is copied as it is, "
                        f"and means {stored}"
                    )

    def expect_tensor(self, name: str, like: Any) -> None:
        if name in self._names_in_blocks:
            raise ValueError(f"tensors must not have {name}, since blocks replaces that too")
        self._check_writable(name)
        tensor, label = self._source.tensor(name), f"tensors[{name!r}]"
        check_shape(label, like.shape, tensor.shape, "the source")
        check_kind(label, like.dtype, tensor.dtype)
        if tensor.quantization and like.dtype.itemsize == 1:
            raise ValueError(f"{label} must be dequantised, but has dtype {like.dtype}")

    def files_to_copy(self) -> dict[str, Any]:
        found = files.worth_copying(self._source.path)
        if missing := self._source.files - found.keys():
            raise FileNotFoundError(f"{self._source.path} has no file {listed(missing)} to copy")
        return found

    def write_weights(self, layer: int, expert: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Gate and up may share a tensor, and even a block with one scale, so they go together."""
        by_place: dict[str, list[tuple[Location, np.ndarray]]] = {}
        for name, values in arrays.items():
            location = self._blocks[layer][name].locate(expert)
            by_place.setdefault(location.name, []).append((location, values))
        for name, parts in by_place.items():
            self._replace(name, parts[0][0].index, parts)

    def write_tensor(self, name: str, values: np.ndarray) -> None:
        self._replace(name, ..., [(Location(name), values)])

    def _check_writable(self, name: str) -> None:
        if (quantization := self._source.tensor(name).quantization) not in (None, "block-fp8"):
            raise ValueError(
                f"{name} in {self._source.path} is quantised as {quantization}, but only block-fp8 "
                "is written. Take a dequantised copy of the model as the source"
            )

    def _replace(
        self, name: str, index: Index, parts: Iterable[tuple[Location, np.ndarray]]
    ) -> None:
        tensor, stored = self._source.tensor(name), self._read(name, index)
        if not tensor.quantization:
            for location, values in parts:
                _check_fits(name, values, stored.dtype)
                location.view(stored)[...] = values
            return self._write(name, index, stored)

        scales = self._read(tensor.scales, index)
        widened = block_fp8.dequantize(stored, scales, tensor.block)
        for location, values in parts:
            if not np.isfinite(values).all():
                raise ValueError(f"{name} is quantised, so its values must all be finite")
            _check_fits(name, values, widened.dtype)
            # What differs only by the rounding on loading has not changed.
            old = location.view(widened)
            np.copyto(old, values, "unsafe", where=old.astype(values.dtype) != values)
        powers_of_two = self._source.config.quantization.get("scale_fmt") == "ue8m0"
        block_fp8.update(stored, scales, tensor.block, widened, powers_of_two)
        self._write(tensor.scales, index, scales)
        return self._write(name, index, stored)

    def _read(self, name: str, index: Index) -> np.ndarray:
        path, offset, shape, dtype = self._place(name, index)
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)

    def _write(self, name: str, index: Index, values: np.ndarray) -> None:
        path, offset, *_ = self._place(name, index)
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(values.reshape(-1).view(np.uint8).data)

    def _place(self, name: str, index: Index) -> tuple[Any, int, list[int], np.dtype[Any]]:
        """The draft's file, and the offset, shape and dtype of that part of the tensor."""
        stored, dtype = self._source.stored(name)
        first, shape = 0, stored.shape
        if isinstance(index, slice):
            first, shape = index.start, [index.stop - index.start, *shape[1:]]
        elif isinstance(index, int):
            first, shape = index, shape[1:]
        offset = stored.offset + first * math.prod(stored.shape[1:]) * dtype.itemsize
        return self.draft.path(stored.file), offset, shape, dtype


def _check_fits(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> None:
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype, copy=False)
    is_lost = rounded != values if dtype.kind == "i" else np.isinf(rounded) & np.isfinite(values)
    if is_lost.any():
        raise ValueError(
            f"{name} is stored as {dtype}, which cannot hold the value {values[is_lost][0]}"
        )
