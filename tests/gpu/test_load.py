"""Long runs, large buffers, many ranks and noisy neighbours."""

import concurrent.futures
import contextlib
import functools
import operator
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._base.constants import DelayPoint

import oracle
from cases import assert_route, assert_same, by_rank, draw, draw_ids, draw_ragged, run
from mixed import CALLS_PER_STEP, EXPERTS, draw_step, flags_with, mixed_calls
from trouble import driver, lined_up


def soak(rig, ranks, calls, beside=None):
    """Takes turns among three sets of inputs, and checks every result on the device."""
    if rig.takes_turns(ranks):
        calls = min(calls, 120 if ranks == 8 else 30)
    rng = np.random.default_rng(30)
    problems = [draw_step(rng, ranks) for _ in range(3)]
    steps = -(-calls // CALLS_PER_STEP)

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=24)
        world.inject_faults(ep, list(DelayPoint), random_ns=20_000)

        def step(tally, arguments, expected):
            same = jax.tree.map(lambda a, b: (a == b).all(), mixed_calls(ep, *arguments), expected)
            return tally + jnp.stack(jax.tree.leaves(same)).all().astype(tally.dtype)

        program = jax.jit(by_rank(step, mesh))
        tally, on_device = world.put(mesh, (np.zeros(ranks, np.int32), problems))
        with beside(world, ep) if beside else contextlib.nullcontext():
            for index in range(steps):
                tally = program(tally, *on_device[index % 3])
                if index % 16 == 0:
                    tally.block_until_ready()
            ep.check()
        return tally

    assert_same(rig.run(job, ranks), np.full(ranks, steps, np.int32))


@pytest.mark.timed
@pytest.mark.rigs("processes")
def test_mixed_calls_with_random_delays(rig, delays):
    """Epochs and steps pass 2**32 on the way, since they start just below it."""
    soak(rig, 8, 3000)


@pytest.mark.alone
@pytest.mark.rigs("threads")
@pytest.mark.any_rig
def test_a_long_run_of_mixed_calls(rig, delays):
    """A job has a deadline, and other tests' waiting kernels would take most of the GPU's time."""
    soak(rig, rig.most_side_by_side(), 100_000)


@pytest.mark.timed
@pytest.mark.rigs("processes-direct", "processes-stream")
def test_processes_that_see_only_their_own_gpu(own_rig, delays):
    soak(own_rig(2, hides_other_gpus=True), 2, 3000)


@pytest.mark.overlap
@pytest.mark.rigs("threads", "nvshmem")
@pytest.mark.parametrize("ranks", [3, 5])
@pytest.mark.any_rig
def test_other_numbers_of_ranks(rig, delays, ranks):
    soak(rig, ranks, 3000)


def test_sixteen_ranks(own_rig, delays):
    rig = own_rig(16, XLA_PYTHON_CLIENT_MEM_FRACTION="0.003")
    soak(rig, 16, 3000)


@contextlib.contextmanager
def long_matmuls(world, ep):
    """They run on the default client's stream, and fill every SM that they can get."""
    done = threading.Event()

    def multiply():
        count = 0
        while not done.is_set():
            count += jnp.dot(a, a).block_until_ready().ndim // 2
        return count

    if world.process == 0:
        a = jnp.ones((8192, 8192), jnp.bfloat16)
        for _ in range(4):
            jnp.dot(a, a).block_until_ready()
    ep.reset()  # No kernel waits while cuBLAS is loaded.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        products = pool.submit(multiply) if world.process == 0 else None
        try:
            yield
        finally:
            done.set()
    assert products is None or products.result() > 1


@pytest.mark.timed
@pytest.mark.rigs("threads")
def test_beside_a_long_matmul(rig, delays):
    soak(rig, 4, 90, beside=long_matmuls)  # Few, since each kernel may wait for a whole matmul.


@pytest.mark.overlap
@pytest.mark.rigs("processes")
@pytest.mark.any_rig
def test_beside_nccl_under_the_latency_hiding_scheduler(own_rig):
    rng = np.random.default_rng(31)
    arguments, expected = draw_step(rng, 2)
    gradients = rng.integers(0, 9, (2, 1 << 20)).astype(np.float32)

    def calls(ep, arguments, gradients):
        return lax.psum(gradients, "ep") + 1, mixed_calls(ep, *arguments)

    rig = own_rig(2, XLA_FLAGS=flags_with("--xla_gpu_enable_latency_hiding_scheduler=true"))
    sums, results = run(rig, calls, arguments, gradients)
    assert_same(sums, np.stack([gradients.sum(0) + 1] * 2))
    jax.tree.map(assert_same, results, expected)


@pytest.mark.rigs("processes")
def test_ragged_all_to_all_is_a_drop_in(own_rig):
    rng = np.random.default_rng(32)
    lists = [draw_ragged(rng, 4, slices, 200, 220) for slices in (1, 9)]
    x, base, ct = (draw(rng, (4, rows, 128), jnp.bfloat16) for rows in (200, 220, 220))

    def calls(ep, x, base, ct, lists):
        def results(exchange):
            for own in lists:
                out, pull_back = jax.vjp(lambda x, own=own: exchange(x, base, *own), x)
                yield out, pull_back(ct)

        reference = functools.partial(lax.ragged_all_to_all, axis_name="ep")
        return list(results(ep.ragged_all_to_all)), list(results(reference))

    for own in lists:
        own[0][own[1] == 0] = 0
    flag = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
    rig = own_rig(4, XLA_FLAGS=flags_with(flag))
    jax.tree.map(assert_same, *run(rig, calls, x, base, ct, lists, check_vma=False))


@pytest.mark.any_rig
def test_large_batches_back_to_back(rig):
    """On `direct`, blocks draw such rows from counters, and each routes more than one tile."""
    rng = np.random.default_rng(36)
    ids = draw_ids(rng, 2, 1100, 3, EXPERTS, "messy")
    x = [draw(rng, (2, 1100, width), jnp.bfloat16) for width in (512, 1030)]
    routing = oracle.Routing(ids, EXPERTS, moe.PerRank())

    def calls(ep, x, ids):
        options = {"num_experts": EXPERTS, "layout": moe.PerRank()}
        rows, route = ep.dispatch(x, ids, **options)
        out = [ep.combine(own, route) for own in rows]
        mixed, _ = ep.dispatch(x, ids, **options, wire=["fp8", None])
        return route, rows, out, ep.redispatch(x, route), mixed

    route, rows, out, again, mixed = run(rig, calls, x, ids, group_options={"num_sms": 2})
    expected = [routing.scatter(own) for own in x]
    assert_route(route, routing)
    jax.tree.map(assert_same, [rows, again], [expected] * 2)
    jax.tree.map(assert_same, out, [routing.combine(own) for own in expected])
    jax.tree.map(assert_same, mixed, [routing.scatter(x[0], wire="fp8"), expected[1]])


@pytest.mark.rigs("direct")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("layout", [moe.PerRank(), moe.Ragged(2000)], ids=repr)
@pytest.mark.any_rig
def test_a_combine_too_large_for_the_cache(rig, layout, dtype):
    """From 48 MiB of rows on, it has a kernel of its own."""
    rng = np.random.default_rng(37)
    ids = draw_ids(rng, 2, 600, 3, EXPERTS, "messy")
    weights = None if isinstance(layout, moe.PerRank) else draw(rng, ids.shape)
    # Repeated columns keep the oracle quick. Their period divides no piece of a row.
    x, repeats = draw(rng, (2, 600, 101), dtype), 416 // np.dtype(dtype).itemsize
    routing = oracle.Routing(ids, EXPERTS, layout)

    def calls(ep, x, ids, weights):
        sent = ep.dispatch(jnp.tile(x, repeats), ids, num_experts=EXPERTS, layout=layout)
        assert sent[0].nbytes > 48 << 20
        return ep.combine(*sent, weights)

    expected = routing.combine(routing.scatter(x), weights)
    assert_same(run(rig, calls, x, ids, weights), np.tile(expected, repeats))


@pytest.mark.rigs("threads")
@pytest.mark.parametrize("graphs", ["", "FUSION,CUBLAS,CUSTOM_CALL"], ids=["launches", "graphs"])
def test_first_runs_load_modules_and_graphs_while_no_kernel_waits(rig, graphs):
    """A rank loads modules before each run, and cuBLAS loads kernels between the calls.

    XLA makes its graphs at the start of the second run.
    """
    x = np.random.default_rng(38).integers(0, 3, (4, 32, 64)).astype(np.float32)

    def job(world):
        mesh = world.mesh()
        ep, on_device, results = world.group(mesh, timeout=9), world.put(mesh, x), []

        def calls(x):
            for _ in range(4):
                x = ep.all_to_all(x) @ jnp.roll(jnp.eye(64) + 0 * x[:1], 1, 1)
            return x

        options = {"xla_gpu_enable_command_buffer": graphs, "xla_gpu_enable_triton_gemm": False}
        program = jax.jit(by_rank(calls, mesh), compiler_options=options)
        for late in range(4):
            if world.process == late:
                time.sleep(0.3)
                new_program = jax.jit(functools.partial(operator.mul, 2 + late + bool(graphs) / 2))
                new_program(on_device.addressable_data(0)).block_until_ready()
            results.append(program(on_device))
            ep.check()
        return results

    for result in rig.run(job, 4):
        assert_same(result, np.roll(x, 4, 2))


@pytest.mark.rigs("threads")
@pytest.mark.parametrize("where", ["before the program", "in a loop"])
def test_a_late_rank_may_wait_for_the_whole_gpu(own_rig, where):
    """So may a driver that loads a module. That ends only if no kernel is waiting for this rank."""
    x = np.arange(4, dtype=np.float32).reshape(2, 2)

    def job(world):
        mesh = world.mesh()
        ep, on_device = world.group(mesh, timeout=2), world.put(mesh, x)

        def dawdle(x):
            if world.process == 1:
                time.sleep(0.7)
                assert driver(world).cuCtxSynchronize() == 0
            return x

        def turn(_, x):
            if where == "in a loop":
                x = jax.pure_callback(dawdle, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            return ep.all_to_all(x)

        calls = functools.partial(lax.fori_loop, 0, 3, turn)
        program = lined_up(ep, jax.jit(by_rank(calls, mesh, check_vma=False)), on_device)
        return world.call(ep, program, on_device if where == "in a loop" else dawdle(on_device))

    rig = own_rig(2, JAX_PLATFORMS="cuda,cpu")  # A callback needs a CPU device.
    assert_same(rig.run(job, 2), x.T)


@pytest.mark.timed
@pytest.mark.rigs("threads")
def test_replicas_may_make_different_numbers_of_calls(own_rig, capfd):
    """Ranks of one process stop waiting on the host for other teams in vain, and say so."""
    x, axes = np.arange(8, dtype=np.float32).reshape(4, 2), ("data", "ep")

    def job(world):
        mesh = world.mesh((2, 2), axes)
        ep = world.group(mesh, timeout=3)

        def calls(x):
            trips = 1 + lax.axis_index("data")
            return lax.fori_loop(0, trips, lambda _, x: ep.all_to_all(x), x)

        program = jax.jit(by_rank(calls, mesh, axes))
        on_device = world.put(mesh, x, P(axes))
        program = program.lower(on_device).compile()
        ep.reset()
        start = time.monotonic()
        results = [world.call(ep, program, on_device) for _ in range(20)]
        return results[-1], time.monotonic() - start < 8  # Waiting in every run would take 15 s.

    result, gave_up = own_rig(4).run(job, 4)
    assert gave_up
    assert "Until the group is reset, it waits only for the ranks" in capfd.readouterr().err
    assert_same(result, np.vstack([x[:2].T, x[2:]]))


@pytest.mark.overlap
@pytest.mark.any_rig
def test_two_groups_at_once(rig):
    rng = np.random.default_rng(33)
    ids, x = draw_ids(rng, 4, 30, 2, 6, "messy"), draw(rng, (4, 30, 136))

    def job(world):
        mesh = world.mesh((2, 2), ("a", "b"))
        options = {"num_sms": 4} if world.overlap else {}  # Both groups' kernels may run at once.
        groups = [world.group(mesh, axes, **options) for axes in ("b", "a")]

        def calls(x, ids):
            sent = [ep.dispatch(x, ids, num_experts=6) for ep in groups]
            return [(*own, ep.combine(*own)) for ep, own in zip(groups, sent, strict=True)]

        program = jax.jit(by_rank(calls, mesh, ("a", "b")))
        return world.call(groups, program, *world.put(mesh, (x, ids), P(("a", "b"))))

    for results, teams in zip(rig.run(job, 4), [[[0, 1], [2, 3]], [[0, 2], [1, 3]]], strict=True):
        for team in teams:
            rows, route, out = jax.tree.map(operator.itemgetter(team), results)
            routing = oracle.Routing(ids[team], 6, moe.Ragged())
            assert_route(route, routing)
            assert_same(rows, routing.scatter(x[team]))
            assert_same(out, routing.combine(rows))


@pytest.mark.alone
@pytest.mark.rigs("threads", "nvshmem")
@pytest.mark.any_rig
def test_buffers_over_4_gib(own_rig):
    tokens, width = 4100, 1 << 18  # Of float32: the last row starts past 2**32 bytes.

    def values(rank):
        shape = (tokens, width)
        rows, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        return (rank + 2 * rows + columns % 7).astype(jnp.float32)

    def calls(ep, rank):
        ids = jnp.full((tokens, 1), 1 - rank)
        rows, route = ep.dispatch(values(rank), ids, num_experts=2, layout=moe.Ragged(tokens))
        out = ep.combine(rows, route, jnp.full(ids.shape, 2.0))
        again = ep.redispatch(out, route, jnp.full(ids.shape, 0.5))
        return (out == 2 * values(rank)).all(), (again == values(1 - rank)).all(), rows[-1], out[-1]

    rig = own_rig(2, XLA_PYTHON_CLIENT_MEM_FRACTION="0.3")
    out_is_right, again_is_right, last_row, last_out = run(rig, calls, np.arange(2, dtype=np.int32))
    expected = np.float32(np.arange(2)[:, None] + 2 * (tokens - 1) + np.arange(width) % 7)
    assert out_is_right.all()
    assert again_is_right.all()
    assert_same(last_row, expected[::-1])
    assert_same(last_out, 2 * expected)


@pytest.mark.rigs("processes")
def test_starting_from_the_persistent_compilation_cache(own_rig, tmp_path):
    arguments, expected = draw_step(np.random.default_rng(34), 2)

    def job(world):
        mesh = world.mesh()
        ep, events = world.group(mesh), []
        on_device = world.put(mesh, arguments)
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        program = jax.jit(by_rank(lambda *a: mixed_calls(ep, *a), mesh)).lower(*on_device).compile()
        hits = events.count("/jax/compilation_cache/cache_hits")
        return world.call(ep, program, *on_device), world.put(mesh, np.full(2, hits))

    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    (first, misses), (second, hits) = (own_rig(2, **settings).run(job, 2) for _ in range(2))
    assert (misses[0], *hits) == (0, 1, 1)
    jax.tree.map(assert_same, [first, second], [expected] * 2)


@pytest.mark.rigs("direct")
@pytest.mark.any_rig
def test_the_first_run_of_a_loop(rig):
    ranks = 8
    ids = np.random.default_rng(39).integers(0, 32, (ranks, 15, 72, 4)).astype(np.int32)

    def calls(ep, ids):
        def step(ids):
            slot_ids, spares = ep.balance(ids, num_experts=32)
            layout = moe.Ragged(capacity_factor=1)
            return slot_ids, spares, *ep.dispatch(ids, slot_ids, num_experts=64, layout=layout)

        return jax.vmap(step)(ids)

    slot_ids, _, rows, _ = run(rig, calls, ids)
    for i in range(15):
        routing = oracle.Routing(slot_ids[:, i], 64, moe.Ragged(capacity_factor=1))
        assert_same(rows[:, i], routing.scatter(ids[:, i]))
