"""`routed_experts` against a dense layer, and that both layers lower to its calls."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

import layer_oracle
from cases import assert_close, assert_same, by_rank, draw, draw_ids, run

RANKS, LOCAL, HIDDEN, INNER, TOP_K = 4, 2, 16, 24, 3
EXPERTS = RANKS * LOCAL
SHAPES = {"gate": (HIDDEN, INNER), "up": (HIDDEN, INNER), "down": (INNER, HIDDEN)}
BIASES = {"gate_bias": (INNER,), "up_bias": (INNER,), "down_bias": (HIDDEN,)}


def own_function(params, rows, group_sizes):
    hidden = jnp.square(jax.nn.relu(moe.grouped_matmul(rows, params["up"], group_sizes)))
    return moe.grouped_matmul(hidden, params["down"], group_sizes)


CASES = {
    # name: tokens a rank, style of ids, experts, their weights, options, whether it balances
    "every choice to one expert": (2, "one expert", moe.SwiGLU(), SHAPES, {}, False),
    "balanced": (40, "messy", moe.ClampedSwiGLU(limit=1), SHAPES | BIASES, {}, True),
    "a function": (40, "skewed", own_function, {"up": 0, "down": 0}, {}, True),
    "a capacity": (9, "distinct", moe.SwiGLU(), SHAPES, {"capacity_factor": EXPERTS}, False),
    "weighted inputs": (2, "messy", moe.SwiGLU(), SHAPES, {"weight_inputs": True}, False),
}


@pytest.mark.rigs("cpu", "direct", "threads-stream")
@pytest.mark.any_rig
@pytest.mark.parametrize("name", CASES)
def test_it_matches_a_dense_layer(rig, name):
    tokens, style, experts, names, options, balances = CASES[name]
    rng = np.random.default_rng(100)
    ids = draw_ids(rng, RANKS, tokens, TOP_K, EXPERTS, style)
    params = {n: draw(rng, (RANKS, LOCAL, *(SHAPES | BIASES)[n])) / 4 for n in names}
    (x, cotangent), weights = draw(rng, (2, RANKS, tokens, HIDDEN)), draw(rng, ids.shape)

    def calls(ep, ids, cotangent, *arrays):
        def call(x, weights, params):
            return moe.routed_experts(ep, x, ids, weights, params, experts, **options)

        with jax.default_matmul_precision("highest"):
            y, pull_back, usage = jax.vjp(call, *arrays, has_aux=True)
            return (y, *pull_back(cotangent)), usage

    results, usage = run(rig, calls, ids, cotangent, x, weights, params)

    def dense(x, weights, params):
        kind = moe.SquaredReLU() if experts is own_function else experts
        flat = [array.reshape(-1, *array.shape[2:]) for array in (x, ids, weights)]
        by_expert = {n: array.reshape(-1, *array.shape[2:]) for n, array in params.items()}
        y = layer_oracle.routed(jnp, kind, by_expert, *flat, "weight_inputs" in options)
        return y.reshape(x.shape)

    y, pull_back = jax.vjp(jax.jit(dense), x, weights, params)
    check = functools.partial(assert_close, tolerance=1e-4)
    jax.tree.map(check, results, jax.device_get((y, *pull_back(cotangent))))
    load = np.bincount(ids[(ids >= 0) & (ids < EXPERTS)], minlength=EXPERTS).astype(np.int32)
    assert_same(usage.expert_load, np.tile(load, (RANKS, 1)))
    assert_same(usage.dropped[:, 0], (ids >= EXPERTS).sum((1, 2), np.int32))
    assert usage.rows.sum() == load.sum()
    busiest = -(-load.sum() // RANKS) if balances else load.reshape(RANKS, -1).sum(1).max()
    assert usage.rows.max() == busiest


@pytest.mark.rigs("cpu", "threads-direct")
@pytest.mark.any_rig
@pytest.mark.parametrize("ranks", [1, 2])
def test_forward_mode_and_second_derivatives_match_a_dense_layer(rig, ranks):
    rng = np.random.default_rng(101)
    ids = draw_ids(rng, ranks, 40, TOP_K, ranks * LOCAL, "skewed")
    params = {name: draw(rng, (ranks, LOCAL, *shape)) / 4 for name, shape in SHAPES.items()}
    arrays = draw(rng, (ranks, 40, HIDDEN)), draw(rng, ids.shape), params

    def derivatives(layer, arrays):
        def value_and_gradients(*arrays):
            y, pull_back = jax.vjp(layer, *arrays)
            return y, pull_back(y)

        with jax.default_matmul_precision("highest"):
            return jax.jvp(value_and_gradients, arrays, jax.tree.map(jnp.cos, arrays))[1]

    def calls(ep, ids, *arrays):
        return derivatives(lambda x, *rest: moe.routed_experts(ep, x, ids, *rest)[0], arrays)

    def dense(*arrays):
        x, weights, params, flat_ids = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[2:]), (*arrays, ids)
        )
        y = layer_oracle.routed(jnp, moe.SwiGLU(), params, x, flat_ids, weights, False)
        return y.reshape(arrays[0].shape)

    expected = jax.device_get(jax.jit(functools.partial(derivatives, dense))(arrays))
    jax.tree.map(
        functools.partial(assert_close, tolerance=1e-4), run(rig, calls, ids, *arrays), expected
    )


def on_two_cpus(function, *arguments):
    ep = moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep")
    return jax.jit(by_rank(functools.partial(function, ep), ep.mesh))(*arguments)


def arguments_for(tokens):
    params = {name: np.ones((2, LOCAL, *shape), np.float32) for name, shape in SHAPES.items()}
    ids = np.zeros((2, tokens, TOP_K), np.int32)
    x = np.ones((2, tokens, HIDDEN), np.float32)
    return {"x": x, "expert_ids": ids, "weights": np.float32(ids), "params": params}


def test_no_tokens():
    def gradients(ep, given):
        def loss(x, params):
            y, usage = moe.routed_experts(ep, **given | {"x": x, "params": params})
            return y.sum(), usage

        return jax.grad(loss, (0, 1), has_aux=True)(given["x"], given["params"])

    (d_x, d_params), usage = on_two_cpus(gradients, arguments_for(0))
    assert (d_x.shape, usage.expert_load.shape) == ((2, 0, HIDDEN), (2, 2 * LOCAL))
    assert not any(leaf.any() for leaf in jax.tree.leaves((d_params, usage)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"x": given["x"][1:]}, r"x must have shape \[3, H\]"),
        (lambda given: {"x": given["expert_ids"]}, "x must have a float dtype"),
        (lambda given: {"weights": given["x"]}, "weights must have the shape of expert_ids"),
        (lambda given: {"params": [given["x"]]}, "params must be a dict"),
        (
            lambda given: {"params": {"up": given["x"], "down": given["x"][1:]}},
            r"all have shape \[L",
        ),
        (lambda given: {"experts": moe.SquaredReLU()}, r"the arrays \['up', 'down'\] for Squared"),
        (lambda given: {"x": given["x"][:, 1:]}, r"params\['gate'\] must have shape \(2, 15, 24\)"),
        (lambda given: {"experts": moe.SwiGLU}, r"experts must be SwiGLU\(\)"),
        (lambda given: {"experts": lambda _, rows, sizes: rows[1:]}, "experts must return shape"),
        (lambda given: {"capacity_factor": 0}, "capacity_factor must be positive"),
        (lambda given: {"wire": "int8"}, "wire must be one of"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        on_two_cpus(lambda ep, a: moe.routed_experts(ep, **a | change(a)), arguments_for(3))


@pytest.mark.parametrize("tokens", [1, 512])
def test_both_layers_lower_to_its_calls(tokens):
    mesh = AbstractMesh((RANKS,), ("ep",), (AxisType.Auto,))
    ep, sizes = moe.Group(mesh, "ep", transport="direct"), {"num_experts": EXPERTS, "top_k": TOP_K}
    layer = moe.Layer(ep, 128, 256, **sizes)
    module = nnx.eval_shape(lambda: MoE(ep, 128, 256, rngs=nnx.Rngs(0), **sizes))
    params, _ = jax.eval_shape(layer.init, jax.random.key(0))
    specs = {name: sharding.spec for name, sharding in layer.shardings[0].items()}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("ep")), out_specs=P("ep"))
    def by_hand(params, x):
        weights, ids = jax.lax.top_k(x.astype(np.float32) @ params.pop("router"), TOP_K)
        return moe.routed_experts(ep, x, ids, weights, params)[0]

    def custom_calls(function):
        def step(params, x):
            y, pull_back = jax.vjp(function, params, x)
            return y, pull_back(y)

        x = jax.ShapeDtypeStruct(
            (RANKS * tokens, 128), jnp.bfloat16, sharding=NamedSharding(mesh, P("ep"))
        )
        text = jax.jit(step).trace(params, x).lower(lowering_platforms=("cuda",)).as_text()
        calls = re.findall(r"custom_call @(jax_moe_comm_\w+)\([^)]*\)(.*)", text)
        return collections.Counter(calls)

    expected = custom_calls(by_hand)
    assert ("jax_moe_comm_lend" in dict(expected.keys())) == (tokens > 1)
    assert "jax_moe_comm_dispatch" in dict(expected.keys())
    assert custom_calls(lambda params, x: layer(params, {}, x)[0]) == expected
    assert custom_calls(lambda p, x: layer_oracle.with_weights(module, p)(x)[0]) == expected
