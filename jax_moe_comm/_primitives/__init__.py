"""The JAX primitives: what they compute, and how they differentiate and batch."""

from jax_moe_comm._primitives import batching, derivatives  # noqa: F401 - They register rules.
from jax_moe_comm._primitives.balancing import choose_slots, lend
from jax_moe_comm._primitives.names import name_output, name_route, name_rows
from jax_moe_comm._primitives.operations import combine, copy, dispatch, dispatch_splits, scale
from jax_moe_comm._primitives.picking import pick
from jax_moe_comm._primitives.quantizing import quantize
from jax_moe_comm._primitives.shuffling import agree, shuffle
from jax_moe_comm._primitives.slicing import copy_slices

__all__ = [
    "agree",
    "choose_slots",
    "combine",
    "copy",
    "copy_slices",
    "dispatch",
    "dispatch_splits",
    "lend",
    "name_output",
    "name_route",
    "name_rows",
    "pick",
    "quantize",
    "scale",
    "shuffle",
]
