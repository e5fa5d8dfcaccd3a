"""Low-rank adapters in the experts' passes.

Rows are first multiplied by an adapter's `a`, which gives narrow rows. The matmul of the frozen
matrix then adds the product of those with `b` as one more step, so no wide array is written twice.
In the backward pass, `b` and `a` swap places. The matmuls that gather tokens compute their narrow
rows themselves, so that they can hide the tokens' exchange.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._experts.steps import Adapter, LowRankTerm, Matrix, Sorted, Steps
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


def among(arrays: Arrays, *names: str) -> Adapter | None:
    """That of the named projections, once they have been `joined`."""
    if names[-1] + A not in arrays:
        return None
    return Adapter(arrays[names[-1] + A], [arrays[name + B] for name in names])


def of_tokens(steps: Steps, rows: Sorted, adapter: Adapter | None, x: Array) -> LowRankTerm | None:
    """For the projections of the gathered `x`."""
    if not adapter:
        return None
    narrow = steps.project(rows, steps.as_inputs(x), [adapter.a], [], gathered=True)
    return LowRankTerm(narrow, adapter.bs)


def backwards(
    steps: Steps,
    rows: Sorted,
    adapter: Adapter | None,
    cotangents: list[Array],
    gathered: bool = False,
) -> LowRankTerm | None:
    """For the gradient of the projections' inputs."""
    if not adapter:
        return None
    matrices: list[Matrix] = [[b] for b in adapter.bs]
    return LowRankTerm(steps.inputs_gradient(rows, cotangents, matrices, gathered), [adapter.a])
