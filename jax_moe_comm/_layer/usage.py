"""What `routed_experts` reports."""

from typing import NamedTuple

import jax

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


jax.export.register_namedtuple_serialization(Usage, serialized_name="jax_moe_comm.Usage")
