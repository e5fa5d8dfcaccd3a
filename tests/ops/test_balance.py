"""`balance` evens out any routing, and a layer that follows its plan computes the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jax_moe_comm as moe
from jax_moe_comm._experts.exchanges import own_and_borrowed

import oracle
from cases import assert_close, assert_same, by_rank, draw, draw_ids, run

STYLES = ["distinct", "messy", "skewed", "one expert", "none"]


@settings(max_examples=4)
@given(
    ranks=st.sampled_from([3, 2, 8]),
    experts=st.integers(1, 70),
    tokens=st.integers(1, 200),
    top_k=st.integers(1, 8),
    spare_slots=st.none(),
)
@example(ranks=8, experts=256, tokens=1100, top_k=8, spare_slots=None)
@example(ranks=8, experts=37, tokens=50, top_k=3, spare_slots=1)
@example(ranks=2, experts=4, tokens=9, top_k=2, spare_slots=0)
@example(ranks=1, experts=3, tokens=9, top_k=2, spare_slots=5)
def test_no_routing_overfills_a_rank(rig, ranks, experts, tokens, top_k, spare_slots):
    """Each program takes many routings, since compiling it is what takes the time."""
    rng, own = np.random.default_rng(60), -(-experts // ranks)
    styles = [style for style in STYLES * 3 if style != "distinct" or top_k <= experts]
    routings = [draw_ids(rng, ranks, tokens, top_k, experts, style) for style in styles]
    spares = own if spare_slots is None else spare_slots

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)

        def step(ids):
            slot_ids, spare_experts = ep.balance(ids, num_experts=experts, spare_slots=spare_slots)
            layout, slots = moe.Ragged(capacity_factor=1), ranks * (own + spares)
            _, route = ep.dispatch((), slot_ids, num_experts=slots, layout=layout)
            return slot_ids, spare_experts, route.dropped

        program, on_device = jax.jit(by_rank(step, mesh)), world.put(mesh, routings)
        return world.call(ep, lambda: [program(ids) for ids in on_device])

    for case, (slot_ids, spare_experts, dropped) in zip(routings, rig.run(job, ranks), strict=True):
        is_valid, slots = (case >= 0) & (case < experts), ranks * (own + spares)
        held = np.hstack(
            [np.arange(ranks * own).reshape(ranks, own), spare_experts[0].reshape(ranks, spares)]
        )
        assert_same(held.ravel()[slot_ids[is_valid]].astype(np.int32), case[is_valid])
        assert_same(slot_ids < 0, case < 0)
        assert_same(slot_ids >= slots, case >= experts)
        before, after = (
            np.bincount(own_ids[is_valid] // width, minlength=ranks).max()
            for own_ids, width in [(case, own), (slot_ids, own + spares)]
        )
        assert after <= (before if spares < own else -(-is_valid.sum() // ranks))
        assert spares < own or not dropped.any()
        expected_ids, expected_spares = oracle.balance(case, experts, spares)
        assert_same(slot_ids, expected_ids)
        assert_same(spare_experts, np.stack([expected_spares] * ranks))


def test_vmap_makes_a_plan_for_each_routing(rig):
    rng = np.random.default_rng(63)
    ids = np.stack([draw_ids(rng, 2, 9, 2, 4, style) for style in STYLES], 1)
    plans = run(rig, lambda ep, ids: jax.vmap(lambda i: ep.balance(i, num_experts=4))(ids), ids)
    for index in range(len(STYLES)):
        slot_ids, spare_experts = oracle.balance(ids[:, index], 4, 2)
        assert_same(plans[0][:, index], slot_ids)
        assert_same(plans[1][0, index], spare_experts)


@pytest.mark.parametrize(("width", "dtype"), [(1100, jnp.bfloat16), (3, np.float32)])
def test_borrowed_weights_and_their_gradients(rig, width, dtype):
    """Expert 1 is lent to two ranks, one rank borrows two experts, and most slots are empty."""
    spare_experts = np.int32([-1, -1, -1, 1, 2, -1, -1, 1, -1])
    is_used = (spare_experts >= 0).reshape(3, 3, 1, 1)
    rng = np.random.default_rng(61)
    weights, ct_own, ct_spare = rng.integers(-9, 9, (3, 3, 3, 40, width)).astype(dtype)

    def calls(ep, weights, ct_own, ct_spare, spare_experts):
        def borrow(weights):
            return own_and_borrowed(ep._team, weights, spare_experts)

        results, pull_back = jax.vjp(borrow, weights)
        (again,) = jax.linear_transpose(pull_back, results)((weights,))
        return results, again, *pull_back([ct_own, ct_spare])

    junk = np.where(is_used, ct_spare, dtype(np.nan))
    *pairs, gradient = run(rig, calls, weights, ct_own, junk, np.stack([spare_experts] * 3))
    copies = weights.reshape(9, 40, width)[spare_experts].reshape(weights.shape)
    for own, spare in pairs:
        assert_same(own, weights)
        assert_same(np.where(is_used, spare, copies), copies)
    expected = ct_own.reshape(9, 40, width).astype(np.float32)
    np.add.at(expected, spare_experts, (ct_spare * is_used).reshape(expected.shape))
    assert_same(gradient, expected.reshape(weights.shape).astype(dtype))


def test_a_dropless_layer_from_the_public_calls(rig):
    ranks, experts, rng = 3, 6, np.random.default_rng(62)
    ids = draw_ids(rng, ranks, 20, 2, experts, "skewed")
    x, scores, w = draw(rng, (ranks, 20, 8)), draw(rng, ids.shape), draw(rng, (ranks, 2, 8, 8))

    def layer(ep, ids, x, scores, w):
        slot_ids, spares = ep.balance(ids, num_experts=experts)
        layout = moe.Ragged(capacity_factor=1)
        rows, route = ep.dispatch(x, slot_ids, num_experts=2 * experts, layout=layout)
        y = moe.grouped_matmul(rows, (w, ep.move_experts(w, spares)), route.group_sizes)
        return ep.combine(y, route, scores)

    def dense(x, scores, w):
        return jnp.einsum("rtk,rth,rtkhn->rtn", scores, x, w.reshape(experts, 8, 8)[ids])

    def with_gradients(function, *arguments):
        with jax.default_matmul_precision("highest"):
            out, pull_back = jax.vjp(function, *arguments)
            return out, *pull_back(lax.cos(out))

    def calls(ep, ids, *arguments):
        return with_gradients(lambda *arguments: layer(ep, ids, *arguments), *arguments)

    expected = jax.device_get(with_gradients(dense, x, scores, w))
    for actual, wanted in zip(run(rig, calls, ids, x, scores, w), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


def test_no_spare_slots_need_no_weights(rig):
    def calls(ep, ids, weights):
        def moved(weights):
            spare_experts = ep.balance(ids, num_experts=4, spare_slots=0)[1]
            return jnp.concatenate([weights, ep.move_experts({"w": weights}, spare_experts)["w"]])

        joined, pull_back = jax.vjp(moved, weights)
        return joined, *pull_back(weights)

    weights = draw(np.random.default_rng(64), (2, 2, 3))
    for result in run(rig, calls, np.zeros((2, 5, 1), np.int32), weights):
        assert_same(result, weights)
