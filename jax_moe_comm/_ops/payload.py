"""Users' arrays as the matrices of real numbers that the primitives move, and back."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.wires import Wire, check_wire


@dataclasses.dataclass(frozen=True)
class Leaf:
    name: str
    original: jax.Array
    leading_dimensions: int

    def wire(self, wire: Any) -> Wire:
        """How this leaf travels if `wire` is asked for: only floats are quantised."""
        check_wire(wire, f" for {self.name}")
        return wire if self._is(jnp.floating) else None

    def as_matrix(self) -> jax.Array:
        value = sharding.with_explicit_spec(self.original)
        if self._is(jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        elif self._is(jnp.complexfloating):
            value = jnp.stack([value.real, value.imag], axis=-1)
        height = math.prod(value.shape[: self.leading_dimensions])
        width = math.prod(value.shape[self.leading_dimensions :])
        bits = jax.dtypes.itemsize_bits(value.dtype)
        if bits < 8 and (8 % bits or width * bits % 8):
            raise ValueError(
                f"{self.name} must pack into whole bytes, but its rows are {width} values of "
                f"{value.dtype}"
            )
        return value.reshape(height, width)

    def from_matrix(self, matrix: jax.Array, leading_shape: tuple[int, ...]) -> jax.Array:
        shape = leading_shape + self.original.shape[self.leading_dimensions :]
        if self._is(jax.dtypes.prng_key):
            words = jax.eval_shape(jax.random.key_data, self.original).shape[self.original.ndim :]
            value = jax.random.wrap_key_data(
                matrix.reshape(shape + words), impl=jax.random.key_impl(self.original)
            )
        elif self._is(jnp.complexfloating):
            value = lax.complex(*jnp.unstack(matrix.reshape(*shape, 2), axis=-1))
        else:
            value = matrix.reshape(shape)
        trailing_spec = sharding.explicit_spec(self.original)[self.leading_dimensions :]
        return sharding.with_explicit_spec(value, (None,) * len(leading_shape) + trailing_spec)

    def _is(self, kind: Any) -> bool:
        return jnp.issubdtype(self.original.dtype, kind)


def leading_size(name: str, x: Any, most: int) -> int:
    """The number of rows of a pytree's first array, or 0 if it has none."""
    for leaf in jax.tree.leaves(x)[:1]:
        shape = checks.array(name, leaf).shape
        if not shape or shape[0] > most:
            raise ValueError(f"{name} must have from 0 to {most} rows, but has shape {shape}")
        return shape[0]
    return 0


class Payload:
    """A pytree `x` of arrays with one row per token, and how each is to travel.

    `counted_by` says in an error where the number of tokens comes from.
    """

    def __init__(
        self, x: Any, tokens: int, wire: Any, root: str = "x", counted_by: str = "its first leaf"
    ) -> None:
        named, self._structure = jax.tree.flatten_with_path(x)
        if len(named) > checks.MAX_LEAVES:
            raise ValueError(
                f"{root} may have at most {checks.MAX_LEAVES} leaves, but has {len(named)}"
            )
        self.leaves = []
        for key_path, value in named:
            name = root + jax.tree_util.keystr(key_path)
            array = checks.array(name, value)
            checks.leading_shape(name, array, (tokens,), f"as many rows as {counted_by}")
            self.leaves.append(Leaf(name, array, 1))
        try:
            structure: Any
            prefix, structure = jax.tree.flatten(wire, is_leaf=lambda node: node is None)
            subtrees = structure.flatten_up_to(x)
        except ValueError as error:
            raise ValueError(f"wire must be a pytree prefix of x, but got {wire!r}") from error
        asked = [w for w, tree in zip(prefix, subtrees, strict=True) for _ in jax.tree.leaves(tree)]
        self.wires = tuple(leaf.wire(w) for leaf, w in zip(self.leaves, asked, strict=True))

    def as_matrices(self) -> list[jax.Array]:
        return [leaf.as_matrix() for leaf in self.leaves]

    def from_matrices(self, matrices: list[jax.Array], leading_shape: tuple[int, ...]) -> Any:
        pairs = zip(self.leaves, matrices, strict=True)
        return self.unflatten([leaf.from_matrix(matrix, leading_shape) for leaf, matrix in pairs])

    def unflatten(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self._structure, leaves)
