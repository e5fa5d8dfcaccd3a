"""Reading each device's part of a weight."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_moe_comm._checkpoints.location import StoredWeight


class Reader:
    """Reads one weight, an expert at a time. Rows past the last expert are zero."""

    def __init__(self, weight: StoredWeight, shape: tuple[int, ...]) -> None:
        self._weight, self._shape, self._is_by_expert = weight, shape, bool(weight.experts)

    def exact_dtype(self, at_least: Any) -> np.dtype[Any]:
        """The narrowest dtype that holds both the stored values and those of `at_least`.

        Neither of bfloat16 and float16 holds the other, so together they give float32. Without x64
        JAX has no float64, and gives float32 too.
        """
        stored = self._weight.checkpoint.tensor(self._weight.source.name).dtype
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
            whole = np.zeros((len(experts), *self._weight.shape), dtype)
            for row, expert in enumerate(experts):
                if expert < (self._weight.experts or 1):
                    whole[row] = self._read(expert, dtype)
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

    def _read(self, expert: int, dtype: Any) -> np.ndarray:
        location = self._weight.locate(expert)
        tensor = self._weight.checkpoint.tensor(location.name)
        check_kind(location.name, tensor.dtype, dtype)
        return location.view(tensor.read(location.index))


def check_kind(name: str, dtype: Any, other: Any) -> None:
    """Whether both dtypes are for integers, or both for floats."""
    is_integer = jnp.issubdtype(other, jnp.integer)
    if not jnp.issubdtype(dtype, jnp.integer if is_integer else jnp.floating):
        kind = "an integer" if is_integer else "a float"
        raise ValueError(f"{name} must have {kind} dtype, but has {dtype}")
