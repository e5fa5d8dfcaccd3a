"""Random inputs, and a short way to run a function of one rank's arrays on a rig."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P


def any_bits(rng, shape, dtype):
    """With NaNs of every kind and negative zeros, which arithmetic would change."""
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def draw_ids(rng, ranks, tokens, top_k, experts, style="distinct"):
    shape = (ranks, tokens, top_k)
    if style == "distinct":
        ids = np.argsort(rng.random((ranks, tokens, experts)), axis=-1)[..., :top_k]
    elif style == "messy":  # Empty, invalid and repeated ids.
        ids = rng.integers(-2, experts + 2, shape)
    elif style == "skewed":
        ids = (experts * rng.random(shape) ** 4).astype(int)
    else:
        ids = np.full(shape, {"one expert": experts - 1, "none": -1}[style])
    return ids.astype(np.int32)


def draw(rng, shape, dtype=np.float32):
    if jnp.issubdtype(dtype, jnp.floating):
        return rng.standard_normal(shape).astype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, shape).astype(dtype)


def by_rank(function, mesh, axes="ep", **options):
    """Maps `function` of one rank's arrays over arrays with a leading dimension of ranks."""

    def body(*arguments):
        results = function(*jax.tree.map(lambda array: array[0], arguments))
        return jax.tree.map(lambda array: array[None], results)

    return jax.shard_map(body, mesh=mesh, in_specs=P(axes), out_specs=P(axes), **options)


def run(rig, function, *arguments, jit=True, x64=False, group_options=(), **options):
    """Runs `function(ep, *arguments)` on as many ranks as the arguments have rows."""

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, **dict(group_options))
        program = by_rank(lambda *arrays: function(ep, *arrays), mesh, **options)
        if jit:
            program = jax.jit(program)
        with jax.enable_x64(x64):
            return world.call(ep, program, *world.put(mesh, arguments))

    return rig.run(job, len(jax.tree.leaves(arguments)[0]))


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind not in "biufc":  # NumPy cannot compare all of ml_dtypes.
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    assert np.isfinite(expected).all()
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def assert_sums(rig, actual, expected):
    if rig.sums_exactly:
        return assert_same(actual, expected)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, 2 * float(jnp.finfo(actual.dtype).eps))


def assert_route(route, routing):
    for name, expected in routing.route().items():
        assert_same(getattr(route, name), expected)


def draw_indexed(rng, ranks, tokens, capacity, entries):
    """The four index arguments of `all_to_all_indexed`, with junk past the counts."""
    counts = rng.integers(0, min(capacity, entries) // ranks + 1, (ranks, ranks))
    send = rng.integers(0, max(tokens, 1), (ranks, entries))
    receive = np.stack([np.resize(rng.permutation(capacity), entries) for _ in range(ranks)])
    send[np.arange(entries) >= counts.sum(1)[:, None]] = 10**6
    receive[np.arange(entries) >= counts.sum(0)[:, None]] = -7
    return [array.astype(np.int32) for array in (send, counts, receive, counts.T)]


def draw_splits(rng, ranks, experts, tokens, style="random"):
    """`[source, rank, expert]`. The last few tokens stay behind."""
    shares = rng.random((ranks, ranks * experts)) ** 4
    if style == "one run":
        shares = (shares == shares.max(1, keepdims=True)) * 1.0
    splits = [rng.multinomial(tokens * 7 // 8, own / own.sum()) for own in shares]
    return np.int32(splits).reshape(ranks, ranks, experts)


def draw_ragged(rng, ranks, slices, tokens, rows, overlap=False):
    """The four index arguments of `ragged_all_to_all`: slices out of order, with gaps between."""

    def scatter(sizes, room):
        order = rng.permutation(len(sizes))
        gaps = np.sort(rng.integers(0, room - sizes.sum() + 1, len(sizes)))
        return (np.cumsum(sizes[order]) - sizes[order] + gaps)[np.argsort(order)]

    def swapped(values):
        return values.reshape(ranks, ranks, slices).swapaxes(0, 1).reshape(ranks, -1)

    count = ranks * slices
    sizes = rng.integers(
        0, min(tokens if overlap else tokens // count, rows // count) + 1, (ranks, count)
    )
    if overlap:
        starts = rng.integers(0, tokens - sizes + 1)
    else:
        starts = np.stack([scatter(own, tokens) for own in sizes])
    targets = swapped(np.stack([scatter(own, rows) for own in swapped(sizes)]))
    starts[sizes == 0] = -5  # Nothing reads the offset of an empty slice.
    return [array.astype(np.int32) for array in (starts, sizes, targets, swapped(sizes))]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
