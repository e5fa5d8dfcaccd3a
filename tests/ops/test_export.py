"""Programs that were exported from an AbstractMesh run with an equal group on real devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._runtime import native

from cases import assert_same, by_rank
from fused_cases import Case
from trouble import EXPERTS, IDS, RANKS, ROUTING, X, refusal

ALLOWED = [export.DisabledSafetyCheck.custom_call(name) for name in moe.CUSTOM_CALLS]
ABSTRACT = AbstractMesh((RANKS,), ("ep",), (AxisType.Auto,))


def described(tree):
    sharding = NamedSharding(ABSTRACT, P("ep"))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def exported(function, arguments, platform):
    program = jax.jit(by_rank(function, ABSTRACT))
    return export.export(program, platforms=[platform], disabled_checks=ALLOWED)(
        *described(arguments)
    )


@pytest.mark.rigs("cpu", "direct", "stream", "nvshmem")
def test_it_runs_with_an_equal_group(rig):
    case = Case(ranks=RANKS, tokens=400, hidden=264)
    arguments = X, IDS, case.draw()

    def calls(ep, x, ids, problem):
        step = case.step(ep, *problem, is_fused=ep.transports == ("direct",))
        return ep.dispatch(x, ids, num_experts=EXPERTS)[0], step

    def job(world):
        mesh = world.mesh()
        abstract = moe.Group(ABSTRACT, "ep", transport=world.transport, timeout=27)
        platform = "cpu" if world.transport == "xla" else "cuda"
        stored = exported(lambda *a: calls(abstract, *a), arguments, platform)
        with world.group(mesh, timeout=27) as ep:
            programs = jax.jit(stored.call), jax.jit(by_rank(lambda *a: calls(ep, *a), mesh))
            return [world.call(ep, program, *world.put(mesh, arguments)) for program in programs]

    from_export, traced_here = rig.run(job, RANKS)
    assert_same(from_export[0], ROUTING.scatter(X))
    jax.tree.map(assert_same, from_export, traced_here)


@pytest.mark.rigs("processes-direct")
def test_groups_that_differ_only_in_their_devices_are_refused(rig):
    def job(world):
        mesh, reversed_mesh = world.mesh(), Mesh(world.devices[::-1], ("ep",))
        abstract = moe.Group(ABSTRACT, "ep", transport="direct", timeout=28)
        program, x = jax.jit(exported(abstract.all_to_all, [X[:, :3]], "cuda").call), X[:, :3]
        with world.group(mesh, timeout=28) as ep:
            with world.group(reversed_mesh, timeout=28):
                refused = refusal(program, world.put(mesh, x))
            return "differ only in their devices" in refused, world.call(
                ep, program, world.put(mesh, x)
            )

    was_refused, out = rig.run(job, RANKS)
    assert was_refused
    assert_same(out, X[:, :3].swapaxes(0, 1))


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"domain_size": 2, "num_sms": 3}])
def test_a_group_knows_the_keys_of_its_abstract_twin(options):
    mesh = Mesh(np.reshape(jax.devices()[::-1], (2, 4)), ("data", "ep"))
    real, abstract = (
        moe.Group(each, "ep", transport="xla", **options)._spec
        for each in (mesh, mesh.abstract_mesh)
    )
    assert real.abstract_key == abstract.key != real.key
    assert real.hop_within(2, "direct").abstract_key == abstract.hop_within(2, "direct").key


def test_the_list_has_every_custom_call():
    core = pytest.importorskip("_jax_moe_comm_cuda")
    names = {native.target_name("direct", name) for name in core.handlers() | core.local_handlers()}
    names |= {native.target_name("nvshmem", name) for name in core.handlers()}
    assert sorted(moe.CUSTOM_CALLS) == sorted(names)


@pytest.mark.parametrize("call", ["dispatch", "all_to_all", "balance", "layer", "grouped_matmul"])
def test_a_symbolic_number_of_tokens_is_refused_by_name(call):
    ep = moe.Group(ABSTRACT, "ep", transport="direct")
    layer = moe.Layer(ep, 8, 8, num_experts=3, top_k=2)
    params, state = jax.eval_shape(layer.init, jax.random.key(0))
    blocks = {
        name: jnp.ones(layer.shardings[0][name].shard_shape(a.shape)) for name, a in params.items()
    }
    calls = {
        "dispatch": lambda x, ids: ep.dispatch(x, ids, num_experts=3),
        "all_to_all": lambda x, ids: ep.all_to_all(x),
        "balance": lambda x, ids: ep.balance(ids, num_experts=3),
        "layer": lambda x, ids: layer(blocks, state, x),
        "grouped_matmul": lambda x, ids: moe.grouped_matmul(x, jnp.ones((2, 8, 8)), ids[0]),
    }
    (tokens,) = export.symbolic_shape("tokens")
    shapes = ((RANKS, tokens, 8), jnp.float32), ((RANKS, tokens, 2), jnp.int32)
    with pytest.raises(TypeError, match=r"must have a static shape.*symbolic shape \(tokens, "):
        exported(calls[call], [jax.ShapeDtypeStruct(*each) for each in shapes], "cuda")
