"""Which groups take a route, what a route says of its rows, and `close` and `check` on `xla`."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import oracle
from cases import assert_same, by_rank, draw_ids

X, IDS, SPLITS = np.ones((3, 2), np.float32), np.zeros((3, 1), np.int32), np.ones(4, np.int32)
MESH = AbstractMesh((2, 2, 1), ("a", "b", "one"), (AxisType.Auto,) * 3)
TRIPS = {
    "route": (
        lambda ep: ep.dispatch(X, IDS, num_experts=4),
        lambda ep, rows, route: (ep.combine(rows, route), ep.redispatch(X, route)),
    ),
    "received": (
        lambda ep: ep.all_to_all_v(X, SPLITS[: ep.size], capacity=4),
        lambda ep, rows, received: ep.all_to_all_v_2d_inverse(rows, received, capacity=3),
    ),
}


def inside(ep, function):
    """`function(ep, ...)` in a `shard_map` whose arguments are split over all axes."""
    spec = P(ep.mesh.axis_names)
    return jax.shard_map(lambda *a: function(ep, *a), mesh=ep.mesh, in_specs=spec, out_specs=spec)


def sent_by(ep, name):
    """Without shardings, as if they had been stored."""
    shapes = jax.eval_shape(inside(ep, TRIPS[name][0]))
    return jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), shapes)


@pytest.mark.parametrize("name", TRIPS)
@pytest.mark.parametrize("transport", ["xla", "direct"])
@pytest.mark.parametrize(("own", "other"), [("a", "b"), (("a", "b"), ("b", "a"))])
def test_a_group_refuses_what_a_group_over_other_axes_sent(name, transport, own, other):
    ep = moe.Group(MESH, own, transport=transport)
    back = jax.jit(inside(ep, TRIPS[name][1]))
    back.trace(*sent_by(ep, name))  # The cache of jit must not answer for the other group.
    with pytest.raises(ValueError, match=f"{name} must come from a group over the same axes"):
        back.trace(*sent_by(moe.Group(MESH, other, transport=transport), name))


@pytest.mark.parametrize("name", TRIPS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: moe.Group(MESH, "a", transport="stream", num_sms=2),
        lambda: moe.Group(MESH, ("one", "a")),
        lambda: moe.Group(AbstractMesh((2, 2), ("b", "c")), "b"),
    ],
    ids=["other options", "an axis of size 1", "renamed axes"],
)
def test_a_group_takes_what_a_group_with_the_same_ranks_sent(name, make):
    ep = moe.Group(MESH, "a")
    own, other = sent_by(ep, name), sent_by(make(), name)
    assert jax.tree.structure(own) == jax.tree.structure(other)
    results = [jax.eval_shape(inside(ep, TRIPS[name][1]), *sent) for sent in (other, own)]
    assert results[0] == results[1]


def test_tree_structures_are_equal_transitively():
    groups = [moe.Group(MESH, axes) for axes in ("a", "b", ("one", "a"))]
    groups += [
        moe.Group(AbstractMesh((2,) * len(names), tuple(names)), names[0]) for names in ("bc", "z")
    ]
    structures = [jax.tree.structure(sent_by(ep, next(iter(TRIPS)))) for ep in groups]
    for first, second, third in itertools.permutations(structures, 3):
        assert first == third or first != second or second != third


@pytest.mark.parametrize(
    ("layout", "axis_type"),
    [
        (moe.Ragged(24, align=4, pad_empty=True), AxisType.Explicit),
        (moe.Ragged(9), AxisType.Auto),
        (moe.PerExpert(3), AxisType.Explicit),
        (moe.Ragged(0), AxisType.Auto),
    ],
    ids=repr,
)
def test_row_experts_inside_and_outside_the_shard_map(layout, axis_type):
    ids = draw_ids(np.random.default_rng(50), 2, 9, 2, 9, "messy")
    ids[ids == 1] = -1
    mesh = Mesh(jax.devices()[:2], ("ep",), (axis_type,))
    ep = moe.Group(mesh, "ep")

    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def send(ids):
        route = ep.dispatch((), ids, num_experts=9, layout=layout)[1]
        return route.row_experts, route

    within, route = jax.jit(send)(
        jax.device_put(ids.reshape(18, 2), jax.NamedSharding(mesh, P("ep")))
    )
    routing = oracle.Routing(ids, 9, layout)
    expected = np.full((2, routing.rows), -1, np.int32)
    for choice, place in routing.places.items():
        expected[place] = ids[choice] % routing.local
    expected = expected.reshape(2 * routing.shape[0], *routing.shape[1:])
    assert_same(np.asarray(within), expected)
    assert_same(np.asarray(route.row_experts), expected)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 3), jax.device_get(route))
    assert_same(np.asarray(stacked.row_experts), np.stack([expected] * 3))


def test_per_rank_has_no_row_experts():
    def send(ep):
        return ep.dispatch(X, IDS, num_experts=4, layout=moe.PerRank())[1].row_experts

    assert jax.eval_shape(inside(moe.Group(MESH, "a"), send)) is None


def test_a_group_says_what_it_was_made_from():
    assert moe.Group(MESH, "b").mesh is MESH
    assert [moe.Group(MESH, axes).axis_names for axes in ("b", ["b", "a"])] == [("b",), ("b", "a")]


def test_a_jitted_function_stops_once_the_last_equal_group_is_closed():
    mesh = Mesh(jax.devices()[:2], ("closing",))
    first, second = moe.Group(mesh, "closing"), moe.Group(mesh, "closing")
    program, x = jax.jit(by_rank(first.all_to_all, mesh, "closing")), np.int32([[1, 2], [3, 4]])
    program(x)
    first.close()
    assert_same(np.asarray(program(x)), x.T)
    second.close()
    with pytest.raises(moe.CommError, match="closed"):
        program(x)


def test_closing_an_unused_group_keeps_other_programs_compiled():
    traces = []
    program = jax.jit(lambda: traces.append(None))
    program()
    moe.Group(Mesh(jax.devices()[:2], ("unused",)), "unused").close()
    program()
    assert len(traces) == 1


def test_check_waits_for_queued_work():
    mesh = Mesh(jax.devices()[:2], ("ep",))
    ep = moe.Group(mesh, "ep")

    def slow(x):
        return ep.all_to_all(jax.lax.fori_loop(0, 5000, lambda _, x: jax.numpy.sin(x), x))

    program = jax.jit(by_rank(slow, mesh))
    for _ in range(2):  # The first check also compiles, which could outlast the program.
        result = program(np.ones((2, 4096), np.float32))
        ep.check()
        assert result.is_ready()
