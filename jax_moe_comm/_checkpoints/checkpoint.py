"""The tensors of a checkpoint, dequantised."""

import copy
import dataclasses
import functools
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints import block_fp8, files
from jax_moe_comm._checkpoints.config import Config

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
_MXFP4_BLOCK = 32


class Stored(NamedTuple):
    """A tensor as its file has it."""

    file: str
    offset: int  # Of its bytes in the file.
    dtype: str
    shape: list[int]
    data: np.ndarray  # Memory-mapped bytes.


_StoredTensors = dict[str, Stored]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # Of what `read` gives.
    # Reads all of it, given `...`, or else one index of its first dimension.
    read: Callable[[Any], np.ndarray]
    quantization: Literal["block-fp8", "MXFP4"] | None = None
    # For block-fp8, the name of its scales, and the size of a block.
    scales: str = ""
    block: tuple[int, ...] = ()


class Checkpoint:
    """A file is opened, or downloaded, only when one of its tensors is asked for."""

    def __init__(self, path: str | os.PathLike[str], layer: int) -> None:
        self.path = os.path.expanduser(path)
        self.config = Config(files.fetch(self.path, "config.json"), layer)
        self._opened: dict[str, _StoredTensors] = {}

    def for_layer(self, layer: int) -> "Checkpoint":
        """It shares the index and the open files."""
        other = copy.copy(self)
        other.config, other._files = Config(self.config.file, layer), self._files
        return other

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """The name of the file that holds each stored tensor."""
        index = files.fetch_if_present(self.path, _INDEX)
        if self.config.weights_file not in (None, _INDEX if index else _SINGLE_FILE):
            raise ValueError(
                f"{self.config.file} has transformers_weights={self.config.weights_file!r}, but "
                f"{_INDEX if index else _SINGLE_FILE} would be read"
            )
        if index:
            return self._files_by_index(index)
        try:
            return dict.fromkeys(self._tensors_in(_SINGLE_FILE), _SINGLE_FILE)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.path} has neither {_SINGLE_FILE} nor {_INDEX}; only safetensors are read"
            ) from error

    def _files_by_index(self, index: pathlib.Path) -> dict[str, str]:
        by_tensor = files.read_json_object(index).get("weight_map")
        if not isinstance(by_tensor, dict) or not by_tensor:
            raise ValueError(f"{index} has no weight_map that gives each tensor's file")
        for name, file in by_tensor.items():
            if not isinstance(file, str) or not file:
                raise ValueError(f"{index} must give a file's name for {name}, but gives {file!r}")
        # Some tools write an index for a single file too, and then the two agree.
        is_listed = _SINGLE_FILE in by_tensor.values()
        if not is_listed and files.fetch_if_present(self.path, _SINGLE_FILE):
            raise ValueError(
                f"{self.path} has both {_SINGLE_FILE} and {_INDEX}, which lists other files: "
                "remove the one that is stale"
            )
        return by_tensor

    @property
    def names(self) -> Collection[str]:
        """Those of the stored tensors."""
        return self._files.keys()

    @property
    def files(self) -> set[str]:
        """Those that hold tensors."""
        return set(self._files.values())

    def parts_of(self, name: str) -> list[str]:
        """The stored tensors that `tensor(name)` either accounts for or refuses."""
        if f"{name}_blocks" in self._files:
            return [f"{name}_blocks", f"{name}_scales"]
        return [name, *self._scales_of(name)]

    def tensor(self, name: str) -> Tensor:
        if f"{name}_blocks" in self._files:
            return self._from_mxfp4(name)
        values = self._values(name)
        if values.dtype == np.int8 and self._scales_name(name) in self._files and values.ndim > 1:
            return self._from_packed_fp4(name, values)
        if values.dtype.itemsize == 1:
            return self._from_fp8(name, values)
        if scales := self._scales_of(name):
            raise ValueError(
                f"{name} is {values.dtype} and so takes no scales, but {self.path} has "
                f"{listed(scales)}"
            )
        return Tensor(values.shape, values.dtype, values.__getitem__)

    def codes_and_scales(self, name: str, index: Any) -> tuple[np.ndarray, np.ndarray]:
        """For a tensor in block-fp8: what `read` would multiply, with a scale for each code."""
        tensor, values = self.tensor(name), self._values(name)
        scales = self._values(tensor.scales).reshape(block_fp8.grid(values.shape, tensor.block))
        return values[index], block_fp8.scale_of_each(values[index], scales[index], tensor.block)

    def check_index_is_complete(self, prefixes: tuple[str, ...]) -> None:
        """An index can hide a tensor. That shows only in the files that were opened anyway."""
        for file, tensors in self._opened.items():
            if hidden := [
                n for n in tensors if n.startswith(prefixes) and self._files.get(n) != file
            ]:
                raise ValueError(
                    f"{file} of {self.path} has tensors that {_INDEX} does not list in that file: "
                    f"{listed(hidden)}"
                )

    def missing(self, name: str) -> ValueError:
        return ValueError(f"{self.path} has no tensor {name}{self.quantization_hint}")

    @property
    def quantization_hint(self) -> str:
        method = self.config.quantization.get("quant_method")
        hint = f"; it is quantised by {method!r}, and only block-fp8 and MXFP4 are read"
        return "" if method in (None, "fp8", "mxfp4") else hint

    def _scales_of(self, name: str) -> list[str]:
        """Those of a matrix's inputs only serve an fp8 matmul, so dequantising needs none."""
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        scales = self._scales_name(name), f"{stem}input_scale", f"{stem}activation_scale"
        return [scale for scale in scales if scale in self._files]

    def _scales_name(self, name: str) -> str:
        """DeepSeek-V4 has a name of its own for them."""
        own = name.removesuffix(".weight") + ".scale"
        return own if own in self._files else f"{name}_scale_inv"

    def _from_fp8(self, name: str, values: np.ndarray) -> Tensor:
        if values.dtype.kind in "iu" or values.ndim < 2:
            raise ValueError(f"{name} is quantised in another format than block-fp8 and MXFP4")
        scales_name = self._scales_name(name)
        scales, block = self._values(scales_name), self._fp8_block() or values.shape[-2:]
        grid = block_fp8.grid(values.shape, block)
        if scales.size == 1 == math.prod(grid):
            scales = scales.reshape(grid)
        check_shape(scales_name, scales.shape, grid)

        def read(index: Any) -> np.ndarray:
            return block_fp8.dequantize(values[index], scales[index], block)

        return Tensor(values.shape, np.dtype(np.float32), read, "block-fp8", scales_name, block)

    def _fp8_block(self) -> tuple[int, ...]:
        label = f"weight_block_size in {self.config.file}"
        block = self.config.quantization.get("weight_block_size") or []
        if not isinstance(block, list) or len(block) not in (0, 2):
            raise ValueError(f"{label} must be a list of two sizes, but is {block!r}")
        return tuple(checks.integer(label, size, 1) for size in block)

    def _from_mxfp4(self, name: str) -> Tensor:
        """The matrices are stored transposed, in blocks of 32 values that share a power of two."""
        blocks, exponents = self._values(f"{name}_blocks"), self._values(f"{name}_scales")
        if blocks.ndim != 4 or blocks.shape[-1] != _MXFP4_BLOCK // 2 or blocks.dtype != np.uint8:
            raise ValueError(
                f"{name}_blocks must be uint8 of shape [experts, outputs, inputs / 32, 16], but is "
                f"{blocks.dtype} of shape {blocks.shape}"
            )
        check_shape(f"{name}_scales", exponents.shape, blocks.shape[:-1])

        def read(index: Any) -> np.ndarray:
            return _decode_mxfp4(blocks[index], exponents[index]).swapaxes(-1, -2)

        experts, outputs, groups, _ = blocks.shape
        shape = experts, groups * _MXFP4_BLOCK, outputs
        return Tensor(shape, np.dtype(np.float32), read, "MXFP4")

    def _from_packed_fp4(self, name: str, packed: np.ndarray) -> Tensor:
        """DeepSeek-V4's experts are MXFP4 too, but each row's blocks are joined."""
        exponents, (*rows, width) = self._values(self._scales_name(name)), packed.shape
        if exponents.dtype.itemsize != 1 or 2 * width % _MXFP4_BLOCK:
            raise ValueError(f"{name} is quantised in another format than block-fp8 and MXFP4")
        check_shape(self._scales_name(name), exponents.shape, (*rows, 2 * width // _MXFP4_BLOCK))
        blocks = packed.view(np.uint8).reshape(*exponents.shape, _MXFP4_BLOCK // 2)

        def read(index: Any) -> np.ndarray:
            return _decode_mxfp4(blocks[index], exponents[index])

        return Tensor((*rows, 2 * width), np.dtype(np.float32), read, "MXFP4")

    def stored(self, name: str) -> tuple[Stored, np.dtype[Any]]:
        if name not in self._files:
            raise self.missing(name)
        if name not in (tensors := self._tensors_in(self._files[name])):
            raise self.missing(f"{name} in {self._files[name]}, where {_INDEX} lists it")
        if (dtype := tensors[name].dtype) not in _DTYPES:
            raise ValueError(f"{name} must have one of the dtypes {list(_DTYPES)}, but has {dtype}")
        return tensors[name], np.dtype(_DTYPES[dtype])

    def _values(self, name: str) -> np.ndarray:
        stored, dtype = self.stored(name)
        return np.frombuffer(stored.data, dtype).reshape(stored.shape)

    def _tensors_in(self, file: str) -> _StoredTensors:
        if file not in self._opened:
            self._opened[file] = _map_tensors(file, files.fetch(self.path, file))
        return self._opened[file]


def _decode_mxfp4(blocks: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    codes = np.stack([blocks & 0xF, blocks >> 4], -1)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    values *= exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None, None]
    return values.reshape(*values.shape[:-3], -1)


def _map_tensors(file: str, path: pathlib.Path) -> _StoredTensors:
    """safetensors validates the file, but cannot give float8 to NumPy, so it is mapped here."""
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is no valid safetensors file: {error}") from error
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8], "little")
    header, tensors = json.loads(data[8:start].tobytes()), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        first, end = (start + offset for offset in entry["data_offsets"])
        tensors[name] = Stored(file, first, entry["dtype"], entry["shape"], data[first:end])
    return tensors


def check_shape(
    name: str, shape: tuple[int, ...], needed: tuple[int, ...], of: str = "the layer"
) -> None:
    if shape != needed:
        raise ValueError(f"{name} must have shape {needed} to fit {of}, but has {shape}")


def listed(names: Iterable[str]) -> str:
    """A block can have thousands of tensors, so those that differ only in numbers are counted."""
    by_kind: dict[str, list[str]] = {}
    for name in sorted(names):
        by_kind.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(name)
    return ", ".join(
        first + (f" (and {len(others)} more like it)" if others else "")
        for first, *others in by_kind.values()
    )
