"""The tensors of a checkpoint, dequantised."""

import dataclasses
import functools
import json
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints import files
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
}
_MXFP4_BLOCK = 32

_StoredTensors = dict[str, tuple[str, list[int], np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor of real numbers that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # Of what `read` gives.
    # Reads all of it, given `...`, or else one index of its first dimension.
    read: Callable[[Any], np.ndarray]


class Checkpoint:
    """A file is opened, or downloaded, only when one of its tensors is asked for."""

    def __init__(self, path: str | os.PathLike[str], layer: int) -> None:
        self.path = os.path.expanduser(path)
        self.config = Config(files.fetch(self.path, "config.json"), layer)
        self._opened: dict[str, _StoredTensors] = {}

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

    def parts_of(self, name: str) -> list[str]:
        """The stored tensors that `tensor(name)` either accounts for or refuses."""
        if f"{name}_blocks" in self._files:
            return [f"{name}_blocks", f"{name}_scales"]
        return [name, *self._fp8_scales_of(name)]

    def tensor(self, name: str) -> Tensor:
        if f"{name}_blocks" in self._files:
            return self._from_mxfp4(name)
        values = self._stored(name)
        if values.dtype.itemsize == 1:
            return self._from_fp8(name, values)
        if scales := self._fp8_scales_of(name):
            raise ValueError(
                f"{name} is {values.dtype} and so takes no scales, but {self.path} has "
                f"{listed(scales)}"
            )
        return Tensor(values.shape, values.dtype, values.__getitem__)

    def check_index_is_complete(self, prefix: str) -> None:
        """An index can hide a tensor. That shows only in the files that were opened anyway."""
        for file, tensors in self._opened.items():
            if hidden := [
                n for n in tensors if n.startswith(prefix) and self._files.get(n) != file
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

    def _fp8_scales_of(self, name: str) -> list[str]:
        """Those of a matrix's inputs only serve an fp8 matmul, so dequantising needs none."""
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        scales = f"{name}_scale_inv", f"{stem}input_scale", f"{stem}activation_scale"
        return [scale for scale in scales if scale in self._files]

    def _from_fp8(self, name: str, values: np.ndarray) -> Tensor:
        """Each block of a matrix has a scale. Those at the edges may be cut short."""
        scale_name = f"{name}_scale_inv"
        if values.dtype == np.uint8 or values.ndim < 2:
            raise ValueError(f"{name} is quantised in another format than block-fp8 and MXFP4")
        scales, block = self._stored(scale_name), self._fp8_block() or values.shape[-2:]
        grid = tuple(-(-size // step) for size, step in zip(values.shape[-2:], block, strict=True))
        if scales.size == 1 and grid == (1, 1):
            scales = scales.reshape(*values.shape[:-2], 1, 1)
        check_shape(scale_name, scales.shape, values.shape[:-2] + grid)
        if scales.dtype == np.uint8:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)

        def read(index: Any) -> np.ndarray:
            matrix = values[index].astype(np.float32)
            factors = scales[index].astype(np.float32).repeat(block[1], -1).repeat(block[0], -2)
            return matrix * factors[..., : matrix.shape[-2], : matrix.shape[-1]]

        return Tensor(values.shape, np.dtype(np.float32), read)

    def _fp8_block(self) -> tuple[int, ...]:
        label = f"weight_block_size in {self.config.file}"
        block = self.config.quantization.get("weight_block_size") or []
        if not isinstance(block, list) or len(block) not in (0, 2):
            raise ValueError(f"{label} must be a list of two sizes, but is {block!r}")
        return tuple(checks.integer(label, size, 1) for size in block)

    def _from_mxfp4(self, name: str) -> Tensor:
        """The matrices are stored transposed, in blocks of 32 values that share a power of two."""
        blocks, exponents = self._stored(f"{name}_blocks"), self._stored(f"{name}_scales")
        if blocks.ndim != 4 or blocks.shape[-1] != _MXFP4_BLOCK // 2 or blocks.dtype != np.uint8:
            raise ValueError(
                f"{name}_blocks must be uint8 of shape [experts, outputs, inputs / 32, 16], but is "
                f"{blocks.dtype} of shape {blocks.shape}"
            )
        check_shape(f"{name}_scales", exponents.shape, blocks.shape[:-1])

        def read(index: Any) -> np.ndarray:
            codes = np.stack([blocks[index] & 0xF, blocks[index] >> 4], -1)
            values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
            scales = exponents[index].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
            values *= scales[..., None, None]
            return values.reshape(*values.shape[:-3], -1).swapaxes(-1, -2)

        experts, outputs, groups, _ = blocks.shape
        return Tensor((experts, groups * _MXFP4_BLOCK, outputs), np.dtype(np.float32), read)

    def _stored(self, name: str) -> np.ndarray:
        if name not in self._files:
            raise self.missing(name)
        if name not in (tensors := self._tensors_in(self._files[name])):
            raise self.missing(f"{name} in {self._files[name]}, where {_INDEX} lists it")
        dtype, shape, data = tensors[name]
        if dtype not in _DTYPES:
            raise ValueError(f"{name} must have one of the dtypes {list(_DTYPES)}, but has {dtype}")
        return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)

    def _tensors_in(self, file: str) -> _StoredTensors:
        if file not in self._opened:
            self._opened[file] = _map_tensors(files.fetch(self.path, file))
        return self._opened[file]


def _map_tensors(file: pathlib.Path) -> _StoredTensors:
    """The dtype, the shape and the memory-mapped bytes of each tensor.

    safetensors validates the file, but cannot give float8 to NumPy, so the bytes are mapped here.
    """
    try:
        with safetensors.safe_open(file, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is no valid safetensors file: {error}") from error
    data = np.memmap(file, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def check_shape(name: str, shape: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if shape != needed:
        raise ValueError(f"{name} must have shape {needed} to fit the layer, but has {shape}")


def listed(names: Iterable[str]) -> str:
    """A block can have thousands of tensors, so those that differ only in numbers are counted."""
    by_kind: dict[str, list[str]] = {}
    for name in sorted(names):
        by_kind.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(name)
    return ", ".join(
        first + (f" (and {len(others)} more like it)" if others else "")
        for first, *others in by_kind.values()
    )
