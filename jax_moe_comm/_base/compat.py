"""Everything that leans on JAX's private or changing interfaces."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import ad_checkpoint, config, core, distributed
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
    return (backend.devices() if backend else jax.devices())[0]


def blackwell_ragged_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """JAX's example kernel, in tiles of 256 x 256 x 64. It leaves unused rows unwritten."""
    from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu, blackwell_ragged_dot_mgpu

    config = blackwell_ragged_dot_mgpu.TuningConfig(
        tile_m=128,
        tile_n=128,
        tile_k=64,
        max_concurrent_steps=6,
        collective=True,
        grid_tile_width=8,
        grid_minor_dim=blackwell_matmul_mgpu.MatmulDimension.M,
    )
    return blackwell_ragged_dot_mgpu.ragged_dot_kernel(rows, weights, sizes, config)


def ref_union(*refs: Any) -> Any:
    """Refs that share their memory. jax 0.12 moved the class to Pallas itself."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    return vars(pallas if hasattr(pallas, "RefUnion") else mosaic_gpu)["RefUnion"](*refs)
