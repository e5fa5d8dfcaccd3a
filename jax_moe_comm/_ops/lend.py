"""Lending experts' weights to other slots: in one kernel of `direct`, or across domains."""

import functools
from typing import Any

import jax
from jax.interpreters import ad

from jax_moe_comm._base import sharding
from jax_moe_comm._ops.primitive import Shapes, Values, define
from jax_moe_comm._plan import Team
from jax_moe_comm._transports import cuda, expert_hops

Array = jax.Array


def can_lend(team: Team, weights: Array) -> bool:
    return bool(team.transport == "direct" or team.hops) and weights.dtype in cuda.FLOAT_TYPES


def lend(team: Team, weights: Array, spare_experts: Array) -> tuple[Array, Array]:
    """Like `(weights, move_experts(weights, spare_experts))`, but empty slots are unspecified.

    Use the first result in place of `weights`. The transpose then has both gradients, and adds one
    to the other in place. Otherwise JAX would add whole arrays, most of which nobody has borrowed.
    """
    matrix = sharding.with_explicit_spec(weights).reshape(len(weights), -1)
    operands = sharding.vary_alike((spare_experts, matrix), team.axes)
    own, borrowed = lend_p.bind(*operands, team=team, is_from_balance=True)
    return own.reshape(weights.shape), borrowed.reshape(-1, *weights.shape[1:])


def move_across_domains(team: Team, matrix: Array, sources: Array) -> Array:
    """For each slot of this rank, the row that `sources` names of all ranks' `matrix`, or zeros."""
    operands = sharding.vary_alike((sources, matrix), team.axes)
    return lend_p.bind(*operands, team=team, is_from_balance=False)[1]


def _lend_shapes(spare_experts: Any, own: Any, *, team: Team, **params: Any) -> Shapes:
    heights = own.shape[0], spare_experts.size // team.size
    return [jax.ShapeDtypeStruct((height, own.shape[1]), own.dtype) for height in heights]


def _add_shapes(spare_experts: Any, spare: Any, own: Any, **params: Any) -> Shapes:
    return [jax.ShapeDtypeStruct(own.shape, own.dtype)]


def _run_lend(
    spare_experts: Array, own: Array, *, team: Team, is_from_balance: bool
) -> list[Array]:
    if team.hops:
        return [own, expert_hops.copy(team, spare_experts, own, is_from_balance)]
    return [own, cuda.lend(team, spare_experts, own)]


def _run_add(*operands: Array, team: Team, is_from_balance: bool) -> list[Array]:
    spare_experts, spare, own = operands
    if team.hops:
        return [expert_hops.add_gradients(team, spare_experts, spare, own, is_from_balance)]
    return [cuda.add_gradients(team, spare_experts, spare, own)]


def _lend_jvp(primals: Values, tangents: Values, **params: Any) -> Any:
    # If `own` came from the call, `checkpoint` would repeat the call just to have it again.
    results = [primals[1], lend_p.bind(*primals, **params)[1]]
    return results, lend_p.bind(primals[0], ad.instantiate_zeros(tangents[1]), **params)


def _add_jvp(primals: Values, tangents: Values, **params: Any) -> Any:
    add = functools.partial(add_gradients_p.bind, **params)
    return add(*primals), add(primals[0], *map(ad.instantiate_zeros, tangents[1:]))


def _lend_transpose(cotangents: Values, spare_experts: Array, own: Any, **params: Any) -> Values:
    ct_own, ct_spare = cotangents
    if isinstance(ct_spare, ad.Zero):
        return None, ct_own
    ct_own = ad.instantiate_zeros(ct_own)
    return None, *add_gradients_p.bind(spare_experts, ct_spare, ct_own, **params)


def _add_transpose(cotangents: Values, spare_experts: Array, *rest: Any, **params: Any) -> Values:
    ct_own, ct_spare = lend_p.bind(spare_experts, ad.instantiate_zeros(cotangents[0]), **params)
    pairs = zip((ct_spare, ct_own), rest, strict=True)
    return None, *(ct if ad.is_undefined_primal(operand) else None for ct, operand in pairs)


lend_p = define("lend", _lend_shapes, _run_lend)
add_gradients_p = define("add_gradients", _add_shapes, _run_add)
ad.primitive_jvps[lend_p] = _lend_jvp
ad.primitive_jvps[add_gradients_p] = _add_jvp
ad.primitive_transposes[lend_p] = _lend_transpose
ad.primitive_transposes[add_gradients_p] = _add_transpose
