"""The kinds of expert: what each computes, and the weights that it has."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_moe_comm._base import checks
from jax_moe_comm._base.constants import ActivationKind
from jax_moe_comm._ops.names import name_hidden
from jax_moe_comm._parts.weights import EXPERTS, FSDP, TENSOR, Weight

Array = jax.Array
# Multiplies the same rows by each of the named matrices.
Multiply = Callable[[Array, Sequence[str]], list[Array]]
# Activation in ffi/mma/calls.h.
Activation = tuple[ActivationKind, float, float]


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """Experts that compute `(silu(x @ gate) * (x @ up)) @ down`."""

    _inputs: ClassVar = ("gate", "up")
    _has_biases: ClassVar = False

    def _activate(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(gate) * up

    def _in_kernels(self) -> Activation:
        return ActivationKind.SWIGLU, 0, 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """The experts of GPT-OSS, whose three matrices each have a bias.

    With `g = min(x @ gate, limit)` and `u = clip(x @ up, -limit, limit)`, they compute
    `(g * sigmoid(alpha * g) * (u + 1)) @ down`.
    """

    limit: float = 7.0
    alpha: float = 1.702

    _inputs: ClassVar = ("gate", "up")
    _has_biases: ClassVar = True

    def __post_init__(self) -> None:
        for name in ("limit", "alpha"):
            object.__setattr__(self, name, checks.positive_number(name, getattr(self, name)))

    def _activate(self, gate: Array, up: Array) -> Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)

    def _in_kernels(self) -> Activation:
        return ActivationKind.CLAMPED_SWIGLU, self.limit, self.alpha


@dataclasses.dataclass(frozen=True)
class SquaredReLU:
    """Experts with no gate, which compute `relu(x @ up) ** 2 @ down`."""

    _inputs: ClassVar = ("up",)
    _has_biases: ClassVar = False

    def _activate(self, up: Array) -> Array:
        return jnp.square(jax.nn.relu(up))

    def _in_kernels(self) -> Activation:
        return ActivationKind.SQUARED_RELU, 0, 0


ExpertKind = SwiGLU | ClampedSwiGLU | SquaredReLU


@dataclasses.dataclass(frozen=True)
class SharedExperts:
    """Experts that every token goes through, on its own device, as one expert of their joint width.

    They are of the same kind as the routed ones, or SwiGLU beside experts of your own.

    Attributes:
      intermediate_size: the sum of their inner widths.
      gated: whether their output is scaled by `sigmoid(x @ shared_router)`.
    """

    intermediate_size: int
    _: dataclasses.KW_ONLY
    gated: bool = False

    def __post_init__(self) -> None:
        size = checks.integer("the shared intermediate_size", self.intermediate_size, 1)
        object.__setattr__(self, "intermediate_size", size)
        object.__setattr__(self, "gated", checks.boolean("gated", self.gated))


def routed_weights(kind: ExpertKind, width: str) -> dict[str, Weight]:
    """`width` is the letter of the rows' width."""
    return {
        name: Weight("E" + weight.dims, (EXPERTS, *weight.roles))
        for name, weight in _weights_of_one(kind, width, "F").items()
    }


def shared_weights(kind: ExpertKind, shared: SharedExperts) -> dict[str, Weight]:
    weights = _weights_of_one(kind, "H", "I") | ({"router": Weight("H1")} if shared.gated else {})
    return {f"shared_{name}": weight for name, weight in weights.items()}


def _weights_of_one(kind: ExpertKind, outer: str, inner: str) -> dict[str, Weight]:
    weights = {name: Weight(outer + inner, (FSDP, TENSOR)) for name in kind._inputs}
    weights["down"] = Weight(inner + outer, (TENSOR, FSDP))
    if kind._has_biases:
        weights |= {f"{name}_bias": Weight(inner, (TENSOR,)) for name in kind._inputs}
        weights["down_bias"] = Weight(outer, (None,))
    return weights


def apply(
    kind: ExpertKind,
    multiply: Multiply,
    bias: Callable[[str], Array],
    rows: Array,
    mark: Callable[[Any], Any] = name_hidden,
) -> Array:
    """`bias(name)` gives what that weight adds to each row. `mark` names the pre-activations."""

    def project(rows: Array, names: Sequence[str]) -> list[Array]:
        products = multiply(rows, names)
        if not kind._has_biases:
            return products
        return [y + bias(f"{name}_bias") for name, y in zip(names, products, strict=True)]

    return project(kind._activate(*mark(project(rows, kind._inputs))), ["down"])[0]


def apply_shared(
    kind: ExpertKind, weights: Mapping[str, Array], tokens: Array, mark: Callable[[Any], Any]
) -> Array:
    """`mark` names the products that the backward pass needs, for a checkpoint policy."""

    def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
        return [rows @ weights[f"shared_{name}"] for name in names]

    output = apply(kind, multiply, lambda name: weights[f"shared_{name}"][None], tokens, mark)
    if "shared_router" in weights:
        output = mark(output) * jax.nn.sigmoid(mark(tokens @ weights["shared_router"]))
    return output
