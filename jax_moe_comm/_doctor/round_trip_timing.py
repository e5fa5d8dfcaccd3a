"""Times a round trip of DeepSeek-V3's shape, for the doctor's report."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_moe_comm._group import Group
from jax_moe_comm._layouts import Ragged

_HIDDEN, _EXPERTS, _TOP_K = 7168, 256, 8
_TRIPS, _RUNS = 8, 3


def time_round_trip(ep: Group, tokens: int) -> float:
    """The microseconds of a dispatch and a weighted combine. Raises if the tokens change."""
    experts = -(-_EXPERTS // ep.size) * ep.size
    layout = Ragged(tokens * _TOP_K * 5 // 4 + 64, zero_padding=False)

    @jax.jit
    @jax.shard_map(mesh=ep.mesh, in_specs=P(ep.axis_names), out_specs=P(ep.axis_names))
    def trips(x: jax.Array, ids: jax.Array) -> jax.Array:
        def trip(state: Any, _: None) -> tuple[Any, None]:
            x, ids = state
            rows, route = ep.dispatch(x, ids, num_experts=experts, layout=layout)
            out = ep.combine(rows, route, jnp.full(ids.shape, 1 / _TOP_K, np.float32))
            return (out, (ids + 1) % experts), None  # New ids keep the routing inside the loop.

        return lax.scan(trip, (x, ids), length=_TRIPS)[0][0]

    def draw(index: Any, is_ids: bool) -> np.ndarray:
        rng = np.random.default_rng(index[0].start or 0)
        if is_ids:
            return rng.random((tokens, experts)).argsort(1)[:, :_TOP_K].astype(np.int32)
        # The eighths of such small numbers add up exactly in bfloat16.
        return rng.integers(-15, 16, (tokens, _HIDDEN), np.int8).astype(jnp.bfloat16)

    sharding, height = NamedSharding(ep.mesh, P(ep.axis_names)), ep.size * tokens
    x = jax.make_array_from_callback((height, _HIDDEN), sharding, lambda at: draw(at, False))
    ids = jax.make_array_from_callback((height, _TOP_K), sharding, lambda at: draw(at, True))
    seconds = []
    for _ in range(1 + _RUNS):
        start = time.perf_counter()
        out = trips(x, ids).block_until_ready()
        seconds.append(time.perf_counter() - start)
    ep.check()
    for sent, returned in zip(x.addressable_shards, out.addressable_shards, strict=True):
        if not np.array_equal(sent.data, returned.data):
            raise ValueError(f"device {sent.device.id} got wrong tokens back, of {tokens} a rank")
    return float(np.median(seconds[1:])) * 1e6 / _TRIPS
