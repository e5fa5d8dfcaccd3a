"""What users store stays readable, and each of JAX's and Flax's ways to store it works.

The files in stored/ were written on jax 0.10.2, from two ranks: format 1 by commit 0e196e5, and
format 2 by commit e9fb208. Never write them again: a release that changes a format adds its own.
"""

import dataclasses
import functools
import pathlib
import pickle

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import rigs
from cases import assert_close, assert_same

STORED = pathlib.Path(__file__).parents[1] / "stored"
LAYOUTS = {
    "Ragged": moe.Ragged(6, align=2, pad_empty=True),
    "PerExpert": moe.PerExpert(3),
    "PerRank": moe.PerRank(),
}


@functools.cache
def load(name, format=1):
    return pickle.loads((STORED / f"{name}-format-{format}.pickle").read_bytes())


@pytest.fixture(params=[1, 2], ids="format {}".format)
def stored(request):
    exchanges = load("exchanges", request.param)["exchanges"]
    return lambda field: {name: exchange[field] for name, exchange in exchanges.items()}


@pytest.fixture(scope="module")
def ep():
    return moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep")


def mapped(ep, function):
    return jax.jit(jax.shard_map(function, mesh=ep.mesh, in_specs=P("ep"), out_specs=P("ep")))


def bring_back(ep, rows, records):
    inverse = functools.partial(ep.all_to_all_v_2d_inverse, capacity=5)
    return {
        name: (ep.combine if name in LAYOUTS else inverse)(rows[name], record)
        for name, record in records.items()
    }


@pytest.fixture(scope="module")
def records(ep):
    """The stored exchanges' routes and `Received`s, made again."""

    def exchange(x, ids, splits):
        made = {
            name: ep.dispatch(x, ids, num_experts=4, layout=layout)
            for name, layout in LAYOUTS.items()
        }
        made["all_to_all_v"] = ep.all_to_all_v(x, splits.sum(1), capacity=4)
        made["all_to_all_v_2d"] = ep.all_to_all_v_2d(x, splits, capacity=6, align=2)
        return {name: record for name, (_, record) in made.items()}

    inputs = [load("exchanges")[name] for name in ("x", "expert_ids", "splits")]
    return jax.device_get(mapped(ep, exchange)(*inputs))


def test_leaves_and_static_fields_are_as_they_were(records, stored):
    for name, record in records.items():
        leaves = {jax.tree_util.keystr(k): leaf for k, leaf in jax.tree.leaves_with_path(record)}
        assert list(leaves) == list(stored("leaves")[name])
        jax.tree.map(assert_same, leaves, stored("leaves")[name])
        assert dataclasses.asdict(record._layout).items() >= stored("layout")[name].items()
        assert jax.tree.structure(record) == stored("structure")[name]
        assert hash(jax.tree.structure(record)) == hash(stored("structure")[name])


def test_stored_records_still_bring_rows_back(ep, stored):
    rebuilt = {
        name: structure.unflatten(stored("leaves")[name].values())
        for name, structure in stored("structure").items()
    }
    program = mapped(ep, functools.partial(bring_back, ep))
    for old in (stored("record"), rebuilt):
        jax.tree.map(assert_same, jax.device_get(program(stored("rows"), old)), stored("back"))


def test_a_new_record_can_replace_a_stored_one_in_a_scan(records, stored):
    last, _ = lax.scan(lambda *_: (records, None), stored("record"), length=1)
    jax.tree.map(assert_same, jax.device_get(last), records)


def test_a_stored_layer_gives_the_same_results(ep):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_moe_comm.nnx import MoE

    old = load("layer")
    graph, state = nnx.split(
        nnx.eval_shape(
            lambda: MoE(ep, 4, 3, num_experts=4, top_k=2, rngs=nnx.Rngs(1), capacity_factor=None)
        )
    )
    assert nnx.to_pure_dict(state).keys() == old["state"].keys()
    nnx.replace_by_pure_dict(state, old["state"])
    y, stats = jax.device_get(jax.jit(MoE.__call__)(nnx.merge(graph, state), old["x"]))
    assert_close(y, old["y"])
    for actual, expected in zip(stats, old["stats"], strict=True):
        assert_close(actual, expected)


def test_what_flax_and_export_stored_still_opens(ep, records):
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    old, target = load("exchanges", 2), jax.tree.map(np.zeros_like, records)
    jax.tree.map(assert_same, serialization.from_bytes(target, old["flax_bytes"]), records)
    program = jax.export.deserialize(bytearray(old["exported_identity"]))
    returned = program.call(jax.device_put(records, jax.NamedSharding(ep.mesh, P("ep"))))
    jax.tree.map(assert_same, jax.device_get(returned), records)


def test_stored_quantized_rows_give_the_same_values():
    old = load("exchanges", 2)
    assert_same(np.asarray(old["quantized"].dequantize(old["x"].dtype)), old["dequantized"])


@pytest.mark.parametrize("name", ["plain", "planned"])
def test_a_stored_layer_with_every_part_gives_the_same_results(ep, name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_moe_comm.nnx import MoE

    old = load("layers", 2)
    module = MoE(ep, 4, 3, num_experts=4, top_k=2, rngs=nnx.Rngs(1), **old["parts"])
    jax.tree.map(
        assert_close, jax.device_get(nnx.to_pure_dict(nnx.state(module))), old["first_values"]
    )
    if name == "planned":
        module = module.with_plan(np.arange(6) % 4)
    assert jax.tree.structure(nnx.state(module)) == jax.tree.structure(old[name]["state"])
    restored = nnx.merge(nnx.graphdef(module), old[name]["state"])
    y, stats, details = jax.device_get(restored(old["x"], return_details=True))
    results = y, stats, moe.Details(details.z_loss, details.rank_rows)
    jax.tree.map(assert_close, results, old[name]["results"])


def test_flax_stores_records(records):
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    target = jax.tree.map(np.zeros_like, records)
    restored = serialization.from_bytes(target, serialization.to_bytes(records))
    jax.tree.map(assert_same, restored, records)
    with pytest.raises(ValueError, match="the state of a Route must have the keys"):
        serialization.from_bytes(target["Ragged"], serialization.to_bytes(records["all_to_all_v"]))


@pytest.mark.parametrize("first", ["", "import flax"], ids=["flax last", "flax first"])
def test_flax_may_be_imported_before_or_after_a_route_is_made(first):
    pytest.importorskip("flax.serialization", exc_type=ImportError)
    code = f"""
{first}
import pathlib, pickle, sys, jax
finders = sys.meta_path.copy()
stored = pickle.loads(pathlib.Path({str(STORED / "exchanges-format-1.pickle")!r}).read_bytes())
assert sys.meta_path == finders
from flax import serialization
route = stored["exchanges"]["PerRank"]["record"]
restored = serialization.from_bytes(route, serialization.to_bytes(route))
print(type(restored).__name__, (restored.kept == route.kept).all())
"""
    output = rigs.run_alone("-c", code, JAX_PLATFORMS="cpu")
    assert "Route True" in output


def exported_and_loaded(function, *arguments):
    pytest.importorskip("flatbuffers", reason="jax.export needs it to serialize")
    return jax.export.deserialize(jax.export.export(function)(*arguments).serialize())


def test_export_stores_records(ep, records, stored):
    for given in (records, stored("record")):
        program = mapped(ep, lambda rows, records: (bring_back(ep, rows, records), records))
        arguments = jax.device_put((stored("rows"), given), jax.NamedSharding(ep.mesh, P("ep")))
        back, returned = jax.device_get(exported_and_loaded(program, *arguments).call(*arguments))
        jax.tree.map(assert_same, (back, returned), (stored("back"), given))
        for name, record in returned.items():
            assert repr(record._layout) == repr(given[name]._layout)


def test_export_and_flax_store_statistics():
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    stats = load("layer")["stats"]
    restored = serialization.from_bytes(stats, serialization.to_bytes(stats))
    returned = exported_and_loaded(jax.jit(lambda stats: stats), stats).call(restored)
    jax.tree.map(assert_same, jax.device_get(returned), stats)


def test_an_unpickled_group_says_that_it_must_be_made_anew():
    group = moe.Group(AbstractMesh((2,), ("ep",)), "ep")
    copy = pickle.loads(pickle.dumps(group))
    assert (copy, copy.size, copy.axis_names) == (group, 2, ("ep",))
    for use in (copy.check, lambda: copy.all_to_all(np.ones(2))):
        with pytest.raises(moe.CommError, match=r"was unpickled.*make it anew"):
            use()
    copy.close()
    group.check()
