"""Inputs at the edges: no tokens, tiny scores, repeated ids, and sums that 16 bits would round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import layer_oracle
from cases import assert_close, assert_same, draw
from test_nnx import EXPERTS, HIDDEN, X, cpu_group, make, quick_jit
from test_nnx_parts import returning


@pytest.mark.parametrize("shape", [(0, 16), (8, 0, 16)], ids=str)
def test_chained_layers_give_an_empty_batch_an_empty_gradient(shape):
    ep = moe.Group(jax.make_mesh((8,), ("ep",)), "ep")
    layer = moe.Layer(ep, 16, 8, num_experts=8, top_k=2)
    params, state = layer.init(jax.random.key(0))

    def loss(params, x):
        for _ in range(2):
            y, stats = layer(params, state, x)
            x = 2 * y
        return x.sum() + stats.balance_loss

    with jax.set_mesh(ep.mesh):
        d_params, d_x = jax.jit(jax.grad(loss, (0, 1)))(params, jnp.zeros(shape))
    assert d_x.shape == shape
    assert not any(np.any(gradient) for gradient in jax.device_get(d_params).values())


@pytest.mark.parametrize(
    "options",
    [{"data_axes": "other"}, {"fsdp_axes": "other"}, {"chunks": 4}, {"shared": True}],
    ids=str,
)
def test_gradients_are_summed_in_the_dtype_of_the_weights(options):
    """Four tokens add 256, 1, 1 and 1 to the gradient of `down`, each on a device or in a chunk."""
    name = "shared_down" if "shared" in options else "down"
    if name == "shared_down":
        options = {"shared_experts": moe.SharedExperts(4)}
    shape = (1, 4) if name == "shared_down" else (4, 1)
    ep = moe.Group(Mesh(np.reshape(jax.devices()[:4], shape), ("other", "ep")), "ep")
    sizes = {"num_experts": 4, "top_k": 4, "experts": moe.SquaredReLU()}
    layer = moe.Layer(ep, 4, 4, **sizes, **options)
    shapes, _ = jax.eval_shape(layer.init, jax.random.key(0))
    params = {own: jnp.full(like.shape, 0.25) for own, like in shapes.items()}
    cotangent = jnp.bfloat16([[256], [1], [1], [1]])

    def loss(params):
        return (layer(params, {}, jnp.ones((4, 4), jnp.bfloat16))[0] * cotangent).sum()

    gradient = np.asarray(jax.jit(jax.grad(loss))(params)[name])
    share = 1 if name == "shared_down" else 0.25
    assert_same(gradient, np.full(gradient.shape, 259 * share, np.float32))


def test_routed_experts_sums_gradients_over_a_data_axis_before_it_rounds():
    ep = moe.Group(Mesh(np.reshape(jax.devices()[:4], (4, 1)), ("data", "ep")), "ep")

    @jax.shard_map(mesh=ep.mesh, in_specs=(P("ep"), P("data")), out_specs=P(("data", "ep")))
    def call(matrix, weights):
        x, ids = jnp.ones_like(weights, jnp.bfloat16), jnp.zeros_like(weights, int)
        params = {"up": matrix, "down": matrix * 0 + 1}
        return moe.routed_experts(ep, x, ids, weights, params, moe.SquaredReLU())[0]

    weights = np.float32([[256], [1], [1], [1]])
    assert jax.jit(jax.grad(lambda m: call(m, weights).sum()))(jnp.ones((1, 1, 1))) == 2 * 259


@pytest.mark.parametrize("logit", [-41, -46, -60, -200])
def test_tiny_sigmoids_are_normalised_as_in_transformers(logit):
    options = {"num_experts": 2, "top_k": 2, "experts": moe.SquaredReLU()}
    layer = moe.Layer(cpu_group(), 1, 1, router=moe.Router(score="sigmoid"), **options)
    ones = np.ones((2, 1, 1), np.float32)

    def output(router):
        y, stats = layer({"router": router, "up": ones, "down": ones}, {}, ones[0])
        return y.sum() + 0 * stats.balance_loss

    y, gradient = jax.jit(jax.value_and_grad(output))(np.full((1, 2), logit, np.float32))
    share = 2 * np.exp(logit) / (2 * np.exp(logit) + 1e-20)
    assert y == pytest.approx(share, rel=1e-5, abs=1e-30)
    np.testing.assert_allclose(
        gradient, [[share * (1 - share) / 2] * 2], rtol=1e-3, atol=1e-7 * share + 1e-30
    )


def test_a_router_that_repeats_an_id_loses_nothing_in_a_small_batch():
    def router(x):
        ones = jnp.ones_like(x[..., :3])
        return ones.astype(int), ones, x[..., :4]

    layer = moe.Layer(cpu_group(), HIDDEN, 64, num_experts=4, top_k=3, router=router)
    params, state = layer.init(jax.random.key(0))
    x = draw(np.random.default_rng(120), (2, HIDDEN))
    y, stats = jax.device_get(quick_jit(layer)(params, state, x))
    ids = np.ones((2, 3), int)
    assert_close(
        y, layer_oracle.routed(np, moe.SwiGLU(), jax.device_get(params), x, ids, ids, False)
    )
    assert (stats.expert_load.tolist(), stats.dropped) == ([0, 6, 0, 0], 0)


class Linear(nnx.Module):
    def __init__(self, matrices):
        self.matrices = nnx.Param(matrices)

    def __call__(self, rows, group_sizes):
        return moe.grouped_matmul(rows, self.matrices[...], group_sizes)


@pytest.mark.parametrize("own_parts", [False, True], ids=["built in", "a user's"])
def test_a_stack_of_as_many_layers_as_experts_takes_a_plan_only_under_vmap(own_parts):
    def make_one(key):
        parts = {"router": returning(2, 2, EXPERTS)}
        parts["experts"] = Linear(jax.random.normal(key, (EXPERTS, HIDDEN, HIDDEN)))
        return make(ep, rngs=nnx.Rngs(key), **parts if own_parts else {})

    ep, plan = cpu_group(), np.int32([7, 6, 5, 4, 3, 2, 1, 0, 0, 7])
    layers = nnx.jit(nnx.vmap(make_one))(jax.random.split(jax.random.key(0), EXPERTS))
    with pytest.raises(ValueError, match="stacked must be taken apart by scan or vmap"):
        layers.with_plan(plan)
    planned = nnx.vmap(lambda layer: layer.with_plan(plan))(layers)
    x = abs(draw(np.random.default_rng(121), X.shape))
    run = nnx.jit(nnx.scan(lambda x, layer: (x, layer(x)[0])))
    assert_close(*(np.asarray(run(x, own)[1]) for own in (planned, layers)))
