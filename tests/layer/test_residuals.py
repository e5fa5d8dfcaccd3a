"""What the default layer keeps for its backward pass, and which kernels that pass repeats."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

TOKENS = 4096
NAMES = "moe_route", "moe_rows", "moe_hidden", "moe_output"
QWEN3 = {"hidden_size": 2048, "intermediate_size": 768, "num_experts": 128, "top_k": 8}


def abstract_layer(ranks, replicas=1, **options):
    mesh = AbstractMesh((replicas, ranks), ("data", "ep"), (AxisType.Auto,) * 2)
    options = QWEN3 | options
    widths = options.pop("hidden_size"), options.pop("intermediate_size")
    layer = moe.Layer(moe.Group(mesh, "ep", transport="direct"), *widths, **options)
    sharding = NamedSharding(mesh, P(("data", "ep")))
    x = jax.ShapeDtypeStruct(
        (replicas * ranks * TOKENS, widths[0]), jnp.bfloat16, sharding=sharding
    )
    return layer, *jax.eval_shape(layer.init, jax.random.key(0)), x


def kept_bytes(function, params, *others):
    """Of the arrays that `jax.vjp` keeps, less the weights that it was given."""
    program = jax.make_jaxpr(lambda *arguments: jax.vjp(function, *arguments)[1])(params, *others)
    kept = set(program.jaxpr.outvars) - set(program.jaxpr.invars[: len(params)])
    return sum(array.aval.size * array.aval.dtype.itemsize for array in kept)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (1, {"num_experts": 512, "top_k": 10, "intermediate_size": 512}),
        (1, {"hidden_size": 256, "intermediate_size": 128, "top_k": 2}),
        (1, {"wire": "fp8"}),
        (1, {"router": moe.Router(weight_inputs=True)}),
        (2, {"num_experts": 16, "param_dtype": jnp.bfloat16}),
        (8, {"experts": moe.ClampedSwiGLU()}),
        (8, {"top_k": 2, "num_experts": 8}),
        (8, {"chunks": 4, "num_experts": 16}),
        (8, {"replicas": 2, "fsdp_axes": "data"}),
        (8, {"replicas": 2, "data_axes": "data"}),
        (64, {"router": moe.Router(score="sigmoid", num_groups=8, top_groups=4)}),
    ],
    ids=str,
)
def test_it_keeps_only_tokens_and_pre_activations(ranks, options):
    layer, params, state, x = abstract_layer(ranks, **options)
    hidden, inner, top_k = (
        (QWEN3 | options)[name] for name in ("hidden_size", "intermediate_size", "top_k")
    )

    def results(params, x):
        y, stats, details = layer(params, {}, x, x[:, 0] > 0, return_details=True)
        return y, stats.balance_loss, details.z_loss

    values = hidden + (ranks > 1) * top_k * hidden + 2 * top_k * inner
    assert not state
    assert kept_bytes(results, params, x) <= 1.15 * 2 * len(x) * values


def test_routed_experts_keeps_no_borrowed_weights_by_itself():
    layer, params, _, x = abstract_layer(8)
    del params["router"]

    @jax.shard_map(mesh=layer.group.mesh, in_specs=P("ep"), out_specs=P("ep"))
    def call(params, x):
        return moe.routed_experts(layer.group, x, x[:, :8].astype(int), x[:, :8], params)[0]

    assert kept_bytes(call, params, x) <= 1.15 * 2 * len(x) * (2048 + 8 * 2048 + 2 * 8 * 768)


def calls_in(function, *arguments):
    """How often each custom call is made. A function of the module is printed only once."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def count(name):
        calls = collections.Counter(re.findall(r"custom_call @jax_moe_comm_(\w+)", bodies[name]))
        calls.update(re.findall(r"stablehlo\.(all_gather|dot_general)", bodies[name]))
        return sum(map(count, re.findall(r"(?<!custom_)call @([\w.]+)", bodies[name])), calls)

    return count("main")


def calls_of_a_step(ranks, wrap=lambda function: function, trained=None, **options):
    layer, params, _, x = abstract_layer(ranks, **options)

    def step(params, x):
        def loss(changed):
            arrays = params | {"x": x} | changed
            return wrap(lambda x, params: jnp.sin(layer(params, {}, x)[0]))(
                arrays.pop("x"), arrays
            ).sum()

        arrays = params | {"x": x}
        return jax.value_and_grad(loss)({name: arrays[name] for name in trained or arrays})

    return calls_in(step, params, x)


@pytest.mark.parametrize("ranks", [4, 16])
def test_no_exchange_fills_unused_rows_with_zeros(ranks):
    layer, params, _, x = abstract_layer(ranks)
    program = jax.jit(jax.grad(lambda *both: layer(both[0], {}, both[1])[0].sum(), (0, 1)))
    text = program.trace(params, x).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"dispatch\w*\(.*zero_padding = (\w+)", text)) == {"false"}


def matmuls_in(calls):
    return calls["grouped_matmul"] + calls["fused"]


def saving(*names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    return functools.partial(jax.checkpoint, policy=policy)


def test_one_rank_makes_no_exchange_and_six_matmuls():
    expected = {"sort_choices": 1, "grouped_matmul": 6, "sum_by_token": 2, "dot_general": 3}
    assert calls_of_a_step(1) == expected


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (8, {"shared_experts": moe.SharedExperts(64, gated=True)}),
        (16, {"replicas": 2, "fsdp_axes": "data"}),
    ],
    ids=str,
)
def test_a_policy_with_all_names_repeats_nothing(ranks, options):
    plain = calls_of_a_step(ranks, **options)
    assert calls_of_a_step(ranks, saving(*NAMES), **options) == plain
    # Each matmul hides an exchange.
    assert (plain["fused"], plain["grouped_matmul"]) == ((6, 0) if ranks > 1 else (0, 6))
    assert plain["lend"] == 2 * (ranks > 1)  # The gradients of gate and up return after those.
    assert plain["all_gather"] == 6 * ("fsdp_axes" in options)
    others = saving(*(name for name in NAMES if name != "moe_hidden"))
    assert matmuls_in(calls_of_a_step(ranks, others, **options)) == 7


def test_separate_calls_borrow_each_matrix_in_both_passes_and_return_its_gradient():
    calls = calls_of_a_step(8, wire="fp8")
    assert (calls["lend"], calls["grouped_matmul"], calls["fused"]) == (9, 6, 0)
    assert calls_of_a_step(8, saving(*NAMES), wire="fp8") == calls


@pytest.mark.parametrize(
    ("trained", "matmuls", "lends"),
    [(["x"], 4, 6), (["router"], 3, 6), (["down"], 4, 7), (["gate", "up", "x"], 5, 8)],
    ids=str,
)
def test_frozen_weights_cost_no_gradient_kernel(trained, matmuls, lends):
    assert matmuls_in(calls_of_a_step(8, trained=trained)) == matmuls
    separate = calls_of_a_step(8, trained=trained, wire="fp8")
    assert separate["grouped_matmul"] == matmuls
    assert separate["lend"] <= lends
