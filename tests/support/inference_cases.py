"""A layer's forward pass with every kind of part, and what NumPy says of it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

import jax_moe_comm as moe
from jax_moe_comm import ClampedSwiGLU, GeGLU, Router, SharedExperts, SquaredReLU, SwiGLU

import layer_oracle
from cases import assert_close, assert_same_bits, draw

# Of a row's error, as a share of a row. In fp8, a rounding moves some values to the next code.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-5}
FP8_TOLERANCES = {"bfloat16": 3e-2, "float16": 2e-2, "float32": 1e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int
    parts: dict = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"
    is_masked: bool = False

    def layer(self, ep, **axes):
        sizes = {"num_experts": self.experts, "top_k": self.top_k, "param_dtype": self.dtype}
        return moe.Layer(ep, self.hidden, self.inner, **sizes, **self.parts, **axes)

    def likes(self, ranks=1):
        ep = moe.Group(AbstractMesh((ranks,), ("ep",)), "ep", transport="xla")
        params, state = jax.eval_shape(self.layer(ep).init, jax.random.key(0))
        return params | state

    def draw(self, ranks=1, seed=0):
        """The arrays, the tokens with NaNs for padding, and the mask or None."""
        rng = np.random.default_rng(seed)

        def values(name, like):
            if name.endswith("_scales"):
                return rng.uniform(0.5, 1.5, like.shape) / (128 * like.shape[2]) ** 0.5
            height = 16 if "bias" in name else 1 if like.dtype.itemsize == 1 else like.shape[-2]
            return draw(rng, like.shape) / height**0.5

        arrays = {n: values(n, like).astype(like.dtype) for n, like in self.likes(ranks).items()}
        x = draw(rng, (self.tokens, self.hidden), jnp.dtype(self.dtype))
        mask = np.arange(self.tokens) % 5 != 1 if self.is_masked else None
        if self.is_masked:
            x[~mask] = np.nan
        return arrays, x, mask

    def by_ranks(self, ranks):
        """The same arrays and tokens as each rank's blocks, with a row for every rank."""
        arrays, x, _ = self.draw(ranks)
        return {
            name: np.stack(
                [a] * ranks if name.startswith(("router", "sel")) else np.split(a, ranks)
            )
            for name, a in arrays.items()
        }, np.stack(np.split(x, ranks))

    def assert_right(self, arrays, x, mask, y, stats=None, details=None):
        arrays, x, y = jax.tree.map(np.float32, (arrays, x, y))
        mask = np.ones(len(x), bool) if mask is None else mask
        chosen = layer_oracle.choose(arrays, x[mask], self.top_k, **self.parts)
        expected, *losses = layer_oracle.dense(np, chosen, arrays, x[mask], **self.parts)
        tolerance = (FP8_TOLERANCES if "quantization" in self.parts else TOLERANCES)[self.dtype]
        errors = (
            np.linalg.norm(y[mask] - expected, axis=1) / np.linalg.norm(expected, axis=1).mean()
        )
        assert errors.mean() < tolerance and errors.max() < 4 * tolerance, (
            errors.mean(),
            errors.max(),
        )
        assert not y[~mask].any()
        if stats is None:
            return
        jax.tree.map(assert_close, [stats.balance_loss, details.z_loss], losses)
        np.testing.assert_array_equal(stats.expert_load, chosen.sum(0))
        assert (stats.dropped, details.rank_rows.sum()) == (0, chosen[:, : self.experts].sum())
        assert np.sort(details.expert_ids[mask]).ravel().tolist() == chosen.nonzero()[1].tolist()
        assert (details.expert_ids[~mask] == -1).all() and not details.probabilities[~mask].any()
        assert_close(
            details.probabilities[mask], layer_oracle.probabilities(arrays, x[mask], **self.parts)
        )


def one_device_group():
    return moe.Group(Mesh(jax.devices()[:1], ("ep",)), "ep")


def check(case):
    """On the default device. A second run finds the first one's scratch memory."""
    operands = case.draw()
    program = jax.jit(functools.partial(case.layer(one_device_group()), {}, return_details=True))
    with jax.default_matmul_precision("highest"):
        first, second = (jax.device_get(program(*operands)) for _ in range(2))
    case.assert_right(*operands, *first)
    jax.tree.map(assert_same_bits, first, second)


GROUPED = Router(score="sigmoid", num_groups=8, top_groups=4, selection_bias=True, scale=2.5)
BIASED = {"router": Router(logit_bias=True), "experts": ClampedSwiGLU(limit=1, alpha=1.5)}
ON_INPUTS = {"router": Router(score="sigmoid", weight_inputs=True), "normalize_top_k": False}
FP8 = {"quantization": "fp8"}
SMALL_CASES = {
    "one token": Case(1, 2048, 72, 128, 8),
    "groups": Case(128, 1096, 200, 64, 8, {"router": GROUPED}, is_masked=True),
    "biases": Case(9, 520, 264, 60, 4, BIASED, "float16"),
    "weighted inputs": Case(33, 136, 72, 5, 2, ON_INPUTS | {"experts": SquaredReLU()}),
    "the widest router": Case(17, 64, 8, 1024, 32, {"experts": GeGLU()}, "float32"),
    "best of a group, identity, latent, shared": Case(
        8, 100, 40, 7, 3,
        {"router": Router(score="sqrt_softplus", num_groups=3, top_groups=2, scores_per_group=1,
                          identity_experts=2), "experts": SwiGLU(limit=0.5), "latent_size": 24}
        | {"shared_experts": SharedExperts(12, gated=True)}, "float32", is_masked=True,
    ),
    "capped logits": Case(
        20, 72, 136, 40, 5,
        {"router": Router(score="sigmoid", selection_bias=True, selects_by_logits=True,
                          logit_cap=1), "experts": GeGLU(approximate=True)}, "float32",
    ),
    "softmax groups": Case(
        40, 72, 24, 96, 6,
        {"router": Router(num_groups=32, top_groups=3, scores_per_group=5),
         "normalize_top_k": False, "experts": SwiGLU(limit=0.5, clamps_silu=True)}, "float32",
    ),
    "fp8, one token": Case(1, 1024, 384, 16, 8, FP8),
    "fp8, short blocks and biases": Case(
        100, 400, 144, 3, 2, FP8 | BIASED, "float32", is_masked=True,
    ),
    "fp8, weighted inputs": Case(
        12, 256, 400, 6, 2, FP8 | ON_INPUTS | {"experts": SquaredReLU()}, "float16",
    ),
}  # fmt: skip
LARGE_FP8_CASES = {
    "fp8, many tiles": Case(2100, 1040, 656, 4, 2, FP8),
    "fp8, no gate": Case(700, 272, 400, 3, 2, FP8 | {"experts": SquaredReLU()}, "float32"),
}
