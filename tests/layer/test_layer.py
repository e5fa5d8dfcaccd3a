"""`Layer`: its dicts, and calling it eagerly, under `vmap` and inside a `shard_map`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import layer_oracle
import rigs
from cases import assert_close, assert_same, draw
from test_nnx import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, X, cpu_group, make, quick_jit
from test_nnx_meshes import ALL_AXES, cube_group, values_of
from test_nnx_parts import OneMatrix

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
PARTS = {
    "router": moe.Router(score="sigmoid", selection_bias=True),
    "experts": moe.ClampedSwiGLU(),
    "shared_experts": moe.SharedExperts(4, gated=True),
    "latent_size": 8,
}


def layer_of(ep, **options):
    return moe.Layer(ep, HIDDEN, INTERMEDIATE, **{"num_experts": EXPERTS, "top_k": TOP_K} | options)


def dense(arrays, x, **parts):
    tokens = x.reshape(-1, HIDDEN)
    chosen = layer_oracle.choose(arrays, tokens, TOP_K, **parts)
    return layer_oracle.dense(np, chosen, arrays, tokens, **parts)[0].reshape(x.shape)


def test_it_has_the_arrays_and_the_results_of_the_module():
    ep, x = cube_group(EXPLICIT), draw(np.random.default_rng(110), X.shape)
    layer, module = layer_of(ep, **PARTS, **ALL_AXES), make(ep, **PARTS, **ALL_AXES)
    params, state = layer.init(nnx.Rngs(0).params())
    assert state.keys() == {"selection_bias"}
    assert params.keys() == nnx.state(module, nnx.Param).keys()
    jax.tree.map(assert_same, jax.device_get(params | state), values_of(module))
    for array, sharding in zip(
        *map(jax.tree.leaves, ((params, state), layer.shardings)), strict=True
    ):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
    y, _ = quick_jit(layer)(params, state, x)
    assert_close(np.asarray(y), dense(values_of(module), x, **PARTS))
    for own in (layer, module):
        assert (own.group, own.hidden_size, own.intermediate_size) == (ep, HIDDEN, INTERMEDIATE)
        assert (own.num_experts, own.top_k, own.latent_size) == (EXPERTS, TOP_K, 8)


def test_equal_layers_are_one_static_value():
    ep = cpu_group()
    assert (
        len(
            {
                layer_of(ep),
                layer_of(ep),
                layer_of(ep, wire="fp8"),
                layer_of(ep, param_dtype=jnp.bfloat16),
            }
        )
        == 3
    )
    assert jax.tree.leaves(layer_of(ep)) == []
    assert b"jax_moe_comm._" not in pickle.dumps(PARTS)


def test_a_new_state_and_a_plan():
    layer, x = layer_of(cpu_group(), **PARTS), draw(np.random.default_rng(111), X.shape)
    params, state = layer.init(jax.random.key(0))
    load = np.int32([0, 9, 4, 4, 5, 3, 4, 3])
    state, old = layer.update_selection_bias(state, load, 0.25), state
    assert_close(np.asarray(state["selection_bias"]), 0.25 * np.sign(4.0 - load))
    assert not old["selection_bias"].any()

    state["down"] = params.pop("down")  # Frozen.
    planned, *arrays = layer.with_plan(
        params, state, moe.plan_slots(load, num_slots=12, num_ranks=2)
    )
    assert [own.keys() for own in arrays] == [params.keys(), state.keys() | {"slot_experts"}]
    y, _ = quick_jit(planned)(*arrays, x)
    assert_close(np.asarray(y), dense(jax.device_get(params | state), x, **PARTS))
    for call, message in [
        (lambda: layer(*arrays, x), "params and state together must have the arrays"),
        (lambda: layer(params | state, state, x), "must not share a name"),
        (lambda: planned.init(jax.random.key(0)), "this layer follows a plan"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_your_own_experts_are_stored_split_over_the_fsdp_axes():
    def experts(params, rows, group_sizes):
        return moe.grouped_matmul(
            rows, params["matrices"] * params["signs"][:, None, None], group_sizes
        )

    rng, ep = np.random.default_rng(112), cpu_group()
    module = make(ep, experts=OneMatrix(draw(rng, (EXPERTS, HIDDEN, HIDDEN))), fsdp_axes="data")
    assert module.experts.weights[...].sharding.spec == P("ep", "data")
    layer, x = layer_of(ep, experts=experts, fsdp_axes="data"), draw(rng, X.shape)
    own = {"matrices": module.experts.weights[...], "signs": module.experts.signs}
    specs = {name: sharding.spec for name, sharding in layer.expert_shardings(own).items()}
    assert specs == {"matrices": P("ep", "data"), "signs": P("ep")}

    router, matrices = np.asarray(module.router[...]), np.asarray(own["matrices"])
    chosen = np.argsort(np.argsort(-x @ router)) < TOP_K
    scores = np.where(chosen, np.exp(x @ router), 0)
    scores *= np.asarray(own["signs"]) / scores.sum(-1, keepdims=True)

    def loss(matrices):
        y, _ = layer(own | {"router": router, "matrices": matrices}, {}, x)
        return (y * x).sum(), (y, module(x)[0])

    gradient, ys = jax.device_get(quick_jit(jax.grad(loss, has_aux=True))(own["matrices"]))
    for y in ys:
        assert_close(y, np.einsum("bte,bth,ehn->btn", scores, x, matrices))
    assert_close(gradient, np.einsum("bte,bth,btn->ehn", scores, x, x))


@pytest.mark.parametrize("own_parts", [False, True])
def test_an_eager_call_compiles_once(own_parts, caplog):
    parts = {"experts": OneMatrix(np.ones((EXPERTS, HIDDEN, HIDDEN), np.float32))}
    module = make(cpu_group(), **parts if own_parts else {})
    with jax.log_compiles():
        module(X)
        assert "Compiling" in caplog.text
        caplog.clear()
        module(X + 1)
    assert "Compiling" not in caplog.text


def with_gradients(call, params, x):
    def loss(params, x):
        y, stats, details = call(params, x)
        return jnp.sin(y).sum() + stats.balance_loss.sum() + details.z_loss.sum(), (
            y,
            stats,
            details,
        )

    return jax.device_get(quick_jit(jax.grad(loss, (0, 1), has_aux=True))(params, x))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_with_all_axes_manual_it_takes_blocks(axis_type, check_vma):
    ep, batch = cube_group(axis_type), P(("data", "ep"))
    layer = layer_of(ep, **PARTS, **ALL_AXES)
    module = nnx.eval_shape(lambda: make(ep, **PARTS, **ALL_AXES))
    params = functools.reduce(dict.__or__, layer.init(jax.random.key(0)))
    x = jax.device_put(
        draw(np.random.default_rng(113), (4, 20, HIDDEN)), NamedSharding(ep.mesh, batch)
    )
    specs = {name: array.sharding.spec for name, array in params.items()}

    def call(params, x):
        return layer(params, {}, x, return_details=True)

    def call_module(params, x):
        return layer_oracle.with_weights(module, params)(x, return_details=True)

    manual = jax.shard_map(
        call if check_vma else call_module,
        mesh=ep.mesh,
        in_specs=(specs, batch),
        out_specs=(batch, P(), moe.Details(P(), batch, batch, batch)),
        check_vma=check_vma,
    )
    check = functools.partial(assert_close, tolerance=1e-4)
    jax.tree.map(check, with_gradients(manual, params, x), with_gradients(call, params, x))


@pytest.mark.rigs("cpu", "processes-direct")
@pytest.mark.any_rig
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_as_a_stage_of_a_pipeline(rig, explicit, check_vma):
    rng = np.random.default_rng(114)
    abstract = nnx.eval_shape(lambda: make(cpu_group()))
    stages = [layer_oracle.draw_like(rng, abstract) for _ in range(2)]
    params, x = jax.tree.map(lambda *own: np.stack(own), *stages), draw(rng, (2, 3, 21, HIDDEN))

    def job(world):
        mesh = world.mesh((2, 2), ("stage", "ep"), explicit)
        ep = world.group(mesh)
        layer, module = layer_of(ep), nnx.eval_shape(lambda: make(ep))

        @jax.shard_map(
            mesh=mesh,
            in_specs=P("stage"),
            out_specs=P("stage"),
            axis_names={"stage"},
            check_vma=check_vma,
        )
        def staged(params, x):
            own = jax.tree.map(lambda array: array[0], params)
            call = (
                functools.partial(layer, own, {})
                if explicit
                else layer_oracle.with_weights(module, own)
            )
            return call(x[0])[0][None]

        @jax.jit
        def program(params, x):
            with jax.default_matmul_precision("highest"):
                y, pull_back = jax.vjp(staged, params, x)
                return y, pull_back(y)

        return world.call(ep, program, *world.put(mesh, (params, x), P("stage")))

    results = rig.run(job, 4)
    for stage, (own, tokens) in enumerate(zip(stages, x.reshape(2, -1, HIDDEN), strict=True)):
        reference = functools.partial(
            layer_oracle.dense, jnp, layer_oracle.choose(own, tokens, TOP_K)
        )
        y, pull_back = jax.vjp(jax.jit(lambda *arrays, f=reference: f(*arrays)[0]), own, tokens)
        for actual, wanted in zip(*map(jax.tree.leaves, (results, (y, pull_back(y)))), strict=True):
            assert_close(actual[stage].reshape(wanted.shape), np.asarray(wanted), 1e-4)


def test_a_shard_map_over_some_of_its_axes_is_refused():
    layer = layer_of(cpu_group(), data_axes="data")
    arrays = jax.eval_shape(layer.init, jax.random.key(0))
    options = {"mesh": layer.group.mesh, "in_specs": P(), "out_specs": P(), "axis_names": {"data"}}
    with pytest.raises(ValueError, match=r"all of its axes \('data', 'ep'\) manual, or none"):
        jax.eval_shape(jax.shard_map(layer, **options), *arrays, X)


@pytest.mark.parametrize("tokens", [2, 64], ids=["small", "balanced"])
def test_vmap_over_a_mesh_axis(tokens):
    layer, x = layer_of(cpu_group()), draw(np.random.default_rng(115), (2, tokens, HIDDEN))
    params, state = layer.init(jax.random.key(0))

    def call(params, x):
        return layer(params, state, x, return_details=True)

    spread, plain = (jax.vmap(call, (None, 0), spmd_axis_name=name) for name in ("data", None))
    results = with_gradients(spread, params, x)
    assert_close(results[1][0], dense(jax.device_get(params), x))
    jax.tree.map(assert_close, results, with_gradients(plain, params, x))

    gradient = jax.grad(lambda x: jnp.sin(call(params, x)[0]).sum())
    by_example = [
        jax.device_get(quick_jit(jax.vmap(gradient, spmd_axis_name=name))(x))
        for name in ("data", None)
    ]
    assert_close(*by_example)


def test_it_needs_no_flax():
    code = """
import sys
sys.modules["flax"] = None
import jax, numpy as np, jax_moe_comm as moe
layer = moe.Layer(moe.Group(jax.make_mesh((2,), ("ep",)), "ep"), 4, 4, num_experts=2, top_k=2)
print("load", layer(*layer.init(jax.random.key(0)), np.ones((3, 4)))[1].expert_load)
"""
    assert "load [3 3]" in rigs.run_alone("-c", code, **rigs.ENVIRONMENTS["cpu"])
