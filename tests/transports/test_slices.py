"""`ragged_all_to_all` and `move_experts`: subgroups, `vmap`, faults and deep overlaps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm._base import indexing
from jax_moe_comm._collectives.slots import _next_holder
from jax_moe_comm._transports import shuffles, xla
from jax_moe_comm._transports.cuda import calls as cuda
from jax_moe_comm._transports.xla import slices as xla_slices

import oracle
from cases import assert_close, assert_same, by_rank, draw, draw_ragged, run


def value_and_gradients(ep, x, base, ct, lists, **options):
    out, pull_back = jax.vjp(lambda *a: ep.ragged_all_to_all(*a, *lists, **options), x, base)
    return out, *pull_back(ct)


def assert_moved(results, x, base, ct, lists):
    (out, dx, d_base), moves = results, oracle.ragged_moves(*lists[:3])
    assert_same(out, oracle.moved(x, moves, base))
    assert_close(dx, oracle.moved_back(ct, moves, x.shape[1]))
    assert_same(d_base, oracle.moved(np.zeros_like(x), moves, ct))


def on_cpus(function, *arguments, **options):
    mesh = Mesh(jax.devices()[: len(arguments[0])], ("ep",))
    ep = moe.Group(mesh, "ep")
    program = jax.jit(
        by_rank(lambda *arrays: function(ep, *arrays), mesh, **options),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    return jax.device_get(program(*arguments))


def test_axis_index_groups(rig):
    rng, groups = np.random.default_rng(60), [[2, 0], [1, 3]]
    x, base, ct = (draw(rng, (4, rows, 5)) for rows in (9, 14, 14))
    lists = np.zeros((4, 4, 4), np.int32)
    for group in groups:
        lists[:, group] = draw_ragged(rng, 2, 2, 9, 14, overlap=True)

    def calls(ep, *arrays):
        return value_and_gradients(ep, *arrays, axis_index_groups=groups)

    results = run(rig, calls, x, base, ct, list(lists))
    for group in groups:
        own = [result[group] for result in results]
        assert_moved(own, x[group], base[group], ct[group], lists[:, group])


@pytest.mark.parametrize("slices", [1, 17])
def test_vmap_over_offsets_and_slot_plans(slices):
    rng = np.random.default_rng(61)
    x, base, ct = (draw(rng, (2, rows, 3)) for rows in (4, 70, 70))
    batch = [draw_ragged(rng, 2, slices, 4, 70, overlap=True) for _ in range(2)]
    plans, ids = rng.integers(0, 8, (2, 2 * slices)), np.int32([[0, 1, 2]] * 2)
    plans[:, :2] = [[0, 1], [1, 0]]

    def calls(ep, x, base, ct, lists, ids):
        def follow(plan):
            return ep.move_experts(x, plan), ep.slot_ids(ids[:2], plan)

        exchanged = jax.vmap(lambda lists: value_and_gradients(ep, x, base, ct, lists))(lists)
        return exchanged, *jax.vmap(follow)(plans)

    exchanged, moved, slots = on_cpus(calls, x, base, ct, list(np.stack(batch, 2)), ids)
    for i, (lists, plan) in enumerate(zip(batch, plans, strict=True)):
        assert_moved([result[:, i] for result in exchanged], x, base, ct, lists)
        assert_same(moved[:, i].reshape(-1, 3), x.reshape(8, 3)[plan])
        np.testing.assert_array_equal(plan[slots[:, i]], ids[:, :2])


def test_rows_from_one_rank_take_several_rounds_on_xla():
    rng = np.random.default_rng(62)
    x, base, ct = (draw(rng, (4, rows, 2)) for rows in (90, 200, 200))
    starts, targets = np.tile([0, 20], (4, 4)), np.tile([100, 5], (4, 4))
    sizes, recv_sizes = np.zeros((2, 4, 8), int)
    sizes[1], recv_sizes[:, 2:4] = np.tile([80, 70], 4), [80, 70]
    lists = [starts, sizes, targets, recv_sizes]
    assert_moved(on_cpus(value_and_gradients, x, base, ct, lists), x, base, ct, lists)


@pytest.fixture
def kernels_in_lax(monkeypatch):
    """Makes `xla` groups plan their calls as for the kernels, and follows those plans in `lax`."""

    def overwrite(path, plan, x, base):
        rows, marks = xla.redispatch(path, plan, [x, jnp.ones_like(x[:, :1])], [None, None])
        return jnp.where(marks != 0, rows, base)

    def team_for(ep, call):
        return dataclasses.replace(ep._team, transport="direct")

    monkeypatch.setattr(moe.Group, "_team_for", team_for)
    monkeypatch.setattr(shuffles, "_along_a_placement", shuffles._with_collectives)
    monkeypatch.setattr(cuda, "overwrite", overwrite)
    monkeypatch.setattr(cuda, "combine", xla.combine)


@pytest.mark.parametrize("slices", [3, 80])
def test_the_placements_for_the_kernels(kernels_in_lax, slices):
    """With 160 slices, one program takes a single call, or one turn, or several."""
    rng = np.random.default_rng(63)
    problems = [
        [
            *(draw(rng, (2, height, 2)) for height in (170, 330, 330)),
            draw_ragged(rng, 2, slices, tokens, 330, overlap),
        ]
        for tokens, overlap in [(170, False), (170, True), (3, True)]
    ]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays, 1), *problems)
    results = on_cpus(
        lambda ep, *a: jax.lax.map(lambda own: value_and_gradients(ep, *own), a), *stacked
    )
    for i, problem in enumerate(problems):
        assert_moved([result[:, i] for result in results], *problem)


def test_the_ordered_sum_for_gpus_gives_the_bits_of_a_loop():
    rng = np.random.default_rng(64)
    sums, indices, rows = draw(rng, (5, 3)), rng.integers(-1, 5, 40), draw(rng, (40, 3), np.float16)
    expected = sums.copy()
    for index, row in zip(indices[indices >= 0], rows[indices >= 0], strict=True):
        expected[index] += row
    for add in (indexing._add_in_passes, indexing.add_rows):
        assert_same(np.asarray(jax.jit(add)(sums, indices, rows)), expected)


def test_an_expert_comes_from_its_nearest_holder():
    rng = np.random.default_rng(65)
    old, experts, firsts = (
        rng.integers(-1, 12, 24),
        rng.integers(0, 14, 60),
        rng.integers(0, 24, 60),
    )
    expected = [
        min(np.flatnonzero(old == expert), key=lambda slot: (slot - first) % 24, default=-1)
        for expert, first in zip(experts, firsts, strict=True)
    ]
    np.testing.assert_array_equal(jax.jit(_next_holder)(old, experts, firsts), expected)


@pytest.mark.parametrize("old", [None, np.int32([0, 1, 2, 2])], ids=["in order", "old plan"])
def test_an_expert_that_no_old_slot_holds_poisons_every_rank(old):
    missing = 4 if old is None else 3
    weights, plan = np.ones((2, 2, 3), np.float32), np.int32([0, 1, 2, missing])
    assert np.isnan(on_cpus(lambda ep, w: ep.move_experts(w, plan, old), weights)).all()


def test_a_rank_keeps_its_own_copy_of_an_expert():
    weights, plan = draw(np.random.default_rng(66), (2, 2, 3)), np.int32([0, 1, 0, 1])
    assert_same(on_cpus(lambda ep, w: ep.move_experts(w, plan, plan), weights), weights)


def test_a_hot_experts_copies_on_one_rank_cross_once_on_xla():
    sources, rows = np.int32([1, 0, 1, 1, 0, 1]), np.int32([7, 7, 7, 2, 7, 7])
    positions = jax.jit(xla_slices._positions_of_distinct, static_argnums=2)(sources, rows, 2)
    assert positions.tolist() == [1, 0, 1, 0, 0, 1]


def test_ranks_with_one_token_each_spread_it_over_the_copies():
    ids, plan = np.zeros((8, 1, 1), np.int32), np.zeros(8, np.int32)
    assert len(np.unique(on_cpus(lambda ep, ids: ep.slot_ids(ids, plan), ids))) >= 4
