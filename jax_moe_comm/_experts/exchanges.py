"""The exchanges around the experts, each as a call of its own. They can be differentiated."""

from typing import NamedTuple

import jax

from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._collectives.slots import move_experts
from jax_moe_comm._ops.lend import can_lend, lend
from jax_moe_comm._ops.redispatch_and_combine import combine_rows, redispatch_rows
from jax_moe_comm._plan import Path, Placement, Team

Array = jax.Array


class Crossing(NamedTuple):
    """How tokens and experts cross between ranks, once the tokens' ids have been dispatched."""

    placement: Placement
    origins: Array  # [U]: for each token that arrives, its rank times T, plus its index there
    spare_experts: Array


def send_tokens(path: Path, crossing: Crossing, x: Array) -> Array:
    placement, x = vary_alike((crossing.placement, x), path.team.axes)
    return redispatch_rows(path, placement, [x])[0]


def send_back(path: Path, crossing: Crossing, sums: Array) -> Array:
    return combine_rows(path, *vary_alike((crossing.placement, sums), path.team.axes))


def own_and_borrowed(team: Team, weights: Array, spare_experts: Array) -> list[Array]:
    """The weights of an empty spare slot are unspecified, and its gradient is never read."""
    if can_lend(team, weights):
        return list(lend(team, weights, spare_experts))
    return [weights, move_experts(team, weights, spare_experts, is_named=False)]


def with_returned(team: Team, gradients: list[Array], spare_experts: Array) -> Array:
    """The gradient of the rank's own experts, from those of all ranks' own and spare slots."""
    gradients, spare_experts = vary_alike((gradients, spare_experts), team.axes)
    return jax.linear_transpose(
        lambda weights: own_and_borrowed(team, weights, spare_experts), gradients[0]
    )(gradients)[0]
