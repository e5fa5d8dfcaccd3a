"""The experts in one rank's slots, which turn the rows that it receives into results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._collectives.slots import move_experts
from jax_moe_comm._experts.exchanges import own_and_borrowed
from jax_moe_comm._group import Group
from jax_moe_comm._matmul import fp8
from jax_moe_comm._matmul.groups import row_biases, zero_unused
from jax_moe_comm._parts import experts
from jax_moe_comm._parts.experts import ExpertKind
from jax_moe_comm._parts.lora import has_adapters
from jax_moe_comm._parts.quantization import SCALES, is_codes_or_scales, is_quantized
from jax_moe_comm._parts.weights import MATRICES

Array = jax.Array
Params = Mapping[str, Any]
# Both take rows in the Ragged layout, and their group sizes.
ExpertFunction = Callable[[Params, Array, Array], Array]
GroupedMatmul = Callable[[Array, Array, Array], Array]


def rounded_like(x: Array, params: Params) -> dict[str, Array]:
    """The weights in the dtype of `x` unless they are quantised, and varying as it does."""

    def rounded(name: str) -> Array:
        dtype = computing_dtype(name, params, x.dtype)
        return sharding.vary_before_rounding(params[name], varying_axes(x), dtype).astype(dtype)

    return {name: rounded(name) for name in params}


def computing_dtype(name: str, params: Params, tokens_dtype: Any) -> Any:
    return params[name].dtype if is_codes_or_scales(name, params) else tokens_dtype


def tokens_wire(params: Params, wire: str | None) -> str | None:
    """The wire to the experts. Those in fp8 would quantise the tokens anyway."""
    return wire or ("fp8" if is_quantized(params) else None)


def joined_with_borrowed(group: Group, params: Any, spare_experts: Array) -> Any:
    """Arrays with a row for each slot. Those of empty slots are zero."""
    team = group._team_for("routed_experts")
    borrowed = move_experts(team, params, spare_experts, is_named=False)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), params, borrowed)


def by_slot(
    group: Group, params: Params, spare_experts: Array | None, borrows_matrices: bool
) -> dict[str, Any]:
    """A built-in kind's arrays as `run_experts` takes them, with the spare slots' borrowed."""
    small = {name: weight for name, weight in params.items() if name not in MATRICES}
    matrices = {name: weight for name, weight in params.items() if name not in small}
    if small and spare_experts is not None:
        small = joined_with_borrowed(group, small, spare_experts)
    # The matmul takes own and borrowed matrices apart, which spares a copy.
    if spare_experts is None or not borrows_matrices:
        members = {name: [weight] for name, weight in matrices.items()}
    elif group._team.is_on_cpus:
        borrowed = _borrowed_together(group, list(matrices.values()), spare_experts)
        members = {n: [w, b] for (n, w), b in zip(matrices.items(), borrowed, strict=True)}
    else:
        team = group._team_for("routed_experts")
        members = {n: own_and_borrowed(team, w, spare_experts) for n, w in matrices.items()}
    return members | small


def _borrowed_together(group: Group, matrices: list[Array], spare_experts: Array) -> list[Array]:
    """On CPUs every round of a call is written out, so one call compiles much sooner than three."""
    stacked = jnp.stack([matrix.reshape(len(matrix), -1) for matrix in matrices], 1)
    team = group._team_for("routed_experts")
    parts = jnp.unstack(own_and_borrowed(team, stacked, spare_experts)[1], axis=1)
    return [part.reshape(matrix.shape) for part, matrix in zip(parts, matrices, strict=True)]


def batched(kind: ExpertKind, params: Params, rows: Array) -> Array:
    """For rows in the `PerExpert` layout."""

    def quantize(inputs: Array) -> Array:
        return fp8.as_quantized(lax.collapse(inputs, 0, 2)).reshape(inputs.shape)

    def multiply(inputs: Array, names: Sequence[str]) -> list[Array]:
        if names[0] + SCALES not in params:
            return [inputs.astype(rows.dtype) @ params[name] for name in names]
        flat, sizes = lax.collapse(inputs, 0, 2), jnp.full(len(rows), rows.shape[1], jnp.int32)
        products = (
            fp8.multiply(flat, [params[n]], params[n + SCALES], sizes, rows.dtype) for n in names
        )
        return [y.reshape(*rows.shape[:2], -1) for y in products]

    def bias(name: str) -> Array:
        return params[name][:, None]

    options = {"quantize": quantize} if is_quantized(params) else {}
    return experts.apply(kind, multiply, bias, rows, has_adapters(params), **options)


@dataclasses.dataclass(frozen=True)
class WithUsersMatmul:
    """An `ExpertFunction` for experts of a built-in kind."""

    kind: ExpertKind
    matmul: GroupedMatmul

    def __call__(self, params: Params, rows: Array, group_sizes: Array) -> Array:
        def product(rows: Array, name: str) -> Array:
            weights = params[name]
            operands = f"rows {rows.shape} and weights {weights.shape}"
            result, shape = self.matmul(rows, weights, group_sizes), (len(rows), weights.shape[2])
            result = checks.result_like("grouped_matmul", result, shape, operands).astype(
                rows.dtype
            )
            # Kernels leave unused rows unwritten, and some mask their operands by multiplying.
            return result if name == "down" else zero_unused(result, group_sizes)

        def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
            return [product(rows, name) for name in names]

        def bias(name: str) -> Array:
            return row_biases(params[name], group_sizes, len(rows))

        return experts.apply(self.kind, multiply, bias, rows, has_adapters(params))
