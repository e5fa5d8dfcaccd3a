"""Reading each device's part of a weight."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_comm._base.constants import FP8_BLOCK
from jax_moe_comm._checkpoints import block_fp8
from jax_moe_comm._checkpoints.location import Location, StoredWeight

Like = jax.ShapeDtypeStruct


class Reader:
    """Reads one weight, an expert at a time. Rows past the last expert are zero."""

    def __init__(self, weight: StoredWeight) -> None:
        self._weight, self._is_by_expert = weight, bool(weight.experts)

    def exact_dtype(self, at_least: Any) -> np.dtype[Any]:
        """The narrowest dtype that holds both the stored values and those of `at_least`.

        Neither of bfloat16 and float16 holds the other, so together they give float32. Without x64
        JAX has no float64, and gives float32 too.
        """
        stored = self._weight.checkpoint.tensor(self._weight.source.name).dtype
        with jax.numpy_dtype_promotion("standard"):
            return jax.dtypes.canonicalize_dtype(jnp.promote_types(stored, at_least))

    def count_reads(self, like: Like) -> int:
        return sum(map(len, self._devices_by_experts(like)))

    def to_devices(self, likes: Sequence[Like], advance: Callable[[], Any]) -> list[jax.Array]:
        """The weight, or its fp8 codes and scales. The host holds one rank's at a time."""
        shards: list[list[jax.Array]] = [[] for _ in likes]
        placements = list(map(self._devices_by_experts, likes))
        for experts in placements[0]:
            wholes = [
                np.zeros((len(experts), *like.shape[self._is_by_expert :]), like.dtype)
                for like in likes
            ]
            for row, expert in enumerate(experts):
                if expert < (self._weight.experts or 1):
                    location = self._weight.locate(expert)
                    if len(likes) > 1:
                        wholes[0][row], wholes[1][row] = self._read_in_fp8(location)
                    else:
                        wholes[0][row] = self._read(location, likes[0].dtype)
                advance()
            for whole, devices, own in zip(wholes, placements, shards, strict=True):
                for device, index in devices[experts].items():
                    part = whole[:, *index[1:]] if self._is_by_expert else whole[0][index]
                    own.append(jax.device_put(part, device).block_until_ready())
        return [
            jax.make_array_from_single_device_arrays(
                like.shape, like.sharding, own, dtype=like.dtype
            )
            for like, own in zip(likes, shards, strict=True)
        ]

    def _devices_by_experts(self, like: Like) -> dict[range, dict[Any, Any]]:
        devices: dict[range, dict[Any, Any]] = {}
        for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
            experts = range(like.shape[0])[index[0]] if self._is_by_expert else range(1)
            devices.setdefault(experts, {})[device] = index
        return devices

    def _read(self, location: Location, dtype: Any) -> np.ndarray:
        tensor = self._weight.checkpoint.tensor(location.name)
        check_kind(location.name, tensor.dtype, dtype)
        return location.view(tensor.read(location.index))

    def _read_in_fp8(self, location: Location) -> tuple[np.ndarray, np.ndarray]:
        """As `[outputs, inputs]`. Stored codes are kept if each 128 x 128 has one scale."""
        checkpoint = self._weight.checkpoint
        if checkpoint.tensor(location.name).quantization == "block-fp8":
            stored = checkpoint.codes_and_scales(location.name, location.index)
            codes, scale_of_each = (location.view(array).T for array in stored)
            scales = scale_of_each[::FP8_BLOCK, ::FP8_BLOCK]
            fits = np.array_equal(block_fp8.scale_of_each(codes, scales), scale_of_each)
            if fits and codes.dtype == jnp.float8_e4m3fn:
                return codes, scales
        values = self._read(location, np.float32).T
        if not np.isfinite(values).all():
            raise ValueError(
                f"{location.name} has values that are not finite, so fp8 cannot hold it"
            )
        return block_fp8.quantize(values)


def check_kind(name: str, dtype: Any, other: Any) -> None:
    """Whether both dtypes are for integers, or both for floats."""
    is_integer = jnp.issubdtype(other, jnp.integer)
    if not jnp.issubdtype(dtype, jnp.integer if is_integer else jnp.floating):
        kind = "an integer" if is_integer else "a float"
        raise ValueError(f"{name} must have {kind} dtype, but has {dtype}")
