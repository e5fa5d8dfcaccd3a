import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

import rigs
from cases import assert_close, draw

BATCH, LENGTH, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 4, 6, 16, 24, 8, 2
SHAPES = {
    "router": (HIDDEN, EXPERTS),
    "gate": (EXPERTS, HIDDEN, INTERMEDIATE),
    "up": (EXPERTS, HIDDEN, INTERMEDIATE),
    "down": (EXPERTS, INTERMEDIATE, HIDDEN),
}
X = np.zeros((BATCH, LENGTH, HIDDEN), np.float32)

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def make(ep, **options):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    defaults = sizes | {"num_experts": EXPERTS, "top_k": TOP_K, "rngs": nnx.Rngs(0)}
    return MoE(ep, **defaults | options)


def load(ep, weights, **options):
    layer = nnx.eval_shape(lambda: make(ep, **options))
    for name, weight in weights.items():
        setattr(layer, name, nnx.Param(weight))
    return layer


def cpu_group(types=(AxisType.Auto,) * 2, axes="ep"):
    return moe.Group(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "ep"), types), axes)


def with_gradients(function, weights, x, cotangent):
    """`function(weights, x)` returns the output, the balance loss and more statistics."""

    def objective(weights, x):
        y, balance_loss, *counts = function(weights, x)
        return (y * cotangent).sum() + balance_loss, (y, balance_loss, *counts)

    return jax.grad(objective, (0, 1), has_aux=True)(weights, x)


def run_layer(ep, options, weights, x, mask, cotangent):
    def call(weights, x):
        y, stats = load(ep, weights, **options)(x, mask)
        return y, *stats

    with jax.default_matmul_precision("highest"):
        return with_gradients(call, weights, x, cotangent)


def dense(chosen, kept, normalize, mask, weights, x):
    """Runs every expert on every token. `chosen` and `kept` are `[..., expert]` flags."""
    probabilities = jax.nn.softmax(x @ weights["router"])
    gates = jnp.where(kept, probabilities, 0)
    if normalize:
        gates /= jnp.where(chosen, probabilities, 0).sum(-1, keepdims=True)
    gate, up = (jnp.einsum("bth,ehf->btef", x, weights[name]) for name in ("gate", "up"))
    y = jnp.einsum("bte,btef,efh->bth", gates, jax.nn.silu(gate) * up, weights["down"])
    return y, EXPERTS * (chosen[mask].mean(0) / TOP_K) @ probabilities[mask].mean(0)


def careless_ragged_dot(rows, weights, group_sizes):
    """Like some kernels, it masks by multiplying, and leaves junk after the last group."""
    groups = (jnp.arange(len(rows))[:, None] >= group_sizes.cumsum()[None]).sum(1)
    result = jnp.einsum("mg,mk,gkn->mn", jax.nn.one_hot(groups, len(weights)), rows, weights)
    return result + jnp.where(groups < len(weights), 0, jnp.nan)[:, None]


@pytest.mark.rigs("cpu", "processes-direct")
@pytest.mark.any_rig
@pytest.mark.parametrize("grouped", [False, True], ids=["batched-auto", "grouped-explicit"])
def test_it_matches_a_dense_layer(rig, grouped):
    rng = np.random.default_rng(0)
    weights = {name: draw(rng, shape) / 4 for name, shape in SHAPES.items()}
    x, cotangent = draw(rng, (2, *X.shape))
    mask = rng.random(X.shape[:2]) < 0.8
    # In Ragged, some ranks overflow and others have rows to spare.
    options = {"data_axes": "data", "capacity_factor": 0.75, "normalize_top_k": not grouped}
    options["grouped_matmul"] = careless_ragged_dot if grouped else None

    def job(world):
        mesh = world.mesh((2, 2), ("data", "ep"), explicit=grouped)
        ep = world.group(mesh)
        padded = np.where(mask[..., None], x, np.nan)
        batch = world.put(mesh, (padded, mask, cotangent), P(("data", "ep")))
        program = jax.jit(functools.partial(run_layer, ep, options))
        return world.call(ep, program, world.put(mesh, weights, P()), *batch)

    gradients, (y, balance_loss, expert_load, dropped) = rig.run(job, 4)

    chosen = np.argsort(np.argsort(-x @ weights["router"])) < TOP_K
    wanted = (chosen & mask[..., None]).reshape(2, -1, 2, EXPERTS // 2)  # Replica, token, rank.
    if grouped:  # Each rank has 9 rows, which its experts fill in turn.
        kept = (wanted.sum(1).cumsum(-1) - wanted.sum(1))[:, None] + wanted.cumsum(1) <= 9
    else:  # Each expert has 3.
        kept = wanted.cumsum(1) <= 3
    assert wanted.sum((1, 3)).min() < 9
    kept = (kept & wanted).reshape(chosen.shape)
    reference = functools.partial(dense, chosen, kept, not grouped, mask)
    expected = quick_jit(functools.partial(with_gradients, reference))(weights, x, cotangent)
    jax.tree.map(assert_close, (gradients, (y, balance_loss)), jax.device_get(expected))
    np.testing.assert_array_equal(expert_load, chosen[mask].sum(0))
    assert dropped == wanted.sum() - kept.sum() > 0
    assert not y[~mask].any()


def test_dropless_with_one_choice_for_all_tokens_and_then_with_no_tokens():
    weights = {name: np.ones(shape, np.float32) / 16 for name, shape in SHAPES.items()}
    layer = load(cpu_group(axes=("data", "ep")), weights, capacity_factor=None)
    call, x = quick_jit(MoE.__call__), np.ones(X.shape, jnp.bfloat16)

    y, stats = jax.device_get(call(layer, x, np.ones(X.shape[:2], np.int64)))
    assert y.dtype == jnp.bfloat16
    assert_close(y, np.full(X.shape, INTERMEDIATE / 16 / (1 + np.exp(-1))), 2e-2)
    assert stats.expert_load.tolist() == [BATCH * LENGTH] * TOP_K + [0] * (EXPERTS - TOP_K)
    assert (stats.dropped, stats.balance_loss) == (0, pytest.approx(1))

    nothing = jax.device_get(call(layer, x, np.zeros(X.shape[:2], np.int64)))
    assert not any(leaf.any() for leaf in jax.tree.leaves(nothing))


def test_weights_are_created_sharded():
    ep = cpu_group((AxisType.Explicit,) * 2)
    layer = quick_jit(lambda: make(ep, param_dtype=jnp.bfloat16))()
    for name, shape in SHAPES.items():
        weight = getattr(layer, name)[...]
        sharding = NamedSharding(ep.mesh, P() if name == "router" else P("ep"))
        assert (weight.shape, weight.dtype) == (shape, jnp.bfloat16)
        assert weight.sharding.is_equivalent_to(sharding, weight.ndim)
        values = np.asarray(weight, np.float32)
        assert values.std() == pytest.approx(shape[-2] ** -0.5, rel=0.2)
        assert len(np.unique(values, axis=0)) == len(values)


@pytest.mark.parametrize(
    ("types", "data_axes"),
    [("Explicit Explicit", ()), ("Auto Explicit", "data"), ("Explicit Auto", "data")],
)
def test_it_traces_on_explicit_and_mixed_meshes(types, data_axes):
    ep = cpu_group(tuple(AxisType[name] for name in types.split()))
    with jax.set_mesh(ep.mesh):
        y, stats = jax.eval_shape(lambda x: make(ep, data_axes=data_axes)(x), X)
    assert (y.shape, [leaf.shape for leaf in stats]) == (X.shape, [(), (EXPERTS,), ()])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1"),
        ({"intermediate_size": 2.0}, TypeError, "intermediate_size must be a Python integer"),
        ({"num_experts": 0}, ValueError, "num_experts must be from 1 to 4096"),
        ({"top_k": 9}, ValueError, "top_k must be from 1 to 8"),
        ({"rngs": 0}, TypeError, "rngs must be an nnx.Rngs"),
        ({"data_axes": "ep"}, ValueError, "data_axes must be distinct mesh axes outside"),
        ({"data_axes": ("data", "data")}, ValueError, "data_axes must be distinct"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor must be positive"),
        ({"normalize_top_k": 1}, TypeError, "normalize_top_k must be True or False"),
        ({"grouped_matmul": "fast"}, TypeError, "grouped_matmul must be a function"),
        ({"chunks": 0}, ValueError, "chunks must be at least 1"),
        ({"wire": "int8"}, ValueError, "wire must be one of"),
        ({"param_dtype": jnp.float8_e4m3fn}, TypeError, "param_dtype must .* at least 16 bits"),
        ({"param_dtype": jnp.int8}, TypeError, "param_dtype must be a float dtype"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        make(cpu_group(), **options)


@pytest.mark.parametrize(
    ("x", "mask", "error", "message"),
    [
        (X.astype(np.int32), None, TypeError, "x must have a float dtype"),
        (X[..., 1:], None, ValueError, r"x must have shape \[batch, ..., 16\]"),
        (X, X[..., 0], TypeError, "mask must have dtype bool"),
        (X, X > 0, ValueError, r"mask must have shape \(4, 6\)"),
    ],
)
def test_wrong_inputs(x, mask, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: make(cpu_group())(x, mask))


def test_other_mistakes():
    ep = cpu_group()
    with pytest.raises(TypeError, match=r"group must be a jax_moe_comm\.Group"):
        make(ep.mesh)
    with pytest.raises(ValueError, match="grouped_matmul must return shape"):
        jax.eval_shape(lambda: make(ep, grouped_matmul=lambda rows, *_: rows)(X))
    weights = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
    with pytest.raises(ValueError, match="router, gate, up and down must have shapes"):
        jax.eval_shape(lambda: load(ep, weights | {"down": weights["up"]})(X))


def test_the_package_does_not_import_flax():
    code = "import sys, jax_moe_comm; print('flax imported:', 'flax' in sys.modules)"
    assert "flax imported: False" in rigs.run_alone("-c", code, JAX_PLATFORMS="cpu")
