"""Every call gives the same results wherever XLA puts its buffers: in slices, in place, donated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_moe_comm as moe

import oracle
from cases import assert_close, assert_same, by_rank, draw, draw_ids, draw_ragged, draw_splits, run

# XLA passes a slice to a call without copying it only if its bytes are a multiple of 256.
RANKS, STEPS, ROWS, WIDTH, EXPERTS = 2, 3, 64, 128, 4
LAYOUT = moe.Ragged(RANKS * ROWS * 2)


def draw_step(rng):
    """The arguments of `every_call`, and its results."""
    x, base = draw(rng, (2, RANKS, ROWS, WIDTH))
    ids, weights = draw_ids(rng, RANKS, ROWS, 2, EXPERTS), draw(rng, (RANKS, ROWS, 2))
    y = draw(rng, (RANKS, LAYOUT.capacity, WIDTH))
    splits, lists = draw_splits(rng, RANKS, 2, ROWS), draw_ragged(rng, RANKS, 2, ROWS, ROWS)
    routing, (moves, _) = oracle.Routing(ids, EXPERTS, LAYOUT), oracle.split_moves(splits, ROWS)
    results = [
        routing.scatter(x),
        routing.scatter(x, weights),
        routing.combine(y, weights),
        oracle.moved(x, moves, ROWS),
        oracle.moved(base, [move[::-1] for move in moves], ROWS),
        oracle.moved(x, oracle.ragged_moves(*lists[:3]), base),
        x[:, ::-1],
        x.reshape(RANKS, RANKS, -1, WIDTH).swapaxes(0, 1).reshape(x.shape),
        x[::-1],
        x[[1, 1]],
    ]
    return (x, base, y, ids, weights, splits, lists), results


def every_call(ep, x, base, y, ids, weights, splits, lists):
    rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=LAYOUT)
    runs, received = ep.all_to_all_v_2d(x, splits, capacity=ROWS)
    own = jnp.where(jnp.arange(RANKS) == lax.axis_index("ep"), ROWS, 0)
    order = jnp.arange(ROWS)
    return [
        rows,
        ep.redispatch(x, route, weights),
        ep.combine(y, route, weights),
        runs,
        ep.all_to_all_v_2d_inverse(base, received, capacity=ROWS),
        ep.ragged_all_to_all(x, base, *lists),
        ep.all_to_all_indexed(x, order, own, order[::-1], own, capacity=ROWS),
        ep.all_to_all(x),
        ep.put(x, [(0, 1), (1, 0)]),
        ep.broadcast(x, 1),
    ]


def run_donating(rig, function, arguments):
    """Returns the results and the compiled program, which owns all of its arguments."""

    def job(world):
        mesh = world.mesh()
        ep, on_device = world.group(mesh), world.put(mesh, arguments)
        mapped = by_rank(lambda arrays: function(ep, *arrays), mesh)
        program = jax.jit(mapped, donate_argnums=0).lower(on_device).compile()
        return world.call(ep, program, on_device), program.as_text().count("jax_moe_comm_")

    return rig.run(job, RANKS)


def test_operands_and_results_that_a_scan_slices_or_that_are_donated(rig):
    rng = np.random.default_rng(50)
    alone, *steps = [draw_step(rng) for _ in range(1 + STEPS)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays, 1), *steps)

    def scanned(ep, *arrays):
        return lax.scan(lambda _, step: (None, every_call(ep, *step)), None, arrays)[1]

    results, calls_in_scan = run_donating(rig, scanned, stacked[0])
    jax.tree.map(assert_close, results, stacked[1])
    results, calls = run_donating(rig, every_call, alone[0])
    jax.tree.map(assert_close, results, alone[1])
    assert calls_in_scan == calls  # A call that XLA fuses with a slice is also kept unfused.


def test_results_that_replace_their_operands(rig):
    x = draw(np.random.default_rng(51), (RANKS, STEPS, ROWS, WIDTH))
    half = ROWS // 2

    def calls(ep, x):
        def swap_in_place(step, x):
            swapped = ep.put(lax.dynamic_index_in_dim(x, step, keepdims=False), [(0, 1), (1, 0)])
            return lax.dynamic_update_index_in_dim(x, swapped, step, 0)

        # Each rank shifts the first half of an array onto its peer's, one row further on.
        sizes = jnp.where(jnp.arange(RANKS) == lax.axis_index("ep"), 0, half)
        rows, lists = x[0] + 1, (0 * sizes, sizes, 0 * sizes + 1, sizes)
        return lax.fori_loop(0, STEPS, swap_in_place, x), ep.ragged_all_to_all(
            rows[:half], rows, *lists
        )

    swapped, shifted = run(rig, calls, x)
    expected = x[:, 0] + 1
    expected[:, 1 : half + 1] = x[::-1, 0, :half] + 1
    assert_same(swapped, x[::-1])
    assert_same(shifted, expected)
