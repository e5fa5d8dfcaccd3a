"""Wrong arguments are refused while tracing, by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

MESH = AbstractMesh((4,), ("ep",))
X, IDS, WEIGHTS = (
    np.ones((5, 8), np.float32),
    np.zeros((5, 2), np.int32),
    np.ones((5, 2), np.float32),
)


def trace(function, mesh=MESH):
    return jax.eval_shape(jax.shard_map(function, mesh=mesh, in_specs=(), out_specs=P("ep")))


def dispatch(ep, x=X, ids=IDS, num_experts=8, **options):
    return ep.dispatch(x, ids, num_experts=num_experts, **options)


def route_of(ep, **options):
    return dispatch(ep, **options)[1]


def indexed(ep, **changes):
    names = "send_indices", "send_counts", "recv_indices", "recv_counts"
    return ep.all_to_all_indexed(X, **dict.fromkeys(names, IDS[:4, 0]) | {"capacity": 5} | changes)


def split(ep, x=X, splits=IDS[:4], **options):
    return ep.all_to_all_v_2d(x, splits, capacity=5, **options)


def ragged(ep, **changes):
    names = "input_offsets", "send_sizes", "output_offsets", "recv_sizes"
    return ep.ragged_all_to_all(X, **dict.fromkeys(names, IDS[:4, 0]) | {"output": X} | changes)


CALLS = [
    (TypeError, "expert_ids .* integer .* float32", lambda ep: dispatch(ep, ids=WEIGHTS)),
    (TypeError, "expert_ids must be an array", lambda ep: dispatch(ep, ids=[[0]])),
    (ValueError, r"expert_ids .* \(5,\)", lambda ep: dispatch(ep, ids=IDS[:, 0])),
    (
        ValueError,
        r"expert_ids .* 1 to 32.* \(5, 33\)",
        lambda ep: dispatch(ep, ids=np.zeros((5, 33), int)),
    ),
    (
        ValueError,
        "expert_ids may hold at most",
        lambda ep: dispatch(ep, (), jnp.zeros((2**28, 2), int)),
    ),
    (ValueError, "num_experts .* 1 to 4096.* 4097", lambda ep: dispatch(ep, num_experts=4097)),
    (TypeError, "num_experts .* 8.0", lambda ep: dispatch(ep, num_experts=8.0)),
    (
        ValueError,
        r"x\['b'\] .*\[5, ...\].* \(4, 8\)",
        lambda ep: dispatch(ep, {"a": X, "b": X[:4]}),
    ),
    (ValueError, "x may have at most 16 leaves", lambda ep: dispatch(ep, [X] * 17)),
    (
        ValueError,
        "x must pack into whole bytes",
        lambda ep: dispatch(ep, jnp.zeros((5, 3), jnp.int4)),
    ),
    (TypeError, "layout must be", lambda ep: dispatch(ep, layout=moe.Ragged)),
    (ValueError, "layout may have at most", lambda ep: dispatch(ep, layout=moe.PerExpert(2**30))),
    (ValueError, "wire must be one of .* 'int8'", lambda ep: dispatch(ep, wire="int8")),
    (ValueError, "wire must be a pytree prefix", lambda ep: dispatch(ep, [X], wire=[None, "fp8"])),
    (ValueError, "wire .* for y", lambda ep: ep.combine(*dispatch(ep), wire=["fp8"])),
    (ValueError, r"send_counts .* \(4,\).* \(5,\)", lambda ep: indexed(ep, send_counts=IDS[:, 0])),
    (ValueError, "recv_indices must be a vector", lambda ep: indexed(ep, recv_indices=IDS)),
    (TypeError, "send_indices .* integer", lambda ep: indexed(ep, send_indices=X[0])),
    (ValueError, "capacity must be from 0", lambda ep: indexed(ep, capacity=-1)),
    (
        ValueError,
        r"splits .* \(4,\).* \(5,\)",
        lambda ep: ep.all_to_all_v(X, IDS[:, 0], capacity=1),
    ),
    (TypeError, "splits .* integer", lambda ep: ep.all_to_all_v(X, X[:4, 0], capacity=1)),
    (ValueError, r"x must have .* rows.* \(\)", lambda ep: split(ep, X[0, 0])),
    (ValueError, "x must have from 0 to", lambda ep: split(ep, jnp.zeros(2**28 + 1, bool))),
    (ValueError, r"splits .*\[4, local experts\].* \(5, 2\)", lambda ep: split(ep, splits=IDS)),
    (ValueError, "splits .* 1 to 1024", lambda ep: split(ep, splits=np.zeros((4, 1025), int))),
    (ValueError, "align must be from 1", lambda ep: split(ep, align=0)),
    (TypeError, "pad_empty must be", lambda ep: split(ep, pad_empty=1)),
    (TypeError, "received must be", lambda ep: ep.all_to_all_v_2d_inverse(X, IDS, capacity=5)),
    (
        ValueError,
        "received must be one rank's share",
        lambda ep: ep.all_to_all_v_2d_inverse(
            X, jax.tree.map(lambda a: jnp.concatenate([a, a]), split(ep)[1]), capacity=5
        ),
    ),
    (TypeError, "output must have operand's dtype", lambda ep: ragged(ep, output=IDS)),
    (ValueError, r"output .* \(5, 8\).* \(5, 2\)", lambda ep: ragged(ep, output=WEIGHTS)),
    (ValueError, r"recv_sizes .* \(5,\)", lambda ep: ragged(ep, recv_sizes=IDS[:, 0])),
    (
        ValueError,
        r"input_offsets .* 4 ranks.* \(5,\)",
        lambda ep: ragged(ep, input_offsets=IDS[:, 0]),
    ),
    (TypeError, "axis_index_groups must be lists", lambda ep: ragged(ep, axis_index_groups=[0, 1])),
    (
        ValueError,
        "axis_index_groups .* each of the 4 ranks once",
        lambda ep: ragged(ep, axis_index_groups=[[0, 1], [1, 2]]),
    ),
    (
        ValueError,
        "axis_index_groups .* equal length",
        lambda ep: ragged(ep, axis_index_groups=[[0], [1, 2, 3]]),
    ),
    (
        ValueError,
        r"x must .*\[5, ...\].* expert_ids.* \(5, 2\).* \(4, 8\)",
        lambda ep: dispatch(ep, X[:4]),
    ),
    (
        ValueError,
        r"x must .*\[5, ...\].* route.* \(4, 8\)",
        lambda ep: ep.redispatch(X[:4], route_of(ep)),
    ),
    (ValueError, r"x\[1\] must .*\[5, ...\].* first leaf", lambda ep: split(ep, [X, X[:4]])),
    (
        ValueError,
        "weights may have at most 1024 rows.* 4 ranks.* 1025",
        lambda ep: ep.move_experts(np.ones((1025, 1)), IDS[:4, 0]),
    ),
    (ValueError, r"input_offsets .* \(8,\)", lambda ep: ragged(ep, input_offsets=IDS[:4].ravel())),
    (TypeError, "send_sizes .* integer", lambda ep: ragged(ep, send_sizes=X[:4, 0])),
    (ValueError, r"x\[0\] .* 4 ranks divide.* \(5, 8\)", lambda ep: ep.all_to_all([X])),
    (ValueError, "root must be from 0 to 3", lambda ep: ep.broadcast(X, 4)),
    (TypeError, "perm must list", lambda ep: ep.put(X, [0, 1])),
    (ValueError, "rank in perm must be from 0 to 3", lambda ep: ep.put(X, [(0, 4)])),
    (ValueError, "perm must not repeat", lambda ep: ep.put(X, [(0, 1), (2, 1)])),
    (ValueError, r"slot_experts .* 4 ranks.* \(5,\)", lambda ep: ep.slot_ids(IDS, IDS[:, 0])),
    (ValueError, r"weights .*\[1, ...\]", lambda ep: ep.move_experts(X, IDS[:4, 0], IDS[:4, 0])),
    (ValueError, "weights must hold at least one", lambda ep: ep.move_experts(X[:0], IDS[:4, 0])),
    (
        ValueError,
        "weights must pack into whole bytes",
        lambda ep: ep.move_experts(jnp.zeros((1, 3), jnp.int4), IDS[:4, 0]),
    ),
    (TypeError, "expert_ids .* integer dtype, but", lambda ep: ep.balance(WEIGHTS, num_experts=8)),
    (
        ValueError,
        "spare_slots must be at least 0",
        lambda ep: ep.balance(IDS, num_experts=8, spare_slots=-1),
    ),
    (
        ValueError,
        "spare_slots must be at most 24.* is 1000",
        lambda ep: ep.balance(IDS, num_experts=4000),
    ),
    (TypeError, "route must be the Route", lambda ep: ep.combine(X, IDS)),
    (ValueError, r"y .*\[40, ...\].* \(5, 8\)", lambda ep: ep.combine(X, route_of(ep))),
    (TypeError, "y must have a float dtype", lambda ep: ep.combine(*dispatch(ep, IDS))),
    (ValueError, r"weights .* \(5, 2\).* \(5, 8\)", lambda ep: ep.combine(*dispatch(ep), X)),
    (TypeError, "weights must have a float dtype", lambda ep: ep.combine(*dispatch(ep), IDS)),
    (
        TypeError,
        "x .* float dtype when there are weights",
        lambda ep: ep.redispatch(IDS, route_of(ep), WEIGHTS),
    ),
    (
        ValueError,
        "weights .* PerRank",
        lambda ep: ep.combine(*dispatch(ep, layout=moe.PerRank()), WEIGHTS),
    ),
    (
        ValueError,
        "weights .* PerRank",
        lambda ep: ep.redispatch(X, route_of(ep, layout=moe.PerRank()), WEIGHTS),
    ),
    (
        ValueError,
        "route must be one rank's share",
        lambda ep: ep.redispatch(X, jax.tree.map(lambda a: jnp.concatenate([a, a]), route_of(ep))),
    ),
]


@pytest.mark.parametrize(("error", "message", "call"), CALLS, ids=[case[1] for case in CALLS])
@pytest.mark.parametrize("transport", ["xla", "direct"])
def test_wrong_calls(transport, error, message, call):
    ep = moe.Group(MESH, "ep", transport=transport)
    with pytest.raises(error, match=message):
        trace(lambda: call(ep))


OPTIONS = [
    (ValueError, "capacity must be a multiple of align=4", lambda: moe.Ragged(6, align=4)),
    (ValueError, "capacity must be from 0", lambda: moe.PerExpert(-1)),
    (TypeError, "capacity must be a Python integer", lambda: moe.Ragged(1.5)),
    (ValueError, "not both", lambda: moe.Ragged(8, capacity_factor=2)),
    (ValueError, "capacity_factor must be positive", lambda: moe.Ragged(capacity_factor=0)),
    (ValueError, "align must be", lambda: moe.Ragged(align=0)),
    (TypeError, "zero_padding must be", lambda: moe.PerRank(zero_padding=None)),
    (TypeError, "mesh must be", lambda: moe.Group(None, "ep")),
    (ValueError, "axis_name .* 'data'", lambda: moe.Group(MESH, "data")),
    (ValueError, "axis_name .* distinct", lambda: moe.Group(MESH, ("ep", "ep"))),
    (ValueError, "at most 256 ranks", lambda: moe.Group(AbstractMesh((257,), ("ep",)), "ep")),
    (ValueError, "transport .* 'nccl'", lambda: moe.Group(MESH, "ep", transport="nccl")),
    (ValueError, "num_sms must be at least 1", lambda: moe.Group(MESH, "ep", num_sms=0)),
    (ValueError, "timeout must be positive", lambda: moe.Group(MESH, "ep", timeout=0)),
]


@pytest.mark.parametrize(("error", "message", "make"), OPTIONS, ids=[case[1] for case in OPTIONS])
def test_wrong_options(error, message, make):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int16, np.float16, np.float32])
@pytest.mark.parametrize("layout", [moe.Ragged, moe.PerExpert])
def test_a_numpy_capacity_factor_does_not_overflow(layout, kind):
    ep, given = moe.Group(MESH, "ep"), layout(capacity_factor=kind(2))
    x, ids = np.zeros((4096, 1), np.float32), np.zeros((4096, 8), np.int32)
    rows, _ = trace(lambda: dispatch(ep, x, ids, layout=given))
    assert rows.size == 4 * 2 * 4096 * 8
    assert type(given.capacity_factor) is float


def test_numpy_scalars_become_python_ones():
    given = moe.Ragged(np.int8(120), align=np.uint8(8), pad_empty=np.True_, zero_padding=np.False_)
    assert repr(given) == repr(moe.Ragged(120, align=8, pad_empty=True, zero_padding=False))
    ep = moe.Group(MESH, "ep", num_sms=np.int8(4), timeout=np.float16(2))
    assert ep._team == moe.Group(MESH, "ep", num_sms=4, timeout=2)._team
    _, received = trace(lambda: split(ep, align=np.int8(100), pad_empty=np.True_))
    assert (type(received._layout.align), type(received._layout.pad_empty)) == (int, bool)


def test_calls_need_a_shard_map_over_the_groups_mesh():
    ep = moe.Group(MESH, "ep")
    with pytest.raises(ValueError, match="dispatch must be called inside a shard_map"):
        dispatch(ep)
    with pytest.raises(ValueError, match="dispatch must run on the group's mesh"):
        trace(lambda: dispatch(ep), AbstractMesh((2,), ("ep",)))


def test_route_from_a_group_of_another_size():
    small = AbstractMesh((1,), ("ep",))
    shapes = trace(lambda: route_of(moe.Group(small, "ep")), small)
    route = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    with pytest.raises(ValueError, match="among 4 ranks"):
        trace(lambda: moe.Group(MESH, "ep").redispatch(X, route))


@pytest.mark.parametrize("transport", ["xla", "direct"])
def test_calls_at_the_limits_trace(transport):
    mesh = AbstractMesh((256,), ("ep",))
    ep = moe.Group(mesh, "ep", transport=transport)
    rows, _ = trace(lambda: dispatch(ep, [X] * 16, np.zeros((5, 32), int), 4096), mesh)
    assert [leaf.shape for leaf in rows] == [(256 * 256 * 5 * 16, 8)] * 16
