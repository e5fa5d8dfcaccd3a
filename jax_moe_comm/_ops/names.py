"""The names under which a `jax.checkpoint` policy can save what is costly to have again."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_moe_comm._base.compat import make_names_transposable

Tree = TypeVar("Tree")

ROUTE, ROWS, HIDDEN, OUTPUT = "moe_route", "moe_rows", "moe_hidden", "moe_output"

make_names_transposable()


def name_route(tree: Tree) -> Tree:
    """For routes, placements, counts and tables of slices."""
    return checkpoint_name(tree, ROUTE)


def name_rows(tree: Tree) -> Tree:
    """For rows that arrive."""
    return name_matrices(tree, ROWS)


def name_hidden(tree: Tree) -> Tree:
    """For the experts' pre-activations."""
    return name_matrices(tree, HIDDEN)


def name_output(tree: Tree) -> Tree:
    """For rows that come back along a route."""
    return name_matrices(tree, OUTPUT)


def name_matrices(tree: Tree, name: str) -> Tree:
    """Leaves out floats of 8 bits or less, which are then sent again instead of saved.

    JAX rounds a float that it saves as if its format had infinities. Most of these have none, so
    their largest values, such as those over 240 in e4m3, would become NaN.
    """

    def name_one(matrix: jax.Array) -> jax.Array:
        is_narrow = jnp.issubdtype(matrix.dtype, jnp.floating) and matrix.dtype.itemsize == 1
        return matrix if is_narrow else checkpoint_name(matrix, name)

    return jax.tree.map(name_one, tree)
