"""`balance`: it evens out the ranks' rows in one step, by giving choices to spare slots."""

import math
from typing import Any

import jax
import numpy as np

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._ops.dispatch import checked_ids, dispatch_rows
from jax_moe_comm._ops.names import name_route
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._plan import Kind, Path, RowLayout, Team, local_experts
from jax_moe_comm._transports import cuda, xla

Array = jax.Array


# Real routings seldom give the busiest of two hosts more than this many times the mean.
_HEADROOM = 1.25


def rows_by_domain(team: Team, choices: int) -> int:
    """The most rows that balancing `by_domain` gives a rank, if each rank has so many choices."""
    return math.ceil(_HEADROOM * choices) if team.hops else choices


def balance(
    team: Team, expert_ids: Any, num_experts: Any, spare_slots: Any = None, by_domain: bool = False
) -> tuple[Array, Array, Array]:
    """Returns the slots' ids, the spare slots' experts and each expert's load.

    `by_domain` evens out each domain by itself, so that few experts cross between them. It needs
    the default number of spare slots.
    """
    experts = checks.integer("num_experts", num_experts, 1, checks.MAX_EXPERTS)
    ids = sharding.vary(checked_ids(expert_ids, team.size), team.axes)
    own = local_experts(experts, team.size)
    spares = own if spare_slots is None else checks.integer("spare_slots", spare_slots, 0)
    if team.size * (own + spares) > checks.MAX_EXPERTS:
        raise ValueError(
            f"spare_slots must be at most {checks.MAX_EXPERTS // team.size - own}, since "
            f"{team.size} ranks with {own} experts each may have {checks.MAX_EXPERTS} slots in "
            f"all, but is {spares}"
        )
    # A dispatch of nothing, with room for all, numbers each expert's choices over the whole group.
    layout = RowLayout(Kind.RAGGED, (team.size * ids.size,), own, zero_padding=False)
    route, _ = dispatch_rows(Path(team, layout, collective="balance"), experts, ids, [], ())
    loads = ids, route._rows, route.expert_load
    domain_size = team.hops.inner.size if by_domain and team.hops else team.size
    sizes = spares, domain_size, rows_by_domain(team, ids.size)
    slot_ids, spare_experts = name_route(choose_slots_p.bind(*loads, team=team, sizes=sizes))
    return slot_ids, spare_experts, name_route(route.expert_load)


# The primitive, which needs no peer: `ids, rows, expert_load -> slot_ids, spare_experts`.
# Its `sizes` are a rank's spare slots, the ranks of a domain, and the rows that each has room for.


def _shapes(ids: Any, *rest: Any, team: Team, sizes: tuple[int, int, int]) -> Shapes:
    return [jax.ShapeDtypeStruct(shape, np.int32) for shape in (ids.shape, (team.size * sizes[0],))]


def _run(*operands: Array, team: Team, sizes: tuple[int, int, int]) -> list[Array]:
    return (cuda if team.has_kernels else xla).choose_slots(team, *sizes, *operands)


choose_slots_p = define("choose_slots", _shapes, _run)
