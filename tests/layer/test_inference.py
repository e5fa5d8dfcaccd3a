"""The kernels that only serve inference: small batches with their routers, and experts in fp8."""

import collections
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inference_cases import (
    BIASED,
    FP8,
    GROUPED,
    LARGE_FP8_CASES,
    ON_INPUTS,
    SMALL_CASES,
    Case,
    check,
    one_device_group,
)
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._layer.inference import unless_differentiated

from cases import assert_close, assert_same, assert_same_bits
from rigs.one_gpu import gpu_process, with_all_kernels

CASES = SMALL_CASES | LARGE_FP8_CASES


@pytest.fixture(scope="module")
def on_gpu():
    with gpu_process() as run:
        yield run


@pytest.mark.parametrize("name", ["softmax groups", "fp8, weighted inputs"])
def test_the_cases_hold_in_plain_jax(name):
    check(CASES[name])


@with_all_kernels
@pytest.mark.parametrize("name", CASES)
def test_gpu_matches_numpy(gpu, on_gpu, kernels, name):
    on_gpu(kernels, check, CASES[name])


def check_against_the_differentiable_way():
    """Ties, replayed ids of every kind, NaNs and a plan, none of which the NumPy oracle has."""
    case = Case(11, 72, 40, 6, 3, {"router": moe.Router(identity_experts=1)}, "float32")
    layer, (arrays, x, _) = case.layer(one_device_group()), case.draw()
    x[1], x[2, 5], x[3] = 0, np.nan, 300 * x[3]
    replayed = np.random.default_rng(0).integers(-1, 9, (11, 3), np.int32)
    replayed[3] = np.argsort(x[3] @ arrays["router"])[:3]  # Their scores underflow.
    planned, _, moved = layer.with_plan({}, arrays, np.int32([*range(6), *[4, -1, 4, 0] * 9]))

    def both_ways(layer, arrays, x, ids):
        call = functools.partial(layer, {}, arrays, expert_ids=ids, return_details=True)
        return call(x), jax.jvp(call, (x,), (x,))[0]

    with jax.default_matmul_precision("highest"):
        for operands in [(layer, arrays, x, None), (layer, arrays, x, replayed)]:
            (y, stats, details), (y_too, stats_too, details_too) = jax.jit(both_ways)(*operands)
            assert np.isnan(y[2]).all()
            rest = np.arange(len(x)) != 2
            np.testing.assert_allclose(y[rest], y_too[rest], rtol=1e-3, atol=1e-4)
            assert_same(*(np.asarray(each.expert_ids)[rest] for each in (details, details_too)))
            assert stats.dropped == stats_too.dropped
        # A bias keeps the best expert out, and the others' scores are below the epsilon.
        router = moe.Router(selection_bias=True, selects_by_logits=True)
        biased = dataclasses.replace(case, experts=7, parts={"router": router})
        own = biased.draw()[0]
        own["selection_bias"][np.argmax(x[3] @ own["router"])] = -1e4
        (y, *_), (y_too, *_) = jax.jit(both_ways)(biased.layer(layer.group), own, x[3:], None)
        np.testing.assert_allclose(y, y_too, rtol=1e-3, atol=1e-4)
        # Each copy of an expert gets other weights, so the result shows which one a choice took.
        moved["down"] *= jnp.arange(1.0, 43)[:, None, None]
        (y, *_), (y_too, *_) = jax.jit(both_ways)(planned, moved, x[4:], None)
        assert_close(np.asarray(y), np.asarray(y_too), 1e-4)


def test_gpu_agrees_with_the_differentiable_way(gpu, on_gpu):
    on_gpu("fastest", check_against_the_differentiable_way)


def check_loops(parts):
    """In a graph each kernel starts early, and each layer finds the last one's scratch memory."""
    case = Case(9, 1024, 256, 16, 4, parts)
    layer, layers = case.layer(one_device_group()), [case.draw(seed=seed) for seed in range(3)]
    stack, x = jax.tree.map(lambda *a: jnp.stack(a), *(own[0] for own in layers)), layers[0][1]

    @jax.jit
    def step(x, arrays):
        y = layer({}, arrays, x)[0]
        return jnp.sign(y)[::-1], y

    @jax.jit
    def looped(x, stack):
        return lax.scan(lambda x, _: lax.scan(step, x, stack), x, length=40)[1]

    results, turned = np.asarray(looped(x, stack)), x
    assert np.isfinite(results).all() and results[-1].any()
    for index, result in enumerate(results.reshape(-1, *x.shape)):
        turned, expected = step(turned, layers[index % 3][0])
        assert_same_bits(result, np.asarray(expected))
    mapped = jax.jit(jax.vmap(step, (None, 0)))(x, stack)[1]
    assert_same_bits(np.asarray(mapped[2]), np.asarray(step(x, layers[2][0])[1]))


@pytest.mark.parametrize("parts", [{}, FP8], ids=["plain", "fp8"])
def test_gpu_gives_the_same_bits_in_loops(gpu, on_gpu, parts):
    on_gpu("fastest", check_loops, parts)


# The tokens of all ranks, and the sizes of (data, ep, tensor).
ON_MANY_RANKS = {
    "one token each": (Case(8, 2048, 72, 64, 8, {"router": GROUPED}), (1, 8, 1)),
    "padding, biases": (Case(25, 520, 264, 22, 4, BIASED, "float16", is_masked=True), (1, 3, 1)),
    "the most tokens": (Case(256, 392, 328, 8, 2, ON_INPUTS, "float32"), (1, 2, 1)),
    "fp8": (Case(36, 784, 272, 12, 3, FP8), (1, 4, 1)),
    "fsdp and tensor": (Case(12, 256, 256, 6, 2, {"latent_size": 128}, "float32"), (2, 2, 2)),
}
AXES = {"fsdp_axes": "data", "tensor_axis": "tensor"}


@pytest.mark.rigs("processes-direct", "processes-stream")
@pytest.mark.any_rig
@pytest.mark.parametrize("name", ON_MANY_RANKS)
def test_many_ranks_match_numpy(rig, name):
    case, mesh_shape = ON_MANY_RANKS[name]
    operands = case.draw(mesh_shape[1])

    def job(world):
        mesh = world.mesh(mesh_shape, ("data", "ep", "tensor"))
        layer = case.layer(world.group(mesh), **AXES)
        call = jax.jit(functools.partial(layer, {}, return_details=True, out_sharding=P()))
        with jax.default_matmul_precision("highest"):
            return world.call(layer.group, call, *world.put(mesh, operands, P()))

    case.assert_right(*operands, *rig.run(job, np.prod(mesh_shape)))


def launches(case, mesh_shape, function=lambda call, *operands: call(*operands)[0], **options):
    """Counts the library's calls in a program for CUDA, and the dense matmuls as "dot"."""
    ep = moe.Group(
        AbstractMesh(mesh_shape, ("data", "ep", "tensor")),
        "ep",
        **{"transport": "direct"} | options,
    )
    call = functools.partial(case.layer(ep, **AXES), {})
    x = jax.ShapeDtypeStruct((case.tokens, case.hidden), case.dtype)
    traced = jax.jit(functools.partial(function, call)).trace(case.likes(mesh_shape[1]), x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return collections.Counter(re.findall(r"(?:@jax_moe_comm_|stablehlo\.(?=dot))(dot|\w+)", text))


@pytest.mark.parametrize("name", [name for name in SMALL_CASES if "latent" not in name])
def test_a_small_batch_on_one_rank_is_one_call(name):
    assert launches(CASES[name], (1, 1, 1)) == {"forward_pass": 1}


@pytest.mark.parametrize("name", ON_MANY_RANKS)
def test_a_small_batch_on_many_ranks_is_three_calls(name):
    calls = launches(*ON_MANY_RANKS[name], transport="stream")
    assert calls.pop("dot", 0) == 2 * ("latent_size" in ON_MANY_RANKS[name][0].parts)
    assert calls == {"small_dispatch": 1, "forward_pass": 1, "small_combine": 1}


@pytest.mark.parametrize(
    ("case", "ranks", "options"),
    [
        (Case(129, 64, 64, 4, 2), 1, {}),
        (Case(4, 60, 64, 4, 2), 1, {}),
        (Case(8, 256, 256, 4, 2, {"wire": "fp8"}), 2, {}),
        (Case(8, 256, 256, 4, 2), 2, {"overlap": True}),
        (Case(8, 256, 256, 4, 2), 2, {"transport": "nvshmem"}),
        (Case(8 * 57, 7168, 2048, 256, 8), 8, {}),
    ],
    ids=["tokens", "odd width", "wire", "overlap", "network", "cells"],
)
def test_other_batches_keep_the_separate_calls(case, ranks, options):
    assert "forward_pass" not in launches(case, (1, ranks, 1), **options)


def test_a_router_that_is_too_wide_for_its_kernel_stays_in_jax():
    assert launches(Case(4, 64, 8, 1025, 2), (1, 1, 1)) == {"dot": 1, "forward_pass": 1}


@pytest.mark.parametrize("name", ["fp8", "fsdp and tensor"])
def test_derivatives_take_the_other_kernels(name):
    def gradient(call, arrays, x):
        return jax.grad(lambda x: jax.checkpoint(call)(arrays, x)[0].astype(np.float32).sum())(x)

    case, mesh_shape = ON_MANY_RANKS[name]
    calls = launches(case, mesh_shape, gradient)
    assert "forward_pass" not in calls and calls["grouped_matmul"] > 0


def test_only_a_derivative_takes_the_general_way():
    def general(x, frozen, count):
        return x * frozen, count

    def function(x, frozen):
        return unless_differentiated(lambda x, _, count: (-x, count), general, x, frozen, 1)[0]

    assert jax.jit(jax.vmap(function))(jnp.ones(1), jnp.ones(1)) == -1
    assert jax.value_and_grad(function)(2.0, 3.0) == (6, 3)
    assert jax.grad(jax.grad(function), 1)(2.0, 3.0) == 1
