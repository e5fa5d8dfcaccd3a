"""`grouped_matmul` against NumPy.

Operands are small integers, whose float32 sums are exact in any order. So results must equal the
oracle's after one rounding, and a sum in a narrower dtype would show.
"""

import contextlib
import dataclasses
import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._matmul import selection
from jax_moe_comm._matmul.groups import group_bounds
from jax_moe_comm._matmul.primitive import compute
from jax_moe_comm._matmul.product import Product
from jax_moe_comm._matmul.ragged_dot import RaggedDot
from jax_moe_comm._matmul.tile_loop import TileLoop

INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    depth: int
    columns: int
    members: tuple
    dtype: str = "bfloat16"
    projections: int = 1
    shared_sms: int = 0

    def draw_sizes(self, rng):
        groups = sum(self.members)
        yield np.zeros(groups, int)
        if not groups:
            return
        yield np.full(groups, self.rows // groups)
        yield np.eye(groups, dtype=int)[-1] * self.rows
        for used in (self.rows, self.rows, self.rows * 2 // 3, min(self.rows, 11), 2 * self.rows):
            yield rng.multinomial(used, rng.dirichlet(np.full(groups, 0.4)))
        yield rng.choice([-1, INT32.min, 0, 1, 9, self.rows // 3], groups)
        yield np.r_[3, np.full(groups - 1, INT32.max)]


def spans(sizes, rows):
    end = 0
    for size in map(int, sizes):
        start, end = end, min(rows, end + max(size, 0))
        yield slice(start, end)


def oracle(rows, weights, cotangents, sizes):
    """The results and both gradients, for weights `[projections, G, K, N]`."""
    results, d_rows, d_weights = map(np.zeros_like, (cotangents, rows, weights))
    for group, span in enumerate(spans(sizes, len(rows))):
        if span.start < span.stop:
            results[:, span] = rows[span] @ weights[:, group]
            d_rows[span] = (cotangents[:, span] @ weights[:, group].swapaxes(1, 2)).sum(0)
            d_weights[:, group] = rows[span].T @ cotangents[:, span]
    return results, d_rows, d_weights


def check(case):
    """Runs a case on the default device with many sizes, and NaNs wherever they must not matter."""
    rng, groups = np.random.default_rng(0), sum(case.members)

    @jax.jit
    def run(rows, weights, cotangents, sizes):
        def project(rows, weights):
            members = [tuple(jnp.split(w, np.cumsum(case.members)[:-1])) for w in weights]
            if case.projections == 1:
                return moe.grouped_matmul(rows, members[0], sizes, shared_sms=case.shared_sms)[None]
            arrays = {"inputs": [rows], "weights": [w for w in jax.tree.leaves(members) if len(w)]}
            shape = case.rows, case.depth, case.columns, tuple(filter(None, case.members))
            product = Product("outputs", *shape, None, case.shared_sms, case.projections)
            return jnp.stack(compute(product, sizes, arrays))

        results, pull_back = jax.vjp(project, rows, list(weights))
        d_rows, d_weights = pull_back(cotangents)
        return results, d_rows, jnp.stack(d_weights)

    for sizes in case.draw_sizes(rng):
        rows, weights, cotangents = operands = [
            rng.integers(-3, 5, shape).astype(np.float32)
            for shape in (
                (case.rows, case.depth),
                (case.projections, groups, case.depth, case.columns),
                (case.projections, case.rows, case.columns),
            )
        ]
        counts = np.array([span.stop - span.start for span in spans(sizes, case.rows)], int)
        used, is_empty = counts.sum(), counts == 0
        rows[used:] = cotangents[:, used:] = weights[:, is_empty] = np.nan
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            got = run(*(x.astype(case.dtype) for x in operands), sizes.astype(np.int32))
        assert [x.dtype for x in got] == [case.dtype] * 3
        got = [np.array(x, np.float32) for x in got]
        expected = oracle(*operands, sizes)
        for name, a, b in zip(("results", "d_rows", "d_weights"), got, expected, strict=True):
            rounded = b.astype(case.dtype).astype(np.float32)
            np.testing.assert_array_equal(a, rounded, f"{name} of {case} with sizes {sizes}")


@contextlib.contextmanager
def patched(module, name, value):
    """Lowered programs are cached, and must not outlive what they were lowered with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, value)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(params=[TileLoop, RaggedDot], ids=["cpu", "tpu"])
def implementation(request):
    """The implementation for TPUs runs on a CPU too."""
    with patched(selection, "TileLoop", request.param):
        yield


cases = st.builds(
    Case,
    rows=st.sampled_from([300, 0, 1, 7, 129, 1100]),
    depth=st.sampled_from([70, 1, 5]),
    columns=st.sampled_from([3, 1, 64]),
    members=st.sampled_from([(3, 2), (1,), (7,), (2, 0, 4), (0, 3), (2, 0)]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    projections=st.integers(1, 2),
)


@hypothesis.settings(max_examples=5)
@hypothesis.given(case=cases)
def test_results_and_gradients_match_numpy(implementation, case):
    check(case)


def test_groups_of_many_tiles_match_numpy(implementation):
    check(Case(1100, 70, 3, (1, 0, 2), projections=2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_or_infinity_stays_in_its_group(dtype):
    check_nans_and_infinities(dtype)


def check_nans_and_infinities(dtype):
    # Groups start inside other groups' tiles, and the last tile reaches back over two of them.
    rng, sizes = np.random.default_rng(0), np.int32([5, 140, 0, 2, 30])
    shapes = (180, 4), (1, 5, 4, 3), (1, 180, 3)

    @jax.jit
    def run(rows, weights, cotangents):
        def matmul(rows, weights):
            return moe.grouped_matmul(rows, (weights[0, :2], weights[0, 2:]), sizes)[None]

        results, pull_back = jax.vjp(matmul, rows, weights)
        return results, *pull_back(cotangents)

    places = [*enumerate(spans(sizes, 180)), (2, slice(177, 180))]
    for (group, span), operand, value in itertools.product(places, range(3), (np.nan, np.inf)):
        operands = [rng.integers(1, 5, shape).astype(np.float32) for shape in shapes]
        operands[operand][(span, (0, group), (0, span))[operand]] = value
        got = run(*(x.astype(dtype) for x in operands))
        with np.errstate(invalid="ignore"):
            expected = oracle(*operands, sizes)
        for a, b in zip(got, expected, strict=True):
            np.testing.assert_array_equal(np.float32(a), np.float32(b.astype(dtype)))


@pytest.mark.parametrize(
    "case",
    [Case(0, 2, 3, (2,)), Case(4, 0, 3, (2,)), Case(4, 2, 0, (2,)), Case(4, 2, 3, (0, 0))],
    ids=["rows", "depth", "columns", "groups"],
)
def test_a_dimension_may_be_empty(case):
    check(case)


def test_eight_bit_floats():
    check(Case(9, 4, 3, (3,), "float8_e4m3fn"))


def test_64_bit_operands_keep_their_precision(implementation):
    rows, weights = np.full((3, 2), 1 + 2.0**-40), np.ones((3, 2, 1))
    with jax.enable_x64(True):
        result = moe.grouped_matmul(rows, weights, np.array([1, -(2**40), 2**32]))
        np.testing.assert_array_equal(result, np.full((3, 1), 2 + 2.0**-39))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_sizes_have_any_integer_dtype_and_floats_are_promoted(dtype):
    rows, weights = jnp.ones((250, 1), jnp.bfloat16), jnp.array([2.0, 3.0, 4.0]).reshape(3, 1, 1)
    sizes = np.array([100, 100, np.iinfo(dtype).max], dtype)
    with jax.numpy_dtype_promotion("standard"):
        result = moe.grouped_matmul(rows, weights, sizes)
    assert result.dtype == jnp.float32
    np.testing.assert_array_equal(result[:, 0], np.repeat([2, 3, 4], [100, 100, 50]))


def test_sizes_that_overflow_int32_are_cut_off():
    _, ends = jax.jit(group_bounds, static_argnums=1)(np.int32([5, *[2**30] * 4]), 2**30)
    np.testing.assert_array_equal(ends, [5, *[2**30] * 4])


def dense(rows, weights, sizes):
    """The same function from operations that JAX differentiates and batches by itself."""
    group = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)[None]).sum(1)
    matrices = jnp.concatenate([*weights, jnp.zeros_like(weights[0][:1])])
    return jnp.einsum("mk,mkn->mn", rows, matrices[group], precision="highest")


def loss(matmul):
    return lambda rows, weights, sizes: (matmul(rows, weights, sizes) ** 2).sum()


def gradients(matmul):
    return jax.grad(loss(matmul), (0, 1))


def second_order(matmul, rows, weights, sizes):
    def norm(rows, weights):
        return sum((x**2).sum() for x in jax.tree.leaves(gradients(matmul)(rows, weights, sizes)))

    return jax.grad(norm, (0, 1))(rows, weights)


def forward_over_reverse(matmul, rows, weights, sizes):
    function = functools.partial(gradients(matmul), sizes=sizes)
    return jax.jvp(function, (rows, weights), (rows[::-1], weights[::-1]))


def one_member(matmul, rows, weights, sizes):
    return jax.grad(lambda last: loss(matmul)(rows, (weights[0], last), sizes))(weights[1])


def batched(matmul, rows, weights, sizes):
    by_rows = jax.vmap(gradients(matmul), (1, None, None))
    by_sizes = jax.vmap(by_rows, (None, None, 0))
    return by_sizes(jnp.stack([rows, rows[::-1]], 1), weights, jnp.stack([sizes, sizes[::-1]]))


def two_layers(matmul, rows, weights, sizes):
    layer = jax.checkpoint(lambda x, sizes: (matmul(x, weights, sizes), None))
    return jax.lax.scan(layer, rows, jnp.stack([sizes, sizes[::-1]]))[0]


def scanned(matmul, *operands):
    return gradients(functools.partial(two_layers, matmul))(*operands)


def sharded(matmul, rows, weights, sizes, check_vma=True):
    """Rows vary over one axis of the mesh, weights over none, and the other axis stays open."""
    devices = np.array(jax.devices()[:4] if jax.default_backend() == "cpu" else jax.devices()[:1])
    mesh = Mesh(devices.reshape(min(len(devices), 2), -1), ("ep", "model"))
    specs = {"in_specs": (P("ep"), P(), P()), "out_specs": P("ep")}
    layer = jax.shard_map(matmul, mesh=mesh, axis_names={"ep"}, check_vma=check_vma, **specs)
    return gradients(layer)(jnp.concatenate([rows, rows[::-1]]), weights, sizes)


def unchecked(*arguments):
    return sharded(*arguments, check_vma=False)


def small_operands(width=3, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = (10, width), (2, width, width), (2, width, width)
    rows, *weights = (jnp.asarray(rng.integers(-1, 2, shape), dtype) for shape in shapes)
    return rows, tuple(weights), jnp.array([3, 0, 1, 4])


def check_transform(transform, *operands, tolerance=0):
    got, expected = (
        jax.tree.leaves(jax.jit(functools.partial(transform, matmul))(*operands))
        for matmul in (moe.grouped_matmul, dense)
    )
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert b.any()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    "transform",
    [second_order, forward_over_reverse, one_member, batched, scanned, sharded, unchecked],
)
def test_transforms_match_a_dense_matmul(transform):
    check_transform(transform, *small_operands())


def test_it_runs_without_jit_and_on_explicitly_sharded_arrays():
    rows, weights, sizes = small_operands()
    expected = jax.jit(dense)(rows, weights, sizes)
    with jax.disable_jit():
        np.testing.assert_array_equal(moe.grouped_matmul(rows, weights, sizes), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("ep",), (AxisType.Explicit,))):
        rows, weights = jax.device_put((rows, weights), P("ep"))
        np.testing.assert_array_equal(moe.grouped_matmul(rows, weights, sizes), expected)
        d_rows, _ = jax.jit(gradients(moe.grouped_matmul))(rows, weights, sizes)
        assert d_rows.sharding.spec[0] == "ep"


ROWS, WEIGHTS, SIZES = np.ones((4, 2), "f4"), np.ones((3, 2, 5), "f4"), np.ones(3, "i4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": ROWS[0]}, ValueError, r"rows must have shape \[M, K\].*\(2,\)"),
        ({"rows": ROWS.astype("i4")}, TypeError, "rows must have a float dtype, but has int32"),
        ({"rows": ROWS.astype("float8_e5m2")}, TypeError, "rows has float8_e5m2 and weights fl"),
        ({"weights": None}, TypeError, "weights must be an array, but got NoneType"),
        ({"weights": ()}, ValueError, "weights must hold at least one array"),
        ({"weights": WEIGHTS[0]}, ValueError, r"weights must have shape \[G, 2, N\].*\(2, 5\)"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, r"\[G, 2, N\].*\(3, 1, 5\)"),
        ({"weights": (WEIGHTS, WEIGHTS[..., :4])}, ValueError, r"weights\[1\].*\[G, 2, 5\]"),
        ({"weights": (WEIGHTS, WEIGHTS)}, ValueError, r"group_sizes must have shape \(6,\)"),
        ({"group_sizes": ROWS[0]}, TypeError, "group_sizes must have an integer dtype"),
        ({"shared_sms": -1}, ValueError, "shared_sms must be at least 0, but got -1"),
        ({"shared_sms": None}, TypeError, "shared_sms must be a Python integer"),
    ],
)
def test_wrong_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        moe.grouped_matmul(**{"rows": ROWS, "weights": WEIGHTS, "group_sizes": SIZES} | changes)
