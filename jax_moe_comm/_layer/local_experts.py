"""The experts in one rank's slots, which turn the rows that it receives into results."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks
from jax_moe_comm._group import Group
from jax_moe_comm._matmul import projections
from jax_moe_comm._matmul.groups import keep_rows
from jax_moe_comm._ops.lend import can_lend, lend
from jax_moe_comm._parts import experts
from jax_moe_comm._parts.experts import ExpertKind

Array = jax.Array
Params = Mapping[str, Any]
# Both take rows in the Ragged layout, and their group sizes.
ExpertFunction = Callable[[Params, Array, Array], Array]
GroupedMatmul = Callable[[Array, Array, Array], Array]


def own_and_borrowed(group: Group, weights: Array, spare_experts: Array) -> tuple[Array, Array]:
    """The weights of an empty spare slot are unspecified, and its gradient is never read."""
    team = group._team_for("routed_experts")
    if can_lend(team, weights):
        return lend(team, weights, spare_experts)
    return weights, group.move_experts(weights, spare_experts)


def joined_with_borrowed(group: Group, params: Any, spare_experts: Array) -> Any:
    """Arrays with a row for each slot. Those of empty slots are zero."""
    borrowed = group.move_experts(params, spare_experts)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), params, borrowed)


def borrow_and_bind(
    group: Group, kind: ExpertKind, params: Params, spare_experts: Array | None
) -> Callable[[Array, Array], Array]:
    """Borrows the spare slots' experts, and returns `(rows, group_sizes) -> rows` for `Ragged`."""
    members: dict[str, Sequence[Array]] = {}
    biases = {}
    for name, weight in params.items():
        if weight.ndim != 3:
            biases[name] = weight
        elif spare_experts is None:
            members[name] = [weight]
        else:  # The matmul takes own and borrowed matrices apart, which spares a copy.
            members[name] = own_and_borrowed(group, weight, spare_experts)
    if biases and spare_experts is not None:
        biases = joined_with_borrowed(group, biases, spare_experts)

    def apply(rows: Array, group_sizes: Array) -> Array:
        def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
            return projections(
                rows,
                [members[name] for name in names],
                group_sizes,
                zero_unused_rows=False,
                zero_empty_spares=spare_experts is None,
                shared_sms=group._team.shared_sms,
            )

        bias = functools.partial(row_biases, biases, group_sizes, len(rows))
        return experts.apply(kind, multiply, bias, rows)

    return apply


def batched(kind: ExpertKind, params: Params, rows: Array) -> Array:
    """For rows in the `PerExpert` layout."""

    def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
        return [rows @ params[name] for name in names]

    return experts.apply(kind, multiply, lambda name: params[name][:, None], rows)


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
            return result if name == "down" else _zero_unused(result, group_sizes)

        def multiply(rows: Array, names: Sequence[str]) -> list[Array]:
            return [product(rows, name) for name in names]

        bias = functools.partial(row_biases, params, group_sizes, len(rows))
        return experts.apply(self.kind, multiply, bias, rows)


def row_biases(params: Params, group_sizes: Array, rows: int, name: str) -> Array:
    """The named bias of each row's expert."""
    biases, ends = params[name], lax.cumsum(group_sizes)[None]
    row = lax.iota(jnp.int32, rows)[:, None]
    # The gradient of a gather would add with atomics, in no fixed order and in 16 bits.
    is_own = ((row >= ends - group_sizes[None]) & (row < ends)).astype(biases.dtype)
    # The gradients of unused rows may be NaN, and the mask keeps them out of the matmul.
    return _zero_unused(jnp.dot(is_own, biases, precision=lax.Precision.HIGHEST), group_sizes)


def _zero_unused(rows: Array, group_sizes: Array) -> Array:
    return keep_rows(rows, 0, group_sizes.sum(dtype=jnp.int32))
