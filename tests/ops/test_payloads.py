"""Arrays as users have them: any dtype, any shape, any pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe_comm import PerExpert, PerRank, Ragged

import oracle
from cases import assert_close, assert_route, assert_same, assert_sums, draw, draw_ids, run

RANKS, TOKENS, TOP_K, EXPERTS = 2, 11, 3, 6


@pytest.fixture
def rng():
    return np.random.default_rng(2)


@pytest.fixture
def ids(rng):
    return draw_ids(rng, RANKS, TOKENS, TOP_K, EXPERTS, "messy")


@pytest.mark.parametrize("layout", [Ragged(align=2), PerRank()], ids=repr)
def test_pytree_of_many_dtypes(rig, rng, ids, layout):
    trailing_shapes = {
        "bool": (3,),
        "int8": (),
        "uint16": (5,),
        "int32": (2, 3),
        "int64": (1,),
        "int4": (6,),
        "float4_e2m1fn": (2, 2),
        "float8_e4m3fn": (16,),
        "float8_e8m0fnu": (0,),
        "complex64": (3,),
    }
    x = {
        name: draw(rng, (RANKS, TOKENS, *shape), jnp.dtype(name))
        for name, shape in trailing_shapes.items()
    }

    def calls(ep, x, ids):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=layout)
        return rows, ep.redispatch([x, None], route)[0]

    routing = oracle.Routing(ids, EXPERTS, layout)
    for rows in run(rig, calls, x, ids, x64=True):
        assert rows.keys() == x.keys()
        for name in x:
            assert_same(rows[name], routing.scatter(x[name]))


def test_every_bit_pattern_arrives(rig, ids):
    bits = np.resize(np.arange(2**16, dtype=np.uint16), (RANKS, TOKENS, 3000))
    ids = np.abs(ids) % EXPERTS

    def calls(ep, bits, ids):
        x = jax.lax.bitcast_convert_type(bits, jnp.bfloat16)
        return jax.lax.bitcast_convert_type(ep.dispatch(x, ids, num_experts=EXPERTS)[0], jnp.uint16)

    assert_same(run(rig, calls, bits, ids), oracle.Routing(ids, EXPERTS, Ragged()).scatter(bits))


def test_random_keys(rig, rng, ids):
    words = draw(rng, (RANKS, TOKENS, 2), np.uint32)

    def calls(ep, words, ids):
        keys, _ = ep.dispatch(jax.random.wrap_key_data(words), ids, num_experts=EXPERTS)
        return jax.random.key_data(keys)

    assert_same(run(rig, calls, words, ids), oracle.Routing(ids, EXPERTS, Ragged()).scatter(words))


def test_ids_of_any_integer_dtype(rig, rng):
    all_ids = []
    for dtype in ("int8", "uint8", "int16", "uint32", "int64", "uint64"):
        ids = rng.integers(0, 128, (RANKS, TOKENS, TOP_K)).astype(dtype)
        ids[:, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
        if ids.itemsize == 8:
            ids[:, 1, 0] = 2**32 + 1  # A valid id, if it were cut to 32 bits.
        all_ids.append(ids)

    def calls(ep, all_ids):
        return [ep.dispatch((), ids, num_experts=256)[1] for ids in all_ids]

    for route, ids in zip(run(rig, calls, all_ids, x64=True), all_ids, strict=True):
        assert_route(route, oracle.Routing(ids, 256, Ragged()))


def test_weighted_redispatch_of_a_pytree(rig, rng, ids):
    x = draw(rng, (RANKS, TOKENS, 2, 8), jnp.bfloat16), draw(rng, (RANKS, TOKENS))
    weights = draw(rng, ids.shape, jnp.bfloat16)

    def calls(ep, x, ids, weights):
        _, route = ep.dispatch((), ids, num_experts=EXPERTS, layout=PerExpert(5))
        rows = ep.redispatch(x, route, weights)
        return rows, [ep.combine(leaf, route, weights) for leaf in rows]

    routing = oracle.Routing(ids, EXPERTS, PerExpert(5))
    for leaf, rows, out in zip(x, *run(rig, calls, x, ids, weights), strict=True):
        assert_same(rows, routing.scatter(leaf, weights))
        assert_sums(rig, out, routing.combine(rows, weights))


def test_constants(rig, rng, ids):
    """XLA keeps constants outside the memory that peers can reach."""
    ids = np.stack([ids[0]] * RANKS)
    routing = oracle.Routing(ids, EXPERTS, Ragged())
    x, y, weights = (draw(rng, shape) for shape in ((TOKENS, 8), (routing.rows, 8), ids.shape[1:]))

    def calls(ep, _):
        rows, route = ep.dispatch(x, ids[0], num_experts=EXPERTS)
        return rows, ep.redispatch(x, route, weights), ep.combine(y, route, weights)

    rows, scaled, out = run(rig, calls, np.zeros(RANKS))
    x, y, weights = (np.stack([array] * RANKS) for array in (x, y, weights))
    assert_same(rows, routing.scatter(x))
    assert_same(scaled, routing.scatter(x, weights))
    assert_sums(rig, out, routing.combine(y, weights))


def test_gradient_of_a_complex_payload(rig, rng, ids):
    routing = oracle.Routing(ids, EXPERTS, Ragged())
    x = draw(rng, (RANKS, TOKENS, 3), np.complex64)
    ct = draw(rng, (RANKS, routing.rows, 3), np.complex64)

    def calls(ep, x, ids, ct):
        return jax.vjp(lambda x: ep.dispatch(x, ids, num_experts=EXPERTS)[0], x)[1](ct)[0]

    dx = run(rig, calls, x, ids, ct)
    assert_close(dx.real, routing.combine(ct.real))
    assert_close(dx.imag, routing.combine(ct.imag))


def test_rows_of_no_width(rig, ids):
    def calls(ep, ids):
        x, weights = jnp.zeros((TOKENS, 0)), jnp.ones(ids.shape)
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS)
        out, pull_back = jax.vjp(
            lambda y, w: ep.combine(y, route, w), rows, weights + ids.astype(weights.dtype)
        )
        assert out.shape == (TOKENS, 0)
        return pull_back(out)[1]

    assert_same(run(rig, calls, ids), np.zeros(ids.shape, np.float32))
