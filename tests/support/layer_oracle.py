"""The Flax layer on one device, with every expert run on every token.

`xp` is NumPy for values, or `jax.numpy` for gradients. The choice of experts is always NumPy's.
"""

import jax
import ml_dtypes
import numpy as np
import scipy
from flax import nnx

from jax_moe_comm.nnx import ClampedSwiGLU, GeGLU, Router, SharedExperts, SquaredReLU, SwiGLU


def _sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def _scores(xp, router, weights, x):
    logits = x @ weights["router"] + weights.get("router_bias", xp.zeros(1, x.dtype))[None]
    if router.logit_cap:
        logits = router.logit_cap * xp.tanh(logits / router.logit_cap)
    if router.score == "sqrt_softplus":
        return logits, xp.log1p(xp.exp(logits)) ** 0.5
    if router.score == "sigmoid":
        return logits, _sigmoid(xp, logits)
    return logits, xp.exp(logits) / xp.exp(logits).sum(1, keepdims=True)


def probabilities(weights, x, router=Router(), **_):  # noqa: B008
    scores = _scores(np, router, weights, x)[1]
    return scores / scores.sum(1, keepdims=True)


def choose(weights, x, top_k, router=Router(), **_):  # noqa: B008
    """A flag for each token and expert."""
    chosen = np.zeros((len(x), weights["router"].shape[1]), bool)
    logits, scores = _scores(np, router, weights, x)
    all_merits = (logits if router.selects_by_logits else scores) + weights.get("selection_bias", 0)
    best = slice(-router.scores_per_group, None)
    for flags, merits in zip(chosen, all_merits, strict=True):
        groups = np.arange(len(merits)).reshape(router.num_groups, -1).tolist()
        groups.sort(key=lambda group, merits=merits: -np.sort(merits[group])[best].sum())
        allowed = np.ravel(groups[: router.top_groups])
        flags[allowed[np.argsort(-merits[allowed])[:top_k]]] = True
    return chosen


def widened(codes, scales):
    """As `[..., inputs, outputs]`."""
    outputs, inputs = (np.arange(size) // 128 for size in codes.shape[-2:])
    return (codes.astype(np.float32) * scales[..., outputs[:, None], inputs]).swapaxes(-1, -2)


def fp8_blocks(x):
    """The codes and the scales of each 128 columns."""
    for start in range(0, x.shape[1], 128):
        part = x[:, start : start + 128]
        scales = np.maximum(abs(part).max(1, keepdims=True) / np.float32(448), 1e-30)
        yield (part / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32), scales


def fp8_values(x):
    return np.hstack([codes * scales for codes, scales in fp8_blocks(x)])


def fp8_product(x, codes, scales):
    """The product, and the values that `x` has once it is quantised."""
    total = 0
    for block, (own_codes, own_scales) in enumerate(fp8_blocks(x)):
        sums = own_codes @ codes[:, block * 128 :][:, :128].astype(np.float32).T
        total += sums * own_scales * scales[None, np.arange(len(codes)) // 128, block]
    return total, fp8_values(x)


def expert(xp, kind, weights, x):
    def linear(name, x):
        scales = weights.get(f"{name}_scales")
        product = x @ weights[name] if scales is None else fp8_product(x, weights[name], scales)[0]
        return product + weights.get(f"{name}_bias", xp.zeros(1, x.dtype))[None]

    if isinstance(kind, SquaredReLU):
        return linear("down", xp.maximum(linear("up", x), 0) ** 2)
    return linear("down", gated(xp, kind, linear("gate", x), linear("up", x)))


def gated(xp, kind, gate, up):
    if isinstance(kind, ClampedSwiGLU):
        gate, up = xp.minimum(gate, kind.limit), xp.clip(up, -kind.limit, kind.limit)
        return gate * _sigmoid(xp, kind.alpha * gate) * (up + 1)
    if isinstance(kind, GeGLU) and kind.approximate:
        return gate * up * (1 + xp.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
    if isinstance(kind, GeGLU):
        return gate * up * (scipy if xp is np else jax.scipy).special.ndtr(gate)
    limit = kind.limit or np.inf
    gate = gate if kind.clamps_silu else xp.minimum(gate, limit)
    return xp.minimum(gate * _sigmoid(xp, gate), limit) * xp.clip(up, -limit, limit)


def routed(xp, kind, weights, x, ids, factors, weight_inputs):
    """Each choice by itself, so that ids may repeat."""
    y = 0
    for e, j in np.ndindex(len(weights["up"]), ids.shape[1]):
        own, factor = {name: w[e] for name, w in weights.items()}, factors[:, [j]]
        term = (
            expert(xp, kind, own, x * factor)
            if weight_inputs
            else factor * expert(xp, kind, own, x)
        )
        y += xp.where(ids[:, [j]] == e, term, 0)
    return y


def merged(weights, lora):
    """The matrices with their adapters added."""
    return {
        name: matrix
        + lora.alpha / lora.rank * weights[f"{name}_lora_a"] @ weights[f"{name}_lora_b"]
        if f"{name}_lora_a" in weights
        else matrix
        for name, matrix in weights.items()
        if "_lora_" not in name
    }


def dense(xp, chosen, weights, x, router=Router(), experts=SwiGLU(), normalize_top_k=True, **parts):  # noqa: B008
    """Returns the output, the balance loss and the z-loss of tokens `[T, H]`."""
    weights, columns = merged(weights, parts.get("lora")), chosen.shape[1]
    logits, scores = _scores(xp, router, weights, x)
    factors = xp.where(chosen, scores, 0)
    factors = router.scale * factors / (factors.sum(1, keepdims=True) if normalize_top_k else 1)
    rows, y = x @ weights["latent_in"] if "latent_in" in weights else x, 0
    for e in range(columns - router.identity_experts, columns):
        y += factors[:, [e]] * rows
    for e in range(columns - router.identity_experts):
        own = {name: w[e] for name, w in weights.items() if name.startswith(("gate", "up", "down"))}
        if router.weight_inputs:
            y += xp.where(chosen[:, [e]], expert(xp, experts, own, rows * factors[:, [e]]), 0)
        else:
            y += factors[:, [e]] * expert(xp, experts, own, rows)
    y = y @ weights["latent_out"] if "latent_out" in weights else y
    if shared := {name[7:]: w for name, w in weights.items() if name.startswith("shared_")}:
        factor = _sigmoid(xp, x @ shared["router"]) if "router" in shared else 1
        part = parts.get("shared_experts", SharedExperts(1))
        y += part.scale * factor * expert(xp, part.kind or experts, shared, x)
    shares = (chosen.sum(0) / chosen.sum()).astype(x.dtype)
    balance_loss = len(shares) * shares @ (scores / scores.sum(1, keepdims=True)).mean(0)
    return y, balance_loss, (xp.log(xp.exp(logits).sum(1)) ** 2).mean()


def draw_like(rng, abstract_layer):
    """Values for a layer's weights, with biases that matter."""
    return {
        name: np.float32(
            rng.standard_normal(like.shape) / (like.shape[-2] if "bias" not in name else 16) ** 0.5
        )
        for name, like in nnx.to_pure_dict(nnx.state(abstract_layer)).items()
    }


def with_weights(abstract_layer, weights):
    graph, state = nnx.split(abstract_layer)
    state = jax.tree.map(lambda leaf: leaf, state)  # A copy, which the present trace may change.
    nnx.replace_by_pure_dict(state, weights)
    return nnx.merge(graph, state)
