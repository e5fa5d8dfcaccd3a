"""One rank's experts, forwards and backwards, against NumPy in float64.

The checks run on the default device, so test_experts_gpu.py has the kernels pass the same ones.
"""

import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_moe_comm as moe
from jax_moe_comm._experts import Settings, passes, run_experts
from jax_moe_comm._experts.primitive import run
from jax_moe_comm._experts.steps import sorted_like
from jax_moe_comm._matmul import fp8
from jax_moe_comm._parts.weights import MATRICES

import layer_oracle

KINDS = {"swiglu": moe.SwiGLU(), "clamped": moe.ClampedSwiGLU(limit=1), "relu": moe.SquaredReLU()}
RARER_KINDS = {
    "limited": moe.SwiGLU(limit=0.7),
    "limited silu": moe.SwiGLU(limit=0.7, clamps_silu=True),
    "gelu": moe.GeGLU(),
    "tanh gelu": moe.GeGLU(approximate=True),
}
KINDS |= RARER_KINDS
# Of an array's error, as a share of its largest value. float32 is multiplied in full precision.
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    top_k: int
    hidden: int
    inner: int
    members: tuple
    kind: str = "swiglu"
    dtype: str = "bfloat16"
    rank: int = 0  # Of the adapters.
    is_fp8: bool = False

    @property
    def tolerance(self):
        """In fp8, a sum's last bit can change a block's scale, and so how all of it is rounded."""
        return 0.1 if self.is_fp8 else TOLERANCES[self.dtype]

    @property
    def settings(self):
        rows = self.tokens * self.top_k
        kind, dtype = KINDS[self.kind], jnp.dtype(self.dtype)
        return Settings(kind, dtype, rows, self.members, False, "highest", 0, rows)

    def draw_ids(self, rng):
        slots, shape = sum(self.members), (self.tokens, self.top_k)
        yield rng.integers(0, slots, shape)
        yield rng.choice(slots + 2, shape, p=rng.dirichlet(np.full(slots + 2, 0.4))) - 1
        yield np.full(shape, slots - 1)
        yield rng.choice([-(2**31), 2**31 - 1, slots], shape)

    def draw_arrays(self, rng):
        slots, up = sum(self.members), (self.hidden, self.inner)
        shapes = dict.fromkeys(KINDS[self.kind]._inputs, up) | {"down": up[::-1]}
        arrays = {n: rng.normal(size=(slots, *s)) / max(s[0], 1) ** 0.5 for n, s in shapes.items()}
        if self.kind == "clamped":
            arrays |= {f"{n}_bias": rng.normal(size=(slots, s[1])) / 2 for n, s in shapes.items()}
        for name, (inputs, outputs) in shapes.items() if self.rank else ():
            arrays[f"{name}_lora_a"] = rng.normal(size=(slots, inputs, self.rank)) / inputs**0.5
            arrays[f"{name}_lora_b"] = rng.normal(size=(slots, self.rank, outputs)) / self.rank**0.5
        arrays["x"] = rng.normal(size=(self.tokens, self.hidden))
        if self.kind == "clamped":
            # The derivative jumps at the limit, so here the sums must be exact in any order.
            coarse = arrays.keys() - {"down", "down_bias"}
            arrays |= {name: np.round(arrays[name] * 32) / 32 for name in coarse}
        arrays = {name: array.astype(self.dtype) for name, array in arrays.items()}
        for name, (inputs, outputs) in shapes.items() if self.is_fp8 else ():
            arrays[name] = rng.normal(size=(slots, outputs, inputs)).astype(jnp.float8_e4m3fn)
            scales = rng.uniform(0.5, 1.5, (slots, -(-outputs // 128), -(-inputs // 128)))
            arrays[f"{name}_scales"] = np.float32(scales / inputs**0.5)
        return arrays | {"weights": np.float32(rng.normal(size=(self.tokens, self.top_k)))}

    def trained(self, arrays):
        frozen = MATRICES if self.is_fp8 else ()
        return {n: array for n, array in arrays.items() if n.removesuffix("_scales") not in frozen}

    def call(self, ids, arrays):
        ends = np.cumsum(self.members)[:-1]
        members = {
            n: jnp.split(a, ends) if ends.size else [a] for n, a in arrays.items() if n in MATRICES
        }
        return run_experts(self.settings, ids, arrays | members)[0]


def activation(kind, hidden):
    """Its value, and its derivative by each projection."""
    if kind in RARER_KINDS:

        def value(gate, up):
            return layer_oracle.gated(np, KINDS[kind], hidden["gate"] + gate, hidden["up"] + up)

        slopes = (
            (value(1e-9, 0) - value(-1e-9, 0)) / 2e-9,
            (value(0, 1e-9) - value(0, -1e-9)) / 2e-9,
        )
        return value(0, 0), dict(zip(("gate", "up"), slopes, strict=True))
    if kind == "relu":
        positive = np.maximum(hidden["up"], 0)
        return positive**2, {"up": 2 * positive}
    limit, alpha, offset = (1, 1.702, 1) if kind == "clamped" else (np.inf, 1, 0)
    gate, up = np.minimum(hidden["gate"], limit), np.clip(hidden["up"], -limit, limit) + offset
    share = 1 / (1 + np.exp(-alpha * gate))
    return gate * share * up, {
        "gate": np.heaviside(limit - hidden["gate"], 0.5)
        * up
        * share
        * (1 + alpha * gate * (1 - share)),
        "up": np.heaviside(limit - abs(hidden["up"]), 0.5) * gate * share,
    }


def oracle(case, ids, arrays, dy, rounds_before_bias):
    """The result, and the gradient of each array. The projections are rounded, as they are kept."""
    arrays, dy = jax.tree.map(np.float64, (arrays, dy))
    as_inputs = layer_oracle.fp8_values if case.is_fp8 else np.asarray
    for name in arrays.keys() & MATRICES if case.is_fp8 else ():
        arrays[name] = layer_oracle.widened(arrays[name], arrays[f"{name}_scales"])
    y, gradients = np.zeros_like(dy), jax.tree.map(np.zeros_like, arrays)

    adapted = [name for name in MATRICES if f"{name}_lora_a" in arrays]
    for name in adapted:
        arrays[name] = arrays[name] + arrays[f"{name}_lora_a"] @ arrays[f"{name}_lora_b"]

    def rounded(values):
        return np.float64(values.astype(case.dtype))

    for slot in range(sum(case.members)):
        tokens, choices = np.nonzero(ids == slot)
        x, factors = as_inputs(arrays["x"][tokens]), arrays["weights"][tokens, choices][:, None]
        bias = {n[:-5]: array[slot] for n, array in arrays.items() if n.endswith("_bias")}
        hidden = {name: x @ arrays[name][slot] for name in KINDS[case.kind]._inputs}
        hidden = {
            n: rounded((rounded(h) if rounds_before_bias else h) + bias.get(n, 0))
            for n, h in hidden.items()
        }
        activated, slopes = activation(case.kind, hidden)
        activated = as_inputs(activated)
        output = activated @ arrays["down"][slot] + bias.get("down", 0)
        np.add.at(y, tokens, factors * output)
        gradients["weights"][tokens, choices] = (output * dy[tokens]).sum(1)
        d_output = factors * dy[tokens]
        d_outputs = {n: slope * (d_output @ arrays["down"][slot].T) for n, slope in slopes.items()}
        for name, gradient in (d_outputs | {"down": d_output}).items():
            gradients[name][slot] = (activated if name == "down" else x).T @ gradient
            if bias:
                gradients[f"{name}_bias"][slot] = gradient.sum(0)
            if name != "down":
                np.add.at(gradients["x"], tokens, gradient @ arrays[name][slot].T)
    for name in adapted:
        a, b = (np.nan_to_num(arrays[f"{name}_lora_{each}"]) for each in "ab")
        gradients[f"{name}_lora_a"], gradients[f"{name}_lora_b"] = (
            gradients[name] @ b.mT,
            a.mT @ gradients[name],
        )
    return y, gradients


def assert_near(got, expected, tolerance, label):
    error = abs(np.float64(got) - expected).max(initial=0)
    assert error <= tolerance * abs(expected).max(initial=0), f"{label}: off by {error}"


def check(case):
    """Tokens with no choice, their weights and the empty slots' arrays hold NaNs."""
    rng = np.random.default_rng(0)

    @jax.jit
    def both_passes(ids, arrays, dy):
        y, pull_back = jax.vjp(lambda own: case.call(ids, arrays | own), case.trained(arrays))
        return case.call(ids, arrays), y, *pull_back(dy)

    for ids in case.draw_ids(rng):
        arrays = case.draw_arrays(rng)
        dy = rng.normal(size=arrays["x"].shape).astype(case.dtype)
        is_chosen = (ids >= 0) & (ids < sum(case.members))
        is_empty = ~np.isin(np.arange(sum(case.members)), ids)
        arrays["weights"][~is_chosen] = arrays["x"][~is_chosen.any(1)] = np.nan
        dy[~is_chosen.any(1)] = np.nan
        for array in arrays.values():
            if array.ndim == 3:
                array[is_empty] = np.nan
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            inferred, y, gradients = jax.device_get(both_passes(np.int32(ids), arrays, dy))
        np.testing.assert_array_equal(inferred, y)
        expected_y, expected = oracle(case, ids, arrays, dy, jax.default_backend() == "cpu")
        assert_near(y, expected_y, case.tolerance, f"y of {case}")
        is_written = ~is_empty | (np.arange(len(is_empty)) < case.members[0])
        for name, gradient in gradients.items():
            part = is_written if gradient.ndim == 3 else ...
            assert_near(gradient[part], expected[name][part], case.tolerance, f"{name} of {case}")


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    case=st.builds(
        Case,
        tokens=st.sampled_from([40, 1, 150]),
        top_k=st.sampled_from([3, 1]),
        hidden=st.sampled_from([24, 7]),
        inner=st.sampled_from([16, 70]),
        members=st.sampled_from([(3, 3), (1,), (5,)]),
        kind=st.sampled_from(["swiglu", "clamped", "relu"]),
        dtype=st.sampled_from(list(TOLERANCES)),
    )
)
def test_both_passes_match_numpy(case):
    check(case)


@pytest.mark.parametrize(
    "case",
    [Case(40, 3, 24, 16, (3, 3), rank=3), Case(9, 2, 7, 16, (2,), "limited silu", "float32", 2)],
    ids=repr,
)
def test_adapters_match_numpy(case):
    check(case)


@pytest.mark.parametrize(
    "case",
    [
        Case(40, 3, 136, 144, (2, 1), rank=3, is_fp8=True),
        Case(20, 2, 24, 16, (2,), "relu", "float32", is_fp8=True),
    ],
    ids=repr,
)
def test_fp8_experts_match_numpy(case):
    check(case)


def check_sorting(tokens, top_k, slots, rows):
    settings = dataclasses.replace(Case(tokens, top_k, 8, 8, (slots,)).settings, rows=rows)
    sort = jax.jit(lambda ids: run(passes._sort, settings, ids, like=sorted_like(settings, ids)))
    for ids in Case(tokens, top_k, 8, 8, (slots,)).draw_ids(np.random.default_rng(1)):
        flat = ids.ravel()
        valid = np.flatnonzero((flat >= 0) & (flat < slots))
        order = valid[np.argsort(flat[valid], kind="stable")][:rows]
        choice_rows = np.full(flat.size, -1)
        choice_rows[order] = np.arange(len(order))
        row_choices = np.pad(order, (0, rows - len(order)), constant_values=-1)
        sizes = np.bincount(flat[order], minlength=slots)
        expected = sizes, choice_rows.reshape(ids.shape), row_choices, row_choices // top_k
        np.testing.assert_equal(jax.tree.leaves(jax.device_get(sort(np.int32(ids)))), expected)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (70, 3, 5, 300), (70, 3, 40, 50)], ids=str)
def test_choices_are_sorted_stably(sizes):
    check_sorting(*sizes)


def dense(case, ids, arrays):
    """The same function from operations that JAX differentiates and batches by itself."""

    def linear(name, x):
        matrices = arrays[name]
        if case.is_fp8:  # Each row and each matrix is one block.
            x = fp8.as_quantized(x.reshape(ids.size, -1)).reshape(x.shape)
            matrices = matrices.mT.astype(np.float32) * arrays[f"{name}_scales"]
        product = jnp.einsum("tki,tkio->tko", x, matrices[ids], precision="highest")
        return product + (arrays[f"{name}_bias"][ids] if case.kind == "clamped" else 0)

    kind, x = KINDS[case.kind], jnp.repeat(arrays["x"][:, None], case.top_k, 1)
    outputs = linear("down", kind._activate(*(linear(name, x) for name in kind._inputs)))
    return (jnp.where(ids >= 0, arrays["weights"], 0)[..., None] * outputs).sum(1)


def gradient(function):
    return jax.grad(lambda arrays: jnp.sin(function(arrays)).sum())


def forward_mode(function, arrays):
    return jax.jvp(function, (arrays,), (jax.tree.map(jnp.cos, arrays),))


def forward_over_reverse(function, arrays):
    return forward_mode(gradient(function), arrays)


def reverse_over_forward(function, arrays):
    return gradient(lambda arrays: forward_mode(function, arrays)[1])(arrays)


def reverse_over_reverse(function, arrays):
    return gradient(lambda a: sum(map(jnp.mean, gradient(function)(a).values())))(arrays)


def transposed_twice(function, arrays):
    return jax.linear_transpose(jax.vjp(function, arrays)[1], arrays["x"])((arrays,))


def batched(function, arrays):
    tokens = jnp.stack([arrays["x"], arrays["x"][::-1]])
    return gradient(lambda a: jax.vmap(lambda x: function(a | {"x": x * a["x"]}))(tokens))(arrays)


def scanned(function, arrays):
    def two_layers(arrays):
        layer = jax.checkpoint(lambda x, _: (function(arrays | {"x": x}), None))
        return jax.lax.scan(layer, arrays["x"], length=2)[0]

    return gradient(two_layers)(arrays)


def one_at_a_time(function, arrays):
    names = "x", "weights", "up", "down", "gate_bias", "down_bias"
    return [
        gradient(lambda one: function(arrays | one))({n: arrays[n]}) for n in names if n in arrays
    ]


TRANSFORMS = [
    forward_mode,
    forward_over_reverse,
    reverse_over_forward,
    reverse_over_reverse,
    transposed_twice,
    batched,
    scanned,
    one_at_a_time,
]


def check_transform(transform, is_fp8=False):
    case, rng = Case(9, 2, 8, 16, (3,), "clamped", "float32", 0, is_fp8), np.random.default_rng(2)
    ids, arrays = rng.integers(-1, 2, (9, 2), np.int32), case.draw_arrays(rng)

    def transformed(function):
        program = functools.partial(transform, lambda own: function(ids, arrays | own))
        return jax.tree.leaves(jax.jit(program)(case.trained(arrays)))

    got, expected = transformed(case.call), transformed(functools.partial(dense, case))
    # Hopper adds the products of codes with fewer bits.
    tolerance = case.tolerance if is_fp8 and jax.default_backend() == "gpu" else 1e-4
    for a, b in zip(got, expected, strict=True):
        assert np.any(b)
        assert_near(a, np.float64(b), tolerance, transform.__name__)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_match_dense_experts(transform):
    check_transform(transform)


FP8_TRANSFORMS = [forward_over_reverse, reverse_over_reverse, batched, scanned]


@pytest.mark.parametrize("transform", FP8_TRANSFORMS)
def test_transforms_pass_straight_through_fp8(transform):
    check_transform(transform, is_fp8=True)
