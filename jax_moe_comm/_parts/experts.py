"""The kinds of expert: what each computes, and the weights that it has."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_moe_comm._base import checks
from jax_moe_comm._base.constants import ActivationKind
from jax_moe_comm._matmul.cuda import Activation
from jax_moe_comm._ops.names import name_hidden
from jax_moe_comm._parts import lora
from jax_moe_comm._parts.weights import EXPERTS, FSDP, TENSOR, Weight

Array = jax.Array
# Multiplies the same rows by each of the named matrices.
Multiply = Callable[[Array, Sequence[str]], list[Array]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwiGLU:
    """Experts that compute `(silu(x @ gate) * (x @ up)) @ down`.

    Attributes:
      limit: the most that `x @ gate` may be, and the largest magnitude of `x @ up`. None means no
        clamp.
      clamps_silu: whether the limit holds for the result of `silu` instead of its input.
    """

    limit: float | None = None
    clamps_silu: bool = False

    _inputs: ClassVar = ("gate", "up")
    _has_biases: ClassVar = False

    def __post_init__(self) -> None:
        clamps_silu = checks.boolean("clamps_silu", self.clamps_silu)
        object.__setattr__(self, "clamps_silu", clamps_silu and self.limit is not None)
        if self.limit is not None:
            object.__setattr__(self, "limit", checks.positive_number("limit", self.limit))

    def _activate(self, gate: Array, up: Array) -> Array:
        if self.limit is None:
            return jax.nn.silu(gate) * up
        up = jnp.clip(up, -self.limit, self.limit)
        if self.clamps_silu:
            return jnp.minimum(jax.nn.silu(gate), self.limit) * up
        return jax.nn.silu(jnp.minimum(gate, self.limit)) * up

    def _in_kernels(self) -> Activation:
        if self.limit is None:
            return ActivationKind.SWIGLU, 0, 0
        kind = ActivationKind.LIMITED_SILU if self.clamps_silu else ActivationKind.LIMITED_SWIGLU
        return kind, self.limit, 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeGLU:
    """Experts that compute `(gelu(x @ gate) * (x @ up)) @ down`.

    Attributes:
      approximate: whether GELU is approximated with `tanh`.
    """

    approximate: bool = False

    _inputs: ClassVar = ("gate", "up")
    _has_biases: ClassVar = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "approximate", checks.boolean("approximate", self.approximate))

    def _activate(self, gate: Array, up: Array) -> Array:
        return jax.nn.gelu(gate, self.approximate) * up

    def _in_kernels(self) -> Activation:
        return ActivationKind.TANH_GEGLU if self.approximate else ActivationKind.GEGLU, 0, 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """The experts of GPT-OSS, whose three matrices each have a bias unless `biases` is False.

    With `g = min(x @ gate, limit)` and `u = clip(x @ up, -limit, limit)`, they compute
    `(g * sigmoid(alpha * g) * (u + 1)) @ down`.
    """

    limit: float = 7.0
    alpha: float = 1.702
    biases: bool = True

    _inputs: ClassVar = ("gate", "up")

    def __post_init__(self) -> None:
        for name in ("limit", "alpha"):
            object.__setattr__(self, name, checks.positive_number(name, getattr(self, name)))
        object.__setattr__(self, "biases", checks.boolean("biases", self.biases))

    @property
    def _has_biases(self) -> bool:
        return self.biases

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


ExpertKind = SwiGLU | GeGLU | ClampedSwiGLU | SquaredReLU
KINDS_LISTED = "SwiGLU(), GeGLU(), ClampedSwiGLU(), SquaredReLU()"


@dataclasses.dataclass(frozen=True)
class SharedExperts:
    """Experts that every token goes through, on its own device, as one expert of their joint width.

    Attributes:
      intermediate_size: the sum of their inner widths.
      gated: whether their output is scaled by `sigmoid(x @ shared_router)`.
      scale: a factor on their output.
      kind: such as `SwiGLU()`. None means that of the routed ones, or SwiGLU beside your own.
    """

    intermediate_size: int
    _: dataclasses.KW_ONLY
    gated: bool = False
    scale: float = 1.0
    kind: ExpertKind | None = None

    def __post_init__(self) -> None:
        size = checks.integer("the shared intermediate_size", self.intermediate_size, 1)
        object.__setattr__(self, "intermediate_size", size)
        object.__setattr__(self, "gated", checks.boolean("gated", self.gated))
        object.__setattr__(self, "scale", checks.positive_number("the shared scale", self.scale))
        if not isinstance(self.kind, ExpertKind | None):
            raise TypeError(f"kind must be {KINDS_LISTED} or None, but got {self.kind!r}")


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
    has_adapters: bool,
    mark: Callable[[Any], Any] = name_hidden,
    quantize: Callable[[Array], Array] | None = None,
) -> Array:
    """`bias(name)` gives what that weight adds to each row.

    `mark` names the pre-activations and the adapters' narrow products. The adapters' scale must be
    part of their values. `quantize` gives the inputs that a matrix and its adapters multiply.
    """

    def project(rows: Array, names: Sequence[str]) -> list[Array]:
        rows = quantize(rows) if quantize else rows
        products = multiply(rows, names)
        if has_adapters:
            narrow = mark(multiply(rows, [name + lora.A for name in names]))
            for i, name in enumerate(names):
                products[i] += multiply(narrow[i], [name + lora.B])[0]
        if not kind._has_biases:
            return products
        return [y + bias(f"{name}_bias") for name, y in zip(names, products, strict=True)]

    return project(kind._activate(*mark(project(rows, kind._inputs))), ["down"])[0]


def apply_shared(
    kind: ExpertKind,
    scale: float,
    weights: Mapping[str, Array],
    tokens: Array,
    mark: Callable[[Any], Any],
) -> Array:
    """`mark` names the products that the backward pass needs, for a checkpoint policy."""

    def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
        return [rows @ weights[f"shared_{name}"] for name in names]

    def bias(name: str) -> Array:
        return weights[f"shared_{name}"][None]

    output = apply(kind, multiply, bias, tokens, lora.has_adapters(weights), mark)
    if "shared_router" in weights:
        output = mark(output) * jax.nn.sigmoid(mark(tokens @ weights["shared_router"]))
    return output * scale
