"""The steps as CUDA kernels, one launch each. ffi/mma/calls.h says what the roles mean."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_moe_comm._base.constants import CHUNK_COLUMNS, SORT_RUNS, PassRole
from jax_moe_comm._base.constants import MatmulRole as Role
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
    input_width,
    members_of,
    output_width,
    sorted_like,
    weights_like,
)
from jax_moe_comm._matmul import cuda
from jax_moe_comm._matmul.product import Kind

Array = jax.Array
Like = jax.ShapeDtypeStruct


def sorting_roles(likes: Sorted) -> dict[PassRole, Any]:
    return {
        PassRole.GROUP_SIZES: likes.group_sizes,
        PassRole.CHOICE_ROWS: likes.choice_rows,
        PassRole.ROW_CHOICES: likes.row_choices,
        PassRole.ROW_TOKENS: likes.row_tokens,
        PassRole.RUN_COUNTS: Like((*likes.group_sizes.shape, SORT_RUNS), np.int32),
    }


def summing_roles(rows: Sorted, terms: Any, weights: Any) -> dict[PassRole, Any]:
    return {
        PassRole.TERMS: terms,
        PassRole.CHOICE_ROWS: rows.choice_rows,
        PassRole.TERM_WEIGHTS: weights,
    }


def term_roles(term: LowRankTerm | None) -> dict[Role, list[Array]]:
    return {Role.NARROW: [term.narrow], Role.ADAPTERS: term.matrices} if term else {}


@dataclasses.dataclass
class Kernels(Steps):
    settings: Settings

    def sort(self, ids: Array) -> Sorted:
        likes = sorted_like(self.settings, ids)
        table = {PassRole.SLOT_IDS: ids, **sorting_roles(likes)}
        return cuda.call_with_roles("sort_choices", table)(likes)

    def activate(
        self,
        rows: Sorted,
        x: Array,
        weights: list[Matrix],
        biases: list[Array],
        keeps_hidden: bool,
        adapter: Adapter | None = None,
    ) -> Activated:
        like = self._rows_like(output_width(weights[0]))
        operands = {Role.INPUTS: [x], Role.INPUT_TOKENS: [rows.row_tokens], Role.BIASES: biases}
        likes = {Role.ACTIVATED: [like], Role.OUTPUTS: [like] * len(weights) * keeps_hidden}
        if adapter:
            operands |= {Role.NARROWING: [adapter.a], Role.ADAPTERS: adapter.bs}
            likes[Role.NARROW] = [self._rows_like(adapter.a.shape[2])]
        activation = self.settings.kind._in_kernels()
        results = self._matmul("outputs", rows, weights, operands, likes, activation=activation)
        narrow = results[Role.NARROW][0] if adapter else None
        return Activated(results[Role.ACTIVATED][0], results[Role.OUTPUTS], narrow)

    def project(
        self,
        rows: Sorted,
        inputs: Array,
        weights: Matrix,
        biases: list[Array],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        tokens = [rows.row_tokens] * gathered
        operands = {Role.INPUTS: [inputs], Role.INPUT_TOKENS: tokens, Role.BIASES: biases}
        operands |= term_roles(term)
        likes = {Role.OUTPUTS: [self._rows_like(output_width(weights))]}
        return self._matmul("outputs", rows, [weights], operands, likes)[Role.OUTPUTS][0]

    def sum_by_token(self, rows: Sorted, terms: Array, weights: Array | None) -> Array:
        wide = cuda.padded(terms, 1)
        like = Like((len(rows.choice_rows), wide.shape[1]), terms.dtype)
        table = summing_roles(rows, wide, weights) | {PassRole.SUMS: like}
        return cuda.call_with_roles("sum_by_token", table)(like)[:, : terms.shape[1]]

    def differentiate(
        self,
        rows: Sorted,
        dy: Array,
        down: Matrix,
        hidden: list[Array],
        row_weights: Array,
        adapter: Adapter | None = None,
    ) -> Differentiated:
        width = input_width(down)
        operands = {
            Role.OUTPUTS: [dy],
            Role.OUTPUT_TOKENS: [rows.row_tokens],
            Role.HIDDEN: hidden,
            Role.ROW_WEIGHTS: [row_weights],
        }
        likes = {
            Role.INPUTS: [self._rows_like(width)],
            Role.HIDDEN_GRADIENTS: [self._rows_like(width)] * len(hidden),
            Role.DOTS: [Like((-(-width // CHUNK_COLUMNS), self.settings.rows), np.float32)],
        }
        if adapter:
            operands |= {Role.NARROWING: adapter.bs, Role.ADAPTERS: [adapter.a]}
            likes[Role.NARROW] = [self._rows_like(adapter.a.shape[2])]
        activation = self.settings.kind._in_kernels()
        results = self._matmul("inputs", rows, [down], operands, likes, activation=activation)
        dots, narrow = results[Role.DOTS][0].sum(0), results[Role.NARROW][0] if adapter else None
        return Differentiated(results[Role.INPUTS][0], results[Role.HIDDEN_GRADIENTS], dots, narrow)

    def inputs_gradient(
        self,
        rows: Sorted,
        outputs: list[Array],
        weights: list[Matrix],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        likes = {Role.INPUTS: [self._rows_like(input_width(weights[0]))]}
        operands = {Role.OUTPUTS: outputs, Role.OUTPUT_TOKENS: [rows.row_tokens] * gathered}
        operands |= term_roles(term)
        return self._matmul("inputs", rows, weights, operands, likes)[Role.INPUTS][0]

    def weights_gradient(
        self,
        rows: Sorted,
        inputs: Array,
        outputs: list[Array],
        members: tuple[int, ...],
        gathered: Kind | None,
    ) -> list[Members]:
        operands = {Role.INPUTS: [inputs], Role.OUTPUTS: outputs}
        if gathered:
            role = Role.INPUT_TOKENS if gathered == "inputs" else Role.OUTPUT_TOKENS
            operands[role] = [rows.row_tokens]
        likes = weights_like(inputs, outputs, members)
        results = self._matmul(
            "weights", rows, likes, operands, {}, zeroes_empty_spares=len(members) == 1
        )
        return jax.tree.unflatten(jax.tree.structure(likes), results[Role.WEIGHTS])

    def _rows_like(self, width: int) -> Like:
        return Like((self.settings.rows, width), self.settings.dtype)

    def _matmul(
        self,
        result: Kind,
        rows: Sorted,
        weights: Sequence[Any],
        operands: Mapping[Role, Sequence[Array]],
        likes: Mapping[Role, Sequence[Like]],
        **options: Any,
    ) -> dict[Role, list[Array]]:
        """`weights` join the operands, or are the shapes of the result."""
        flat: dict[Role, Any] = {
            Role.WEIGHTS: [member for matrix in weights for member in members_of(matrix)]
        }
        if isinstance(weights[0], Codes):
            flat[Role.WEIGHT_SCALES] = [matrix.scales for matrix in weights]
        return cuda.grouped_matmul(
            self.settings.product(result, weights),
            self.settings.dtype,
            rows.group_sizes,
            operands if result == "weights" else {**operands, **flat},
            flat if result == "weights" else likes,
            projections=len(weights),
            zeroes_unused_rows=False,
            **options,
        )
