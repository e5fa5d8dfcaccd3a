"""The JAX primitive of a `Product`. Its derivatives are products too, so any order works."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

from jax_moe_comm._base.compat import without_varying
from jax_moe_comm._base.sharding import fully_manual
from jax_moe_comm._matmul import selection
from jax_moe_comm._matmul.product import KINDS, Implementation, Kind, Product
from jax_moe_comm._ops.primitive import batch_in_a_loop, typed_like

Array = jax.Array
Rule = Callable[..., Any]

grouped_matmul_p = Primitive("moe_grouped_matmul")
grouped_matmul_p.multiple_results = True


def compute(product: Product, sizes: Array, arrays: dict[Kind, list[Array]]) -> list[Array]:
    """The operands must have one dtype, and vary over the same axes as `sizes`."""
    operands = [array for kind in KINDS if kind != product.result for array in arrays[kind]]
    return grouped_matmul_p.bind(sizes, *operands, product=product)


def _abstract_eval(sizes: Any, first: Any, *others: Any, product: Product) -> list[Any]:
    shapes = product.shapes(product.result)
    return [typed_like(first, jax.ShapeDtypeStruct(shape, first.dtype)) for shape in shapes]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, product: Product) -> Any:
    sizes, arrays = primals[0], product.split(primals[1:])
    terms = [
        compute(product, sizes, arrays | {kind: list(map(ad.instantiate_zeros, changes))})
        for kind, changes in product.split(tangents[1:]).items()
        if not all(isinstance(change, ad.Zero) for change in changes)
    ]
    sums = [functools.reduce(lax.add, addends) for addends in zip(*terms, strict=True)]
    return compute(product, sizes, arrays), sums


def _transpose(cotangents: Sequence[Any], sizes: Array, *operands: Any, product: Product) -> Any:
    arrays = product.split(operands)
    (linear,) = (kind for kind in arrays if any(map(ad.is_undefined_primal, arrays[kind])))
    known = arrays | {product.result: list(map(ad.instantiate_zeros, cotangents))}
    gradients = iter(compute(dataclasses.replace(product, result=linear), sizes, known))
    results = [next(gradients) if kind == linear else None for kind in arrays for _ in arrays[kind]]
    pairs = zip(operands, results, strict=True)
    return [None, *(result if ad.is_undefined_primal(x) else None for x, result in pairs)]


def _run(chosen: Implementation, product: Product, sizes: Array, *operands: Array) -> list[Array]:
    if not math.prod((product.rows, product.input_width, product.output_width, product.groups)):
        return [jnp.zeros(shape, operands[-1].dtype) for shape in product.shapes(product.result)]
    arrays = product.split(operands)
    # With jit, a kernel is traced and lowered once for all projections.
    multiply = jax.jit(functools.partial(chosen.multiply, product))
    gradient = jax.jit(functools.partial(chosen.weights_gradient, product))
    if product.result == "weights":
        (inputs,) = arrays["inputs"]
        return [member for each in arrays["outputs"] for member in gradient(sizes, inputs, each)]
    weights = product.by_projection(arrays["weights"])
    if product.result == "inputs":
        return [multiply(sizes, arrays["outputs"], weights)]
    return [multiply(sizes, arrays["inputs"], [members]) for members in weights]


def _lower(platform: str | None, context: Any, *operands: Any, product: Product) -> Any:
    dtype = context.avals_in[-1].dtype
    run = functools.partial(_run, selection.choose(platform, context, dtype), product)
    return lower_on_each_device(run, dtype, context, *operands)


def lower_on_each_device(run: Callable[..., Any], dtype: Any, context: Any, *operands: Any) -> Any:
    """Lowers a computation in `dtype` whose operands all vary alike."""

    # Kernels and loops then need not say how their values vary.
    def invariant(avals: Sequence[Any]) -> list[Any]:
        return [without_varying(aval, aval.sharding.mesh.axis_names) for aval in avals]

    context = context.replace(
        avals_in=invariant(context.avals_in), avals_out=invariant(context.avals_out)
    )
    # Kernels index with int32, and in 64-bit mode Python's integers would become int64.
    with jax.enable_x64(dtype == jnp.float64):
        return mlir.lower_fun(fully_manual(run), multiple_results=True)(context, *operands)


def register_rules(
    primitive: Primitive, abstract_eval: Rule, jvp: Rule, transpose: Rule, lower: Rule
) -> None:
    """`lower` takes the platform first, which is None for all but CPUs and GPUs."""
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batch_in_a_loop(primitive)
    for platform in (None, "cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)


register_rules(grouped_matmul_p, _abstract_eval, _jvp, _transpose, _lower)
