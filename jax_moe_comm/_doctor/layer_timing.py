"""Times a training step of Qwen3-30B-A3B's experts both ways, for the doctor's report.

The published gain of fused calls comes from a model of a node. With this, a real one can check it.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_moe_comm._base.checks import MAX_EXPERTS
from jax_moe_comm._group import Group
from jax_moe_comm._layer.dropless import through_experts
from jax_moe_comm._parts.experts import SwiGLU

_HIDDEN, _INNER, _LOCAL_EXPERTS, _TOP_K = 2048, 768, 16, 8
_STEPS, _RUNS = 4, 3


class LayerTimes(NamedTuple):
    fused_us: float
    in_turn_us: float


def time_layer(ep: Group, tokens: int) -> LayerTimes:
    """Forwards and backwards, balanced, and with no router. Raises if the two ways' bits differ."""
    by_rank = functools.partial(
        jax.shard_map, mesh=ep.mesh, in_specs=P(ep.axis_names), out_specs=P(ep.axis_names)
    )
    inputs = jax.jit(by_rank(functools.partial(_draw, ep, tokens)))()
    ways = [jax.jit(by_rank(functools.partial(_step, ep, is_fused))) for is_fused in (True, False)]
    for differs in jax.jit(by_rank(_differ))(*(way(*inputs) for way in ways)).addressable_shards:
        ep.check()
        if np.asarray(differs.data).any():
            raise ValueError(f"on device {differs.device.id}, fused calls gave other results")

    def microseconds(way: Any) -> float:
        way(*inputs)[0].block_until_ready()  # The ranks then start together.
        start = time.perf_counter()
        for _ in range(_STEPS):
            results = way(*inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) * 1e6 / _STEPS

    # A GPU's clock follows its power, so the ways take turns.
    times = np.median([[microseconds(way) for way in ways] for _ in range(_RUNS)], axis=0)
    ep.check()
    return LayerTimes(*times.tolist())


def _draw(ep: Group, tokens: int) -> tuple[Any, ...]:
    local = min(_LOCAL_EXPERTS, MAX_EXPERTS // 2 // ep.size)  # Each has a spare slot too.
    keys = iter(jax.random.split(jax.random.key(lax.axis_index(ep.axis_names)), 5))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16)

    weights, ids = lax.top_k(jax.random.uniform(next(keys), (tokens, ep.size * local)), _TOP_K)
    shapes = {"gate": (_HIDDEN, _INNER), "up": (_HIDDEN, _INNER), "down": (_INNER, _HIDDEN)}
    params = {name: normal(local, *shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    return ids, normal(tokens, _HIDDEN), weights / _TOP_K, params


def _step(ep: Group, is_fused: bool, ids: jax.Array, *arrays: Any) -> tuple[jax.Array, Any]:
    def layer(x: jax.Array, weights: jax.Array, params: Any) -> jax.Array:
        options = {"balances": True, "is_fused": is_fused, "weight_inputs": False}
        return through_experts(ep, SwiGLU(), x, ids, weights, params, wire=None, **options)[0]

    y, pull_back = jax.vjp(layer, *arrays)
    return y, pull_back(y)


def _differ(one: Any, other: Any) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), one, other)))
