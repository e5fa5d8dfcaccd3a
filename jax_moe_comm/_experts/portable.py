"""The steps in JAX, for every device. They can be differentiated, so they also serve the kernels'
forward-mode and higher derivatives. Their unused rows are always zero."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.indexing import count, exclusive_sum, pick_rows, positions_in_buckets, put
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._experts import adapters, regroup
from jax_moe_comm._experts.steps import (
    Activated,
    Adapter,
    Codes,
    Differentiated,
    LowRankTerm,
    Matrix,
    Members,
    Settings,
    Sorted,
    Steps,
    weights_like,
)
from jax_moe_comm._matmul import fp8
from jax_moe_comm._matmul.groups import group_bounds, row_biases, zero_unused
from jax_moe_comm._matmul.primitive import compute
from jax_moe_comm._matmul.product import Kind, Product
from jax_moe_comm._plan import sum_dtype

Array = jax.Array


@dataclasses.dataclass
class Portable(Steps):
    settings: Settings

    def sort(self, ids: Array) -> Sorted:
        slots, height = self.settings.slots, self.settings.rows
        ids = jnp.where((ids >= 0) & (ids < slots), ids, -1)
        sizes = count(ids, slots)
        rows = pick_rows(exclusive_sum(sizes), ids) + positions_in_buckets(ids, slots)
        rows = jnp.where((ids >= 0) & (rows < height), rows, -1)
        choices = put(jnp.full(height, -1, jnp.int32), rows.ravel(), lax.iota(jnp.int32, ids.size))
        starts, ends = group_bounds(sizes, height)
        return Sorted(ends - starts, rows, choices, choices // ids.shape[1])

    def as_inputs(self, values: Array) -> Array:
        return fp8.as_quantized(values).astype(values.dtype) if self.settings.is_fp8 else values

    def activate(
        self,
        rows: Sorted,
        x: Array,
        weights: list[Matrix],
        biases: list[Array],
        keeps_hidden: bool,
        adapter: Adapter | None = None,
    ) -> Activated:
        term = adapters.of_tokens(self, rows, adapter, x)
        hidden = self.projections(rows, regroup.tokens_to_rows(rows, x), weights, biases, term)
        narrow = term.narrow if term else None
        return Activated(self.activation(rows, hidden), hidden if keeps_hidden else [], narrow)

    def activation(self, rows: Sorted, hidden: list[Array]) -> Array:
        return self.as_inputs(self._wide_activation(rows, hidden)).astype(self.settings.dtype)

    def project(
        self,
        rows: Sorted,
        inputs: Array,
        weights: Matrix,
        biases: list[Array],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        inputs = regroup.tokens_to_rows(rows, inputs) if gathered else inputs
        return self.projections(rows, inputs, [weights], biases, term)[0]

    def sum_by_token(self, rows: Sorted, terms: Array, weights: Array | None) -> Array:
        if weights is None:
            return regroup.rows_to_tokens(rows, terms)
        weighted = regroup.choices_to_rows(rows, weights)[:, None] * terms.astype(weights.dtype)
        return regroup.rows_to_tokens(rows, weighted).astype(terms.dtype)

    def differentiate(
        self,
        rows: Sorted,
        dy: Array,
        down: Matrix,
        hidden: list[Array],
        row_weights: Array,
        adapter: Adapter | None = None,
    ) -> Differentiated:
        activated, pull_back = jax.vjp(functools.partial(self._wide_activation, rows), hidden)
        activated = self.as_inputs(activated)
        term = adapters.backwards(self, rows, adapter, [dy], gathered=True)
        gradient = self.inputs_gradient(rows, [dy], [down], gathered=True, term=term)
        gradient, factors = gradient.astype(activated.dtype), row_weights[:, None]
        (d_hidden,) = pull_back(factors * gradient)
        weighted, dots = (factors * activated).astype(dy.dtype), (gradient * activated).sum(1)
        return Differentiated(weighted, d_hidden, dots, term.narrow if term else None)

    def inputs_gradient(
        self,
        rows: Sorted,
        outputs: list[Array],
        weights: list[Matrix],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        outputs = [regroup.tokens_to_rows(rows, each) if gathered else each for each in outputs]
        if codes := _codes_among(weights):
            terms = (
                fp8.multiply_transposed(each, *matrix, rows.group_sizes)
                for each, matrix in zip(outputs, codes, strict=True)
            )
            total = functools.reduce(lax.add, terms).astype(self.settings.dtype)
        else:
            arrays: dict[Kind, Any] = {"weights": jax.tree.leaves(weights), "outputs": outputs}
            (total,) = _compute(self.settings.product("inputs", weights), rows, arrays)
        if term:
            total += self.inputs_gradient(rows, [term.narrow], [term.matrices])
        return total

    def weights_gradient(
        self,
        rows: Sorted,
        inputs: Array,
        outputs: list[Array],
        members: tuple[int, ...],
        gathered: Kind | None,
    ) -> list[Members]:
        arrays: dict[Kind, list[Array]] = {"inputs": [inputs], "outputs": outputs}
        if gathered:
            arrays[gathered] = [regroup.tokens_to_rows(rows, x) for x in arrays[gathered]]
        product = self.settings.product("weights", weights_like(inputs, outputs, members))
        return list(product.by_projection(_compute(product, rows, arrays)))

    def projections(
        self,
        rows: Sorted,
        inputs: Array,
        weights: list[Matrix],
        biases: list[Array],
        term: LowRankTerm | None = None,
    ) -> list[Array]:
        if codes := _codes_among(weights):
            values, dtype = fp8.as_quantized(inputs), self.settings.dtype
            results = [fp8.multiply(values, *matrix, rows.group_sizes, dtype) for matrix in codes]
        else:
            arrays: dict[Kind, Any] = {"inputs": [inputs], "weights": jax.tree.leaves(weights)}
            results = _compute(self.settings.product("outputs", weights), rows, arrays)
        if term:
            added = self.projections(rows, term.narrow, [[each] for each in term.matrices], [])
            results = list(map(lax.add, results, added))
        for i, bias in enumerate(biases):
            results[i] += row_biases(bias, rows.group_sizes, self.settings.rows)
        return results

    def _wide_activation(self, rows: Sorted, hidden: list[Array]) -> Array:
        # `hidden` may come from a kernel, which leaves its unused rows unwritten.
        wide = (zero_unused(h, rows.group_sizes).astype(sum_dtype(h.dtype)) for h in hidden)
        return self.settings.kind._activate(*wide)


def _codes_among(weights: list[Matrix]) -> list[Codes]:
    return [matrix for matrix in weights if isinstance(matrix, Codes)]


def _compute(product: Product, rows: Sorted, arrays: dict[Kind, list[Array]]) -> list[Array]:
    return list(compute(product, *vary_alike((rows.group_sizes, arrays), ())))
