"""A group's identity and life."""

import contextlib
import copy
import types

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm._runtime import devices

from cases import by_rank


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "ep"))


def test_identity(mesh):
    ep = moe.Group(mesh, "ep")
    assert {ep} == {ep, moe.Group(mesh, ("ep",), timeout=300), copy.deepcopy(ep)}
    reordered = Mesh(mesh.devices[::-1], mesh.axis_names)
    others = [moe.Group(mesh, "data"), moe.Group(mesh, "ep", timeout=1), moe.Group(reordered, "ep")]
    assert ep not in others
    assert len({group._team.key for group in [ep, *others]}) == 4


def test_a_group_with_no_kernels_has_no_stats_and_still_checks_a_timeout(mesh):
    ep = moe.Group(mesh, "ep")
    ep.set_timeout(np.float32(2))
    assert ep.stats() == {}
    for seconds in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="seconds must be positive and finite"):
            ep.set_timeout(seconds)
    ep.close()
    with pytest.raises(moe.CommError, match="closed") as raised:
        ep.stats()
    assert raised.value.rank is None


def test_cpus_take_xla_without_a_warning(mesh, recwarn):
    with jax.set_mesh(mesh):
        ep = moe.Group(mesh, ("data", "ep"))
        ep.check()
    assert (ep.size, ep.transports, moe.available_transports()) == (8, ("xla",), ("xla",))
    assert not recwarn


@pytest.mark.parametrize(
    ("transport", "reason"), [("direct", "needs NVIDIA GPUs"), ("nvshmem", "needs NVIDIA GPUs")]
)
def test_naming_a_transport_that_cannot_work(mesh, transport, reason):
    with pytest.raises(moe.CommError, match=f"'{transport}' cannot work here: .*{reason}"):
        moe.Group(mesh, "ep", transport=transport)


@pytest.mark.parametrize(
    ("runtime", "version", "is_cuda"),
    [
        ("pjrt_ifrt", "PJRT C API\ncuda 13000", True),
        ("compile_only_runtime", "PJRT C API\nNVIDIA H100", True),
        ("pjrt_ifrt", "PJRT C API\nrocm 70000", False),
    ],
)
def test_which_gpus_count_as_cuda(runtime, version, is_cuda):
    client = types.SimpleNamespace(runtime_type=runtime, platform_version=version)
    device = types.SimpleNamespace(platform="gpu", device_kind="a GPU", client=client)
    with contextlib.nullcontext() if is_cuda else pytest.raises(moe.CommError, match="NVIDIA"):
        devices.require_cuda(device)


def test_a_closed_group_refuses_calls(mesh):
    with moe.Group(mesh, "ep") as ep:
        ep.reset()
    ep.close()
    ids = np.zeros((4, 1, 1), np.int32)
    with pytest.raises(moe.CommError, match="closed"):
        by_rank(lambda ids: ep.dispatch((), ids, num_experts=4), mesh)(ids)
    with pytest.raises(moe.CommError, match="closed"):
        ep.check()


def test_ranks_follow_the_order_of_the_axes(mesh):
    assert moe.Group(mesh, "data")._spec.teams().tolist() == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert moe.Group(mesh, ("ep", "data"))._spec.teams().tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]


@pytest.mark.parametrize("way", ["jit", "eval_shape", "shard_map"])
def test_a_group_can_be_made_while_tracing(rig, way):
    x = np.arange(4, dtype=np.float32).reshape(2, 2)

    def job(world):
        mesh, made = world.mesh(), []

        def make(x):
            made.append(world.group(mesh, timeout=31 + len(way)))  # No test has made an equal one.
            made[0].check()
            return x

        tracers = {
            "jit": lambda x: jax.jit(make).trace(x),
            "eval_shape": lambda x: jax.eval_shape(make, x),
            "shard_map": lambda x: jax.eval_shape(by_rank(make, mesh), x),
        }
        on_device = world.put(mesh, x)
        with jax.set_mesh(mesh):
            tracers[way](on_device)
        with made[0] as ep:
            return world.call(ep, jax.jit(by_rank(ep.all_to_all, mesh)), on_device)

    np.testing.assert_array_equal(rig.run(job, 2), x.T)
