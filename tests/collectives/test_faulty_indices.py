"""Faulty indices give rows that cannot be taken for data, in results and in derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe_comm as moe

import oracle
from cases import assert_close, assert_same, by_rank, draw, run

FAULTS = {
    # The call, the good index arguments, and changes to rank 1's: which, where and to what.
    "all_to_all_v": (
        lambda ep, x, splits: ep.all_to_all_v(x, splits, capacity=8)[0],
        [[[1, 2], [2, 2]]],
        [(0, 0, -1), (0, 1, 3), (0, 0, 2**31 - 1), (0, 1, -(2**31))],
    ),
    "ragged_all_to_all": (
        lambda ep, x, *lists: ep.ragged_all_to_all(x, x[::-1], *lists),
        [[[0, 2], [0, 2]], [[2, 2], [2, 2]], [[0, 0], [2, 2]], [[2, 2], [2, 2]]],
        [
            (0, 0, -1),
            (0, 1, 3),
            (0, 1, 2**31 - 1),
            (1, 0, -2),
            (1, 0, 1),
            (2, 0, 3),
            (2, 1, 1),
            (2, 1, -1),
            (3, 0, 1),
        ],
    ),
    "all_to_all_v_2d_inverse": (
        lambda ep, x, splits: ep.all_to_all_v_2d_inverse(
            x[:3], ep.all_to_all_v(x, splits, capacity=8)[1], capacity=4
        ),
        [[[1, 2], [2, 1]]],
        [(0, 1, 2)],
    ),
    "all_to_all_indexed": (
        lambda ep, x, *lists: ep.all_to_all_indexed(x, *lists, capacity=4),
        [[values] * 2 for values in ([0, 1, 2, 3], [2, 2], [3, 2, 1, 0], [2, 2])],
        [(0, 1, 4), (0, 1, -1), (1, 0, -1), (1, 1, 3), (2, 0, 4), (2, 0, 2), (3, 0, 1)],
    ),
    "all_to_all_indexed to one rank": (
        lambda ep, x, *lists: ep.all_to_all_indexed(x, *lists, capacity=4),
        [[[0, 1]] * 2, [[0, 0], [0, 2]], [[3, 2]] * 2, [[0, 0], [0, 2]]],
        [(0, 1, 4)],
    ),
    "all_to_all_v and back": (
        lambda ep, x, splits: ep.all_to_all_v_2d_inverse(
            jnp.vstack([x, x]), ep.all_to_all_v(x, splits, capacity=8)[1], capacity=6
        ),
        [[[1, 2], [2, 2]]],
        [(0, 1, 3)],
    ),
}


def raises_on(rig):
    """Across domains, indices are checked by XLA's operations, as on `xla`."""
    return rig.transport != "xla" and not rig.domain_size


@pytest.mark.parametrize("name", FAULTS)
def test_they_poison_every_rank_and_every_derivative(rig, name):
    call, good, faults = FAULTS[name]
    x, good = draw(np.random.default_rng(29), (2, 4, 8)), [np.int32(own) for own in good]

    def calls(ep, x, *lists):
        out, pull_back = jax.vjp(lambda x: call(ep, x, *lists), x)
        tangent = jax.jvp(lambda x: call(ep, x, *lists), (x,), (x,))[1]
        return out, tangent, *pull_back(jnp.ones_like(out))

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        program = jax.jit(by_rank(lambda *arrays: calls(ep, *arrays), mesh))
        before = world.call(ep, program, *world.put(mesh, [x, *good]))
        ep.reset()
        outcomes = []
        for which, where, value in faults:
            lists = [own.copy() for own in good]
            lists[which][1, where] = value
            results = program(*world.put(mesh, [x, *lists]))
            message = world.error_message(ep)
            is_named = f"{name.split()[0]} failed" in message and "negative split" in message
            outcomes.append((results, is_named))
            ep.reset()
        return before, outcomes, world.call(ep, program, *world.put(mesh, [x, *good]))

    before, outcomes, after = rig.run(job, 2)
    for (out, tangent, gradient), group_failed in outcomes:
        assert group_failed == raises_on(rig)
        assert np.isnan(out).all()
        assert np.isnan(tangent).all()
        # A group that raises does not ask, before it picks rows, whether other ranks found a fault.
        if not (group_failed and "indexed" in name):
            assert np.isnan(gradient[:, :3]).all()  # One of the calls leaves the last row out.
    assert all(np.isfinite(result).all() for result in before)
    jax.tree.map(assert_same, after, before)


OUT_OF_BOUNDS = {
    "bool": True,
    "int4": -8,
    "uint4": 15,
    "int8": -128,
    "uint8": 255,
    "int16": -32768,
    "int32": -(2**31),
    "uint32": 2**32 - 1,
    "int64": -(2**63),
}


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "all_to_all_indexed"])
def test_integers_get_what_jax_reads_out_of_bounds(rig, name):
    call, lists, ((which, where, value), *_) = FAULTS[name]
    lists = [np.int32(own) for own in lists]
    lists[which][1, where] = value
    # Such rows end between two of the kernels' wide stores.
    xs = {dtype: np.zeros((2, 4, 6), jnp.dtype(dtype)) for dtype in OUT_OF_BOUNDS}

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)

        def calls(xs, *lists):
            return {dtype: call(ep, x, *lists) for dtype, x in xs.items()}

        with jax.enable_x64(True):
            results = jax.jit(by_rank(calls, mesh))(*world.put(mesh, [xs, *lists]))
        world.error_message(ep)
        ep.reset()
        return results

    for dtype, rows in rig.run(job, 2).items():
        assert_same(rows, np.full(rows.shape, OUT_OF_BOUNDS[dtype], jnp.dtype(dtype)))


def test_the_way_back_stays_faulty_after_a_reset(rig):
    x, splits = np.ones((2, 4, 3), np.float32), np.int32([[2, 2], [2, 3]])

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        there = by_rank(lambda x, splits: ep.all_to_all_v(x, splits, capacity=4)[1], mesh)
        back = by_rank(lambda *operands: ep.all_to_all_v_2d_inverse(*operands, capacity=4), mesh)
        received = jax.jit(there)(*world.put(mesh, (x, splits)))
        ep.reset()
        out = jax.jit(back)(world.put(mesh, x), received)
        has_failed = "negative split" in world.error_message(ep)
        ep.reset()
        return out, received.dropped, has_failed

    out, dropped, has_failed = rig.run(job, 2)
    assert np.isnan(out).all()
    assert not dropped.any()
    assert has_failed == raises_on(rig)


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("layout", [moe.Ragged(), moe.PerExpert()], ids=repr)
def test_repeated_ids_that_overflow_a_layout_with_no_capacity(rig, layout, tokens):
    rng = np.random.default_rng(71)
    ids = np.zeros((2, tokens, 3), np.int32)
    ids[0, 0] = 1  # The other rank's tokens are the last in line for expert 0.
    x, weights = draw(rng, (2, tokens, 8)), draw(rng, ids.shape)

    def calls(ep, x, ids, weights):
        def round_trip(x, weights):
            return ep.combine(*ep.dispatch(x, ids, num_experts=2, layout=layout), weights)

        out, pull_back = jax.vjp(round_trip, x, weights)
        return out, *pull_back(x)

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        program = jax.jit(by_rank(lambda *arrays: calls(ep, *arrays), mesh))
        results = program(*world.put(mesh, (x, ids, weights)))
        message = world.error_message(ep)
        ep.reset()
        return results, "rank 0 has no room" in message and "pass a capacity" in message

    (out, d_x, d_weights), is_named = rig.run(job, 2)
    assert is_named == raises_on(rig)
    routing = oracle.Routing(ids, 2, type(layout)(2 * tokens))
    is_lost = ~routing.route()["kept"] | is_named
    is_whole = ~is_lost.any(2)
    assert is_named or (is_whole.any() and not is_whole.all())
    assert_same(np.isnan(d_weights), is_lost)
    for result in (out, d_x):
        assert np.isnan(result[~is_whole]).all()
        assert_close(result[is_whole], (x * weights.sum(2, keepdims=True))[is_whole])


@pytest.mark.rigs("cpu")
def test_sound_indices_make_no_nan_for_the_debugger_to_find(rig):
    x = draw(np.random.default_rng(72), (2, 4, 8))

    def calls(ep, x, lists):
        with jax.debug_nans(True):
            return [FAULTS[name][0](ep, x, *own) for name, own in lists.items()]

    lists = {name: [np.int32(own) for own in good] for name, (_, good, _) in FAULTS.items()}
    eager, jitted = (run(rig, calls, x, lists, jit=jit) for jit in (False, True))
    jax.tree.map(assert_same, eager, jitted)
