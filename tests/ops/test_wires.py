"""Quantised wires against a NumPy model of each format."""

import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AbstractMesh

from jax_moe_comm import Group, PerExpert, PerRank, Quantized, Ragged
from jax_moe_comm._transports.xla import codec

import oracle
from cases import assert_close, assert_same, assert_same_bits, by_rank, draw, draw_ids, run

RANKS, TOKENS, TOP_K, EXPERTS = 2, 9, 3, 6
WIRES = ["fp8", "nvfp4"]


@pytest.fixture
def rng():
    return np.random.default_rng(11)


def uneven(rng, shape, dtype):
    """Values whose size varies from row to row, and within rows."""
    sizes = 2.0 ** (rng.integers(-6, 6, (*shape[:-1], 1)) + rng.integers(-8, 1, shape))
    return (rng.standard_normal(shape) * sizes).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "width", "layout"),
    [
        ("bfloat16", 2880, Ragged(align=2)),
        ("bfloat16", 1153, PerRank()),
        ("float16", 24, PerExpert(7)),
        ("float32", 644, Ragged(20)),
        ("float64", 300, PerRank()),
    ],
    ids=repr,
)
@pytest.mark.parametrize("wire", WIRES)
def test_calls_match_the_model(rig, rng, wire, dtype, width, layout):
    ids = draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS, "messy")
    routing = oracle.Routing(ids, EXPERTS, layout)
    x = uneven(rng, (RANKS, TOKENS, width), jnp.dtype(dtype))
    y = uneven(rng, (RANKS, *routing.shape, width), jnp.dtype(dtype))
    y[~routing.used()] = np.nan
    # Powers of two, so that fusing a product with its sum cannot tip a value over to another code.
    weights = (
        None if isinstance(layout, PerRank) else rng.choice(np.float32([0.5, 1, -2]), ids.shape)
    )

    def calls(ep, ids, x, y, weights):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=layout, wire=wire)
        return (
            rows,
            ep.redispatch(x, route, weights, wire=wire),
            ep.combine(y, route, weights, wire=wire),
        )

    rows, again, out = run(rig, calls, ids, x, y, weights, x64=dtype == "float64")
    # XLA may fuse the product that restores a value with the sum that follows.
    tolerance = 0 if rig.sums_exactly else 1e-6
    assert_same(rows, routing.scatter(x, wire=wire))
    assert_same(again, routing.scatter(x, weights, wire))
    assert_close(out, routing.combine(y, weights, wire), tolerance)


@pytest.mark.parametrize("wire", WIRES)
def test_zeros_and_values_that_are_not_finite(rig, rng, wire):
    ids = np.zeros((RANKS, 6, 1), np.int32)
    x = draw(rng, (RANKS, 6, 300))
    x[:, :, ::7] = 0
    x[:, 0] = 0
    x[:, 1, 5], x[:, 2, 130], x[:, 3, 299] = np.nan, np.inf, -np.inf
    x[:, 4] *= 1e30
    x[:, 5, :128] *= 1e-30

    def calls(ep, ids, x):
        return ep.dispatch(x, ids, num_experts=2, wire=wire)[0]

    rows = run(rig, calls, ids, x)
    arrived = rows[0].reshape(x.shape)
    assert not arrived[x == 0].any()
    assert not np.isfinite(arrived[~np.isfinite(x)]).any()
    assert_same(rows, oracle.Routing(ids, 2, Ragged()).scatter(x, wire=wire))


def test_a_wire_for_each_subtree(rig, rng):
    ids = draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS)
    shape = (RANKS, TOKENS)
    floats = [draw(rng, (*shape, *row)) for row in ((3, 200), (40,), (5,), ())]
    x = {"a": (floats[0], ids), "b": floats[1], "c": floats[2:]}

    def calls(ep, ids, x):
        wires = {"a": "fp8", "b": "nvfp4", "c": None}
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, wire=wires)
        return rows, ep.redispatch(x, route, wire=wires)

    routing = oracle.Routing(ids, EXPERTS, Ragged())
    wires = ["fp8", None, "nvfp4", None, None]
    for rows in run(rig, calls, ids, x):
        for moved, leaf, wire in zip(jax.tree.leaves(rows), jax.tree.leaves(x), wires, strict=True):
            assert_same(moved, routing.scatter(leaf, wire=wire))


def test_derivatives_are_not_quantised_and_batches_do_not_mix(rig, rng):
    ids = draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS)
    routing = oracle.Routing(ids, EXPERTS, Ragged())
    x, ct = (draw(rng, (RANKS, TOKENS, 48)) for _ in range(2))
    y, weights = draw(rng, (RANKS, routing.rows, 48)), draw(rng, ids.shape)

    def calls(ep, ids, x, ct, y, weights):
        def send(x):
            return ep.dispatch(x, ids, num_experts=EXPERTS, wire="nvfp4")

        _, tangent, route = jax.jvp(send, (x,), (ct,), has_aux=True)
        _, pull_back = jax.vjp(lambda y, w: ep.combine(y, route, w, wire="fp8"), y, weights)
        batch = jax.vmap(lambda x: send(x)[0])(jnp.stack([x, 1000 * ct]))
        return tangent, *pull_back(ct), batch[0]

    tangent, dy, dw, batched = run(rig, calls, ids, x, ct, y, weights)
    assert_same(tangent, routing.scatter(ct))
    assert_same(dy, routing.scatter(ct, weights))
    assert_close(dw, routing.dots(ct, y))
    assert_same(batched, routing.scatter(x, wire="nvfp4"))


def assert_quantized(rows, routing, x):
    """The scales follow the format's definition, and the values under them give the wire's rows."""
    flat = x.astype(np.float32).reshape(*x.shape[:2], -1)
    sizes = np.where(np.isfinite(flat), abs(flat), 0)
    scales = np.maximum.reduceat(sizes, range(0, flat.shape[2], 128), axis=2) / np.float32(448)
    assert isinstance(rows, Quantized)
    assert rows.values.dtype == ml_dtypes.float8_e4m3fn
    # A CPU flushes subnormal scales to zero.
    np.testing.assert_allclose(rows.scales, routing.scatter(scales), rtol=0, atol=2.0**-126)
    assert rows.scales.dtype == np.float32
    by_value = np.repeat(rows.scales, 128, -1)[..., : flat.shape[2]].reshape(rows.values.shape)
    restored = (rows.values.astype(np.float32) * by_value).astype(x.dtype)
    assert_same(restored, routing.scatter(x, wire="fp8"))
    assert not rows.values[~routing.used()].astype(np.float32).any()


@pytest.mark.parametrize("layout", [Ragged(20, align=2), PerExpert(4), PerRank()], ids=repr)
def test_rows_that_stay_quantised(rig, rng, layout):
    ids = draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS, "messy")
    routing = oracle.Routing(ids, EXPERTS, layout)
    # On `direct`, the kernel quantises the first, and XLA the others.
    kinds = [((9, 128), jnp.bfloat16), ((3, 100), np.float32), ((), np.float16)]
    floats = [uneven(rng, (RANKS, TOKENS, *row), dtype) for row, dtype in kinds]
    for x in floats[:2]:
        x[0, :, 0, :4] = [-0.0, np.nan, -np.inf, -1e-12]
        x[1, ::2] = np.where(x[1, ::2] < 0, -2e-38, 0)  # Its scale is subnormal.
    plain = draw(rng, ids.shape)

    def calls(ep, ids, floats, plain):
        options = {"num_experts": EXPERTS, "layout": layout, "wire": ("fp8", None)}
        x = ([*floats, ids], plain)
        (*kept, ids_rows), plain_rows = ep.dispatch(x, ids, dequantize=False, **options)[0]
        restored = [rows.dequantize(x.dtype) for rows, x in zip(kept, floats, strict=True)]
        return kept, restored, ep.dispatch(x, ids, **options)[0][0][:-1], ids_rows, plain_rows

    *results, ids_rows, plain_rows = run(rig, calls, ids, floats, plain)
    for x, kept, restored, usual in zip(floats, *results, strict=True):
        assert_same_bits(restored, usual)
        assert_quantized(kept, routing, x)
    assert_same(ids_rows, routing.scatter(ids))
    assert_same(plain_rows, routing.scatter(plain))


def test_quantised_rows_under_transformations(rig, rng):
    ids = draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS)
    routing = oracle.Routing(ids, EXPERTS, Ragged())
    batch = [uneven(rng, (RANKS, 2, TOKENS, width), jnp.bfloat16) for width in (128, 40)]
    factors = draw(rng, (RANKS, TOKENS))

    def calls(ep, ids, batch, factors):
        def send(x, factors=None):
            options = {"num_experts": EXPERTS, "wire": ("fp8", None), "dequantize": False}
            return ep.dispatch((x, factors), ids, **options)[0]

        def step(_, x):
            def scaled(factors):
                kept, rows = send(x, factors)
                return rows * kept[0].scales[:, 0]

            return None, jax.jvp(scaled, (factors,), (factors,))

        return jax.vmap(send)(batch)[0], jax.lax.scan(step, None, batch)[1]

    batched, (scaled, tangent) = run(rig, calls, ids, batch, factors)
    for index in range(2):
        for rows, x in zip(batched, batch, strict=True):
            assert_quantized(Quantized(*(part[:, index] for part in rows)), routing, x[:, index])
    assert_same(scaled, routing.scatter(factors)[:, None] * batched[0].scales[..., 0])
    assert_same(tangent, scaled)


def test_more_quantised_leaves_than_one_call_holds(rig, rng):
    ids = draw_ids(rng, RANKS, 3, 1, EXPERTS)
    xs = [ids, *(uneven(rng, (RANKS, 3, 128), jnp.bfloat16) for _ in range(8))]

    def calls(ep, ids, xs):
        return ep.dispatch(xs, ids, num_experts=EXPERTS, wire="fp8", dequantize=False)[0]

    for rows, x in zip(run(rig, calls, ids, xs)[1:], xs[1:], strict=True):
        assert_quantized(rows, oracle.Routing(ids, EXPERTS, Ragged()), x)


@pytest.mark.parametrize("transport", ["xla", "direct"])
def test_what_quantised_rows_refuse(transport):
    mesh = AbstractMesh((RANKS,), ("ep",), axis_types=(jax.sharding.AxisType.Auto,))
    ep = Group(mesh, "ep", transport=transport)

    def trace(transform=lambda send: send, tokens=TOKENS, **options):
        def send(x):
            ids = jnp.zeros((tokens, 1), int)
            chosen = {"wire": "fp8", "dequantize": False} | options
            return ep.dispatch(x, ids, num_experts=2, **chosen)[0].dequantize(np.float32).sum()

        x = jax.ShapeDtypeStruct((RANKS, tokens, 128), jnp.bfloat16)
        return jax.jit(by_rank(transform(send), mesh)).trace(x)

    trace(tokens=0).lower(lowering_platforms=("cuda",))
    # On `direct` the kernel quantises these rows, so XLA has no scales to find.
    assert ("is_finite" in trace().lower(lowering_platforms=("cuda",)).as_text()) == (
        transport == "xla"
    )
    trace(lambda send: jax.grad(lambda x: x.sum() + send(jax.lax.stop_gradient(x)).astype(x.dtype)))
    with pytest.raises(TypeError, match=r"dequantize=False.* cannot be differentiated"):
        trace(jax.grad)
    with pytest.raises(ValueError, match="for x when dequantize is False, but got 'nvfp4'"):
        trace(wire="nvfp4")
    with pytest.raises(ValueError, match="wire must be one of"):
        trace(wire="fp8_kept")
    with pytest.raises(TypeError, match="dequantize must be True or False"):
        trace(dequantize="no")


def test_quantised_rows_can_be_stored(rng):
    rows = Quantized(draw(rng, (3, 200), jnp.float8_e4m3fn), draw(rng, (3, 2)))
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda r: r))(rows).serialize())
    copies = [pickle.loads(pickle.dumps(rows)), exported.call(rows)]
    flax = pytest.importorskip("flax.serialization")
    for copy in (*copies, flax.from_bytes(rows, flax.to_bytes(rows))):
        assert_same_bits(
            np.asarray(copy.dequantize("float16")), np.asarray(rows.dequantize("float16"))
        )
    with pytest.raises(ValueError, match=r"the shapes are \(3, 1\) and \(3, 200\)"):
        rows._replace(scales=rows.scales[:, :1]).dequantize(np.float32)
    with pytest.raises(TypeError, match="dtype must be a float dtype"):
        rows.dequantize(np.int32)


def test_the_quotients_meant_for_gpus_are_correctly_rounded(rng):
    values, divisors = uneven(rng, (2, 1 << 20), np.float32)
    assert_same(jax.jit(codec._divide_in_float64)(values, divisors), values / divisors)
