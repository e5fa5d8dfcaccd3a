"""What `routed_experts` reports."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

Array = jax.Array


class Usage(NamedTuple):
    """How one call of `routed_experts` used the experts.

    Attributes:
      expert_load: `[E]`, the whole group's choices of each expert, before drops.
      dropped: `[1]`, this rank's choices that found no room, or whose id was E or more.
      rows: `[1]`, the rows that this rank's experts got, borrowed experts included.
    """

    expert_load: Array
    dropped: Array
    rows: Array


def usage_of_one_rank(ids: Array, group_sizes: Array) -> Usage:
    """For a group of one rank that has dropped no choice of an expert."""
    invalid = (ids >= len(group_sizes)).sum(dtype=jnp.int32)
    return Usage(group_sizes, invalid[None], group_sizes.sum(keepdims=True, dtype=jnp.int32))


jax.export.register_namedtuple_serialization(Usage, serialized_name="jax_moe_comm.Usage")
