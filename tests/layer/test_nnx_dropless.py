"""By default the Flax layer drops nothing, whatever the routing, in memory that follows T alone."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

import rigs
from cases import assert_close, draw
from test_nnx import careless_ragged_dot

EXPERTS, TOP_K, NAMES = 8, 2, ("router", "gate", "up", "down")


def layer_of(ep, weights, **options):
    _, hidden, intermediate = weights[1].shape
    sizes = {"num_experts": len(weights[1]), "top_k": TOP_K} | options
    layer = nnx.eval_shape(lambda: MoE(ep, hidden, intermediate, rngs=nnx.Rngs(0), **sizes))
    for name, weight in zip(NAMES, weights, strict=True):
        setattr(layer, name, nnx.Param(weight))
    return layer


def dense(chosen, weights, x):
    """Runs every expert on every token. `chosen` has a flag for each token and expert."""
    router, gate, up, down = weights
    scores = jnp.where(chosen, jax.nn.softmax(x @ router), 0)
    scores /= jnp.where(chosen.any(1, keepdims=True), scores.sum(1, keepdims=True), 1)
    inner = jax.nn.silu(jnp.einsum("th,ehf->tef", x, gate)) * jnp.einsum("th,ehf->tef", x, up)
    return jnp.einsum("te,tef,efh->th", scores, inner, down)


CASES = {
    # name: mesh shape, tokens a device, width, dtype, whether it balances, options
    "balanced": ((1, 4), 160, 64, jnp.bfloat16, True, {}),
    "balanced over replicas": ((2, 2), 48, 12, np.float32, True, {"data_axes": "data"}),
    "a user's matmul": ((1, 2), 48, 12, np.float32, True, {"grouped_matmul": careless_ragged_dot}),
    "room for the worst": ((1, 4), 3, 64, jnp.bfloat16, False, {}),
    "balanced in uneven chunks": ((1, 4), 160, 64, jnp.bfloat16, True, {"chunks": 3}),
}


@pytest.mark.rigs("cpu", "processes")  # The statistics take XLA's own collectives.
@pytest.mark.any_rig
@pytest.mark.parametrize("name", CASES)
def test_it_matches_a_dense_layer(rig, name):
    shape, tokens, width, dtype, balances, options = CASES[name]
    rng, devices = np.random.default_rng(70), np.prod(shape)
    shapes = [(width, EXPERTS), *[(EXPERTS, width, width)] * 3]
    weights = [(draw(rng, shape) / width**0.5).astype(dtype).astype(np.float32) for shape in shapes]
    x, cotangent = draw(rng, (2, devices * tokens, width), dtype)
    x[:, 0], weights[0][0, :2] = 1, 2  # Most tokens choose the first rank's experts.
    mask = rng.random(len(x)) < 0.9

    def job(world):
        mesh = world.mesh(shape, ("data", "ep"), explicit=shape[0] > 1)
        ep = world.group(mesh)

        def call(weights, x, mask):
            y, *statistics = layer_of(ep, weights, **options)(x, mask, return_details=True)
            return y, statistics

        @jax.jit
        def program(weights, x, mask, cotangent):
            with jax.default_matmul_precision("highest"):
                y, pull_back, statistics = jax.vjp(
                    functools.partial(call, mask=mask), weights, x, has_aux=True
                )
                return (y, *pull_back(cotangent)), statistics

        padded = np.where(mask[:, None], x, dtype(np.nan))
        batch = world.put(mesh, (padded, mask, cotangent), P(("data", "ep")))
        return world.call(ep, program, world.put(mesh, weights, P()), *batch)

    results, ((_, expert_load, dropped), details) = rig.run(job, devices)
    rank_rows = details.rank_rows

    x, cotangent = np.float32([x, cotangent])
    chosen = (np.argsort(np.argsort(-x @ weights[0])) < TOP_K) & mask[:, None]
    y, pull_back = jax.vjp(functools.partial(dense, chosen), weights, x)
    tolerance = 1e-4 if dtype == np.float32 else 3e-2
    check = functools.partial(assert_close, tolerance=tolerance)
    jax.tree.map(check, results, jax.device_get((y, *pull_back(cotangent))))
    np.testing.assert_array_equal(expert_load, chosen.sum(0))
    assert dropped == 0
    unbalanced = chosen.reshape(shape[0], -1, shape[1], EXPERTS // shape[1]).sum((1, 3))
    means = -(-unbalanced.sum(1) // shape[1])
    assert (unbalanced.max(1) > 1.25 * means).all()
    np.testing.assert_array_equal(rank_rows.reshape(shape).sum(1), unbalanced.sum(1))
    busiest = rank_rows.reshape(shape).max(1)
    # Each chunk is evened out by itself, to within a row.
    least = means if balances else unbalanced.max(1)
    assert ((least <= busiest) & (busiest < least + options.get("chunks", 1))).all()


def lower(transport, wrap=lambda function: function, tokens=512):
    mesh = AbstractMesh((8,), ("ep",), (AxisType.Auto,))
    ep = moe.Group(mesh, "ep", transport=transport)

    def shaped(*shape, spec="ep"):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P(spec)))

    def loss(weights, x):
        return wrap(lambda weights, x: layer_of(ep, weights)(x)[0])(weights, x).sum()

    arguments = [shaped(64, 32, spec=None), *[shaped(32, 64, 64)] * 3], shaped(8 * tokens, 64)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_only_large_batches_balance_and_lend_with_kernels():
    assert "choose_slots" not in lower("direct", tokens=4)
    text = lower("direct")
    assert text.count("custom_call @jax_moe_comm_choose_slots") == 1
    directions = re.findall(r"@jax_moe_comm_(?:lend|fused).*adds_gradients = (\w+)", text)
    assert set(directions) == {"true", "false"}
    assert "ragged_all_to_all" not in text


MEMORY = """
import jax, numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE
for ranks in (16, 32):
    mesh = Mesh(np.array(jax.devices()[:ranks]), ("ep",))
    ep = moe.Group(mesh, "ep")
    sizes = {"num_experts": 4 * ranks, "top_k": 4}
    layer = nnx.eval_shape(lambda: MoE(ep, 1024, 512, rngs=nnx.Rngs(0), **sizes))
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P("ep")))
    layer = jax.tree.map(lambda weight: shaped(*weight.shape), layer)
    step = jax.jit(jax.grad(lambda layer, x: (layer(x)[0] ** 2).sum(), (0, 1)))
    compiled = step.lower(layer, shaped(ranks * 4096, 1024)).compile()
    print("bytes", compiled.memory_analysis().temp_size_in_bytes)
"""


def test_memory_does_not_grow_with_the_ranks():
    settings = rigs.ENVIRONMENTS["cpu"] | {"JAX_NUM_CPU_DEVICES": "32"}
    few, many = map(int, re.findall(r"bytes (\d+)", rigs.run_alone("-c", MEMORY, **settings)))
    assert many < 1.1 * few
