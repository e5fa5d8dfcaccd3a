"""`plan_slots` spreads an expert's copies, and moves few experts when it knows the old plan."""

import numpy as np
import pytest

import jax_moe_comm as moe


def peak(load, plan, ranks):
    """The load of the busiest rank."""
    return (load / np.bincount(plan))[plan].reshape(ranks, -1).sum(1).max()


def assert_spread(plan, experts, ranks):
    counts = np.array([np.bincount(own, minlength=experts) for own in plan.reshape(ranks, -1)])
    assert plan.dtype == np.int32
    assert counts.sum(0).min() >= 1
    assert np.ptp(counts, axis=0).max() <= 1


def test_two_copies_go_to_two_ranks():
    plan = moe.plan_slots([1, 2, 2, 3, 5], num_slots=6, num_ranks=2)
    assert (plan.reshape(2, 3) == 4).sum(1).tolist() == [1, 1]


def test_any_loads_and_any_old_plan():
    rng = np.random.default_rng(70)
    for _ in range(300):
        ranks, experts = rng.integers(1, 9), rng.integers(1, 20)
        slots = ranks * (-(-experts // ranks) + rng.integers(0, 4))
        load = np.round(9 * rng.random(experts) ** rng.choice([1, 6]), rng.choice([0, 3]))
        old = rng.integers(-1, experts, ranks * rng.integers(1, slots // ranks + 3))
        sizes = {"num_slots": slots, "num_ranks": ranks}
        fresh = moe.plan_slots(load, **sizes)
        plan = moe.plan_slots(load, **sizes, old_slot_experts=old)
        for own in (fresh, plan):
            assert own.shape == (slots,)
            assert_spread(own, experts, ranks)
            np.testing.assert_array_equal(moe.plan_slots(load, **sizes, old_slot_experts=own), own)
        assert peak(load, plan, ranks) <= 1.02 * peak(load, fresh, ranks)


@pytest.mark.parametrize(("change", "most_moved"), [(0.01, 4), (0.2, 17)])
def test_a_change_of_loads_moves_few_experts(change, most_moved):
    rng, sizes = np.random.default_rng(71), {"num_slots": 72, "num_ranks": 8}
    for _ in range(20):
        load = rng.lognormal(0, 0.8, 64)
        old = moe.plan_slots(load, **sizes)
        load *= 1 + change * rng.uniform(-1, 1, 64)
        plan = moe.plan_slots(load, **sizes, old_slot_experts=old)
        assert (plan != old).sum() <= most_moved
        assert peak(load, plan, 8) <= 1.02 * load.sum() / 8


def test_a_newly_hot_expert_gets_copies():
    load, sizes = np.ones(64), {"num_slots": 72, "num_ranks": 8}
    old = moe.plan_slots(load, **sizes)
    load[40] = 64
    plan = moe.plan_slots(load, **sizes, old_slot_experts=old)
    assert (plan == 40).sum() >= 8
    assert (plan != old).sum() < 72 / 4


@pytest.mark.parametrize(
    ("old", "error", "message"),
    [
        ([0, 1, 1], ValueError, r"each of 2 ranks, but has shape \(3,\)"),
        ([0.0, 1.0], TypeError, "integer dtype, but has float64"),
        ([0, 2], ValueError, "below 2.* holds 2"),
    ],
)
def test_wrong_old_plans(old, error, message):
    with pytest.raises(error, match=f"old_slot_experts .*{message}"):
        moe.plan_slots([1, 2], num_slots=4, num_ranks=2, old_slot_experts=old)


def test_each_group_stays_within_one_domain():
    rng = np.random.default_rng(72)
    for _ in range(200):
        domains, domain_size, group_size = rng.integers(1, 5, 3)
        groups, ranks = domains + rng.integers(0, 6), domains * domain_size
        slots = ranks * (-(-groups // domains * group_size // domain_size) + rng.integers(0, 3))
        load = np.round(9 * rng.random(groups * group_size) ** rng.choice([1, 60]))
        sizes = {"num_slots": slots, "num_ranks": ranks}
        sizes |= {"domain_size": domain_size, "num_groups": groups}
        old = rng.integers(-1, len(load), ranks * rng.integers(1, 4))
        for plan in (moe.plan_slots(load, **sizes, old_slot_experts=each) for each in (None, old)):
            assert (plan.shape, plan.dtype, set(plan)) == (
                (slots,),
                np.int32,
                set(range(len(load))),
            )
            own_groups = [set(own // group_size) for own in plan.reshape(domains, -1)]
            assert sum(map(len, own_groups)) == groups
            np.testing.assert_array_equal(
                moe.plan_slots(load, **sizes, old_slot_experts=plan), plan
            )


def test_heavy_groups_share_their_domains_with_light_ones():
    load, sizes = np.array([8, 0, 3, 4, 1, 1, 1, 0]), {"domain_size": 2, "num_groups": 4}
    plan = moe.plan_slots(load, num_slots=12, num_ranks=4, **sizes)
    assert [set(own // 2) for own in plan.reshape(2, -1)] == [{0, 3}, {1, 2}]


@pytest.mark.parametrize(
    ("domain_size", "num_groups", "message"),
    [
        (2, None, "must be given together"),
        (3, 4, "domain_size must divide num_ranks=4"),
        (2, 5, "num_groups must divide the 12 experts"),
        (1, 2, "num_groups must be at least the 4 domains"),
        (2, 3, "num_slots must be at least 16"),
    ],
)
def test_wrong_domains_and_groups(domain_size, num_groups, message):
    with pytest.raises(ValueError, match=message):
        moe.plan_slots(
            np.ones(12), num_slots=12, num_ranks=4, domain_size=domain_size, num_groups=num_groups
        )
