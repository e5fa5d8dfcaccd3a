"""Redundant experts even out the ranks' loads, and leave a layer's results as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

from cases import assert_close, assert_same, draw, draw_ids, run

RANKS, EXPERTS, SLOTS = 8, 256, 288


def skewed_load(seed, style):
    """The busiest expert takes five times the mean."""
    rng = np.random.default_rng(seed)
    load = rng.lognormal(0, 0.5, EXPERTS) if style == "spread" else np.ones(EXPERTS)
    hot = {"spread": [load.argmax()], "one": [seed], "a rank's": range(32)}[style]
    load[hot] = 0
    load = np.minimum(load, 4 * load.mean())
    load[hot] = 5 * load.sum() / (EXPERTS - 5 * len(hot))
    assert load.max() / load.mean() == pytest.approx(5)
    return load


@pytest.mark.parametrize("style", ["spread", "one", "a rank's"])
@pytest.mark.parametrize("seed", range(3))
def test_plans_are_even(seed, style):
    load = skewed_load(seed, style)
    plan = moe.plan_slots(load, num_slots=SLOTS, num_ranks=RANKS)
    copies = np.bincount(plan, minlength=EXPERTS)
    by_rank = (load / copies)[plan].reshape(RANKS, -1).sum(1)
    assert copies.min() == 1
    assert copies[load.argmax()] > 1
    assert by_rank.max() <= 1.05 * by_rank.mean()


def test_a_layer_with_slots_is_balanced_and_unchanged(rig):
    rng, load = np.random.default_rng(40), skewed_load(0, "a rank's")
    ids = rng.choice(EXPERTS, (RANKS, 512, 8), p=load / load.sum()).astype(np.int32)
    ids[:, :2, 0] = [-1, EXPERTS]
    plan = moe.plan_slots(np.bincount(ids[:, 2:].ravel()), num_slots=SLOTS, num_ranks=RANKS)
    x, gains = draw(rng, (RANKS, 512, 4)), draw(rng, (RANKS, EXPERTS // RANKS, 4))

    def calls(ep, x, ids, gains):
        rows, route = ep.dispatch(
            x, ep.slot_ids(ids, plan), num_experts=SLOTS, layout=moe.PerExpert(512)
        )
        return ep.combine(rows * ep.move_experts(gains, plan)[:, None], route), route

    out, route = run(rig, calls, x, ids, gains)
    by_rank = route.expert_counts.sum(1)
    assert by_rank.max() <= 1.05 * by_rank.mean()
    assert (route.invalid.sum(), route.dropped.sum()) == (RANKS, 0)
    assert_close(out, x * np.pad(gains.reshape(EXPERTS, 4), ((0, 1), (0, 0)))[ids].sum(2))


def test_weights_follow_one_plan_after_another_and_gradients_add_up(rig):
    rng = np.random.default_rng(41)
    plans = [moe.plan_slots(rng.random(6) ** 4, num_slots=slots, num_ranks=2) for slots in (8, 12)]
    weights, ct = draw(rng, (2, 3, 5, 7)), draw(rng, (2, 6, 5, 7))
    ids = draw_ids(rng, 2, 20, 2, 6)

    def calls(ep, weights, ct, ids, first, second):
        def move(weights):
            return ep.move_experts(ep.move_experts({"w": weights}, first), second, first)["w"]

        moved, pull_back = jax.vjp(move, weights)
        return moved, *pull_back(ct), ep.slot_ids(ids.astype(jnp.uint8), second)

    moved, gradient, slots = run(rig, calls, weights, ct, ids, *(np.stack([p, p]) for p in plans))
    assert_same(moved.reshape(12, 5, 7), weights.reshape(6, 5, 7)[plans[1]])
    sums = [ct.reshape(12, 5, 7)[plans[1] == expert].sum(0) for expert in range(6)]
    assert_close(gradient.reshape(6, 5, 7), np.array(sums))
    assert_same(plans[1][slots], ids)


def test_an_empty_slot_gets_zeros_and_no_tokens(rig):
    weights, ids = draw(np.random.default_rng(42), (2, 2, 5)), np.arange(8).reshape(2, 4) % 4
    plan = np.array([3, -1, 0, -1, 1, 2])

    def calls(ep, weights, ids):
        moved = ep.move_experts(weights, plan)
        return moved, ep.move_experts(moved, np.arange(4), plan), ep.slot_ids(ids, plan)

    moved, back, slots = run(rig, calls, weights, ids)
    assert_same(moved.reshape(6, 5), np.pad(weights.reshape(4, 5), ((0, 1), (0, 0)))[plan])
    assert_same(back, weights)
    assert_same(plan[slots], ids)


def test_moved_weights_are_whole_over_an_open_explicit_axis():
    mesh = jax.make_mesh((2, 2), ("ep", "tp"))
    ep = moe.Group(mesh, "ep")

    @jax.shard_map(in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    def move(weights):
        return ep.move_experts(weights, np.arange(6) % 4)

    with jax.set_mesh(mesh):
        moved = jax.eval_shape(move, jax.device_put(np.ones((4, 4), np.float32), P("ep", "tp")))
    assert moved.sharding.spec == P("ep", None)


@pytest.mark.parametrize(
    ("load", "slots", "message"),
    [
        ([1, -1], 2, "expert_load"),
        ([[1]], 2, "expert_load"),
        ([1] * 3, 2, "num_slots must be from 3"),
        ([1] * 4097, 4097, "expert_load may list at most 4096 experts, but has 4097"),
        ([1], 4098, "num_slots must be from 1 to 4096, but got 4098"),
        ([1], 3, "multiple of num_ranks=2"),
    ],
)
def test_wrong_plans(load, slots, message):
    with pytest.raises(ValueError, match=message):
        moe.plan_slots(load, num_slots=slots, num_ranks=2)
