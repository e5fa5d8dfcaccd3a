"""Everything that leans on JAX's private or changing interfaces."""

from typing import Any

import jax
import jax.numpy as jnp
from jax._src import distributed


def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or None if that is not initialised."""
    return distributed.global_state.client


def is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


def detach_if_empty(value: jax.Array) -> jax.Array:
    """The compiler of jax 0.11 crashes on any use of an empty argument of a `shard_map`."""
    return jnp.zeros_like(value) if value.size == 0 else value


def varying_axes(value: jax.Array) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def without_varying(aval: Any, axes: tuple[str, ...]) -> Any:
    kinds = aval.manual_axis_type
    return aval.update(manual_axis_type=kinds.update(varying=kinds.varying - set(axes)))
