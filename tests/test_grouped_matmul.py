"""`grouped_matmul` against NumPy.

Operands are small integers, whose float32 sums are exact in any order. So results must equal the
oracle's after one rounding, and a sum in a narrower dtype would show.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import types

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._grouped_matmul import describe, primitive, projections, selection
from jax_moe_comm._grouped_matmul.groups import group_bounds
from jax_moe_comm._grouped_matmul.ragged_dot import RaggedDot
from jax_moe_comm._grouped_matmul.tile_loop import TileLoop, UsedTileLoop

import rigs

INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    depth: int
    columns: int
    members: tuple
    dtype: str = "bfloat16"
    projections: int = 1
    zeroes: bool = True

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
            if case.projections == 1 and case.zeroes:
                return moe.grouped_matmul(rows, members[0], sizes)[None]
            options = {"zero_unused_rows": case.zeroes, "zero_empty_spares": case.zeroes}
            return jnp.stack(projections(rows, members, sizes, **options))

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
        results, d_rows, d_weights = got = [np.array(x, np.float32) for x in got]
        if not case.zeroes:
            is_spare = np.arange(groups) >= groups - case.members[-1]
            results[:, used:] = d_rows[used:] = d_weights[:, is_empty & is_spare] = 0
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


@pytest.fixture(params=[UsedTileLoop, TileLoop, RaggedDot], ids=["cpu", "gpu loop", "tpu"])
def implementation(request):
    """The implementations for other devices run on a CPU too."""
    with patched(selection, "UsedTileLoop", request.param):
        yield


cases = st.builds(
    Case,
    rows=st.sampled_from([300, 0, 1, 7, 129, 1100]),
    depth=st.sampled_from([70, 1, 5]),
    columns=st.sampled_from([3, 1, 64]),
    members=st.sampled_from([(3, 2), (1,), (7,), (2, 0, 4), (0, 3), (2, 0)]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    projections=st.integers(1, 2),
    zeroes=st.booleans(),
)


@hypothesis.settings(max_examples=5)
@hypothesis.given(case=cases)
def test_results_and_gradients_match_numpy(implementation, case):
    check(case)


def test_groups_of_many_tiles_match_numpy(implementation):
    check(Case(1100, 70, 3, (1, 0, 2), projections=2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_or_infinity_stays_in_its_group(dtype):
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("result", ["product", "d_rows", "d_weights"])
def test_a_cpu_copies_no_operand(dtype, result):
    """Its temporaries are a few tiles and matrices, and for some dtypes the result's bits."""
    rows, groups, width = 2**16, 512, 128

    def run(x, weights, cotangents, sizes):
        y, pull_back = jax.vjp(lambda x, weights: moe.grouped_matmul(x, weights, sizes), x, weights)
        return dict(zip(("d_rows", "d_weights"), pull_back(cotangents), strict=True), product=y)

    x = jax.ShapeDtypeStruct((rows, width), dtype)
    weights = (jax.ShapeDtypeStruct((groups // 2, width, width), dtype),) * 2
    program = jax.jit(lambda *operands: run(*operands)[result])
    compiled = program.lower(x, weights, x, jax.ShapeDtypeStruct((groups,), "int32")).compile()
    memory = compiled.memory_analysis()
    bits = 0 if dtype in ("float32", "float16") else memory.output_size_in_bytes
    assert memory.temp_size_in_bytes <= bits + 2**20


@pytest.mark.parametrize(("sizes", "steps"), [([0, 0, 0], 0), ([1, 0, 2], 2), ([0, 300, 128], 4)])
def test_a_cpu_multiplies_only_the_tiles_that_have_rows(sizes, steps):
    heights, dot = [], jax.lax.dot

    def counted_dot(lhs, rhs, **options):
        jax.debug.callback(lambda: heights.append(max(lhs.shape)))
        return dot(lhs, rhs, **options)

    operands = np.ones((4096, 2), "f4"), np.ones((3, 2, 2), "f4"), np.int32(sizes)
    with patched(jax.lax, "dot", counted_dot):
        jax.block_until_ready(jax.jit(gradients(moe.grouped_matmul))(*operands))
        jax.effects_barrier()
    assert heights == [128] * (3 * steps)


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


def gpu_like(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, core_count=132)


def lower(capability, members, dtype="bfloat16", platform="cuda", depth=64, **options):
    mesh = AbstractMesh((2,), ("ep",), axis_types=(AxisType.Auto,))
    matmul = jax.shard_map(
        functools.partial(moe.grouped_matmul, **options),
        mesh=mesh,
        in_specs=(P("ep"), P(), P()),
        out_specs=P("ep"),
    )
    like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
    weights = tuple(like((groups, depth, 256), dtype) for groups in members)
    traced = jax.jit(gradients(matmul)).trace(
        like((512, depth), dtype), weights, like((sum(members),), "int32")
    )
    with patched(primitive, "lowering_device", lambda _: gpu_like(capability)):
        return traced.lower(lowering_platforms=(platform,)).as_text()


def test_hopper_gets_three_kernels_and_no_copy_of_the_weights():
    text = lower("9.0", (2, 3))
    assert text.count("@mosaic_gpu") == 3
    makers = re.findall(r"= \"?stablehlo\.(\w+).*x64x256xbf16>\)?$", text, re.MULTILINE)
    assert set(makers) == {"custom_call"}
    assert "Hopper" in describe(gpu_like("9.0"))


def test_the_product_and_both_gradients_share_up_to_half_of_the_sms():
    from jax_moe_comm._grouped_matmul import hopper

    shared = []

    def record(*arguments):
        shared.append((grid := hopper.pipeline.Grid(*arguments)).shared)
        return grid

    with patched(hopper, "Grid", record):
        lower("9.0", (2,), shared_sms=100)
    assert shared == [66] * 3


def test_blackwell_gets_the_kernel_of_jax(monkeypatch):
    # That kernel asks the local devices, and Mosaic GPU the default one, which are CPUs here.
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu_like("10.0")])
    monkeypatch.setattr(
        "jax.experimental.mosaic.gpu.core._infer_arch", lambda: (10, 0), raising=False
    )
    monkeypatch.setattr(
        "jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (10, 0), raising=False
    )
    text = lower("10.0", (2, 3), depth=256)
    assert (text.count("@mosaic_gpu"), text.count("stablehlo.while")) == (4, 1)
    assert "Blackwell" in describe(gpu_like("10.0"))


@pytest.mark.parametrize(
    ("capability", "dtype", "platform"),
    [("9.0", "float32", "cuda"), ("8.0", "bfloat16", "cuda"), ("gfx942", "bfloat16", "rocm")],
)
def test_other_gpus_and_dtypes_get_loops(capability, dtype, platform):
    text = lower(capability, (2, 3), dtype, platform)
    assert (text.count("@mosaic_gpu"), text.count("stablehlo.while")) == (0, 3)
    assert describe(gpu_like(capability)).endswith("a loop of dense matmuls")


def test_tpus_get_ragged_dot():
    assert "ragged_dot" in lower("", (2, 3), platform="tpu")
    assert describe(types.SimpleNamespace(platform="tpu")) == "lax.ragged_dot"


def test_cpus_get_loops():
    assert lower("", (2, 3), platform="cpu").count("stablehlo.while") == 3
    assert describe(jax.devices()[0]) == "a loop of dense matmuls"


@pytest.fixture(scope="module")
def gpu_process():
    with contextlib.closing(rigs.Rig("gpus", "xla")) as rig:
        yield lambda function, *arguments: rig.run(lambda _: function(*arguments), 1)


# On Hopper, these reach every tiling and the loop of dense matmuls.
GPU_CASES = [
    Case(4500, 320, 832, (3, 2)),
    Case(4352, 512, 512, (2, 4), projections=2, zeroes=False),
    Case(203, 192, 384, (40,), "float16"),
    Case(1, 64, 64, (1, 1)),
    Case(700, 70, 33, (2, 3), "float32"),
]


@pytest.mark.parametrize("case", GPU_CASES, ids=repr)
def test_gpu_matches_numpy(gpu, gpu_process, case):
    gpu_process(check, case)


@pytest.mark.parametrize(
    ("shared", "nanoseconds"), [(0, 250_000), (5, 0), (5, 250_000), (6, 10**6)]
)
def test_a_grid_gives_each_place_in_each_wave_to_one_block(shared, nanoseconds):
    from jax_moe_comm._grouped_matmul.hopper.pipeline import Grid

    grid, waves = Grid(12, shared, nanoseconds), 23
    owners = np.zeros((waves, 12), int)
    for block in range(grid.blocks):
        place, first_wave, stride = map(int, grid.share_of(jnp.int32(block)))
        owners[first_wave::stride, place] += 1
        # Only the blocks of the shared SMs, which start last, leave before the kernel ends.
        assert stride == (1 if block < 12 - shared else grid.turns)
    assert (owners == 1).all()


def check_with_short_blocks(case):
    """On Hopper there are then 12 SMs, and three blocks take turns on each of the last 5."""
    from jax_moe_comm._grouped_matmul import hopper

    with patched(hopper, "Grid", lambda *_: hopper.pipeline.Grid(12, 5, 250_000)):
        assert hopper.Grid().turns == 3
        check(case)


def test_gpu_gives_every_tile_to_one_block_when_it_shares_sms(gpu, gpu_process):
    gpu_process(check_with_short_blocks, GPU_CASES[0])


def check_bits_and_isolation():
    """Random floats give the same bits each time, and a group's NaNs stay in that group."""
    rng = np.random.default_rng(0)
    sizes = np.int32([1003, 61, 2, 2500, 530])
    shapes = (4096, 1024), (5, 1024, 1024)
    rows, weights = (rng.normal(size=shape).astype("bfloat16") for shape in shapes)

    def run():
        return [np.asarray(x).view(np.uint16) for x in program(rows, weights, sizes)]

    program = jax.jit(gradients(moe.grouped_matmul))
    d_rows, d_weights = first = run()
    for _ in range(5):
        np.testing.assert_equal(run(), first)
    rows[1003:1064] = weights[1] = np.nan
    new_d_rows, new_d_weights = run()
    assert set(np.flatnonzero((new_d_rows != d_rows).any(1))) == set(range(1003, 1064))
    assert list(np.flatnonzero((new_d_weights != d_weights).any((1, 2)))) == [1]


def test_gpu_repeats_its_bits_and_keeps_groups_apart(gpu, gpu_process):
    gpu_process(check_bits_and_isolation)


def check_kernels_in_shard_map_and_scan():
    def transform(matmul, *operands):
        return sharded(functools.partial(two_layers, matmul), *operands)

    check_transform(transform, *small_operands(64, "bfloat16"), tolerance=0.02)


def test_gpu_runs_inside_shard_map_and_scan(gpu, gpu_process):
    gpu_process(check_kernels_in_shard_map_and_scan)
