"""Fits calls into whatever `shard_map` the user has opened."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_moe_comm._base.compat import varying_axes

Tree = TypeVar("Tree")


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Marks every leaf as varying over `axes`."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(set(axes) - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying")

    return jax.tree.map(cast, tree)


def vary_alike(tree: Tree, axes: Iterable[str]) -> Tree:
    """Marks every leaf as varying over `axes`, and over all that any other leaf varies over."""
    return vary(tree, set(axes).union(*map(varying_axes, jax.tree.leaves(tree))))


def explicit_spec(value: jax.Array) -> tuple[Any, ...]:
    """How each dimension is sharded over the Explicit axes that the `shard_map` left open."""
    return tuple(jax.typeof(value).sharding.spec)


def with_explicit_spec(value: jax.Array, spec: tuple[Any, ...] = ()) -> jax.Array:
    spec += (None,) * (value.ndim - len(spec))
    return value if spec == explicit_spec(value) else jax.reshard(value, PartitionSpec(*spec))


def fully_manual(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` on whole operands over the open axes, which XLA cannot partition it over."""

    def wrapped(*operands: jax.Array) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        open_axes = set(mesh.axis_names) - set(mesh.manual_axes)
        if not open_axes:
            return function(*operands)
        whole = PartitionSpec()
        return jax.shard_map(
            function, in_specs=whole, out_specs=whole, axis_names=open_axes, check_vma=False
        )(*operands)

    return wrapped


def vary_before_rounding(weight: jax.Array, axes: Iterable[str], dtype: DTypeLike) -> jax.Array:
    """`weight`, varying over `axes`, in a dtype that also holds `dtype`.

    A gradient is summed over the devices where its weight starts to vary. If the weight had been
    rounded to the dtype of the tokens by then, that sum would be in 16 bits.
    """
    is_wider = jnp.dtype(dtype).itemsize > weight.dtype.itemsize
    return vary(weight.astype(dtype) if is_wider else weight, axes)
