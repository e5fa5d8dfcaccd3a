"""The transports, which all make and follow the same plans.

A backend has `dispatch`, `deal`, `copy`, `overwrite`, `scale` and `gather`. They run inside a fully
manual `shard_map` when a primitive is lowered.
"""

from types import ModuleType

from jax_moe_comm._plan import Path
from jax_moe_comm._transports import cuda, xla


def backend(path: Path) -> ModuleType:
    return xla if path.team.transports == ("xla",) else cuda
