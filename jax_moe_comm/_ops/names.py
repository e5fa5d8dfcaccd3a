"""The names under which a `jax.checkpoint` policy can save what crossed between ranks."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_moe_comm._base.compat import make_names_transposable

Tree = TypeVar("Tree")

make_names_transposable()


def name_route(tree: Tree) -> Tree:
    """For routes, placements, counts and tables of slices."""
    return checkpoint_name(tree, "moe_route")


def name_rows(tree: Tree) -> Tree:
    """For rows that arrive."""
    return _name_matrices(tree, "moe_rows")


def name_output(tree: Tree) -> Tree:
    """For rows that come back along a route."""
    return _name_matrices(tree, "moe_output")


def _name_matrices(tree: Tree, name: str) -> Tree:
    """Leaves out floats of 8 bits or less, which are then sent again instead of saved.

    JAX rounds a float that it saves as if its format had infinities. Most of these have none, so
    their largest values, such as those over 240 in e4m3, would become NaN.
    """

    def name_one(matrix: jax.Array) -> jax.Array:
        is_narrow = jnp.issubdtype(matrix.dtype, jnp.floating) and matrix.dtype.itemsize == 1
        return matrix if is_narrow else checkpoint_name(matrix, name)

    return jax.tree.map(name_one, tree)
