"""What a primitive lowers to: `cuda/`, `xla/`, or two hops of those. All make the same placements.

Each has `dispatch`, `dispatch_splits`, `redispatch`, `weighted_redispatch` and `combine`, with the
same arguments. They run inside a fully manual `shard_map`.
"""

from types import ModuleType

from jax_moe_comm._plan import Team
from jax_moe_comm._transports import cuda, domains, xla


def backend(team: Team) -> ModuleType:
    return domains if team.hops else flat_backend(team)


def flat_backend(team: Team) -> ModuleType:
    """For slices too, which a group of several domains moves in one hop, on `xla`."""
    return xla if team.transport == "xla" else cuda
