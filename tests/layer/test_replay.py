"""`expert_ids=` replays the choices of an earlier call, with the router's present weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import layer_oracle
from cases import assert_close, assert_same, draw
from test_nnx import EXPERTS, HIDDEN, TOP_K, X, cpu_group, make, quick_jit
from test_nnx_meshes import EXPLICIT

IDS = np.zeros((*X.shape[:2], TOP_K), np.int32)


def make_layer(ep, **options):
    return moe.Layer(ep, HIDDEN, 8, **{"num_experts": EXPERTS, "top_k": TOP_K} | options)


def test_old_choices_get_the_new_routers_weights_and_give_it_a_gradient():
    rng, layer = np.random.default_rng(120), make_layer(cpu_group((EXPLICIT,) * 2), num_experts=7)
    params, x = jax.device_get(layer.init(jax.random.key(0))[0]), draw(rng, (3, 5, HIDDEN))
    sharding = P(None, None, "ep")  # The details have another width, which it does not split.
    call = functools.partial(layer, state={}, x=x, return_details=True, out_sharding=sharding)
    old_ids = np.array(quick_jit(call)(params)[2].expert_ids)
    params["router"] = draw(rng, params["router"].shape) / 4
    old_ids[0, 0], old_ids[0, 1, 0], old_ids[0, 2, 0] = -1, 7, 100  # 7 is an unused row.

    def ours(params):
        y, stats, details = call(params, expert_ids=old_ids.astype(np.int8))
        return jnp.sin(y).sum(), (y, stats, details)

    chosen = (old_ids[..., None] == np.arange(7)).any(2).reshape(-1, 7)

    def dense(params):
        y = layer_oracle.dense(jnp, chosen[1:], params, x.reshape(-1, HIDDEN)[1:])[0]
        return jnp.sin(y).sum(), y

    with jax.set_mesh(layer.group.mesh):
        gradients, (y, stats, details) = jax.device_get(
            quick_jit(jax.grad(ours, has_aux=True))(params)
        )
    expected = jax.device_get(quick_jit(jax.grad(dense, has_aux=True))(params))
    assert (chosen != layer_oracle.choose(params, x.reshape(-1, HIDDEN), TOP_K))[3:].any()
    jax.tree.map(assert_close, (gradients, y.reshape(-1, HIDDEN)[1:]), expected)
    assert not y[0, 0].any() and gradients["router"].any()
    assert (stats.expert_load.tolist(), stats.dropped) == (chosen.sum(0).tolist(), 2)
    assert_same(details.expert_ids, old_ids)


def test_a_module_that_replays_its_own_choices_gives_the_same_bits():
    rng, layer = np.random.default_rng(121), make(cpu_group(), data_axes="data")
    x, mask = draw(rng, X.shape), rng.random(X.shape[:2]) < 0.8
    y, _, details = layer(x, mask, return_details=True)
    assert_same(*jax.device_get((layer(x, expert_ids=details.expert_ids)[0], y)))


def test_choices_that_have_become_most_unlikely_keep_their_shares():
    layer, x = make_layer(cpu_group()), np.ones((4, HIDDEN), np.float32)
    params = jax.device_get(layer.init(jax.random.key(0))[0])
    ids, router = np.tile([0, 1], (4, 1)), np.zeros((HIDDEN, EXPERTS), np.float32)
    even = np.asarray(layer(params | {"router": router}, {}, x, expert_ids=ids)[0])
    router[0, 2] = 200
    assert_same(np.asarray(layer(params | {"router": router}, {}, x, expert_ids=ids)[0]), even)
    assert layer(params, {}, x, expert_ids=ids + 2**32)[1].dropped == 8


@pytest.mark.parametrize("shape", [(0,), (1, 0)], ids=str)
def test_an_empty_batch_needs_no_mesh_context(shape):
    layer, x = make_layer(cpu_group((EXPLICIT,) * 2)), jnp.zeros((*shape, HIDDEN))
    params, _ = layer.init(jax.random.key(0))
    assert layer(params, {}, x)[0].shape == x.shape
    for name, gradient in jax.jit(jax.grad(lambda p: layer(p, {}, x)[0].sum()))(params).items():
        assert_same(np.asarray(gradient), np.zeros(params[name].shape, np.float32))


def test_an_empty_batch_has_empty_details():
    details = make(cpu_group())(X[:0], expert_ids=IDS[:0], return_details=True)[2]
    assert details.expert_ids.shape == IDS[:0].shape
    assert details.probabilities.shape == (0, X.shape[1], EXPERTS)


@pytest.mark.parametrize(
    ("options", "ids", "message"),
    [
        ({}, IDS[..., :1], r"expert_ids must have shape \(4, 6, 2\).* has shape \(4, 6, 1\)"),
        ({}, IDS.reshape(-1, TOP_K), "expert_ids must have shape"),
        ({}, IDS.astype(np.float32), "expert_ids must have an integer dtype"),
        ({"router": lambda x: x}, IDS, "expert_ids needs a Router"),
        ({"router": moe.Router(vocab_size=9)}, None, "routes by token id, so it needs expert_ids"),
    ],
)
def test_what_is_wrong_is_named(options, ids, message):
    layer = make_layer(cpu_group(), **options)
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: layer(*layer.init(jax.random.key(0)), X, expert_ids=ids))


def test_unused_rows_take_no_share_of_the_capacity():
    """Each of 5 experts has room for a fifth of the choices, although there are 8 rows."""
    ep = moe.Group(jax.make_mesh((4,), ("ep",)), "ep")
    layer = make_layer(ep, num_experts=5, top_k=1, normalize_top_k=False, capacity_factor=1)
    x, ids = np.ones((160, HIDDEN), np.float32), np.full((160, 1), 4)
    stats = layer(*layer.init(jax.random.key(0)), x, expert_ids=ids)[1]
    assert (stats.expert_load.tolist(), stats.dropped) == ([0, 0, 0, 0, 160], 128)
