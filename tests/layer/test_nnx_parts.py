"""Every router and kind of expert matches a dense layer, on every kind of mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._matmul.groups import row_biases
from jax_moe_comm.nnx import (
    ClampedSwiGLU,
    GeGLU,
    LoRA,
    MoE,
    Router,
    SharedExperts,
    SquaredReLU,
    SwiGLU,
)

import layer_oracle
from cases import assert_close, draw
from test_nnx import X, careless_ragged_dot, cpu_group, make, quick_jit

HIDDEN, INTERMEDIATE, EXPERTS = 16, 8, 8
GROUPED = Router(score="sigmoid", num_groups=4, top_groups=2, selection_bias=True, scale=2.5)
BIASED = {"router": Router(logit_bias=True), "experts": ClampedSwiGLU(limit=1, alpha=1.5)}
CASES = {
    # name: the sizes of (data, ep, tensor), whether axes are Explicit, x's shape, and options
    "groups, shared, fsdp": (
        (2, 2, 1), False, (4, 30),
        {"router": GROUPED, "shared_experts": SharedExperts(12), "fsdp_axes": "data"},
    ),
    "biases, fsdp and tensor": (
        (2, 2, 2), True, (1, 131),
        BIASED | {"shared_experts": SharedExperts(4, gated=True)}
        | {"fsdp_axes": "data", "data_axes": "data", "tensor_axis": "tensor"},
    ),
    "latent, weighted inputs, tensor": (
        (1, 2, 2), False, (3, 5),
        {"router": Router(score="sigmoid", weight_inputs=True), "experts": SquaredReLU()}
        | {"latent_size": 6, "normalize_top_k": False, "tensor_axis": "tensor"},
    ),
    "one weighted input, biases, capacity": (
        (2, 2, 1), True, (2, 6),
        BIASED | {"router": Router(weight_inputs=True), "top_k": 1, "normalize_top_k": False}
        | {"capacity_factor": EXPERTS, "data_axes": "data"},
    ),
    "a user's matmul, fsdp and tensor": (
        (2, 2, 2), False, (1, 127),
        BIASED | {"grouped_matmul": careless_ragged_dot, "fsdp_axes": "data"}
        | {"tensor_axis": "tensor"},
    ),
    "clamps, best of a group, identity, seven experts": (
        (1, 4, 2), False, (2, 41),
        {"router": Router(score="sqrt_softplus", num_groups=3, top_groups=2, scores_per_group=1,
                          identity_experts=2), "num_experts": 7, "latent_size": 6}
        | {"experts": SwiGLU(limit=0.5), "tensor_axis": "tensor"}
        | {"shared_experts": SharedExperts(4, scale=0.5, kind=SwiGLU(limit=1, clamps_silu=True))},
    ),
    "gelu, capped logits, ranks with no expert": (
        (1, 4, 1), True, (3, 2),
        {"router": Router(score="sigmoid", selection_bias=True, selects_by_logits=True,
                          logit_cap=1), "experts": GeGLU(approximate=True), "num_experts": 5},
    ),
    "no biases, seven experts, capacity": (
        (1, 2, 1), False, (2, 7),
        {"experts": ClampedSwiGLU(limit=1, biases=False), "num_experts": 7}
        | {"capacity_factor": 7 / 3},
    ),
    "no biases, balanced": (
        (1, 2, 1), False, (2, 60), {"experts": ClampedSwiGLU(limit=1, biases=False)},
    ),
    "adapters, biases, fsdp and tensor": (
        (2, 2, 2), True, (1, 331),
        BIASED | {"lora": LoRA(3, alpha=2), "shared_experts": SharedExperts(4, gated=True)}
        # Each device then has 8 columns, the fewest with which `direct` fuses its exchanges.
        | {"fsdp_axes": "data", "tensor_axis": "tensor", "intermediate_size": 16},
    ),
    "adapters, one rank, chunks": (
        (1, 1, 1), False, (3, 5), {"lora": LoRA(1), "experts": SquaredReLU(), "chunks": 2},
    ),
    "adapters, capacity": ((1, 2, 1), False, (2, 6), {"lora": LoRA(2), "capacity_factor": EXPERTS}),
    "adapters, a user's matmul": (
        (1, 2, 1), False, (2, 6), {"lora": LoRA(2), "grouped_matmul": careless_ragged_dot},
    ),
}  # fmt: skip


def abstract_group(ranks):
    return moe.Group(AbstractMesh((ranks,), ("ep",)), "ep", transport="xla")


def abstract_layer(ep, **options):
    sizes = {"intermediate_size": INTERMEDIATE, "num_experts": EXPERTS, "top_k": 3} | options
    return nnx.eval_shape(lambda: MoE(ep, HIDDEN, rngs=nnx.Rngs(0), **sizes))


@pytest.mark.rigs("cpu", "processes-direct")
@pytest.mark.any_rig
@pytest.mark.parametrize("name", CASES)
def test_it_matches_a_dense_layer(rig, name):
    mesh_shape, explicit, shape, options = CASES[name]
    rng, options = np.random.default_rng(80), {"top_k": 3} | options
    parts = {key: value for key, value in options.items() if "_ax" not in key}
    weights = layer_oracle.draw_like(rng, abstract_layer(abstract_group(mesh_shape[1]), **parts))
    x, cotangent = draw(rng, (2, *shape, HIDDEN))
    mask = rng.random(shape) < 0.9

    def job(world):
        mesh = world.mesh(mesh_shape, ("data", "ep", "tensor"), explicit)
        ep = world.group(mesh)
        abstract = abstract_layer(ep, **options)

        def objective(weights, x, mask, cotangent):
            layer = layer_oracle.with_weights(abstract, weights)
            y, stats, details = layer(x, mask, return_details=True, out_sharding=P())
            loss = (y * cotangent).sum() + stats.balance_loss + details.z_loss
            return loss, (y, stats, details)

        arguments = weights, np.where(mask[..., None], x, np.nan), mask, cotangent
        with jax.default_matmul_precision("highest"):
            program = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
            return world.call(ep, program, *world.put(mesh, arguments, P()))

    (d_weights, d_x), (y, stats, details) = rig.run(job, np.prod(mesh_shape))

    chosen = layer_oracle.choose(weights, x[mask], **options)
    dense = functools.partial(layer_oracle.dense, chosen=chosen, **options)
    results = y[mask], stats.balance_loss, details.z_loss
    jax.tree.map(assert_close, results, dense(np, weights=weights, x=x[mask]))
    np.testing.assert_array_equal(stats.expert_load, chosen.sum(0))
    rows = chosen[:, : options.get("num_experts", EXPERTS)].sum()
    assert (stats.dropped, details.rank_rows.sum()) == (0, rows)
    assert np.sort(details.expert_ids[mask]).ravel().tolist() == chosen.nonzero()[1].tolist()
    assert (details.expert_ids[~mask] == -1).all() and not details.probabilities[~mask].any()
    assert_close(details.probabilities[mask], layer_oracle.probabilities(weights, x[mask], **parts))
    assert not y[~mask].any() and not d_x[~mask].any()

    def dense_objective(weights, x):
        y, *losses = dense(jnp, weights=weights, x=x)
        return (y * cotangent[mask]).sum() + sum(losses)

    expected = jax.device_get(quick_jit(jax.grad(dense_objective, (0, 1)))(weights, x[mask]))
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), (d_weights, d_x[mask]), expected)


def test_the_gradient_of_an_unused_row_reaches_no_bias():
    """Only the GPU's matmul leaves such rows unwritten, so here the NaN is put in by hand."""
    sizes = np.int32([2, 1])
    _, pull_back = jax.vjp(lambda b: row_biases(b, sizes, 4), jnp.ones((2, 1)))
    assert pull_back(np.float32([[1], [2], [4], [np.nan]]))[0].tolist() == [[3], [4]]


class NoisyRouter(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.rngs = nnx.Linear(HIDDEN, EXPERTS, use_bias=False, rngs=rngs), rngs

    def __call__(self, x):
        self.rngs.default()  # A router with noise changes its state like this.
        probabilities = jax.nn.softmax(self.linear(x))
        weights, expert_ids = jax.lax.top_k(probabilities, 3)
        return expert_ids.astype(jnp.uint8), weights, probabilities


class OneMatrix(nnx.Module):
    def __init__(self, weights):
        self.weights = nnx.Param(jnp.asarray(weights))
        self.signs = jnp.where(jnp.arange(len(weights)) % 2 == 0, 1.0, -1.0)  # Not a variable.

    def __call__(self, rows, group_sizes):
        return careless_ragged_dot(rows, self.weights[...] * self.signs[:, None, None], group_sizes)


def test_a_users_router_and_experts():
    rng = np.random.default_rng(81)
    matrices, x = draw(rng, (EXPERTS, HIDDEN, HIDDEN)), draw(rng, (3, 33, HIDDEN))
    parts = {"router": NoisyRouter(nnx.Rngs(0)), "experts": OneMatrix(matrices)}
    layer = make(cpu_group(), top_k=3, data_axes="data", **parts)
    assert layer.experts.weights[...].sharding.spec == layer.experts.signs.sharding.spec == P("ep")
    moments = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param).opt_state[0].mu
    assert moments.experts.weights.out_sharding == ("ep",)

    @nnx.jit
    def step(layer):
        def loss(layer):
            y, *statistics = layer(x, return_details=True)
            return jnp.sin(y).sum(), (y, *statistics)

        return nnx.grad(loss, has_aux=True)(layer)

    def dense(router, matrices):
        scores = jax.nn.softmax(x @ router)
        scores = jnp.where(jnp.argsort(jnp.argsort(-scores)) < 3, scores, 0)
        y = jnp.einsum("bte,bth,ehn,e->btn", scores, x, matrices, np.float32([1, -1] * 4))
        return jnp.sin(y).sum(), y

    count = int(layer.router.rngs.default.count[...])
    gradients, (y, stats, details) = jax.device_get(step(layer))
    assert layer.router.rngs.default.count[...] == count + 1
    reference = quick_jit(jax.grad(dense, (0, 1), has_aux=True))
    expected = jax.device_get(reference(np.asarray(layer.router.linear.kernel[...]), matrices))
    actual = (gradients.router.linear.kernel[...], gradients.experts.weights[...]), y
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), actual, expected)
    assert (stats.dropped, details.z_loss) == (0, None)
    assert np.ptp(details.rank_rows.reshape(2, 2), axis=1).max() <= 1  # It has balanced.


def test_choices_of_experts_that_do_not_exist_count_as_dropped():
    def router(x):
        ones = jnp.ones_like(x[..., :EXPERTS])
        return jnp.tile(jnp.array([0, EXPERTS]), (*x.shape[:-1], 1)), ones[..., :2], ones

    stats = quick_jit(lambda: make(cpu_group(), router=router)(X)[1])()
    assert stats.dropped == stats.expert_load[0] == X[..., 0].size


def test_the_selection_bias_is_not_trained_and_moves_towards_an_even_load():
    layer = make(cpu_group(), router=GROUPED, param_dtype=jnp.bfloat16)
    assert "selection_bias" not in nnx.state(layer, nnx.Param)
    load = np.array([0, 9, 4, 4, 5, 3, 4, 3], np.uint16)
    layer.update_selection_bias(load)
    nnx.jit(MoE.update_selection_bias)(layer, load, 0.25)
    assert_close(np.asarray(layer.selection_bias[...]), 0.251 * np.sign(4.0 - load))
    with pytest.raises(ValueError, match=r"expert_load must have shape \(8,\)"):
        layer.update_selection_bias(load[1:])
    with pytest.raises(ValueError, match="the layer has no selection bias"):
        abstract_layer(cpu_group()).update_selection_bias(load)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_router_multiplies_at_the_highest_precision(dtype):
    layer = abstract_layer(cpu_group(), param_dtype=dtype, capacity_factor=1)
    text = jax.jit(MoE.__call__).lower(layer, X.astype(dtype)).as_text()
    (exact,) = [line for line in text.splitlines() if "HIGHEST" in line]
    assert exact.endswith(f"x{EXPERTS}xf32>")


def test_saturated_sigmoids_still_choose_the_highest_logits():
    abstract = abstract_layer(cpu_group(), router=Router(score="sigmoid"))
    weights = layer_oracle.draw_like(np.random.default_rng(82), abstract)
    weights["router"][:] = 2 + np.arange(EXPERTS)
    x = np.float32([[1] * HIDDEN, [-9] * HIDDEN])
    y, stats = quick_jit(MoE.__call__)(layer_oracle.with_weights(abstract, weights), x)
    assert stats.expert_load.tolist() == [1, 1, 1, 0, 0, 1, 1, 1]
    assert np.isfinite(y).all() and np.isfinite(stats.balance_loss)


def test_a_router_that_cannot_learn_is_warned_of(recwarn):
    abstract_layer(cpu_group(), top_k=1, normalize_top_k=False)
    assert not recwarn
    abstract_layer(cpu_group(), top_k=1)
    (warning,) = recwarn
    assert "pass normalize_top_k=False" in str(warning.message)
    assert warning.filename == __file__


def returning(*widths):
    return lambda x: [x[..., :w].astype(int if i == 0 else float) for i, w in enumerate(widths)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"router": Router(score="tanh")}, "score must be one of"),
        (lambda: {"router": Router(num_groups=3)}, "num_groups must divide the 8 experts"),
        (lambda: {"router": Router(num_groups=2, top_groups=3)}, "top_groups must be from 1 to 2"),
        (lambda: {"router": Router(num_groups=8, top_groups=1)}, "1 experts to choose from"),
        (lambda: {"router": Router(scale=0)}, "scale must be positive"),
        (lambda: {"router": Router}, r"router must be a Router\(\)"),
        (lambda: {"router": returning(2, 2)}, r"router must return \(expert_ids, weights, prob"),
        (lambda: {"router": returning(2, 3, 8)}, "the weights that router returns must have shape"),
        (lambda: {"experts": SquaredReLU}, r"experts must be SwiGLU\(\)"),
        (lambda: {"experts": ClampedSwiGLU(limit=-1)}, "limit must be positive"),
        (lambda: {"experts": OneMatrix(X)}, r"but (weights|signs) has shape \(4,"),
        (lambda: {"experts": OneMatrix(np.ones((8, 16, 3)))}, "experts must return shape"),
        (lambda: {"experts": OneMatrix(X), "tensor_axis": "data"}, "tensor_axis applies to"),
        (lambda: {"shared_experts": 4}, "shared_experts must be a SharedExperts"),
        (lambda: {"latent_size": 0}, "latent_size must be at least 1"),
        (lambda: {"fsdp_axes": "ep"}, "fsdp_axes must be distinct mesh axes outside"),
        (lambda: {"fsdp_axes": "data", "tensor_axis": "data"}, "tensor_axis must be a mesh axis"),
        (
            lambda: {"fsdp_axes": "data", "latent_size": 3},
            "latent_size must be a multiple of the 2",
        ),
        (lambda: {"tensor_axis": "data", "intermediate_size": 3}, "2 devices along tensor_axis"),
    ],
)
def test_wrong_parts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: make(cpu_group(), **options())(X))
