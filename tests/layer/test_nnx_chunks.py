"""`MoE(chunks=n)` against the same layer in one piece."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm._transports.xla import rounds
from jax_moe_comm.nnx import ClampedSwiGLU, Router, SharedExperts

from cases import assert_close, draw
from test_nnx import HIDDEN, make, quick_jit


def layer_on_two_ranks(**options):
    return make(moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep"), **options)


@pytest.mark.parametrize(("tokens", "chunks"), [(7, 2), (2, 5)], ids=["padded", "too many"])
def test_a_dropless_layer_does_not_depend_on_them(tokens, chunks):
    x = draw(np.random.default_rng(0), (2, tokens, HIDDEN), jnp.bfloat16)
    parts = {"router": Router(weight_inputs=True), "experts": ClampedSwiGLU()}

    @quick_jit
    def both(x):
        return [
            layer_on_two_ranks(chunks=n, shared_experts=SharedExperts(8), **parts)(
                x, return_details=True
            )
            for n in (1, chunks)
        ]

    whole, chunked = jax.device_get(both(x))
    assert whole[0].all()
    jax.tree.map(np.testing.assert_array_equal, chunked, whole)


def test_a_capacity_holds_for_each_chunk():
    x = draw(np.random.default_rng(1), (2, 16, HIDDEN))

    @quick_jit
    def both(x):
        plain, chunked = (layer_on_two_ranks(capacity_factor=0.5, chunks=n) for n in (1, 2))
        return chunked(x), plain(x[:, :8]), plain(x[:, 8:])

    (y, stats), (first, first_stats), (second, second_stats) = jax.device_get(both(x))
    assert_close(y, np.concatenate([first, second], 1))
    assert stats.dropped == first_stats.dropped + second_stats.dropped > 0


@pytest.mark.parametrize("passes", ["forwards", "both"])
def test_they_lower_the_memory(passes, monkeypatch):
    """This compiles the loop that accelerators get. A CPU's chunks are written out instead."""
    monkeypatch.setattr(rounds, "map_calls", lambda team, *arguments: jax.lax.map(*arguments))

    def temporary_bytes(chunks):
        ep = moe.Group(Mesh(jax.devices()[:4], ("ep",)), "ep")
        layer = moe.Layer(ep, 128, 128, num_experts=8, top_k=4, chunks=chunks)

        def loss(params, x):
            return (layer(params, {}, x)[0] ** 2).sum()

        params, _ = jax.eval_shape(layer.init, jax.random.key(0))
        step = quick_jit(loss if passes == "forwards" else jax.grad(loss, (0, 1)))
        lowered = step.lower(params, jax.ShapeDtypeStruct((4 * 4096, 128), np.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4) < 0.5 * temporary_bytes(1)


@pytest.mark.parametrize(
    ("mesh", "default", "unroll"),
    [("cpus", "gpu", "3"), ("abstract", "cpu", "3"), ("abstract", "gpu", "1")],
)
def test_they_are_a_loop_except_on_cpus(mesh, default, unroll, monkeypatch):
    """There, XLA would run the sum of the shared experts' gradients beside the loop's calls."""
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    cpus = Mesh(jax.devices()[:2], ("ep",))
    ep = moe.Group(cpus if mesh == "cpus" else cpus.abstract_mesh, "ep", transport="xla")
    layer = moe.Layer(ep, 8, 8, num_experts=2, top_k=2, chunks=3, capacity_factor=int(unroll))
    params, _ = jax.eval_shape(layer.init, jax.random.key(0))
    text = str(jax.make_jaxpr(lambda params: layer(params, {}, jnp.ones((12, 8)))[0])(params))
    assert re.findall(r"unroll=(\d+)", text) == [unroll]
