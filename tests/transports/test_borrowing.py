"""Balancing and moving experts in a group of several domains."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._collectives.slots import _checksum
from jax_moe_comm._ops.balance import balance
from jax_moe_comm._transports.domains import room_per_domain

import layer_oracle
import rigs
from cases import any_bits, assert_close, assert_same, assert_same_bits, by_rank, draw, run
from test_routed_experts import BIASES, HIDDEN, SHAPES, own_function

RANKS = 8


def lopsided_ids(rng, tokens, experts, evenness=(0.02, 0.2, 1, 20)):
    """From nearly even routings to those with every choice on one expert."""
    chances = rng.dirichlet(np.full(experts, rng.choice(evenness)))
    ids = rng.choice(experts, (RANKS, tokens, 2), p=chances).astype(np.int32)
    return np.where(rng.random(ids.shape) < rng.choice([0, 0.1]), -1, ids)


@pytest.mark.rigs("cpu-by2", "processes-by2")
@settings(max_examples=1)
@given(size=st.sampled_from([2, 4]), own=st.integers(1, 5), tokens=st.integers(9, 90))
@example(size=1, own=2, tokens=30)
@example(size=2, own=3, tokens=41)
@example(size=4, own=8, tokens=64)
def test_each_domain_is_even_and_only_its_excess_leaves(rig, size, own, tokens):
    rng, experts, room = np.random.default_rng(170), RANKS * own, math.ceil(2.5 * tokens)
    routings = [lopsided_ids(rng, tokens, experts) for _ in range(60)]

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, domain_size=size)
        program = jax.jit(by_rank(lambda i: balance(ep._team, i, experts, by_domain=True), mesh))
        return [world.call(ep, program, ids) for ids in world.put(mesh, routings)]

    crossings = 0
    for ids, (slot_ids, spares, _) in zip(routings, rig.run(job, RANKS), strict=True):
        held = np.hstack([np.arange(experts).reshape(RANKS, own), spares[0].reshape(RANKS, own)])
        assert_same(np.where(slot_ids < 0, -1, held.ravel()[slot_ids]).astype(np.int32), ids)
        owners, ranks = ids[ids >= 0] // own, slot_ids[ids >= 0] // (2 * own)
        rows = np.bincount(ranks, minlength=RANKS).reshape(-1, size)
        loads = np.bincount(owners // size, minlength=RANKS // size)
        assert rows.max() <= room
        excess = np.maximum(loads - size * room, 0)
        left = np.bincount(owners[owners // size != ranks // size] // size, minlength=len(loads))
        # Smaller domains may have to fill a borrower, so that the others' excess finds room.
        assert (left == excess).all() or (size < 4 and excess.any())
        assert excess.any() or (rows.max(1) == -(-loads // size)).all()
        crossings += excess.any()
    assert 0 < crossings < len(routings)


def draw_moves(seed):
    """An old plan of 2 slots a rank and a new one of 3. Both have copies and an empty slot."""
    rng = np.random.default_rng(seed)
    old = np.append(rng.permutation(2 * RANKS - 2), [0, -1]).astype(np.int32)
    new = np.append(rng.integers(0, 2 * RANKS - 2, 3 * RANKS - 3), [5, -1, 5]).astype(np.int32)
    by_expert = rng.integers(-9, 9, (2 * RANKS - 2, 301)).astype(jnp.bfloat16)
    ct = rng.integers(-9, 9, (RANKS, 3, 301)).astype(jnp.bfloat16)
    return by_expert[old].reshape(RANKS, 2, -1), ct, *(np.tile(p, (RANKS, 1)) for p in (new, old))


def moved_and_returned(ep, weights, ct, new, old):
    moved, pull_back = jax.vjp(lambda weights: ep.move_experts(weights, new, old), weights)
    return moved, *pull_back(ct)


def check_moves(problem, results):
    (weights, ct, moved, gradient), (new, old) = (
        [np.float32(a.reshape(-1, a.shape[2])) for a in (*problem[:2], *results)],
        (plan[0] for plan in problem[2:]),
    )
    for expert in range(2 * RANKS - 2):
        assert (moved[new == expert] == weights[old == expert][0]).all()
        assert_same(gradient[old == expert].sum(0), ct[new == expert].sum(0))
    assert not moved[new < 0].any() and not gradient[old < 0].any()


@pytest.mark.rigs("by")
def test_experts_follow_a_plan_and_their_gradients_add_up(rig):
    problem = draw_moves(171)
    codes = any_bits(np.random.default_rng(172), (RANKS, 2, 7), jnp.float8_e4m3fn)

    def calls(ep, problem, codes):
        return moved_and_returned(ep, *problem), ep.move_experts(codes, np.arange(2 * RANKS)[::-1])

    results, reversed_codes = run(rig, calls, problem, codes)
    check_moves(problem, results)
    assert_same_bits(reversed_codes, codes[::-1, ::-1])


@pytest.mark.rigs("cpu-by2", "processes-by2")
def test_a_faulty_plan_poisons_every_rank_and_hangs_none(rig):
    weights, ct, new, old = draw_moves(173)
    differs, unknown = new.copy(), new.copy()
    differs[6, :2], unknown[:, 4] = (differs[6, :2] + 1) % 9, 99

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        program = jax.jit(by_rank(functools.partial(moved_and_returned, ep), mesh))
        problems = world.put(mesh, [(weights, ct, plan, old) for plan in (differs, unknown)])
        return [world.call(ep, program, *problem) for problem in problems]

    assert all(np.isnan(np.float32(each)).all() for each in jax.tree.leaves(rig.run(job, RANKS)))


def test_no_swap_of_two_slots_keeps_a_plans_checksum():
    plan, (first, second) = np.arange(256, dtype=np.int32), np.triu_indices(256, 1)
    swapped, rows = np.tile(plan, (len(first), 1)), np.arange(len(first))
    swapped[rows, first], swapped[rows, second] = second, first
    assert not (jax.jit(jax.vmap(_checksum))(swapped) | 1 == _checksum(plan) | 1).any()


def draw_layer(names, is_overfull=True):
    rng = np.random.default_rng(174)
    ids = lopsided_ids(rng, 40, 2 * RANKS, [3])
    if is_overfull:
        ids[:, 4:, 0] = rng.integers(1, 4, (RANKS, 36))
    params = {n: draw(rng, (RANKS, 2, *(SHAPES | BIASES)[n])) / 4 for n in names}
    return ids, draw(rng, (RANKS, 40, HIDDEN)), draw(rng, ids.shape), params


def layer_step(experts, ep, ids, *arrays, **options):
    with jax.default_matmul_precision("highest"):
        y, pull_back, usage = jax.vjp(
            lambda x, *rest: moe.routed_experts(ep, x, ids, *rest, experts, **options),
            *arrays,
            has_aux=True,
        )
        return (y, *pull_back(y)), usage.rows


def check_layer(kind, problem, results):
    def dense(*arrays):
        ids, x, weights, params = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[2:]), (problem[0], *arrays)
        )
        return layer_oracle.routed(jnp, kind, params, x, ids, weights, False).reshape(RANKS, 40, -1)

    y, pull_back = jax.vjp(jax.jit(dense), *problem[1:])
    close = functools.partial(assert_close, tolerance=1e-4)
    jax.tree.map(close, results, jax.device_get((y, *pull_back(y))))


@pytest.mark.parametrize("is_function", [False, True], ids=["built in", "a function"])
@pytest.mark.rigs("hosts-by4", "processes-by")
def test_a_layer_with_overfull_domains_matches_a_dense_one(rig, is_function):
    kind = moe.SquaredReLU() if is_function else moe.ClampedSwiGLU(limit=1)
    problem = draw_layer(["up", "down"] if is_function else SHAPES | BIASES)
    step = functools.partial(layer_step, own_function if is_function else kind)
    results, rows = run(rig, step, *problem)
    check_layer(kind, problem, results)
    assert rows.sum() == (problem[0] >= 0).sum()
    assert rows.max() == 100  # 1.25 times the 80 choices of a rank.


def check_and_count_the_rounds_of_gpus():
    from network_bytes import counting_as_on_gpus

    def counted(domain_size, function, *problems):
        ep = moe.Group(Mesh(jax.devices(), ("ep",)), "ep", domain_size=domain_size)
        program = jax.jit(by_rank(functools.partial(function, ep), ep.mesh))
        with counting_as_on_gpus(ep) as meter:
            for problem in problems:
                before, results = meter(), jax.device_get(program(*problem))
                yield results, meter() - before

    for size in (4, 2, 1):
        problem = weights, ct, new, old = draw_moves(175 + size)
        in_place = weights, ct, np.full_like(new, -1), old
        (results, moving), (_, idle) = counted(size, moved_and_returned, problem, in_place)
        check_moves(problem, results)
        wanted, held = (
            {(e, slot // (len(plan) // RANKS * size)) for slot, e in enumerate(plan) if e >= 0}
            for plan in (new[0], old[0])
        )
        # Each expert goes once to each domain that lacks it, and its gradient comes back once.
        least = 2 * len(wanted - held) * 2 * (301 + -301 % size)
        assert moving - idle == least if size > 1 else least <= moving - idle <= RANKS * least

    # Tokens go to several domains, and so many to one that they need further rounds.
    problem, step = draw_layer(SHAPES), functools.partial(layer_step, moe.SwiGLU())
    limited = functools.partial(step, num_groups=4, top_groups=1)
    (((results, _), _),) = counted(2, limited, problem)
    check_layer(moe.SwiGLU(), problem, results)

    # While the domains have room, no byte that crosses depends on the weights.
    ids, x, weights, params = draw_layer(SHAPES, is_overfull=False)
    narrow = {n: w[:, :, :8] if n == "down" else w[..., :8] for n, w in params.items()}
    (((_, rows), wide_bytes), (_, narrow_bytes)) = counted(
        4, step, (ids, x, weights, params), (ids, x, weights, narrow)
    )
    assert wide_bytes == narrow_bytes > 0
    assert np.ptp(np.bincount(ids[ids >= 0] // 2)) > 20 and np.ptp(rows.reshape(2, 4), 1).max() < 4


def test_the_rounds_of_gpus_are_right_and_move_each_expert_once():
    settings = rigs.ENVIRONMENTS["cpu"] | {"PYTHONPATH": str(rigs.ROOT / "benchmarks")}
    settings["XLA_FLAGS"] += " --xla_cpu_multi_thread_eigen=false"  # See that module.
    script = "import test_borrowing; test_borrowing.check_and_count_the_rounds_of_gpus()"
    rigs.run_alone("-c", script, **settings)


@pytest.mark.rigs("cpu-by2", "processes-by2")
def test_replicas_may_have_different_plans(rig):
    weights = draw(np.random.default_rng(176), (RANKS, 1, 6))
    plans = np.repeat(np.int32([[0, 1, 2, 3], [3, 3, 0, 2]]), 4, 0)

    def job(world):
        mesh, axes = world.mesh((2, 4), ("data", "ep")), ("data", "ep")
        ep = world.group(mesh)
        program = jax.jit(by_rank(ep.move_experts, mesh, axes))
        return world.call(ep, program, *world.put(mesh, (weights, plans), P(axes)))

    assert_same(rig.run(job, RANKS), weights[[0, 1, 2, 3, 7, 7, 4, 6]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_on_cpus_a_branch_begins_with_its_collective(dtype):
    """Anything before it could end on another thread, and let a later collective go first."""
    ep = moe.Group(Mesh(jax.devices(), ("ep",)), "ep", domain_size=4)
    weights, ct, *plans = draw_moves(177)
    program = jax.jit(by_rank(functools.partial(moved_and_returned, ep), ep.mesh))
    text = program.lower(weights.astype(dtype), ct.astype(dtype), *plans).compile().as_text()
    others = text.partition("\nENTRY ")[0]
    assert not re.search(r" all-(to-all|reduce|gather)\(", others)
    branches = [body for body in others.split("\n}\n") if " collective-permute(" in body]
    assert len(branches) == 2
    for body in branches:
        before = re.findall(
            r" ([a-z-]+)\(", body.partition(" collective-permute(")[0].partition("{\n")[2]
        )
        assert set(before) <= {"parameter", "get-tuple-element", "bitcast"}, body


def test_a_limit_on_groups_makes_room_for_the_tokens_that_keep_to_it():
    rng, tokens = np.random.default_rng(178), 4096
    groups = np.argsort(rng.random((tokens, 8)))[:, :4]
    experts = np.take_along_axis(groups, rng.integers(0, 4, (tokens, 8)), 1) * 32
    experts += rng.integers(0, 32, experts.shape)
    for domains in (4, 8, 16):
        visits = [(experts * domains // 256 == domain).any(1).sum() for domain in range(domains)]
        room = room_per_domain(tokens, 8, domains, 4, 8)
        assert max(visits) < room < room_per_domain(tokens, 8, domains)
        assert room == pytest.approx(1.25 * np.mean(visits), rel=0.02)


def lowered_step(ranks, **options):
    mesh = AbstractMesh((ranks,), ("ep",), (AxisType.Auto,))
    ep = moe.Group(mesh, "ep", transport="direct", domain_size=8)
    layer = moe.Layer(ep, 256, 128, num_experts=256, top_k=8, **options)
    params, state = jax.eval_shape(layer.init, jax.random.key(0))
    x = jax.ShapeDtypeStruct(
        (ranks * 512, 256), jnp.bfloat16, sharding=NamedSharding(mesh, P("ep"))
    )
    step = jax.jit(lambda p, s, x: jax.vjp(lambda p, x: layer(p, s, x)[0], p, x)[1](x))
    return step.trace(params, state, x).lower(lowering_platforms=("cuda",)).as_text()


def test_a_layer_lends_with_the_kernel_and_its_buffers_follow_its_router_and_not_the_hosts():
    router = moe.Router(num_groups=8, top_groups=4)
    few, many = (lowered_step(ranks, router=router) for ranks in (64, 256))
    assert "custom_call @jax_moe_comm_lend" in few
    sent = {int(n) for n in re.findall(r"all_to_all.*\(tensor<(\d+)x256xui16>", few)}
    assert max(sent) == 8 * room_per_domain(512, 8, 8, 4, 8)

    def most_values(text):
        on_one_rank = text[text.index("manual_computation") :].partition("\n")[2]
        shapes = re.findall(r"= (?:stablehlo|\"stablehlo).*tensor<([\dx]+)x[a-z]", on_one_rank)
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert most_values(many) <= 1.7 * most_values(few), (most_values(many), most_values(few))
