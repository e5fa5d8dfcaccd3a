"""`quantization="fp8"` against NumPy, which adds up scaled products of codes 128 at a time."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

import layer_oracle
from cases import assert_close, assert_same, draw
from test_nnx import cpu_group, quick_jit
from test_nnx_meshes import ALL_AXES, EXPLICIT, cube_group
from test_nnx_parts import abstract_group

E4M3, KEY, EXPERTS, TOP_K = ml_dtypes.float8_e4m3fn, jax.random.key(0), 3, 2
MATRICES = "gate", "up", "down"


def make_layer(ep, widths=(256, 256), **options):
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "quantization": "fp8"}
    return moe.Layer(ep, *widths, **sizes | options)


def expected(arrays, x, lora, cotangent):
    """The output by NumPy, and the gradients of a layer whose roundings are constants."""
    chosen, errors, outputs = layer_oracle.choose(arrays, x, TOP_K), [], []
    for e in range(EXPERTS):

        def linear(name, x, e=e):
            y, values = layer_oracle.fp8_product(x, arrays[name][e], arrays[f"{name}_scales"][e])
            errors.append(values - x)
            if lora:
                y += values @ arrays[f"{name}_lora_a"][e] @ arrays[f"{name}_lora_b"][e]
            return y

        gate, up = linear("gate", x), linear("up", x)
        outputs.append(linear("down", gate / (1 + np.exp(-gate)) * up))

    def combine(xp, router, x, outputs):
        factors = xp.where(chosen, xp.exp(x @ router), 0)
        factors /= factors.sum(1, keepdims=True)
        return sum(factors[:, [e]] * output for e, output in enumerate(outputs))

    def straight_through(trained, x):
        matrices = {
            name: layer_oracle.widened(arrays[name], arrays[f"{name}_scales"]) for name in MATRICES
        }
        weights = layer_oracle.merged({"router": arrays["router"]} | matrices | trained, lora)
        results = []
        for e in range(EXPERTS):
            gate, up = ((x + errors[3 * e]) @ weights[name][e] for name in ("gate", "up"))
            results.append((jax.nn.silu(gate) * up + errors[3 * e + 2]) @ weights["down"][e])
        return (combine(jnp, weights["router"], x, results) * cotangent).sum()

    trained = {n: a for n, a in arrays.items() if ("_lora_" in n if lora else n == "router")}
    gradients = jax.device_get(quick_jit(jax.grad(straight_through, (0, 1)))(trained, x))
    return combine(np, arrays["router"], x, outputs), gradients


def assert_alike(is_on_gpu, ours, theirs):
    """A sum's last bit can move an activation to the next code, so a few rows differ by that.

    Hopper adds a block's products with fewer bits, which moves one in most rows. Leaving out the
    quantising would change every row by 4e-2.
    """
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1).max()
    assert np.median(errors) < (5e-3 if is_on_gpu else 2e-4)
    assert errors.max() < (3e-2 if is_on_gpu else 1e-2)


CASES = {
    # name: the sizes of (data, ep, tensor), tokens, and options
    "one rank, short blocks": ((1, 1, 1), 9, {"widths": (136, 200)}),
    "balanced": ((1, 2, 1), 700, {"widths": (128, 128)}),
    "balanced, more ranks than choices": ((1, 3, 1), 900, {"widths": (144, 128)}),
    "a small batch, fsdp and tensor": ((2, 2, 2), 12, ALL_AXES),
    "adapters, fsdp and tensor": ((2, 2, 2), 12, {"lora": moe.LoRA(2), **ALL_AXES}),
    "adapters, capacity": ((1, 2, 1), 6, {"lora": moe.LoRA(2), "capacity_factor": EXPERTS}),
}


@pytest.mark.rigs("cpu", "processes-direct")
@pytest.mark.any_rig
@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_same_arithmetic_in_numpy(rig, name):
    (mesh_shape, tokens, options), rng = CASES[name], np.random.default_rng(150)
    parts = {key: value for key, value in options.items() if "_ax" not in key}
    abstract = make_layer(abstract_group(mesh_shape[1]), **parts)

    def values(name, like):
        if name.endswith("_scales"):
            return rng.uniform(0.02, 0.1, like.shape).astype(np.float32)
        return draw(rng, like.shape, E4M3) if name in MATRICES else draw(rng, like.shape) / 16

    params, state = ({n: values(n, a[n]) for n in a} for a in jax.eval_shape(abstract.init, KEY))
    x, cotangent = draw(rng, (2, tokens, abstract.hidden_size))

    def job(world):
        mesh = world.mesh(mesh_shape, ("data", "ep", "tensor"))
        layer = make_layer(world.group(mesh), **options)

        def step(params, state, x, cotangent):
            y, pull_back = jax.vjp(lambda params, x: layer(params, state, x)[0], params, x)
            return layer(params, state, x)[0], y, pull_back(cotangent)

        with jax.default_matmul_precision("highest"):
            arguments = world.put(mesh, (params, state, x, cotangent), P())
            return world.call(layer.group, jax.jit(step), *arguments)

    results = rig.run(job, np.prod(mesh_shape))
    y, gradients = expected(params | state, x, options.get("lora"), cotangent)
    jax.tree.map(functools.partial(assert_alike, rig.kind != "cpu"), results, (y, y, gradients))


def test_first_values_are_the_plain_layers_quantised_on_any_mesh():
    plain = jax.device_get(make_layer(cpu_group(), (256, 512), quantization=None).init(KEY)[0])
    params, state = make_layer(cube_group(EXPLICIT), (256, 512), **ALL_AXES).init(KEY)
    assert list(params) == ["router"] and state["up"].dtype == E4M3
    assert (state["up"].shape, state["up_scales"].shape) == ((4, 512, 256), (4, 4, 2))
    assert state["up_scales"].sharding.spec == P("ep", "tensor", "data")
    for name in MATRICES:
        values = layer_oracle.widened(*jax.device_get((state[name], state[f"{name}_scales"])))
        np.testing.assert_allclose(values, plain[name], rtol=2**-4, atol=1e-6)


def test_a_plan_and_bfloat16_tokens():
    layer, x = make_layer(cpu_group()), draw(np.random.default_rng(151), (8, 256), jnp.bfloat16)
    params, state = layer.init(KEY)
    planned, *moved = layer.with_plan(params, state, np.array([2, 0, 1, 2, -1, 0]))
    y, planned_y = jax.device_get((layer(params, state, x)[0], planned(*moved, x)[0]))
    assert_close(planned_y.astype(np.float32), y.astype(np.float32), tolerance=1e-2)
    # Tokens that cross the wire keep the codes that they would get on one rank.
    alone = make_layer(
        moe.Group(jax.make_mesh((1,), ("ep",)), "ep"), top_k=1, normalize_top_k=False
    )
    sharded = make_layer(cpu_group(), top_k=1, normalize_top_k=False)
    assert_same(*(np.asarray(each(*each.init(KEY), x)[0]) for each in (alone, sharded)))


def test_tokens_of_a_large_batch_cross_as_codes_that_go_straight_into_the_matmul():
    layer = make_layer(moe.Group(abstract_group(2).mesh, "ep", transport="direct"))
    arguments = *jax.eval_shape(layer.init, KEY), jax.ShapeDtypeStruct((280, 256), jnp.bfloat16)
    text = jax.jit(layer).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = re.findall(r"@jax_moe_comm_forward_pass.*: \((.*)\) ->", text)
    assert "280x256xf8E4M3FN" in call and "bf16" not in call


def differentiate_the_state(layer):
    params, state = jax.eval_shape(layer.init, KEY)
    gradient = jax.grad(lambda *arrays: layer(*arrays, jnp.ones((4, 256)))[0].sum(), 1)
    jax.eval_shape(gradient, params, state)


def call_with_widened_state(layer):
    params, state = layer.init(KEY)
    layer(params, jax.tree.map(lambda a: a.astype(np.float32), state), jnp.ones((4, 256)))


@pytest.mark.parametrize(
    ("options", "use", "message"),
    [
        ({"quantization": "int8"}, print, "quantization must be None or 'fp8'"),
        ({"experts": print}, print, "quantization applies to the library's experts"),
        ({"grouped_matmul": print}, print, "leave grouped_matmul out"),
        (
            {"widths": (384, 128), "fsdp_axes": "data"},
            print,
            "hidden_size must be .* blocks of 128",
        ),
        ({}, differentiate_the_state, "fp8 weights and their scales have no gradient"),
        ({}, call_with_widened_state, "gate must have dtype float8_e4m3fn"),
    ],
)
def test_what_is_wrong_is_named(options, use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(make_layer(cpu_group(), **options))
