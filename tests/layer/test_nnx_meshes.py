"""How the Flax layer's tokens and weights are sharded, stored, moved for serving and exported."""

import pickle
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._layer.mesh import MeshAxes
from jax_moe_comm._layer.tokens import TokenSplit
from jax_moe_comm.nnx import ClampedSwiGLU, MoE, SharedExperts

import layer_oracle
from cases import assert_close, assert_same, draw
from test_nnx import EXPERTS, HIDDEN, TOP_K, X, cpu_group, make, quick_jit
from test_nnx_parts import OneMatrix

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ALL_AXES = {"fsdp_axes": "data", "tensor_axis": "tensor"}


def cube_group(*types):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "ep", "tensor"), types * 3)
    return moe.Group(mesh, "ep")


def values_of(layer):
    return jax.device_get(nnx.to_pure_dict(nnx.state(layer)))


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (AUTO, EXPLICIT)], ids=str)
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((1, 1), P()),
        ((0, 3), P()),
        ((2, 0), P("data")),
        ((7,), P()),
        ((2, 5), P("ep")),
        ((1, 8), P(None, ("ep", "data"))),
        ((3, 2, 3), P(None, "data", None, "ep")),
    ],
    ids=str,
)
def test_any_batch_is_split_evenly_and_comes_back_as_it_was(types, shape, spec):
    axes = MeshAxes.checked(cpu_group(types), "data", (), None)
    values = 1 + np.arange(np.prod(shape) * 2, dtype=np.float32).reshape(*shape, 2)
    x = jax.device_put(values, NamedSharding(axes.group.mesh, spec))

    def round_trip(x):
        split = TokenSplit.of(axes, x, None)
        return split.split(x), x + split.join(split.split(x))

    tokens, doubled = jax.device_get(quick_jit(round_trip)(x))
    assert_same(doubled, 2 * values)
    assert_same(np.sort(tokens[tokens > 0]), values.ravel())
    assert len(tokens) == -(-np.prod(shape) // 4) * 4


def test_an_empty_batch():
    y, stats = quick_jit(lambda: make(cpu_group())(X[:0]))()
    assert y.shape == X[:0].shape
    assert not any(np.any(leaf) for leaf in stats)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_a_sharded_sequence_stays_where_it_is(axis_type):
    ep, spec = cpu_group((axis_type,) * 2), P("data", "ep")
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(ep.mesh, spec))
    axes = MeshAxes.checked(ep, "data", (), None)

    def round_trip(x, out_sharding):
        split = TokenSplit.of(axes, x, out_sharding)
        return split.join(2 * split.split(x))

    program = quick_jit(round_trip, static_argnums=1)
    by_batch, in_place = (program.lower(x, wanted).compile() for wanted in (None, spec))
    collective = re.compile("all-to-all|all-gather|collective-permute")
    assert collective.search(by_batch.as_text()) and not collective.search(in_place.as_text())
    assert in_place.output_shardings.is_equivalent_to(x.sharding, 3)
    assert by_batch.output_shardings.is_equivalent_to(NamedSharding(ep.mesh, P(("data", "ep"))), 3)
    for wrong, error in [("ep", TypeError), (P(None, ("data", "ep")), ValueError)]:
        with pytest.raises(error, match="out_sharding must"):
            jax.eval_shape(lambda x, wrong=wrong: make(ep)(x, out_sharding=wrong), x)


def test_a_tensor_axis_splits_the_work():
    def flops(**options):
        sizes = {"intermediate_size": 512, "capacity_factor": 1}
        layer = nnx.eval_shape(lambda: make(cpu_group(), **sizes, **options))
        return quick_jit(MoE.__call__).lower(layer, X).compile().cost_analysis()["flops"]

    assert flops(tensor_axis="data") < 0.6 * flops()


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_weights_are_sharded_as_their_metadata_says_and_orbax_restores_them_so(axis_type, tmp_path):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    ep, parts = cube_group(axis_type), {"shared_experts": SharedExperts(4)}
    parts |= {"experts": ClampedSwiGLU(), "latent_size": 8}
    layer = make(ep, **parts, **ALL_AXES)
    state = nnx.state(layer)
    checkpointer.save(tmp_path / "layer", state)
    checkpointer.wait_until_finished()
    _, abstract = nnx.get_abstract_model(lambda: make(ep, **parts, **ALL_AXES), ep.mesh)
    restored = checkpointer.restore(tmp_path / "layer", abstract)

    specs = nnx.to_pure_dict(nnx.get_partition_spec(state))
    assert (specs["up"], specs["down"]) == (P("ep", "data", "tensor"), P("ep", "tensor", "data"))
    assert (specs["shared_up"], specs["router"]) == (P("data", "tensor"), P())
    for name, spec in specs.items():
        for weight in (state[name][...], restored[name][...]):
            assert weight.sharding.is_equivalent_to(NamedSharding(ep.mesh, spec), weight.ndim)
    elsewhere = quick_jit(lambda: make(cpu_group(axes=("data", "ep")), **parts))()
    jax.tree.map(assert_close, values_of(restored), values_of(elsewhere))


def test_the_metadata_needs_no_mesh_context_in_optimizers_pickles_and_stacks():
    ep = cpu_group()
    stack = nnx.jit(nnx.vmap(lambda key: make(ep, rngs=nnx.Rngs(key), capacity_factor=1)))
    layers = stack(jax.random.split(jax.random.key(0), 3))
    optimizer = nnx.Optimizer(layers, optax.adam(0.1), wrt=nnx.Param)
    for state in (nnx.state(layers), nnx.state(optimizer)):
        jax.tree.map(assert_same, *jax.device_get((pickle.loads(pickle.dumps(state)), state)))
    nnx.update(layers, nnx.to_pure_dict(nnx.state(layers)))
    assert layers.up.out_sharding == ("ep", None, None)
    run = nnx.scan(lambda x, layer: layer(x))
    assert jax.eval_shape(run, X, layers)[1].expert_load.shape == (3, EXPERTS)


@pytest.mark.parametrize("own_experts", [False, True], ids=["built in", "a user's"])
def test_a_layer_that_follows_a_plan_computes_the_same(own_experts):
    rng = np.random.default_rng(90)
    if own_experts:
        layer = make(cpu_group(), experts=OneMatrix(draw(rng, (EXPERTS, HIDDEN, HIDDEN))))
    else:
        options = {"experts": ClampedSwiGLU(), **ALL_AXES}
        abstract = nnx.eval_shape(lambda: make(cube_group(EXPLICIT), **options))
        weights = layer_oracle.draw_like(rng, abstract)
        weights["router"][0, :2] = 9  # All tokens choose the first two experts.
        layer = layer_oracle.with_weights(abstract, weights)
    x, call = draw(rng, X.shape), quick_jit(lambda layer, x: layer(x, return_details=True))
    x[..., 0] = 3
    y, stats, details = jax.device_get(call(layer, x))

    plan = moe.plan_slots(stats.expert_load, num_slots=12, num_ranks=2)
    # The second plan takes its experts from the slots of the first.
    planned = layer.with_plan(np.uint8([*range(EXPERTS)][::-1] * 2)).with_plan(plan)
    y_planned, stats_planned, details_planned = jax.device_get(call(planned, x))
    jax.tree.map(assert_close, (y_planned, stats_planned), (y, stats))
    assert own_experts or details_planned.rank_rows.max() < 0.75 * details.rank_rows.max()
    assert "slot_experts" not in nnx.state(layer)
    with pytest.raises(ValueError, match=r"must hold every expert, but lacks \[7\]"):
        layer.with_plan(np.arange(EXPERTS) % 7)
    with pytest.raises(ValueError, match="slot_experts holds expert 8, but the layer has 8"):
        layer.with_plan(np.arange(10))


def test_it_can_be_exported_and_run_from_its_bytes():
    ep = cpu_group()
    abstract = nnx.eval_shape(lambda: make(ep, data_axes="data"))
    weights = layer_oracle.draw_like(rng := np.random.default_rng(91), abstract)
    arguments = jax.device_put((weights, x := draw(rng, (5, HIDDEN))), NamedSharding(ep.mesh, P()))
    call = jax.jit(lambda w, x: layer_oracle.with_weights(abstract, w)(x, return_details=True))
    stored = jax.export.export(call)(*arguments).serialize()
    y, stats, details = jax.device_get(quick_jit(jax.export.deserialize(stored).call)(*arguments))
    expected = layer_oracle.dense(np, layer_oracle.choose(weights, x, TOP_K), weights, x)
    jax.tree.map(assert_close, (y, stats.balance_loss, details.z_loss), expected)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("transport", ["direct", "xla"])
def test_it_lowers_on_an_abstract_mesh(transport, axis_type):
    mesh = AbstractMesh((4, 4, 2), ("data", "ep", "tensor"), (axis_type,) * 3)
    ep = moe.Group(mesh, "ep", transport=transport)
    layer = nnx.eval_shape(lambda: make(ep, **ALL_AXES))
    x = jax.ShapeDtypeStruct((1, 99, HIDDEN), np.float32, sharding=NamedSharding(mesh, P()))
    traced = jax.jit(MoE.__call__).trace(layer, x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("@jax_moe_comm_dispatch" in text) == (transport == "direct")
    assert "mhlo.num_partitions = 32" in text
