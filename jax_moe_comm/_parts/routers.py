"""Routers: how a token's logits become its experts and their weights."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks
from jax_moe_comm._ops.names import name_route
from jax_moe_comm._parts.weights import Weight

Array = jax.Array

ROUTING_WEIGHTS = ("router", "router_bias", "selection_bias", "token_experts")


def _sqrt_softplus(logits: Array) -> Array:
    # Where softplus underflows to 0, the root's derivative would be infinite.
    return jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), jnp.finfo(logits.dtype).tiny))


_SCORES = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid, "sqrt_softplus": _sqrt_softplus}


class Choices(NamedTuple):
    expert_ids: Array  # [..., k]
    weights: Array  # [..., k]
    probabilities: Array  # [..., E], for the balance loss
    logits: Array | None  # [..., E], for the z-loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Router:
    """A linear router. A token takes the experts of its highest scores, which are their weights.

    With softmax scores, the layer's `normalize_top_k` gives a softmax after the choice, and
    without it the softmax comes before.

    Attributes:
      score: "softmax", "sigmoid" or "sqrt_softplus", which turns logits into scores.
      num_groups: how many equal groups of consecutive experts there are.
      top_groups: how many groups a token may choose from. They are those whose best scores have
        the highest sums. None means all.
      scores_per_group: how many of a group's best scores that sum has.
      selection_bias: whether a bias is added to the scores for the choice, but not to the weights.
        It has no gradient: see `Layer.update_selection_bias`.
      selects_by_logits: whether the choice, with that bias, goes by logits instead of scores.
      logit_bias: whether a trained bias is added to the logits.
      logit_cap: logits become `logit_cap * tanh(logits / logit_cap)`. None means no cap.
      epsilon: what is added to the sum that a token's weights are normalised by.
      scale: a factor on the weights, after they have been normalised.
      weight_inputs: whether the weights scale the experts' inputs instead of their outputs.
      identity_experts: how many further choices follow the E experts. Each returns the token as it
        is, and costs no row. The router's arrays and the statistics have a column for each.
      vocab_size: for a layer whose experts follow from the token's id. Its state then has the table
        `token_experts` `[vocab_size, k]`, and a call needs its tokens' rows as `expert_ids`.
    """

    score: str = "softmax"
    num_groups: int = 1
    top_groups: int | None = None
    selection_bias: bool = False
    logit_bias: bool = False
    scale: float = 1.0
    weight_inputs: bool = False
    scores_per_group: int = 2
    selects_by_logits: bool = False
    logit_cap: float | None = None
    epsilon: float = 1e-20  # Sigmoids can all underflow.
    identity_experts: int = 0
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        if self.score not in tuple(_SCORES):
            raise ValueError(f"score must be one of {tuple(_SCORES)}, but got {self.score!r}")
        groups = checks.integer("num_groups", self.num_groups, 1)
        top_groups = groups if self.top_groups is None else self.top_groups
        checked = {
            "num_groups": groups,
            "top_groups": checks.integer("top_groups", top_groups, 1, groups),
            "scale": checks.positive_number("scale", self.scale),
            "scores_per_group": checks.integer("scores_per_group", self.scores_per_group, 1),
            "epsilon": checks.positive_number("epsilon", self.epsilon),
            "identity_experts": checks.integer("identity_experts", self.identity_experts, 0),
        }
        if self.logit_cap is not None:
            checked["logit_cap"] = checks.positive_number("logit_cap", self.logit_cap)
        if self.vocab_size is not None:
            checked["vocab_size"] = checks.integer("vocab_size", self.vocab_size, 1)
        for name in ("selection_bias", "selects_by_logits", "logit_bias", "weight_inputs"):
            checked[name] = checks.boolean(name, getattr(self, name))
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def check_groups(router: Router, experts: int, top_k: int) -> None:
    size, remainder = divmod(experts, router.num_groups)
    if remainder:
        raise ValueError(
            f"the router's num_groups must divide the {experts} experts, but is {router.num_groups}"
        )
    if router.top_groups and router.top_groups * size < top_k:
        raise ValueError(
            f"the router's top_groups={router.top_groups} leaves {router.top_groups * size} "
            f"experts to choose from, but top_k is {top_k}"
        )


def weights_of(router: Router) -> dict[str, Weight]:
    weights = {"router": Weight("HC")}
    if router.logit_bias:
        weights["router_bias"] = Weight("C")
    if router.selection_bias:
        weights["selection_bias"] = Weight("C", is_trained=False)
    if router.vocab_size:
        weights["token_experts"] = Weight("VK", is_trained=False)
    return weights


def choose(
    router: Router,
    weights: Mapping[str, Array],
    tokens: Array,
    top_k: int,
    normalize: bool,
    names_logits: bool,
    replayed_ids: Array | None,
) -> Choices:
    """The ids count as part of the route for a checkpoint policy, and so may the logits."""
    logits = _logits(tokens, weights["router"])
    logits = name_route(logits) if names_logits else logits
    if router.logit_bias:
        logits += weights["router_bias"].astype(jnp.float32)[None]
    if router.logit_cap:
        logits = router.logit_cap * jnp.tanh(logits / router.logit_cap)
    scores = _SCORES[router.score](logits)

    if replayed_ids is None:
        expert_ids = name_route(_best(router, weights, logits, scores, top_k))
        chosen = jnp.take_along_axis(scores, expert_ids, 1, mode="promise_in_bounds")
    else:
        expert_ids = replayed_ids
        columns = jnp.clip(expert_ids, 0, scores.shape[1] - 1)
        exists = columns == expert_ids
        chosen, own_logits = (
            jnp.take_along_axis(each, columns, 1, mode="promise_in_bounds")
            for each in (scores, logits)
        )
        chosen = jnp.where(exists, chosen, 0)
        if normalize and router.score == "softmax":
            # All of a token's scores may underflow by now. Others keep the first call's bits.
            shares = jax.nn.softmax(jnp.where(exists, own_logits, jnp.finfo(logits.dtype).min))
            chosen = jnp.where(exists & (chosen.sum(1, keepdims=True) < 1e-10), shares, chosen)
    chosen = _normalized(router.epsilon, chosen) if normalize else chosen
    return Choices(expert_ids, chosen * router.scale, _probabilities(router, scores), logits)


def with_probabilities(router: Router, expert_ids: Array, weights: Array, logits: Array) -> Choices:
    """For what a kernel has chosen."""
    return Choices(
        expert_ids, weights, _probabilities(router, _SCORES[router.score](logits)), logits
    )


def selects_by_scores(router: Router) -> bool:
    """Logits are in the same order as scores, but do not become equal when those saturate."""
    limits_groups = router.top_groups != router.num_groups
    return (router.selection_bias or limits_groups) and not router.selects_by_logits


def _probabilities(router: Router, scores: Array) -> Array:
    return scores if router.score == "softmax" else _normalized(router.epsilon, scores)


def _best(
    router: Router, weights: Mapping[str, Array], logits: Array, scores: Array, top_k: int
) -> Array:
    merits = scores if selects_by_scores(router) else logits
    if router.selection_bias:
        merits += weights["selection_bias"].astype(jnp.float32)[None]
    merits = lax.stop_gradient(merits)
    if router.top_groups != router.num_groups:
        merits = _within_best_groups(router, merits)
    return lax.top_k(merits, top_k)[1]


def checked_choices(result: Any, tokens: tuple[int, ...], top_k: int, experts: int) -> Choices:
    """Takes what a user's router returned for tokens of that leading shape."""
    widths = {"expert_ids": top_k, "weights": top_k, "probabilities": experts}
    if not isinstance(result, tuple | list) or len(result) != len(widths):
        raise TypeError(f"router must return ({', '.join(widths)}), but returned {result!r}")
    arrays = []
    for (name, width), value in zip(widths.items(), result, strict=True):
        label = f"the {name} that router returns"
        if name == "expert_ids":
            array = checks.int32_array(label, value)
        else:
            checks.floating(label, array := checks.array(label, value))
        if array.shape != (*tokens, width):
            raise ValueError(f"{label} must have shape {(*tokens, width)}, but has {array.shape}")
        arrays.append(array)
    return Choices(arrays[0], arrays[1], arrays[2].astype(jnp.float32), None)


def _within_best_groups(router: Router, merits: Array) -> Array:
    size = merits.shape[1] // router.num_groups
    by_group = merits.reshape(len(merits), router.num_groups, size)
    group_merits = lax.top_k(by_group, min(router.scores_per_group, size))[0].sum(2)
    best = lax.top_k(group_merits, router.top_groups or router.num_groups)[1]
    is_best = jax.nn.one_hot(best, router.num_groups, dtype=bool).any(1)
    return jnp.where(is_best[..., None], by_group, -jnp.inf).reshape(merits.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalized(epsilon: float, scores: Array) -> Array:
    return scores / (scores.sum(1, keepdims=True) + epsilon)


@_normalized.defjvp
def _normalized_jvp(
    epsilon: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """JAX's own rule for a quotient squares the total, which underflows for small sigmoids."""
    (scores,), (changes,) = primals, tangents
    shares, total = _normalized(epsilon, scores), scores.sum(1, keepdims=True) + epsilon
    return shares, (changes - shares * changes.sum(1, keepdims=True)) / total


def _product(tokens: Array, matrix: Array, precision: lax.Precision | None = None) -> Array:
    # Products of 16-bit floats are exact in float32, so they need no slow float32 matmul.
    is_narrow = tokens.dtype == matrix.dtype and tokens.dtype.itemsize == 2
    operands = [array if is_narrow else array.astype(jnp.float32) for array in (tokens, matrix)]
    return jnp.dot(*operands, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_jvp
def _logits(tokens: Array, matrix: Array) -> Array:
    """At the default precision of GPUs and TPUs, near ties would go to other experts.

    Derivatives choose nothing, so they keep the default and its speed.
    """
    return _product(tokens, matrix, lax.Precision.HIGHEST)


def _tangent_product(tokens: Array, matrix: Array) -> Array:
    """If both are bfloat16, so are the gradients, and so may be the cotangent that gives them."""
    if tokens.dtype == matrix.dtype == jnp.bfloat16:
        return jnp.dot(tokens, matrix).astype(jnp.float32)
    return _product(tokens, matrix)


_logits.defjvps(
    lambda tangent, _, tokens, matrix: _tangent_product(tangent, matrix),
    lambda tangent, _, tokens, matrix: _tangent_product(tokens, tangent),
)
