"""The steps as CUDA kernels, for experts whose matrices are in fp8.

Forwards, codes are multiplied by codes. Backwards, the kernels widen the weights as they load them,
and the steps are those of any other experts.
"""

import dataclasses
from typing import Any

import jax

from jax_moe_comm._base.constants import MatmulRole as Role
from jax_moe_comm._experts import adapters
from jax_moe_comm._experts.kernels import Kernels, term_roles
from jax_moe_comm._experts.steps import (
    Activated,
    Adapter,
    Codes,
    LowRankTerm,
    Matrix,
    Sorted,
    output_width,
)
from jax_moe_comm._matmul import cuda, fp8
from jax_moe_comm._quantized import Quantized

Array = jax.Array


@dataclasses.dataclass
class Fp8Kernels(Kernels):
    def as_inputs(self, values: Array) -> Array:
        return Quantized(*fp8.quantize_on_kernels(values)).dequantize(values.dtype)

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
        codes, scales = cuda.quantized_like(like)
        term = adapters.of_tokens(self, rows, adapter, x)
        operands = self._operands(rows, x, biases, term) | {Role.INPUT_TOKENS: [rows.row_tokens]}
        likes = {  # Some kernels need the outputs as room for an adapter's product.
            Role.ACTIVATED: [codes],
            Role.ACTIVATED_SCALES: [scales],
            Role.OUTPUTS: [like] * len(weights) * (keeps_hidden or bool(term)),
        }
        activation = self.settings.kind._in_kernels()
        results = self._matmul("outputs", rows, weights, operands, likes, activation=activation)
        activated = Quantized(*results[Role.ACTIVATED], *results[Role.ACTIVATED_SCALES])
        hidden, narrow = results[Role.OUTPUTS] * keeps_hidden, term.narrow if term else None
        return Activated(activated.dequantize(like.dtype), hidden, narrow)

    def project(
        self,
        rows: Sorted,
        inputs: Array,
        weights: Matrix,
        biases: list[Array],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        if not isinstance(weights, Codes):
            return super().project(rows, inputs, weights, biases, gathered, term)
        operands = self._operands(rows, inputs, biases, term)
        operands[Role.INPUT_TOKENS] = [rows.row_tokens] * gathered
        likes = {Role.OUTPUTS: [self._rows_like(output_width(weights))]}
        return self._matmul("outputs", rows, [weights], operands, likes)[Role.OUTPUTS][0]

    def _operands(
        self, rows: Sorted, inputs: Array, biases: list[Array], term: LowRankTerm | None
    ) -> dict[Role, Any]:
        codes, scales = fp8.quantize_on_kernels(inputs)
        operands = {Role.INPUTS: [codes], Role.INPUT_SCALES: [scales], Role.BIASES: biases}
        return operands | term_roles(term)
