"""Experts in fp8 as grouped matmuls with JAX between them, which can differentiate that."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_moe_comm._experts import regroup
from jax_moe_comm._experts.portable import Portable
from jax_moe_comm._experts.steps import Settings, Sorted
from jax_moe_comm._matmul import fp8
from jax_moe_comm._matmul.groups import row_biases
from jax_moe_comm._ops.names import name_hidden
from jax_moe_comm._parts import experts, lora
from jax_moe_comm._parts.quantization import SCALES
from jax_moe_comm._plan import sum_dtype

Array = jax.Array


def weighted_sums(settings: Settings, rows: Sorted, arrays: Mapping[str, Any]) -> Array:
    """`arrays` is as in `passes.py`, and adapters and scales have a row for each slot."""
    steps, dtype = Portable(settings), settings.dtype
    # With the weights on the inputs of `down`, their gradient does not need that matmul's result.
    factors = regroup.choices_to_rows(rows, arrays["weights"])[:, None]

    def multiply(inputs: Array, names: Sequence[str]) -> list[Array]:
        if names[0] in ("down", "down" + lora.A):
            inputs = factors.astype(inputs.dtype) * inputs
        if names[0] + SCALES in arrays:
            return [
                fp8.multiply(inputs, arrays[n], arrays[n + SCALES], rows.group_sizes, dtype)
                for n in names
            ]
        return steps.projections(rows, inputs.astype(dtype), [[arrays[n]] for n in names], [])

    def bias(name: str) -> Array:
        biases = row_biases(arrays[name], rows.group_sizes, settings.rows)
        return (factors * biases.astype(factors.dtype)).astype(dtype) if "down" in name else biases

    def mark(products: list[Array]) -> list[Array]:
        return [product.astype(sum_dtype(dtype)) for product in name_hidden(products)]

    inputs = regroup.tokens_to_rows(rows, arrays["x"])
    terms = experts.apply(
        settings.kind, multiply, bias, inputs, lora.has_adapters(arrays), mark, fp8.as_quantized
    )
    return regroup.rows_to_tokens(rows, terms)
