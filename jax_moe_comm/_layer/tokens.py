"""Splitting a batch of any shape and sharding evenly over the devices, and joining it again."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_moe_comm._base import checks
from jax_moe_comm._layer.mesh import AxisNames, MeshAxes, names_in, spec_of

Array = jax.Array


def checked_tokens(x: Any, mask: Any, hidden: int) -> tuple[Array, Array]:
    x = checks.array("x", x)
    checks.floating("x", x)
    if x.ndim < 2 or x.shape[-1] != hidden:
        raise ValueError(f"x must have shape [batch, ..., {hidden}], but has shape {x.shape}")
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else checks.array("mask", mask)
    if not jnp.isdtype(mask.dtype, ("bool", "integral")):
        raise TypeError(f"mask must have dtype bool or an integer dtype, but has {mask.dtype}")
    if mask.shape != x.shape[:-1]:
        raise ValueError(
            f"mask must have shape {x.shape[:-1]}, a flag for each token, but has shape "
            f"{mask.shape}"
        )
    return x, mask.astype(bool)


def checked_expert_ids(expert_ids: Any, tokens: tuple[int, ...], top_k: int) -> Array:
    ids = checks.int32_array("expert_ids", expert_ids)
    if ids.shape != (*tokens, top_k):
        raise ValueError(
            f"expert_ids must have shape {(*tokens, top_k)}, with top_k choices for each token, "
            f"but has shape {ids.shape}"
        )
    return ids


@dataclasses.dataclass(frozen=True)
class TokenSplit:
    """Each of the batch's mesh axes splits a leading dimension of x, if it divides one.

    The other axes split what a device then has, after that is flattened and padded.
    """

    axes: MeshAxes
    shape: tuple[int, ...]  # Of x, without its last dimension.
    by_dim: tuple[AxisNames, ...]
    result_spec: P | None  # None leaves the result sharded as it was split.
    places_result: bool  # Whether that spec holds for Auto axes too.

    @classmethod
    def of(cls, axes: MeshAxes, x: Array, out_sharding: Any) -> "TokenSplit":
        shape, wanted = x.shape[:-1], _checked_spec(out_sharding, x, axes)
        if wanted is None and shape[0] % axes.size(axes.batch):
            wanted = jax.typeof(x).sharding.spec
        by_dim: list[AxisNames] = [() for _ in shape]
        # Axes first stay where they are wanted, so that no token moves if x is sharded that way.
        places = [(a, dim) for dim, entry in enumerate(wanted or ()) for a in names_in(entry)]
        places += [(axis, dim) for axis in axes.batch for dim in range(len(shape))]
        for axis, dim in places:
            is_free = axis in axes.batch and not any(axis in names for names in by_dim)
            if is_free and dim < len(shape) and shape[dim] % axes.size((*by_dim[dim], axis)) == 0:
                by_dim[dim] += (axis,)
        return cls(axes, shape, tuple(by_dim), wanted, out_sharding is not None)

    @property
    def _flat_axes(self) -> AxisNames:
        return tuple(a for a in self.axes.batch if not any(a in names for names in self.by_dim))

    @property
    def _block(self) -> tuple[int, ...]:
        pairs = zip(self.shape, self.by_dim, strict=True)
        return tuple(size // self.axes.size(names) for size, names in pairs)

    @property
    def pads(self) -> bool:
        return math.prod(self._block) % self.axes.size(self._flat_axes) != 0

    def split(self, tree: Any) -> Any:
        """Turns arrays `[*shape, ...]` into `[tokens, ...]`, padded with zeros."""
        tokens, parts = math.prod(self._block), self.axes.size(self._flat_axes)

        def own_part(block: Array) -> Array:
            flat = block.reshape(tokens, *block.shape[len(self.shape) :])
            if not self._flat_axes:
                return flat
            flat = jnp.pad(flat, [(0, -tokens % parts)] + [(0, 0)] * (flat.ndim - 1))
            size = len(flat) // parts
            return lax.dynamic_slice_in_dim(flat, lax.axis_index(self._flat_axes) * size, size)

        specs = (spec_of(self.by_dim),), P(self.axes.batch)
        return self.axes.shard_map(lambda tree: jax.tree.map(own_part, tree), *specs)(tree)

    def with_whole_rows(self) -> "TokenSplit":
        """For results of another width than x, whose last dimension may be sharded."""
        spec = self.result_spec
        return dataclasses.replace(self, result_spec=spec and P(*spec[: len(self.shape)]))

    def join(self, y: Array) -> Array:
        def own_block(flat: Array) -> Array:
            if self._flat_axes:
                flat = lax.all_gather(flat, self._flat_axes, tiled=True, to="invarying")
            return flat[: math.prod(self._block)].reshape(*self._block, flat.shape[1])

        y = self.axes.shard_map(own_block, (P(self.axes.batch),), spec_of(self.by_dim))(y)
        if self.result_spec is None:
            return y
        return (self.axes.place if self.places_result else self.axes.fit)(y, self.result_spec)


def _checked_spec(sharding: Any, x: Array, axes: MeshAxes) -> P | None:
    if sharding is None:
        return None
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, P):
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding, but got {sharding!r}"
        )
    mesh_shape = dict(axes.group.mesh.shape)
    if len(spec) > x.ndim or not all(
        set(names_in(entry)) <= set(mesh_shape) and size % axes.size(names_in(entry)) == 0
        for entry, size in zip(spec, x.shape, strict=False)
    ):
        raise ValueError(
            f"out_sharding must split the shape {x.shape} evenly over axes of the mesh "
            f"{mesh_shape}, but is {spec}"
        )
    return spec
