"""What the library's primitives share: their lowering, their `vmap` rule, and sums of tangents."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_moe_comm._base.compat import checks_vma, detach_if_empty
from jax_moe_comm._base.sharding import fully_manual, vary_alike
from jax_moe_comm._transports.xla import rounds

Array = jax.Array
Shapes = list[jax.ShapeDtypeStruct]
Values = Sequence[Any]


def define(
    name: str,
    shapes: Callable[..., Shapes],
    run: Callable[..., list[Array]],
    row_operands: Callable[..., slice] = lambda **params: slice(0),
    retype: Callable[..., Any] = lambda result, **params: result,
) -> Primitive:
    """A primitive whose results have `shapes`, and which is lowered by tracing `run`.

    `row_operands` picks the operands whose columns pass, each by itself, to the last results. A
    `vmap` over only those widens their rows and makes one call. Any other is a loop.
    """
    # It has no JAX effect, or jax.checkpoint would never recompute it.
    primitive = Primitive(f"moe_{name}")
    primitive.multiple_results = True

    def abstract_eval(first: Any, *rest: Any, **params: Any) -> list[Any]:
        return [
            retype(typed_like(first, like), **params) for like in shapes(first, *rest, **params)
        ]

    def lowered(*operands: Array, **params: Any) -> list[Array]:
        return fully_manual(functools.partial(run, **params))(*map(detach_if_empty, operands))

    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=True))
    batching.fancy_primitive_batchers[primitive] = functools.partial(
        _batch, primitive, row_operands
    )
    return primitive


def typed_like(operand: Any, like: jax.ShapeDtypeStruct) -> Any:
    """The type of a result that varies as `operand` does, and is whole over the open axes."""
    whole = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=like.shape, dtype=like.dtype, weak_type=False, sharding=whole)


def batch_in_a_loop(primitive: Primitive) -> None:
    rule = functools.partial(_batch, primitive, lambda **params: slice(0))
    batching.fancy_primitive_batchers[primitive] = rule


def _batch(
    primitive: Primitive,
    row_operands: Callable[..., slice],
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[list[Array], Sequence[int | None]]:
    batched = {i: dim for i, dim in enumerate(dims) if dim is not None}
    # Quantising a wider row would mix the scales of the batch.
    rows = range(0 if any(params.get("wires", ())) else len(operands))[row_operands(**params)]

    if batched and axis.spmd_name and checks_vma():
        # A batch that is split over mesh axes varies over them, and so must all other operands.
        operands, rows = vary_alike(operands, ()), range(0)

    def bind(replacements: dict[int, Array]) -> list[Array]:
        return primitive.bind(*(replacements.get(i, x) for i, x in enumerate(operands)), **params)

    if not all(i in rows for i in batched):
        by_example = {i: jnp.moveaxis(operands[i], d, 0) for i, d in batched.items()}
        team = params["path"].team if "path" in params else params.get("team")
        results = rounds.map_calls(team, bind, by_example) if team else lax.map(bind, by_example)
        return results, [0] * len(results)

    stacked = {i: jnp.moveaxis(operands[i], dim, 1) for i, dim in batched.items()}
    if stacked and len(rows) > len(jax.eval_shape(bind, {})):  # They all go into one result.
        stacked = {i: stacked.get(i, jnp.repeat(operands[i][:, None], axis.size, 1)) for i in rows}
    results = list(bind({i: lax.collapse(x, 1, 3) for i, x in stacked.items()}))
    result_dims: list[int | None] = [None] * len(results)
    for i, x in stacked.items():
        result = max(i - rows.stop, -len(results))  # Counted from the end.
        results[result] = results[result].reshape(len(results[result]), *x.shape[1:])
        result_dims[result] = 1
    return results, result_dims


def is_zero(value: Any) -> bool:
    return isinstance(value, ad.Zero)


def zero_tangent(primal: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def sum_of(operation: Callable[..., Array], *terms: Values) -> Array | None:
    """Adds `operation(*term)` over the terms that hold no zero and no None, if there are any."""
    results = [
        operation(*term)
        for term in terms
        if not any(value is None or is_zero(value) for value in term)
    ]
    return functools.reduce(jax.lax.add, results) if results else None


def or_zeros(tangents: Values, primals: Values) -> list[Any]:
    pairs = zip(tangents, primals, strict=True)
    return [zero_tangent(primal) if tangent is None else tangent for tangent, primal in pairs]
