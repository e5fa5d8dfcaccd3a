"""`vmap` rules. A batch that shares its routing widens the rows of one call; others loop."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_moe_comm._plan import Plan
from jax_moe_comm._primitives import operations as ops
from jax_moe_comm._primitives.balancing import add_gradients_p, choose_slots_p, lend_p
from jax_moe_comm._primitives.picking import pick_p
from jax_moe_comm._primitives.shuffling import shuffle_p
from jax_moe_comm._primitives.slicing import copy_slices_p, reduce_slices_p
from jax_moe_comm._transports import rounds
from jax_moe_comm._transports.slices import Slices

Array = jax.Array
Dims = Sequence[int | None]


def _row_positions(primitive: Primitive, operands: int, params: dict[str, Any]) -> range:
    """The operands whose columns pass, each by itself, to the primitive's last results."""
    first = len(Plan._fields)
    if any(params.get("wires", ())):  # Quantising a wider row would mix the batch's scales.
        return range(0)
    if primitive in (choose_slots_p, lend_p, add_gradients_p):
        return range(0)
    if primitive in (ops.dispatch_p, ops.dispatch_splits_p):
        return range(1, operands)
    if primitive is pick_p:
        return range(2, operands)
    if primitive is shuffle_p:
        return range(1)
    if primitive in (copy_slices_p, reduce_slices_p):
        return range(len(Slices._fields), operands)
    if primitive is ops.copy_p:
        return range(first, operands)
    if primitive is ops.combine_tangent_p or params.get("dots"):
        return range(0)
    return range(first, first + 1)


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Array], dims: Dims, **params: Any
) -> tuple[list[Array], Dims]:
    batched = {i: dim for i, dim in enumerate(dims) if dim is not None}
    rows = _row_positions(primitive, len(operands), params)

    def bind(replacements: dict[int, Array]) -> list[Array]:
        return primitive.bind(*(replacements.get(i, x) for i, x in enumerate(operands)), **params)

    if not all(i in rows for i in batched):
        by_example = {i: jnp.moveaxis(operands[i], d, 0) for i, d in batched.items()}
        results = rounds.map_calls(bind, by_example, axis.size)
        return results, [0] * len(results)

    stacked = {i: jnp.moveaxis(operands[i], dim, 1) for i, dim in batched.items()}
    if primitive is copy_slices_p:  # Both of its matrices go into its one result.
        stacked = {i: stacked.get(i, jnp.repeat(operands[i][:, None], axis.size, 1)) for i in rows}
    results = list(bind({i: lax.collapse(x, 1, 3) for i, x in stacked.items()}))
    result_dims: list[int | None] = [None] * len(results)
    for i, x in stacked.items():
        result = max(i - rows.stop, -len(results))  # Counted from the end.
        results[result] = results[result].reshape(len(results[result]), *x.shape[1:])
        result_dims[result] = 1
    return results, result_dims


for _primitive in (
    ops.dispatch_p,
    ops.dispatch_splits_p,
    ops.copy_p,
    ops.scale_p,
    ops.combine_p,
    ops.combine_tangent_p,
    pick_p,
    shuffle_p,
    copy_slices_p,
    reduce_slices_p,
    choose_slots_p,
    lend_p,
    add_gradients_p,
):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
