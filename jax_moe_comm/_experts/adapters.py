"""Low-rank adapters in the experts' passes.

Rows are first multiplied by an adapter's `a`, which gives narrow rows. The matmul of the frozen
matrix then adds the product of those with `b` as one more step, so no wide array is written twice.
In the backward pass, `b` and `a` swap places.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._experts.steps import Adapter, Matrix, Sorted, Steps
from jax_moe_comm._parts.lora import A, B

Array = jax.Array
Arrays = dict[str, Any]


def joined(names: Sequence[str], arrays: Arrays) -> Arrays:
    """Gives the first projections one `a`, that of "up", so that they share their narrow rows.

    Each `b` gets zeros for the other projection's part of those.
    """
    if "up" + A not in arrays or len(names) == 1:
        return arrays
    arrays, rank = dict(arrays), arrays["up" + A].shape[2]
    arrays["up" + A] = jnp.concatenate([arrays.pop(name + A) for name in names], 2)
    for index, name in enumerate(names):
        padding = index * rank, (len(names) - 1 - index) * rank
        arrays[name + B] = jnp.pad(arrays[name + B], ((0, 0), padding, (0, 0)))
    return arrays


def narrow_rows(
    steps: Steps, rows: Sorted, arrays: Arrays, name: str, inputs: Array
) -> dict[str, Array]:
    """By the name "up", whose inputs are the tokens, or "down". Without adapters it is empty."""
    if name + A not in arrays:
        return {}
    # The inputs of "down" are an activation, which has been through this step already.
    inputs = steps.as_inputs(inputs) if name == "up" else inputs
    return {name: steps.project(rows, inputs, [arrays[name + A]], [], gathered=name == "up")}


def forwards(arrays: Arrays, narrow: Mapping[str, Array], names: Sequence[str]) -> Adapter | None:
    """For the matmul of the named projections."""
    return (
        Adapter(narrow[names[-1]], [arrays[name + B] for name in names])
        if names[-1] in narrow
        else None
    )


def backwards(
    steps: Steps, rows: Sorted, arrays: Arrays, names: Sequence[str], cotangents: list[Array]
) -> Adapter | None:
    """For the gradient of the named projections' inputs. The cotangent of "down" is by token."""
    if names[-1] + A not in arrays:
        return None
    matrices: list[Matrix] = [[arrays[name + B]] for name in names]
    narrow = steps.inputs_gradient(rows, cotangents, matrices, gathered="down" in names)
    return Adapter(narrow, [arrays[names[-1] + A]])
