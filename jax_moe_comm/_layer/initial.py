"""The first values of a layer's weights."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_moe_comm._layer.definition import Definition

Array = jax.Array

_EXPERT_MATRICES = ("gate", "up", "down")


def stored_dtype(name: str, param_dtype: Any) -> Any:
    # The steps of the selection bias are too small for 16 bits.
    return jnp.dtype(jnp.float32 if name == "selection_bias" else param_dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw(layer: Definition, dtype: Any, key: Array) -> dict[str, Array]:
    """Biases are zero, and matrices keep their inputs' scale. No value depends on the mesh."""
    table, sizes, axes, group = layer.table, layer.sizes, layer.axes, layer.axes.group

    def normal(key: Array, shape: tuple[int, ...]) -> Array:
        # XLA compiles a flat draw faster, and its values are the same.
        return jax.random.normal(key, (math.prod(shape),), dtype).reshape(shape)

    def draw_expert(key: Array) -> dict[str, Array]:
        _, width, inner = table["up"].shape(sizes)
        gate, up, down = normal(key, (3, width, inner))
        return {"gate": gate / width**0.5, "up": up / width**0.5, "down": down.T / inner**0.5}

    def draw_own(key: Array) -> dict[str, Array]:
        # Each rank draws only its own experts, each from a key of its own.
        router_key, expert_keys = jnp.split(jax.random.split(key, 1 + sizes["E"]), [1])
        own_keys = expert_keys.reshape(group.size, -1)[lax.axis_index(group.axis_names)]
        matrices, values = jax.vmap(draw_expert)(own_keys) if "up" in table else {}, {}
        for name, weight in table.items():
            shape, own_key = weight.shape(sizes), router_key[0]
            if name in _EXPERT_MATRICES:
                value = matrices[name]
            elif name.endswith("_bias"):
                value = jnp.zeros(shape, stored_dtype(name, dtype))
            else:
                if name != "router":
                    own_key = jax.random.fold_in(own_key, zlib.crc32(name.encode()) | 1 << 31)
                value = normal(own_key, shape) / shape[0] ** 0.5
            for dim, names in enumerate(axes.by_dim(weight)):
                if value.shape[dim] != (part := shape[dim] // axes.size(names)):
                    value = lax.dynamic_slice_in_dim(value, lax.axis_index(names) * part, part, dim)
            values[name] = value
        return values

    specs = {name: axes.spec(weight) for name, weight in table.items()}
    return jax.shard_map(draw_own, mesh=group.mesh, in_specs=P(), out_specs=specs)(key)
