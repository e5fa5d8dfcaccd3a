"""Lending experts' weights to the spare slots that `balance` chose, in one kernel of `direct`."""

from typing import Any

import jax
from jax.interpreters import ad

from jax_moe_comm._base import sharding
from jax_moe_comm._ops.primitive import Shapes, Values, define
from jax_moe_comm._plan import Team
from jax_moe_comm._transports import cuda

Array = jax.Array


def can_lend(team: Team, weights: Array) -> bool:
    return team.transport == "direct" and weights.dtype in cuda.FLOAT_TYPES


def lend(team: Team, weights: Array, spare_experts: Array) -> tuple[Array, Array]:
    """Like `(weights, move_experts(weights, spare_experts))`, but empty slots are unspecified.

    Use the first result in place of `weights`. The transpose then has both gradients, and adds one
    to the other in place. Otherwise JAX would add whole arrays, most of which nobody has borrowed.
    """
    matrix = sharding.with_explicit_spec(weights).reshape(len(weights), -1)
    own, borrowed = _lend(team, *sharding.vary_alike((spare_experts, matrix), team.axes))
    return own.reshape(weights.shape), borrowed.reshape(-1, *weights.shape[1:])


def _lend(team: Team, spare_experts: Array, own: Array) -> list[Array]:
    return lend_p.bind(spare_experts, own, team=team)


def _add_gradients(team: Team, spare_experts: Array, spare: Array, own: Array) -> list[Array]:
    return add_gradients_p.bind(spare_experts, spare, own, team=team)


def _lend_shapes(spare_experts: Any, own: Any, *, team: Team) -> Shapes:
    heights = own.shape[0], spare_experts.size // team.size
    return [jax.ShapeDtypeStruct((height, own.shape[1]), own.dtype) for height in heights]


def _add_shapes(spare_experts: Any, spare: Any, own: Any, *, team: Team) -> Shapes:
    return [jax.ShapeDtypeStruct(own.shape, own.dtype)]


def _run_lend(spare_experts: Array, own: Array, *, team: Team) -> list[Array]:
    return [own, cuda.lend(team, spare_experts, own)]


def _run_add(spare_experts: Array, spare: Array, own: Array, *, team: Team) -> list[Array]:
    return [cuda.add_gradients(team, spare_experts, spare, own)]


def _lend_jvp(primals: Values, tangents: Values, *, team: Team) -> Any:
    # If `own` came from the call, `checkpoint` would repeat the call just to have it again.
    results = [primals[1], _lend(team, *primals)[1]]
    return results, _lend(team, primals[0], ad.instantiate_zeros(tangents[1]))


def _add_jvp(primals: Values, tangents: Values, *, team: Team) -> Any:
    d_matrices = map(ad.instantiate_zeros, tangents[1:])
    return _add_gradients(team, *primals), _add_gradients(team, primals[0], *d_matrices)


def _lend_transpose(cotangents: Values, spare_experts: Array, own: Any, *, team: Team) -> Values:
    ct_own, ct_spare = cotangents
    if isinstance(ct_spare, ad.Zero):
        return None, ct_own
    return None, *_add_gradients(team, spare_experts, ct_spare, ad.instantiate_zeros(ct_own))


def _add_transpose(cotangents: Values, spare_experts: Array, *rest: Any, team: Team) -> Values:
    ct_own, ct_spare = _lend(team, spare_experts, ad.instantiate_zeros(cotangents[0]))
    pairs = zip((ct_spare, ct_own), rest, strict=True)
    return None, *(ct if ad.is_undefined_primal(operand) else None for ct, operand in pairs)


lend_p = define("lend", _lend_shapes, _run_lend)
add_gradients_p = define("add_gradients", _add_shapes, _run_add)
ad.primitive_jvps[lend_p] = _lend_jvp
ad.primitive_jvps[add_gradients_p] = _add_jvp
ad.primitive_transposes[lend_p] = _lend_transpose
ad.primitive_transposes[add_gradients_p] = _add_transpose
