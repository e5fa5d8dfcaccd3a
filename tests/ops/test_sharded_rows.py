"""Rows whose width is sharded over another axis. It takes collectives, so it runs on CPU."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

from cases import assert_close, draw


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("model_axis", ["manual", "open"])
def test_the_weights_gradient_adds_up_all_shards(axis_type, model_axis):
    rng = np.random.default_rng(16)
    x, ids, weights = draw(rng, (16, 8)), rng.integers(0, 8, (16, 2)), draw(rng, (16, 2))
    mesh = jax.make_mesh((4, 2), ("ep", "model"), (axis_type,) * 2)
    ep = moe.Group(mesh, "ep")
    manual = ("ep", "model") if model_axis == "manual" else ("ep",)

    @jax.shard_map(
        mesh=mesh,
        in_specs=(P(*manual), P("ep"), P("ep")),
        out_specs=P(*manual),
        axis_names=set(manual),
    )
    def layer(x, ids, weights):
        return ep.combine(*ep.dispatch(x, ids, num_experts=8), weights)

    shardings = [NamedSharding(mesh, spec) for spec in (P("ep", "model"), P("ep"), P("ep"))]
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda *arguments: layer(*arguments).sum(), (0, 2)))
        dx, dw = jax.device_get(gradient(*jax.device_put([x, ids, weights], shardings)))
    assert_close(dx, np.broadcast_to(weights.sum(1, keepdims=True), x.shape))
    assert_close(dw, np.broadcast_to(x.sum(1, keepdims=True), weights.shape))
