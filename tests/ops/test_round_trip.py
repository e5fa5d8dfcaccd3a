"""Dispatch, redispatch, combine and their gradients against the oracle, on every transport."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_moe_comm import PerExpert, PerRank, Ragged

import oracle
from cases import assert_close, assert_route, assert_same, assert_sums, draw, draw_ids, run


def check_round_trip(rig, ids, experts, layout, width=24, dtype=jnp.bfloat16, **options):
    rng = np.random.default_rng(0)
    routing = oracle.Routing(ids, experts, layout)
    used, specified = routing.used(), routing.specified()
    x, ct = (draw(rng, (*ids.shape[:2], width), dtype) for _ in range(2))
    y = draw(rng, (*used.shape, width), dtype)
    y[~used] = np.nan
    weights = None
    if not isinstance(layout, PerRank):
        weights = draw(rng, ids.shape, np.float64 if dtype == np.float64 else np.float32)
        weights[~routing.route()["kept"]] = np.nan

    def calls(ep, ids, x, ct, y, weights):
        rows, route = ep.dispatch(x, ids, num_experts=experts, layout=layout)
        out, pull_back = jax.vjp(lambda y, weights: ep.combine(y, route, weights), y, weights)
        return route, rows, ep.redispatch(ct, route), out, ep.combine(y, route), *pull_back(ct)

    route, rows, again, out, unweighted, dy, dw = run(rig, calls, ids, x, ct, y, weights, **options)
    assert_route(route, routing)
    assert_same(rows[specified], routing.scatter(x)[specified])
    assert_same(again[specified], routing.scatter(ct)[specified])
    assert_sums(rig, out, routing.combine(y, weights))
    assert_sums(rig, unweighted, routing.combine(y))
    assert_same(dy, routing.scatter(ct, weights))
    if weights is not None:
        assert_close(dw, routing.dots(ct, y))
        assert not dw[~route.kept].any()


def ids_for(*arguments):
    return draw_ids(np.random.default_rng(1), *arguments)


@pytest.mark.parametrize("layout", [Ragged(), PerExpert(), PerRank()], ids=repr)
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_default_layouts(rig, ranks, layout):
    check_round_trip(rig, ids_for(ranks, 37, 4, 32), 32, layout)


@pytest.mark.parametrize(
    "layout",
    [
        Ragged(48, align=8, pad_empty=True),
        Ragged(capacity_factor=0.7, align=4, zero_padding=False),
        PerExpert(capacity_factor=0.8),
        PerRank(zero_padding=False),
    ],
    ids=repr,
)
def test_drops_and_messy_ids(rig, layout):
    check_round_trip(rig, ids_for(3, 41, 5, 13, "messy"), 13, layout)


CASES = {
    # name: ranks, tokens, top-k, experts, style of ids, layout, width
    "deepseek": (8, 64, 8, 256, "distinct", Ragged(capacity_factor=1.25), 7168),
    "one token": (8, 1, 8, 256, "distinct", Ragged(), 2880),
    "many tokens": (2, 2500, 6, 64, "skewed", Ragged(capacity_factor=1.1, align=16), 8),
    "many tokens by rank": (5, 900, 10, 40, "messy", PerRank(), 8),
    "top-1": (8, 100, 1, 16, "skewed", PerExpert(capacity_factor=2.0), 40),
    "every token to one expert": (8, 100, 2, 16, "one expert", Ragged(1600), 8),
    "most wide rows dropped": (4, 40, 2, 4, "skewed", PerExpert(45), 9000),
    "no token goes anywhere": (2, 9, 2, 4, "none", Ragged(align=2, pad_empty=True), 8),
    "fewer experts than ranks": (8, 9, 2, 3, "distinct", PerExpert(), 8),
    "limits": (2, 300, 32, 4096, "distinct", Ragged(capacity_factor=1.5), 8),
    "limits by rank": (2, 300, 32, 4096, "distinct", PerRank(), 8),
    "very wide rows": (2, 3, 2, 4, "distinct", Ragged(), 150_001),
    "no tokens": (2, 0, 2, 4, "distinct", Ragged(8, align=4, pad_empty=True), 8),
    "no tokens by rank": (2, 0, 2, 4, "distinct", PerRank(), 8),
    "no room": (2, 5, 2, 4, "distinct", Ragged(0), 8),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes(rig, name):
    ranks, tokens, top_k, experts, style, layout, width = CASES[name]
    check_round_trip(rig, ids_for(ranks, tokens, top_k, experts, style), experts, layout, width)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("bfloat16", 1031),
        ("float16", 1032),
        ("float16", 6),
        ("float32", 1028),
        ("float32", 131),
        ("float64", 130),
        ("float8_e4m3fn", 32),
        ("float8_e5m2", 33),
    ],
)
def test_float_dtypes(rig, dtype, width):
    ids = ids_for(2, 19, 4, 8)
    check_round_trip(rig, ids, 8, Ragged(), width, jnp.dtype(dtype), x64=dtype == "float64")


@pytest.mark.parametrize("num_sms", [1, 3])
def test_few_sms(rig, num_sms):
    ids = ids_for(2, 1000, 8, 32, "skewed")
    check_round_trip(rig, ids, 32, Ragged(), 72, group_options={"num_sms": num_sms})


@st.composite
def layouts(draw):
    zero_padding = draw(st.booleans())
    room = draw(st.sampled_from([{}, {"capacity_factor": 0.5}, {"capacity_factor": 1.3}]))
    padding = {"align": draw(st.sampled_from([1, 3, 8])), "pad_empty": draw(st.booleans())}
    return draw(
        st.sampled_from(
            [
                Ragged(**room, **padding, zero_padding=zero_padding),
                PerExpert(**room, zero_padding=zero_padding),
                PerRank(zero_padding=zero_padding),
            ]
        )
    )


@given(
    ranks=st.sampled_from([2, 1, 3, 4]),
    tokens=st.integers(1, 150),
    top_k=st.integers(1, 12),
    experts=st.integers(1, 70),
    style=st.sampled_from(["messy", "skewed"]),
    layout=layouts(),
    width=st.integers(1, 300),
)
def test_any_problem(rig, ranks, tokens, top_k, experts, style, layout, width):
    check_round_trip(rig, ids_for(ranks, tokens, top_k, experts, style), experts, layout, width)


def test_sums_are_rounded_once_per_rank(rig):
    """In bf16, 256 + 1 is 256. Adding in bf16 throughout would give 256, and never rounding 260."""
    ids = np.array([[[0, 1, 2, 3, 4, 5]]] * 2, np.int32)
    y = np.zeros((2, 3, 2, 1), jnp.bfloat16)
    y[:, :, 0, 0] = [[256, 1, 0], [1, 1, 0.5]]

    def calls(ep, ids, y):
        return ep.combine(y, ep.dispatch((), ids, num_experts=6, layout=PerExpert())[1])

    assert run(rig, calls, ids, y)[0, 0, 0] == 258
