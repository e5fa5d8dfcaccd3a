"""What adapters freeze, how they start and what they cost. test_nnx_parts.py has their results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

from cases import assert_close, assert_same, draw
from test_nnx import HIDDEN, X, cpu_group, make, quick_jit
from test_nnx_meshes import ALL_AXES, EXPLICIT, cube_group
from test_replay import make_layer
from test_residuals import abstract_layer, calls_in

KEY = jax.random.key(0)


def test_only_adapters_are_trained_and_at_first_they_change_nothing():
    parts = {"shared_experts": moe.SharedExperts(4, gated=True), "num_experts": 7}
    plain, tuned = (make_layer(cpu_group(), **parts, lora=lora) for lora in (None, moe.LoRA(3)))
    (weights, _), (params, state) = plain.init(KEY), tuned.init(KEY)
    matrices = [prefix + name for prefix in ("", "shared_") for name in ("gate", "up", "down")]
    assert list(params) == [f"{name}_lora_{each}" for name in matrices for each in "ab"]
    assert (params["down_lora_a"].shape, params["shared_up_lora_b"].shape) == ((8, 8, 3), (3, 4))
    assert all(array.any() == name.endswith("a") for name, array in params.items())
    jax.tree.map(assert_same, *jax.device_get((state, weights)))
    x = draw(np.random.default_rng(130), X.shape)
    y, expected = quick_jit(lambda: (tuned(params, state, x)[0], plain(weights, {}, x)[0]))()
    assert_close(np.asarray(y), np.asarray(expected))

    module = nnx.eval_shape(lambda: make(cpu_group(), **parts, lora=moe.LoRA(3)))
    assert nnx.state(module, nnx.Param).keys() == params.keys()


def test_first_values_do_not_depend_on_the_mesh():
    options = {"lora": moe.LoRA(2), "num_experts": 7}
    sharded = make_layer(cube_group(EXPLICIT), **options, **ALL_AXES).init(KEY)
    assert sharded[0]["down_lora_a"].sharding.spec == P("ep", "tensor", None)
    alone = make_layer(moe.Group(jax.make_mesh((1,), ("ep",)), "ep"), **options).init(KEY)
    for ours, expected in zip(*map(jax.tree.leaves, jax.device_get((sharded, alone))), strict=True):
        assert_same(ours[: len(expected)], expected)
        assert not ours[len(expected) :].any()


def makers_of_matrices(jaxpr):
    """The primitives with a result that has both of the widths that `abstract_layer` gives."""
    for equation in jaxpr.eqns:
        if inner := list(jax.extend.core.jaxprs_in_params(equation.params)):
            for each in inner:
                yield from makers_of_matrices(each)
        elif any({2048, 768} <= {*result.aval.shape} for result in equation.outvars):
            yield equation.primitive.name


@pytest.mark.parametrize("ranks", [1, 8])
def test_on_a_gpu_frozen_weights_are_not_copied_and_get_no_gradient(ranks):
    layer, *arguments = abstract_layer(ranks, lora=moe.LoRA(16), param_dtype=jnp.bfloat16)
    step = jax.value_and_grad(lambda *arguments: jnp.sin(layer(*arguments)[0]).sum(), (0, 2))
    makers = makers_of_matrices(jax.make_jaxpr(step)(*arguments).jaxpr)
    # The one array is `down` for the spare slots, which the first matmul borrows for the second.
    assert [n for n in makers if n not in ("reshape", "pvary")] == ["moe_experts"] * (ranks > 1)
    calls = calls_in(step, *arguments)
    # None is repeated. The frozen matrices take four, which hide all tokens, sums and matrices that
    # cross. Two of those need their narrow rows first, and each of two adapters has two gradients.
    assert (calls["fused"], calls["grouped_matmul"]) == ((4, 6) if ranks > 1 else (0, 10))
    # Each pass borrows all adapters in one call, and their gradients return in one.
    assert calls["lend"] == 3 * (ranks > 1)


@pytest.mark.parametrize("axis", ["fsdp_axes", "tensor_axis"])
def test_on_a_gpu_sharded_adapters_hide_their_exchanges_too(axis):
    layer, *arguments = abstract_layer(8, replicas=2, lora=moe.LoRA(16), **{axis: "data"})
    step = jax.value_and_grad(lambda *arguments: jnp.sin(layer(*arguments)[0]).sum(), (0, 2))
    assert calls_in(step, *arguments)["fused"] == 4


def test_on_a_gpu_adapters_over_fp8_gather_and_sum_in_kernels():
    layer, *arguments = abstract_layer(1, lora=moe.LoRA(16), quantization="fp8")
    step = jax.value_and_grad(lambda *arguments: jnp.sin(layer(*arguments)[0]).sum(), (0, 2))
    calls = calls_in(step, *arguments)
    # The first matmul multiplies codes, so it needs its narrow rows first too.
    assert (calls["grouped_matmul"], calls["sum_by_token"]) == (11, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe.LoRA(0), "the rank of LoRA must be at least 1"),
        (lambda: moe.LoRA(4, alpha=0), "alpha must be positive"),
        (lambda: make_layer(cpu_group(), lora=4), "lora must be a LoRA or None"),
        (
            lambda: make_layer(cpu_group(), lora=moe.LoRA(4), experts=print),
            "lora applies to the lib",
        ),
    ],
)
def test_what_is_wrong_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_forward_mode_and_second_derivatives_under_vmap_and_scan(quantization):
    """Straight through the quantiser they are no true derivatives, but both modes must agree."""
    rng = np.random.default_rng(131)
    ep = moe.Group(Mesh(np.array(jax.devices()[:1]), ("ep",)), "ep")
    layer = make_layer(ep, lora=moe.LoRA(2), quantization=quantization)
    params, state = jax.device_get(layer.init(KEY))
    params, change = ({n: draw(rng, a.shape) / 4 for n, a in params.items()} for _ in range(2))
    x = draw(rng, (2, 4, HIDDEN))

    def loss(params):
        step = jax.vmap(lambda x: jnp.sin(layer(params, state, x)[0]))
        return jax.lax.scan(lambda x, _: (step(x), None), x, length=2)[0].sum()

    def along(gradients):
        return sum(jnp.vdot(gradients[name], change[name]) for name in change)

    @quick_jit
    def both_ways(params, change):
        (_, gradients), (slope, curvature) = jax.jvp(jax.value_and_grad(loss), [params], [change])
        backwards = jax.grad(lambda params: along(jax.grad(loss)(params)))(params)
        return jnp.stack([slope, along(curvature)]), jnp.stack([along(gradients), along(backwards)])

    forwards, backwards = jax.device_get(both_ways(params, change))
    assert abs(forwards).min() > 1e-3
    assert_close(forwards, backwards, tolerance=1e-4)
