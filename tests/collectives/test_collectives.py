"""The row collectives and their gradients against the oracle, on every transport."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import oracle
from cases import (
    any_bits,
    assert_close,
    assert_same,
    assert_same_bits,
    by_rank,
    draw,
    draw_ragged,
    draw_splits,
    run,
)


def check_splits(rig, splits, tokens, capacity, width=24, dtype=jnp.bfloat16, x64=False, **padding):
    rng, ranks = np.random.default_rng(20), len(splits)
    x, y = (any_bits(rng, (ranks, rows, width), dtype) for rows in (tokens, capacity))
    ct_x, ct_y = (draw(rng, (ranks, rows, 3)) for rows in (tokens, capacity))

    def calls(ep, splits, x, y, ct_x, ct_y):
        def there(x):
            return ep.all_to_all_v_2d(x, splits, capacity=capacity, **padding)

        def back(y):
            return ep.all_to_all_v_2d_inverse(y, received, capacity=tokens)

        out, received = there(x)
        (dx,) = jax.vjp(there, ct_x, has_aux=True)[1](ct_y)
        return out, received, back(y), dx, *jax.vjp(back, ct_y)[1](ct_x)

    out, received, returned, dx, dy = run(rig, calls, splits, x, y, ct_x, ct_y, x64=x64)
    moves, fields = oracle.split_moves(splits, capacity, **padding)
    moves_back = [move[::-1] for move in moves]
    for name, expected in fields.items():
        assert_same(getattr(received, name), expected)
    assert_same_bits(out, oracle.moved(x, moves, capacity))
    assert_same_bits(returned, oracle.moved(y, moves_back, tokens))
    assert_same(dx, oracle.moved(ct_y, moves_back, tokens))
    assert_same(dy, oracle.moved(ct_x, moves, capacity))


SPLITS = {
    # name: ranks, local experts, tokens, capacity, style, options
    "padded": (8, 3, 50, 120, "random", {"align": 4, "pad_empty": True, "width": 1032}),
    "dropping": (2, 20, 300, 201, "random", {"align": 8, "width": 7, "dtype": np.int8}),
    "one huge run": (2, 2, 6000, 11000, "one run", {"width": 2, "dtype": np.float32}),
    "thousands of tiny runs": (8, 512, 3000, 3500, "random", {"width": 1, "dtype": np.int16}),
    "wide rows": (2, 1, 5, 9, "random", {"width": 30_001}),
    "no tokens": (2, 2, 0, 4, "random", {"pad_empty": True}),
    "no room": (2, 2, 8, 0, "random", {}),
}


@pytest.mark.parametrize("name", SPLITS)
def test_all_to_all_v_2d(rig, name):
    ranks, experts, tokens, capacity, style, options = SPLITS[name]
    splits = draw_splits(np.random.default_rng(21), ranks, experts, tokens, style)
    check_splits(rig, splits, tokens, capacity, **options)


@settings(max_examples=5)
@given(
    ranks=st.sampled_from([2, 1, 3]),
    experts=st.integers(1, 40),
    tokens=st.integers(1, 400),
    capacity=st.integers(1, 600),
    align=st.sampled_from([1, 3, 16]),
    pad_empty=st.booleans(),
    width=st.integers(1, 400),
)
def test_any_splits(rig, ranks, experts, tokens, capacity, width, **padding):
    splits = draw_splits(np.random.default_rng(22), ranks, experts, tokens).astype(np.int64)
    check_splits(rig, splits, tokens, capacity, width, x64=True, **padding)


def test_all_to_all_v_and_an_inverse_of_other_sizes(rig):
    rng = np.random.default_rng(23)
    splits = draw_splits(rng, 3, 1, 16)
    x = {"values": draw(rng, (3, 16, 2, 3)), "flags": draw(rng, (3, 16), np.bool_)}

    def calls(ep, x, splits):
        out, received = ep.all_to_all_v(x, splits[:, 0], capacity=60)
        longer = jnp.pad(out["flags"], (0, 3), constant_values=True)
        back = ep.all_to_all_v_2d_inverse
        return (
            out,
            received,
            back(out["values"][:45], received, capacity=10),
            back(longer, received, capacity=20),
        )

    out, received, values, flags = run(rig, calls, x, splits)
    moves, fields = oracle.split_moves(splits, 60)
    jax.tree.map(lambda actual, sent: assert_same(actual, oracle.moved(sent, moves, 60)), out, x)
    assert_same(received.splits, fields["splits"][:, 0])
    assert_same(received.offsets, fields["offsets"][:, 0])
    assert_same(values, x["values"][:, :10])
    assert_same(flags, np.pad(x["flags"][:, :14], ((0, 0), (0, 6))))


@pytest.mark.parametrize(
    ("ranks", "slices", "overlap"),
    [
        (1, 1, False),
        (8, 1, False),
        (3, 1, True),
        (2, 5, True),
        (2, 40, False),
        (2, 20, True),
        (2, 40, True),
        (2, 2, None),
        (2, 17, None),
    ],
)
def test_ragged_all_to_all(rig, ranks, slices, overlap):
    rng = np.random.default_rng(24)
    tokens, rows = 3 if overlap and slices >= 20 else 170, 190  # About 32 and 50 layers.
    if overlap is None:  # One array is empty.
        tokens, rows = (0, 4) if slices == 2 else (4, 0)
    lists = draw_ragged(rng, ranks, slices, tokens, rows, overlap)
    x, base, ct = (draw(rng, (ranks, height, 2, 66)) for height in (tokens, rows, rows))

    tags = [draw(rng, (ranks, height), np.int16) for height in (tokens, rows)]

    def calls(ep, x, base, ct, tags, lists):
        def exchange(x, base):
            return ep.ragged_all_to_all(x, base, *lists)

        out, pull_back = jax.vjp(exchange, x, base)
        return out, *pull_back(ct), exchange(*tags)

    out, dx, d_base, moved_tags = run(rig, calls, x, base, ct, tags, lists)
    moves = oracle.ragged_moves(*lists[:3])
    assert_same(out, oracle.moved(x, moves, base))
    assert_same(moved_tags, oracle.moved(tags[0], moves, tags[1]))
    assert_close(dx, oracle.moved_back(ct, moves, tokens))
    assert_same(d_base, oracle.moved(np.zeros_like(x), moves, ct))


def whole_calls(ep, x):
    ring = [(rank, rank + 1) for rank in range(ep.size - 1)]
    return ep.all_to_all(x), ep.put(x, ring), ep.broadcast(x, ep.size - 1)


def whole_results(x):
    ranks = len(x)
    swapped = x.reshape(ranks, ranks, x[0].size // ranks).swapaxes(0, 1).reshape(x.shape)
    return swapped, np.concatenate([np.zeros_like(x[:1]), x[:-1]]), np.stack([x[-1]] * ranks)


@pytest.mark.parametrize("ranks", [1, 8])
def test_whole_arrays(rig, ranks):
    rng = np.random.default_rng(25)
    shapes = [
        ((8, 6144), jnp.bfloat16),
        ((8, 4099), np.int8),
        ((16,), np.float32),
        ((0, 3), np.int32),
    ]
    x = [any_bits(rng, (ranks, *shape), dtype) for shape, dtype in shapes]
    x += [draw(rng, (ranks, 8, 3), dtype) for dtype in (np.bool_, np.complex64)]
    x.append(draw(rng, (ranks, 8, 3), jnp.int4))
    results = run(rig, whole_calls, x)
    for sent, *arrived in zip(x, *results, strict=True):
        for actual, expected in zip(arrived, whole_results(sent), strict=True):
            (assert_same if sent.dtype == jnp.int4 else assert_same_bits)(actual, expected)


def every_collective(ep, x, splits, lists):
    """A linear function of `x`, of 12 rows."""
    rows, received = ep.all_to_all_v_2d(x, splits, capacity=8, align=2)
    back = ep.all_to_all_v_2d_inverse(2 * rows, received, capacity=12)
    return sum(whole_calls(ep, ep.ragged_all_to_all(x, back, *lists)))


def every_collective_as_a_matrix(splits, lists):
    """`[rank, row, source rank, source row]`."""
    x = np.eye(len(splits) * 12).reshape(len(splits), 12, -1)
    moves, _ = oracle.split_moves(splits, 8, align=2)
    back = oracle.moved(2 * oracle.moved(x, moves, 8), [move[::-1] for move in moves], 12)
    out = sum(whole_results(oracle.moved(x, oracle.ragged_moves(*lists[:3]), back)))
    return out.reshape(len(splits), 12, len(splits), 12).astype(np.float32)


def gradient(f):
    return jax.grad(lambda x: jnp.sin(f(x) / 4).sum())


TRANSFORMS = {
    "second derivatives": lambda f, x: (gradient(gradient(f))(x), jax.jvp(gradient(f), [x], [x])),
    "scan of checkpoint": lambda f, x: gradient(
        lambda x: lax.scan(lambda x, _: (jax.checkpoint(f)(x) / 4, None), x, length=2)[0]
    )(x),
    "vmap": lambda f, x: jax.vmap(gradient(f))(jnp.stack([x, -x / 2])),
}
SETTINGS = {
    # name: transform, mesh shape, axis names, the group's axes, options of shard_map
    **{name: (name, (2,), ("ep",), ("ep",), {}) for name in TRANSFORMS},
    "no check_vma": ("second derivatives", (2,), ("ep",), ("ep",), {"check_vma": False}),
    "axes out of order": ("vmap", (2, 2), ("a", "b"), ("b", "a"), {}),
    "partly manual": ("vmap", (2, 2), ("model", "ep"), ("ep",), {"axis_names": {"ep"}}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_transforms(rig, name):
    transform, shape, names, axes, options = SETTINGS[name]
    rng, ranks = np.random.default_rng(26), 2 ** len(axes)
    indices = draw_splits(rng, ranks, 2, 12), draw_ragged(rng, ranks, 1, 12, 12, overlap=True)
    x = draw(rng, (ranks, 12, 5))
    # With check_vma, the transpose of using a broadcast is a psum, which needs NCCL.
    options = {"check_vma": rig.kind != "threads"} | options

    def job(world):
        mesh = world.mesh(shape, names)
        ep = world.group(mesh, axes)
        mapped = by_rank(lambda *a: every_collective(ep, *a), mesh, axes, **options)
        program = jax.jit(lambda x, rest: TRANSFORMS[transform](lambda x: mapped(x, *rest), x))
        return world.call(ep, program, *world.put(mesh, (x, indices), P(axes)))

    matrix = every_collective_as_a_matrix(*indices)
    expected = TRANSFORMS[transform](lambda x: jnp.tensordot(matrix, x), x)
    actual = rig.run(job, np.prod(shape))
    jax.tree.map(lambda a, b: assert_close(a, np.asarray(b), 1e-4), actual, expected)


def test_a_broadcast_is_invariant(rig):
    x, ct = (draw(np.random.default_rng(27), shape) for shape in [(3, 700), (1, 700)])

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        mapped = jax.shard_map(
            lambda x: ep.broadcast(x, 1), mesh=mesh, in_specs=P("ep"), out_specs=P()
        )
        program = jax.jit(lambda x, ct: (mapped(x), *jax.linear_transpose(mapped, x)(ct)))
        return world.call(ep, program, world.put(mesh, x), world.put(mesh, ct, P()))

    out, dx = rig.run(job, 3)
    assert_same(out, x[1:2])
    assert_same(dx, np.pad(ct, ((1, 1), (0, 0))))


def test_eager_calls_and_their_transposes(rig):
    rng = np.random.default_rng(28)
    splits, x = draw_splits(rng, 2, 1, 12), draw(rng, (2, 12, 5))

    def calls(ep, x, splits):
        def exchanges(x):
            rows, _ = ep.all_to_all_v(x, splits[:, 0], capacity=12)
            return ep.dispatch(rows, jnp.zeros((12, 1), int), num_experts=1)[0][:12]

        return ep.broadcast(x), *jax.linear_transpose(exchanges, x)(x)

    out, dx = run(rig, calls, x, splits, jit=False)
    assert_same(out, x[[0, 0]])
    on_first_rank = np.stack([x[0], np.zeros_like(x[0])])
    assert_close(dx, oracle.moved_back(on_first_rank, oracle.split_moves(splits, 12)[0], 12))
