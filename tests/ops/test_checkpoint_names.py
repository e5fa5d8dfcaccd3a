"""A policy that saves the three names spares every repeated exchange."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

from cases import assert_close, by_rank, draw

NAMES = ("moe_route", "moe_rows", "moe_output")
ROWS = 6


def round_trip(ep, x, w, ids):
    rows, route = ep.dispatch(x, ids, num_experts=4)
    return ep.combine(jnp.sin(rows @ w), route, jnp.cos(x[:, :2]))


def by_splits(ep, x, w, ids):
    rows, received = ep.all_to_all_v_2d(x, ids[:2] % 2, capacity=ROWS)
    return ep.all_to_all_v_2d_inverse(jnp.sin(rows @ w), received, capacity=ROWS)


def redispatch(ep, x, w, ids):
    return ep.redispatch(x, ep.dispatch((), ids, num_experts=4)[1], x[:, :2]) @ w


def indexed(ep, x, w, ids):
    return ep.all_to_all_indexed(x, ids[:, 0], ids[0], ids[:, 1], ids[1], capacity=ROWS) @ w


LAYERS = {
    "round trip": round_trip,
    "scan": lambda ep, x, w, ids: lax.scan(
        lambda x, _: (round_trip(ep, x, w, ids), None), x, length=2
    )[0],
    "redispatch": redispatch,
    "splits": by_splits,
    "indexed": indexed,
    "ragged": lambda ep, x, w, ids: ep.ragged_all_to_all(x, x, *ids[:4]) @ w,
    "whole arrays": lambda ep, x, w, ids: ep.put(jnp.sin(ep.all_to_all(x)), [(0, 1)]) @ w,
    "move_experts": lambda ep, x, w, ids: x @ ep.move_experts(w, ids[:4].ravel()),
}


def saving(*names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    return lambda function: jax.checkpoint(function, policy=policy)


def step(ep, layer, wrap, argnums):
    def loss(x, w, ids):
        return jnp.sin(layer(ep, x, w, ids)).sum()

    return by_rank(jax.value_and_grad(wrap(loss), argnums), ep.mesh)


def exchanges(layer, wrap, argnums):
    ep = moe.Group(AbstractMesh((2,), ("ep",)), "ep", transport="direct")
    arguments = [
        jax.ShapeDtypeStruct((2, *shape), dtype, sharding=NamedSharding(ep.mesh, P("ep")))
        for shape, dtype in [((ROWS, 4), np.float32), ((4, 4), np.float32), ((ROWS, 2), np.int32)]
    ]
    traced = jax.jit(step(ep, layer, wrap, argnums)).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    # A function of the module is printed once, however often it is called.
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def calls_in(name):
        inner = re.findall(r"(?<!custom_)call @([\w.]+)", bodies[name])
        return bodies[name].count("custom_call @jax_moe_comm") + sum(map(calls_in, inner))

    return calls_in("main")


@pytest.mark.parametrize("argnums", [(0, 1), (1,)], ids=["all", "only the experts"])
@pytest.mark.parametrize("name", LAYERS)
def test_saving_all_names_repeats_no_exchange(name, argnums):
    plain, saved, unsaved = (
        exchanges(LAYERS[name], wrap, argnums) for wrap in (lambda f: f, saving(*NAMES), saving())
    )
    assert saved == plain < unsaved


@pytest.mark.parametrize("left_out", NAMES)
def test_each_name_spares_one_exchange_of_a_round_trip(left_out):
    others = saving(*(name for name in NAMES if name != left_out))
    assert exchanges(round_trip, others, (0, 1)) == exchanges(round_trip, lambda f: f, (0, 1)) + 1


def test_saved_values_give_the_same_gradients():
    rng, ep = np.random.default_rng(51), moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep")
    arguments = draw(rng, (2, ROWS, 4)), draw(rng, (2, 4, 4)), rng.integers(-1, 4, (2, ROWS, 2))
    saved, plain = (
        jax.device_get(jax.jit(step(ep, round_trip, wrap, (0, 1)))(*arguments))
        for wrap in (saving(*NAMES), lambda f: f)
    )
    jax.tree.map(assert_close, saved, plain)


def test_a_policy_leaves_the_largest_float8_values_intact():
    ep = moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep")

    @saving(*NAMES)
    def loss(w, x):
        return (ep.all_to_all(x).astype(w.dtype) * w).sum()

    x = np.full((2, 2), 448, jnp.float8_e4m3fn)
    gradient = jax.jit(by_rank(jax.grad(loss), ep.mesh))(np.ones((2, 2), np.float32), x)
    assert (np.asarray(gradient) == 448).all()
