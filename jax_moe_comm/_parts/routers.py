"""Routers: how a token's logits become its experts and their weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks
from jax_moe_comm._ops.names import name_route
from jax_moe_comm._parts.weights import Weight

Array = jax.Array

ROUTING_WEIGHTS = ("router", "router_bias", "selection_bias")
_SCORES = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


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
      score: "softmax" or "sigmoid", which turns logits into scores.
      num_groups: how many equal groups of consecutive experts there are.
      top_groups: how many groups a token may choose from. They are those whose two best scores
        have the highest sums. None means all.
      selection_bias: whether a bias is added to the scores for the choice, but not to the weights.
        It has no gradient: see `Layer.update_selection_bias`.
      logit_bias: whether a trained bias is added to the logits.
      scale: a factor on the weights, after they have been normalised.
      weight_inputs: whether the weights scale the experts' inputs instead of their outputs.
    """

    score: str = "softmax"
    num_groups: int = 1
    top_groups: int | None = None
    selection_bias: bool = False
    logit_bias: bool = False
    scale: float = 1.0
    weight_inputs: bool = False

    def __post_init__(self) -> None:
        if self.score not in tuple(_SCORES):
            raise ValueError(f"score must be one of {tuple(_SCORES)}, but got {self.score!r}")
        groups = checks.integer("num_groups", self.num_groups, 1)
        top_groups = groups if self.top_groups is None else self.top_groups
        checked = {
            "num_groups": groups,
            "top_groups": checks.integer("top_groups", top_groups, 1, groups),
            "scale": checks.positive_number("scale", self.scale),
        }
        for name in ("selection_bias", "logit_bias", "weight_inputs"):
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
    weights = {"router": Weight("HE")}
    if router.logit_bias:
        weights["router_bias"] = Weight("E")
    if router.selection_bias:
        weights["selection_bias"] = Weight("E", is_trained=False)
    return weights


def choose(
    router: Router,
    weights: Mapping[str, Array],
    tokens: Array,
    top_k: int,
    normalize: bool,
    names_logits: bool = False,
) -> Choices:
    """The ids count as part of the route for a checkpoint policy, and so may the logits."""
    logits = _logits(tokens, weights["router"])
    logits = name_route(logits) if names_logits else logits
    if router.logit_bias:
        logits += weights["router_bias"].astype(jnp.float32)[None]
    scores = _SCORES[router.score](logits)

    # Logits are in the same order as scores, but do not become equal when those saturate.
    limits_groups = router.top_groups != router.num_groups
    merits = scores if router.selection_bias or limits_groups else logits
    if router.selection_bias:
        merits += weights["selection_bias"].astype(jnp.float32)[None]
    merits = lax.stop_gradient(merits)
    if limits_groups:
        merits = _within_best_groups(router, merits)
    expert_ids = name_route(lax.top_k(merits, top_k)[1])

    chosen = jnp.take_along_axis(scores, expert_ids, 1, mode="promise_in_bounds")
    chosen = _normalized(chosen) if normalize else chosen
    probabilities = scores if router.score == "softmax" else _normalized(scores)
    return Choices(expert_ids, chosen * router.scale, probabilities, logits)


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
    group_merits = lax.top_k(by_group, min(2, size))[0].sum(2)
    best = lax.top_k(group_merits, router.top_groups or router.num_groups)[1]
    is_best = jax.nn.one_hot(best, router.num_groups, dtype=bool).any(1)
    return jnp.where(is_best[..., None], by_group, -jnp.inf).reshape(merits.shape)


@jax.custom_jvp
def _normalized(scores: Array) -> Array:
    return scores / _total(scores)


@_normalized.defjvp
def _normalized_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's own rule for a quotient squares the total, which underflows for small sigmoids."""
    (scores,), (changes,) = primals, tangents
    shares = _normalized(scores)
    return shares, (changes - shares * changes.sum(1, keepdims=True)) / _total(scores)


def _total(scores: Array) -> Array:
    return scores.sum(1, keepdims=True) + 1e-20  # As in transformers: sigmoids can all underflow.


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
