"""Everything that leans on JAX's private or changing interfaces."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import ad_checkpoint, config, core, distributed
from jax._src.interpreters import batching, partial_eval
from jax.interpreters import ad


def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or None if that is not initialised."""
    return distributed.global_state.client


def is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Operations run at once and under no mesh, even if the caller is inside `jit` or the like."""
    axis_env = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        with core.eval_context(), jax.set_mesh(None):
            yield
    finally:
        core.trace_ctx.set_axis_env(axis_env)


def detach_if_empty(value: jax.Array) -> jax.Array:
    """The compiler of jax 0.11 crashes on any use of an empty argument of a `shard_map`."""
    return jnp.zeros_like(value) if value.size == 0 else value


def make_names_transposable() -> None:
    """`checkpoint_name` is the identity, but lacks the rule that `jax.linear_transpose` needs.

    This changes a table of JAX's, because nothing else works. Policies recognise only that very
    primitive, so a wrapper would hide a name from them. One that added the name only in its own JVP
    rule would leave rows with no tangent unnamed, and they would be sent again. The entry turns an
    error into the only right result, and gives way to any rule that JAX has itself.
    """
    ad.primitive_transposes.setdefault(ad_checkpoint.name_p, lambda cotangent, _, name: [cotangent])


def make_checkpoints_vary_under_vmap() -> None:
    """In a `shard_map` with `check_vma`, a `vmap` over mesh axes makes its batch vary over them.

    JAX marks that on the operands of a `jit`, but not on those of a checkpoint, which then fails.
    The layer has checkpoints, and its derivatives have more that no wrapper could reach. So this
    changes a table of JAX's, to batch a checkpoint like a `jit` in that one case.
    """
    checkpoint_p = ad_checkpoint.remat_p
    own_rule = batching.fancy_primitive_batchers[checkpoint_p]

    def rule(axis: Any, operands: Any, dims: Any, *, jaxpr: Any, **params: Any) -> Any:
        if not (axis.spmd_name and checks_vma()):
            return own_rule(axis, operands, dims, jaxpr=jaxpr, **params)
        is_old = jax.__version_info__ < (0, 11)  # A jaxpr and its constants were still two classes.
        closed: Any = partial_eval.close_jaxpr(jaxpr) if is_old else jaxpr
        batched: Any
        batched, result_dims = batching.batch_jaxpr2(closed, axis, tuple(dims))
        jaxpr = partial_eval.convert_constvars_jaxpr(batched.jaxpr if is_old else batched)
        return checkpoint_p.bind(*batched.consts, *operands, jaxpr=jaxpr, **params), result_dims

    batching.fancy_primitive_batchers[checkpoint_p] = rule


def varying_axes(value: jax.Array) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def without_varying(aval: Any, axes: tuple[str, ...]) -> Any:
    kinds = aval.manual_axis_type
    return aval.update(manual_axis_type=kinds.update(varying=kinds.varying - set(axes)))


def checks_vma() -> bool:
    """The `check_vma` of the `shard_map` that is being traced."""
    return config._check_vma.value


def default_matmul_precision() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def lowering_device(context: Any) -> Any:
    """A device of the kind that a lowering rule compiles for, as far as JAX says."""
    backend = context.module_context.backend
    return (backend.local_devices() or backend.devices() if backend else jax.local_devices())[0]


def is_exporting(context: Any) -> bool:
    return context.module_context.lowering_parameters.for_export
