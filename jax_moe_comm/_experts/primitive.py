"""A primitive that runs a pass on the kernels where there are any, and otherwise in JAX.

Whatever transforms a pass further takes its portable steps, so every transformation works.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._experts.fp8_kernels import Fp8Kernels
from jax_moe_comm._experts.fused import Fused
from jax_moe_comm._experts.kernels import Kernels
from jax_moe_comm._experts.portable import Portable
from jax_moe_comm._experts.steps import Settings, Steps
from jax_moe_comm._matmul import cuda
from jax_moe_comm._matmul.primitive import lower_on_each_device, register_rules
from jax_moe_comm._matmul.selection import takes_kernels
from jax_moe_comm._ops.primitive import is_zero, typed_like

Array = jax.Array

experts_p = Primitive("moe_experts")
experts_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Pass:
    """`function(steps, *operands, **options)` on pytrees of arrays.

    `transpose(settings, cotangents, *operands)` gives a cotangent or None for each leaf of the
    operands, of which some are `UndefinedPrimal`s.
    """

    function: Callable[..., Any]
    settings: Settings
    options: tuple[tuple[str, Any], ...]
    transpose: Callable[..., list[Any]] | None
    operands: Any  # Their tree structure.
    results: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, steps: Steps, *leaves: Array) -> list[Array]:
        operands = jax.tree.unflatten(self.operands, leaves)
        return jax.tree.leaves(steps.finish(self.function(steps, *operands, **dict(self.options))))

    def __repr__(self) -> str:
        return self.function.__name__.lstrip("_")


def run(
    function: Callable[..., Any],
    settings: Settings,
    *operands: Any,
    like: Any,
    transpose: Callable[..., list[Any]] | None = None,
    **options: Any,
) -> Any:
    """Runs a `Pass`, whose results have the structure, shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(vary_alike(operands, ()))
    likes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(like))
    own = Pass(function, settings, tuple(options.items()), transpose, structure, likes)
    return jax.tree.unflatten(jax.tree.structure(like), experts_p.bind(*leaves, run=own))


def _of_some(run: Pass, operands: Sequence[Any], chosen: list[int]) -> Callable[..., list[Array]]:
    """The portable pass as a function of the operands at the `chosen` places."""

    def portable(*values: Array) -> list[Array]:
        given = dict(zip(chosen, values, strict=True))
        return run(Portable(run.settings), *(given.get(i, x) for i, x in enumerate(operands)))

    return portable


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, run: Pass) -> Any:
    chosen = [i for i, tangent in enumerate(tangents) if not is_zero(tangent)]
    values, changes = ([each[i] for i in chosen] for each in (primals, tangents))
    return jax.jvp(_of_some(run, primals, chosen), values, changes)


def _transpose(cotangents: Sequence[Any], *operands: Any, run: Pass) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    if run.transpose:
        return run.transpose(run.settings, cotangents, *jax.tree.unflatten(run.operands, operands))
    chosen = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    zeros = [jnp.zeros(operands[i].aval.shape, operands[i].aval.dtype) for i in chosen]
    zeros = vary_alike((zeros, cotangents), ())[0]
    gradients = iter(jax.vjp(_of_some(run, operands, chosen), *zeros)[1](cotangents))
    return [next(gradients) if i in chosen else None for i in range(len(operands))]


def _lower(platform: str | None, context: Any, *operands: Any, run: Pass) -> Any:
    settings = run.settings
    is_empty = any(aval.size == 0 for aval in context.avals_in)
    has_kernels = (
        not is_empty
        and settings.dtype in cuda.DTYPES
        and takes_kernels(platform, context, settings.is_beside_kernels)
    )
    on_kernels = Fused if settings.path else Fp8Kernels if settings.is_fp8 else Kernels
    steps = on_kernels if has_kernels else Portable

    def lowered(*leaves: Array) -> list[Array]:
        # What an exchange returns varies, so all that it may meet must vary too.
        axes = settings.path.team.axes if settings.path else ()
        return run(steps(settings), *vary_alike(leaves, axes))

    return lower_on_each_device(lowered, settings.dtype, context, *operands)


def _abstract_eval(first: Any, *others: Any, run: Pass) -> list[Any]:
    return [typed_like(first, like) for like in run.results]


register_rules(experts_p, _abstract_eval, _jvp, _transpose, _lower)
