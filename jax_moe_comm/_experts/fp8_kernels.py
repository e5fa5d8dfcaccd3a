"""The steps as CUDA kernels, for experts whose matrices are in fp8.

Forwards, codes are multiplied by codes, and an adapter's product is a matmul of its own, which that
one adds. Backwards, the kernels widen the weights as they load them.
"""

import dataclasses
from typing import Any

import jax

from jax_moe_comm._base.constants import MatmulRole as Role
from jax_moe_comm._experts import portable
from jax_moe_comm._experts.kernels import Kernels
from jax_moe_comm._experts.steps import Adapter, Codes, Matrix, Sorted, output_width
from jax_moe_comm._matmul import cuda, fp8

Array = jax.Array


@dataclasses.dataclass
class Fp8Kernels(Kernels):
    def as_inputs(self, values: Array) -> Array:
        return fp8.values_of(*fp8.quantize_on_kernels(values)).astype(values.dtype)

    def activate(
        self,
        rows: Sorted,
        x: Array,
        weights: list[Matrix],
        biases: list[Array],
        keeps_hidden: bool,
        adapter: Adapter | None = None,
    ) -> tuple[Array, list[Array]]:
        like = self._rows_like(output_width(weights[0]))
        codes, scales = cuda.quantized_like(like)
        operands = self._operands(rows, x, biases, adapter) | {Role.INPUT_TOKENS: [rows.row_tokens]}
        likes = {
            Role.ACTIVATED: [codes],
            Role.ACTIVATED_SCALES: [scales],
            Role.OUTPUTS: [like] * len(weights) * keeps_hidden,
        }
        activation = self.settings.kind._in_kernels()
        results = self._matmul("outputs", rows, weights, operands, likes, activation=activation)
        activated = fp8.values_of(*results[Role.ACTIVATED], *results[Role.ACTIVATED_SCALES])
        return activated.astype(like.dtype), results[Role.OUTPUTS]

    def project(
        self,
        rows: Sorted,
        inputs: Array,
        weights: Matrix,
        biases: list[Array],
        gathered: bool = False,
        adapter: Adapter | None = None,
    ) -> Array:
        if not isinstance(weights, Codes):
            return super().project(rows, inputs, weights, biases, gathered, adapter)
        operands = self._operands(rows, inputs, biases, adapter)
        operands[Role.INPUT_TOKENS] = [rows.row_tokens] * gathered
        likes = {Role.OUTPUTS: [self._rows_like(output_width(weights))]}
        return self._matmul("outputs", rows, [weights], operands, likes)[Role.OUTPUTS][0]

    def differentiate(
        self,
        rows: Sorted,
        dy: Array,
        down: Matrix,
        hidden: list[Array],
        row_weights: Array,
        adapter: Adapter | None = None,
    ) -> tuple[Array, list[Array], Array]:
        """An epilogue has too few of a row's columns at a time to quantise the activation."""
        return portable.differentiate(self, rows, dy, down, hidden, row_weights, adapter)

    def _operands(
        self, rows: Sorted, inputs: Array, biases: list[Array], adapter: Adapter | None
    ) -> dict[Role, Any]:
        codes, scales = fp8.quantize_on_kernels(inputs)
        operands = {Role.INPUTS: [codes], Role.INPUT_SCALES: [scales], Role.BIASES: biases}
        if adapter:
            products = (self.project(rows, adapter.narrow, [b], []) for b in adapter.matrices)
            operands[Role.ADDENDS] = list(products)
        return operands
