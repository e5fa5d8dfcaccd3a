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
from jax_moe_comm._matmul.fp8 import quantize_matrix
from jax_moe_comm._parts import lora, quantization
from jax_moe_comm._parts.weights import MATRICES

Array = jax.Array


def stored_dtype(layer: Definition, name: str, param_dtype: Any) -> Any:
    if layer.quantization and (dtype := quantization.dtype_of(name)) is not None:
        return dtype
    # The steps of the selection bias are too small for 16 bits.
    own = {"selection_bias": jnp.float32, "token_experts": jnp.int32}
    return jnp.dtype(own.get(name, param_dtype))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(layer: Definition, dtype: Any, wanted: tuple[str, ...], key: Array) -> dict[str, Array]:
    """Biases are zero, and matrices keep their inputs' scale. No value depends on the mesh."""
    sizes, axes, group = layer.sizes, layer.axes, layer.axes.group
    table = {name: weight for name, weight in layer.table.items() if name in wanted}

    def normal(key: Array, shape: tuple[int, ...]) -> Array:
        # XLA compiles a flat draw faster, and its values are the same.
        return jax.random.normal(key, (math.prod(shape),), dtype).reshape(shape)

    def draw_matrix(name: str, shape: tuple[int, ...], key: Array) -> Array:
        if name != "router":
            key = jax.random.fold_in(key, zlib.crc32(name.encode()) | 1 << 31)
        return normal(key, shape) / shape[0] ** 0.5

    def draw_expert(key: Array, exists: Array) -> dict[str, Array]:
        matrices = {
            name: draw_matrix(name, weight.shape(sizes)[1:], key)
            for name, weight in table.items()
            if weight.is_by_expert and name.endswith(lora.A)
        }
        if "up" in table:
            _, width, inner = layer.model_weights["up"].shape(sizes)
            gate, up, down = normal(key, (3, width, inner))
            matrices |= {"gate": gate / width**0.5, "up": up / width**0.5}
            matrices["down"] = down.T / inner**0.5
        matrices = {name: jnp.where(exists, matrix, 0) for name, matrix in matrices.items()}
        for name in matrices.keys() & MATRICES if layer.quantization else ():
            matrices[name], matrices[name + quantization.SCALES] = quantize_matrix(matrices[name].T)
        return matrices

    def draw_own(key: Array) -> dict[str, Array]:
        # Each rank draws only its own experts, each from a key of its own.
        router_key, expert_keys = jnp.split(jax.random.split(key, 1 + sizes["E"]), [1])
        own_rows = sizes["P"] // group.size
        experts = lax.axis_index(group.axis_names) * own_rows + lax.iota(jnp.int32, own_rows)
        own_keys = expert_keys[jnp.minimum(experts, sizes["E"] - 1)]
        # One at a time, experts in fp8 need no room for wide copies of all.
        operands, batch = (own_keys, experts < sizes["E"]), None if layer.quantization else own_rows
        matrices, values = lax.map(lambda each: draw_expert(*each), operands, batch_size=batch), {}
        for name, weight in table.items():
            shape, block = weight.shape(sizes), layer.shape(weight, is_block=True)
            if name in matrices:
                value = matrices[name]
            elif name.endswith(("_bias", lora.B)):
                value = jnp.zeros(block, stored_dtype(layer, name, dtype))
            elif name == "token_experts":
                value = lax.iota(jnp.int32, math.prod(shape)).reshape(shape) % sizes["E"]
            else:
                value = draw_matrix(name, shape, router_key[0])
            for dim, (names, part) in enumerate(zip(axes.by_dim(weight), block, strict=True)):
                if value.shape[dim] != part:
                    value = lax.dynamic_slice_in_dim(value, lax.axis_index(names) * part, part, dim)
            values[name] = value
        return values

    specs = {name: axes.spec(weight) for name, weight in table.items()}
    return jax.shard_map(draw_own, mesh=group.mesh, in_specs=P(), out_specs=specs)(key)
