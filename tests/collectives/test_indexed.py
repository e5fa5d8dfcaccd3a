"""`all_to_all_indexed` against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
from cases import any_bits, assert_same, assert_same_bits, draw, draw_indexed, run


def expected_rows(x, lists, capacity, wire=None):
    out = np.zeros((len(x), capacity, *x.shape[2:]), x.dtype)
    for source, destination in oracle.indexed_moves(*lists):
        out[destination] = oracle.through_wire(x[source], wire)
    return out


@pytest.mark.parametrize(
    ("ranks", "tokens", "capacity", "entries"),
    [(1, 5, 9, 9), (8, 12, 70, 64), (3, 4, 40, 90), (2, 0, 3, 0), (2, 3, 0, 0)],
)
def test_rows_and_their_gradient(rig, ranks, tokens, capacity, entries):
    rng = np.random.default_rng(12)
    lists = draw_indexed(rng, ranks, tokens, capacity, entries)
    x, tags = draw(rng, (ranks, tokens, 2, 12), jnp.bfloat16), draw(rng, (ranks, tokens), np.int8)
    ct = draw(rng, (ranks, capacity, 2, 12), jnp.bfloat16)

    def calls(ep, x, tags, ct, lists):
        def exchange(x):
            return ep.all_to_all_indexed((x, tags), *lists, capacity=capacity)

        out, pull_back, moved_tags = jax.vjp(exchange, x, has_aux=True)
        return out, moved_tags, pull_back(ct)[0]

    out, moved_tags, dx = run(rig, calls, x, tags, ct, lists)
    assert_same(out, expected_rows(x, lists, capacity))
    assert_same(moved_tags, expected_rows(tags, lists, capacity))
    sums = np.zeros(x.shape, np.float32)
    for source, destination in oracle.indexed_moves(*lists):
        sums[source] += ct[destination].astype(np.float32)
    assert_same(dx, sums.astype(x.dtype))


def test_every_bit_pattern_arrives(rig):
    rng = np.random.default_rng(15)
    lists, x = draw_indexed(rng, 2, 8, 20, 16), any_bits(rng, (2, 8, 512), jnp.bfloat16)

    def calls(ep, x, lists):
        return ep.all_to_all_indexed(x, *lists, capacity=20)

    assert_same_bits(run(rig, calls, x, lists), expected_rows(x, lists, 20))


def test_wire_jvp_and_vmap(rig):
    rng = np.random.default_rng(13)
    lists = draw_indexed(rng, 2, 6, 11, 10)
    x, dx = (draw(rng, (2, 6, 130)) for _ in range(2))

    def calls(ep, x, dx, lists):
        def exchange(x, wire="fp8"):
            return ep.all_to_all_indexed(x, *lists, capacity=11, wire=wire)

        return *jax.jvp(exchange, (x,), (dx,)), jax.vmap(lambda x: exchange(x, None), 1, 1)(x)

    out, tangent, batched = run(rig, calls, x, dx, lists)
    assert_same(out, expected_rows(x, lists, 11, "fp8"))
    assert_same(tangent, expected_rows(dx, lists, 11))
    assert_same(batched, expected_rows(x, lists, 11))
