"""The experts in one rank's slots, which turn the rows that it receives into results."""

import dataclasses
import math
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
from jax_moe_comm._parts.lora import has_adapters, is_adapter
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
    matrices = {name: weight for name, weight in params.items() if name in MATRICES}
    adapters = {name: weight for name, weight in params.items() if is_adapter(name)}
    others = {n: weight for n, weight in params.items() if n not in matrices | adapters}
    members = {name: [weight] for name, weight in matrices.items()}
    if spare_experts is None:
        return members | adapters | others
    team = group._team_for("routed_experts")
    if others:
        others = joined_with_borrowed(group, others, spare_experts)
    if adapters:  # They are small, so a call for each would cost more than the copies here.
        together = jnp.concatenate(own_and_borrowed(team, _packed(adapters), spare_experts))
        adapters = _unpacked(together, adapters)
    # The matmul takes own and borrowed matrices apart, which spares a copy.
    if borrows_matrices and team.is_on_cpus:
        # There every round of a call is written out, so one call compiles much sooner than three.
        borrowed = _unpacked(own_and_borrowed(team, _packed(matrices), spare_experts)[1], matrices)
        members = {name: [weight, borrowed[name]] for name, weight in matrices.items()}
    elif borrows_matrices:
        members = {n: own_and_borrowed(team, w, spare_experts) for n, w in matrices.items()}
    return members | adapters | others


def _packed(arrays: Params) -> Array:
    """A matrix with a row for each slot."""
    return jnp.concatenate([lax.collapse(array, 1) for array in arrays.values()], 1)


def _unpacked(matrix: Array, likes: Params) -> dict[str, Array]:
    parts = lax.split(matrix, [math.prod(like.shape[1:]) for like in likes.values()], 1)
    pairs = zip(likes.items(), parts, strict=True)
    return {name: part.reshape(len(part), *like.shape[1:]) for (name, like), part in pairs}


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
