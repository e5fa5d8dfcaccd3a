"""A layer's small batch, whose router runs in the first of the experts' four kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.sharding import vary
from jax_moe_comm._experts import Routing
from jax_moe_comm._layer import inference
from jax_moe_comm._layer.definition import Definition
from jax_moe_comm._layer.routed import is_small_batch
from jax_moe_comm._layer.usage import Usage
from jax_moe_comm._parts import routers
from jax_moe_comm._parts.routers import Choices

Array = jax.Array
Arrays = Mapping[str, Any]


def takes_router(layer: Definition, stored: Arrays, tokens: Array) -> bool:
    """For one device's blocks of the arrays and of the tokens."""
    if not (layer.router and layer.is_dropless_and_built_in and layer.chunks == 1):
        return False
    axes, sizes = layer.axes, layer.sizes
    # The experts compute with their arrays gathered over the `fsdp` axes.
    params = {
        name: jax.ShapeDtypeStruct(
            [
                size * (axes.size(names) if names == axes.fsdp else 1)
                for size, names in zip(stored[name].shape, axes.by_dim(weight), strict=True)
            ],
            stored[name].dtype,
        )
        for name, weight in layer.table.items()
        if weight.is_by_expert
    }
    inputs = jax.ShapeDtypeStruct((len(tokens), sizes.get("W", sizes["H"])), tokens.dtype)
    is_small = is_small_batch(axes.group, inputs, layer.top_k, params, layer.wire)
    return is_small and inference.fits_router_kernel(layer.router, _router_floats(stored))


def through_router_and_experts(
    layer: Definition,
    stored: Arrays,
    tokens: Array,
    is_real: Array | None,
    replayed_ids: Array | None,
    params_of: Callable[[], Arrays],
    inputs: Array,
) -> tuple[Array, Usage, Choices]:
    """The kernels skip padding, so the `tokens` need not be masked, as the `inputs` are."""
    router, axes = layer.router, layer.axes
    assert router and layer.kind
    operands = {"router_x": tokens, "is_real": is_real, "replayed_ids": replayed_ids}
    if "slot_experts" in stored:
        operands["slot_experts"] = stored["slot_experts"].astype(jnp.int32)
    operands = {name: array for name, array in operands.items() if array is not None}
    routing = Routing(router, layer.top_k, layer.normalize_top_k, layer.sizes["E"])
    x = inputs if "W" in layer.sizes else vary(tokens, axes.tensor)
    options = operands | _router_floats(stored), params_of(), router.weight_inputs, routing
    y, usage, results = inference.small_batch(axes.group, layer.kind, x, *options)
    chosen = [results[name] for name in ("expert_ids", "weights", "logits")]
    if axes.tensor:  # They are equal along the axis, which JAX cannot know.
        chosen = lax.pmax(chosen, axes.tensor)
    return y, usage, routers.with_probabilities(router, *chosen)


def _router_floats(stored: Arrays) -> dict[str, Array]:
    return {n: stored[n] for n in ("router", "router_bias", "selection_bias") if n in stored}
