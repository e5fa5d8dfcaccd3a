"""Reading each device's part of a weight."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_moe_comm._checkpoints.checkpoint import Checkpoint, check_shape
from jax_moe_comm._checkpoints.models import Source


class Reader:
    """Reads one weight, an expert at a time if it has a row for each."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        block: str,
        source: Source,
        shape: tuple[int, ...],
        is_by_expert: bool,
    ) -> None:
        self._checkpoint, self._name, self._source = checkpoint, block + source.name, source
        self._shape, self._is_by_expert = shape, is_by_expert

    def exact_dtype(self, at_least: Any) -> np.dtype[Any]:
        """The narrowest dtype that holds both the stored values and those of `at_least`.

        Neither of bfloat16 and float16 holds the other, so together they give float32. Without x64
        JAX has no float64, and gives float32 too.
        """
        stored = self._checkpoint.tensor(self._name).dtype
        with jax.numpy_dtype_promotion("standard"):
            return jax.dtypes.canonicalize_dtype(jnp.promote_types(stored, at_least))

    def count_reads(self, sharding: NamedSharding) -> int:
        return sum(map(len, self._devices_by_experts(sharding)))

    def to_devices(
        self, sharding: NamedSharding, dtype: Any, advance: Callable[[], Any]
    ) -> jax.Array:
        """The host holds one rank's experts at a time."""
        shards = []
        for experts, devices in self._devices_by_experts(sharding).items():
            whole = np.empty((len(experts), *self._shape[self._is_by_expert :]), dtype)
            for row, expert in enumerate(experts):
                whole[row] = self._read(expert)
                advance()
            for device, index in devices.items():
                part = whole[:, *index[1:]] if self._is_by_expert else whole[0][index]
                shards.append(jax.device_put(part, device).block_until_ready())
        return jax.make_array_from_single_device_arrays(self._shape, sharding, shards, dtype=dtype)

    def _devices_by_experts(self, sharding: NamedSharding) -> dict[range, dict[Any, Any]]:
        devices: dict[range, dict[Any, Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(self._shape).items():
            assert index is not None
            experts = range(self._shape[0])[index[0]] if self._is_by_expert else range(1)
            devices.setdefault(experts, {})[device] = index
        return devices

    def _read(self, expert: int) -> np.ndarray:
        source, name = self._source, self._name.format(expert)
        *inputs, outputs = self._shape[self._is_by_expert :]
        stored = (*inputs, outputs * (2 if source.part else 1))
        stored = stored[::-1] if source.is_transposed else stored
        is_stacked = self._is_by_expert and "{}" not in source.name
        tensor = self._checkpoint.tensor(name)
        check_shape(name, tensor.shape, self._shape[:is_stacked] + stored)
        values = tensor.read(expert if is_stacked else ...)
        parts = {
            None: slice(None),
            "first half": slice(outputs),
            "second half": slice(outputs, None),
            "even": slice(0, None, 2),
            "odd": slice(1, None, 2),
        }
        return (values.T if source.is_transposed else values)[..., parts[source.part]]
