"""The experts in one rank's slots, which turn the rows that it receives into results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jax_moe_comm import _balance, _checks
from jax_moe_comm._group import Group
from jax_moe_comm._grouped_matmul import projections
from jax_moe_comm._grouped_matmul.groups import keep_rows
from jax_moe_comm._route import Route
from jax_moe_comm.nnx import _experts

Array = jax.Array
GroupedMatmul = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class BuiltInExperts:
    kind: _experts.ExpertKind
    grouped_matmul: GroupedMatmul | None  # A user's.
    has_capacity: bool
    weights: Mapping[str, Array]
    # The library's matmul takes borrowed matrices apart from the rank's own, to spare a copy.
    borrowed: Mapping[str, Array] = dataclasses.field(default_factory=dict)

    @property
    def takes_ragged_rows(self) -> bool:
        return not self.has_capacity or self.grouped_matmul is not None

    @property
    def may_read_unused_rows(self) -> bool:
        return self.grouped_matmul is not None

    def with_borrowed(self, group: Group, spare_experts: Array) -> "BuiltInExperts":
        weights, borrowed = {}, {}
        for name, weight in self.weights.items():
            if weight.ndim == 3 and self.grouped_matmul is None:
                team = group._team_for("move_experts")
                weights[name], borrowed[name] = _balance.own_and_borrowed(
                    team, weight, spare_experts
                )
            else:
                weights[name] = _joined_with_borrowed(group, weight, spare_experts)
        return dataclasses.replace(self, weights=weights, borrowed=borrowed)

    def __call__(self, chunks: list[Array], routes: list[Route]) -> list[Array]:
        inputs = self._project(chunks, routes, self.kind._inputs)
        hidden = [self.kind._activate(*products) for products in inputs]
        return [products[0] for products in self._project(hidden, routes, ["down"])]

    def _project(
        self, chunks: list[Array], routes: list[Route], names: Sequence[str]
    ) -> list[list[Array]]:
        """Each chunk's product with each of the named matrices, and their biases."""
        products = self._multiply(chunks, routes, names)
        if not self.kind._has_biases:
            return products

        def with_biases(products: list[Array], route: Route) -> list[Array]:
            biases = [self._row_biases(self.weights[f"{name}_bias"], route) for name in names]
            return [product + bias for product, bias in zip(products, biases, strict=True)]

        return list(map(with_biases, products, routes))

    def _multiply(
        self, chunks: list[Array], routes: list[Route], names: Sequence[str]
    ) -> list[list[Array]]:
        matrices = [self.weights[name] for name in names]
        if not self.takes_ragged_rows:
            return [[rows @ matrix for matrix in matrices] for rows in chunks]
        if (matmul := self.grouped_matmul) is not None:

            def multiply(rows: Array, route: Route) -> list[Array]:
                results = [_user_product(matmul, rows, matrix, route) for matrix in matrices]
                # Kernels leave unused rows unwritten, and some mask their operands by multiplying.
                return results if "down" in names else [_zero_unused(y, route) for y in results]

            return list(map(multiply, chunks, routes))
        parts = [self.weights, self.borrowed] if self.borrowed else [self.weights]
        members = [[part[name] for part in parts] for name in names]
        options = {"zero_unused_rows": False, "zero_empty_spares": not self.borrowed}
        pairs = zip(chunks, routes, strict=True)
        return [projections(rows, members, route.group_sizes, **options) for rows, route in pairs]

    def _row_biases(self, biases: Array, route: Route) -> Array:
        if not self.takes_ragged_rows:
            return biases[:, None]
        # The gradient of a gather would add with atomics, in no fixed order and in 16 bits.
        is_own = jax.nn.one_hot(route.row_experts, len(biases), dtype=biases.dtype)
        # The gradients of unused rows may be NaN, and the mask keeps them out of the matmul.
        return _zero_unused(jnp.dot(is_own, biases, precision=lax.Precision.HIGHEST), route)


@dataclasses.dataclass(frozen=True)
class UsersExperts:
    """A user's module, all of whose arrays have a row for each slot."""

    graph: Any
    weights: Any

    takes_ragged_rows = may_read_unused_rows = True

    def with_borrowed(self, group: Group, spare_experts: Array) -> "UsersExperts":
        return UsersExperts(self.graph, _joined_with_borrowed(group, self.weights, spare_experts))

    def __call__(self, chunks: list[Array], routes: list[Route]) -> list[Array]:
        return list(map(self._apply, chunks, routes))

    def _apply(self, rows: Array, route: Route) -> Array:
        result = nnx.merge(self.graph, self.weights)(rows, route.group_sizes)
        return _checked_result("experts", result, rows.shape, f"rows {rows.shape}", rows.dtype)


def _joined_with_borrowed(group: Group, weights: Any, spare_experts: Array) -> Any:
    borrowed = group.move_experts(weights, spare_experts)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), weights, borrowed)


def _zero_unused(rows: Array, route: Route) -> Array:
    return keep_rows(rows, 0, route.group_sizes.sum(dtype=jnp.int32))


def _user_product(matmul: GroupedMatmul, rows: Array, weights: Array, route: Route) -> Array:
    result, shape = matmul(rows, weights, route.group_sizes), (len(rows), weights.shape[2])
    operands = f"rows {rows.shape} and weights {weights.shape}"
    return _checked_result("grouped_matmul", result, shape, operands, rows.dtype)


def _checked_result(name: str, value: Any, shape: Any, operands: str, dtype: Any) -> Array:
    result = _checks.array(f"the result of {name}", value)
    if result.shape != shape:
        raise ValueError(
            f"{name} must return shape {shape} for {operands}, but returned {result.shape}"
        )
    return result.astype(dtype)
