"""The movement of `ragged_all_to_all`, and its transpose.

Both take only the tables of the slices, so that is all that a gradient has to keep. Their lowerings
may loop as often as the tables demand, which JAX could not transpose by itself.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_moe_comm._plan import Team
from jax_moe_comm._primitives.operations import Shapes, define
from jax_moe_comm._primitives.picking import pick
from jax_moe_comm._sharding import vary_alike
from jax_moe_comm._transports import slices_backend
from jax_moe_comm._transports.slices import Slices

Array = jax.Array
Values = Sequence[Any]


def copy_slices(team: Team, slices: Slices, x: Array, base: Array) -> Array:
    """`base`, with the slices of all ranks' `x` that are meant for this rank written over it."""
    return copy_slices_p.bind(*vary_alike((*slices, x, base), ()), team=team)[0]


def _reduce_slices(team: Team, slices: Slices, y: Array, rows: int) -> Array:
    """For each of the operand's rows, the sum of the rows of `y` that it was copied to."""
    return reduce_slices_p.bind(*slices, y, team=team, rows=rows)[0]


def _copy_shapes(*operands: Any, team: Team) -> Shapes:
    return [jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)]


def _reduce_shapes(*operands: Any, team: Team, rows: int) -> Shapes:
    return [jax.ShapeDtypeStruct((rows, operands[-1].shape[1]), operands[-1].dtype)]


def _run_copy(*operands: Array, team: Team) -> list[Array]:
    *tables, x, base = operands
    return [slices_backend(team).copy_slices(team, Slices(*tables), x, base)]


def _run_reduce(*operands: Array, team: Team, rows: int) -> list[Array]:
    *tables, y = operands
    return [slices_backend(team).reduce_slices(team, Slices(*tables), y, rows)]


def _copy_jvp(primals: Values, tangents: Values, *, team: Team) -> Any:
    slices, d_matrices = Slices(*primals[:-2]), map(ad.instantiate_zeros, tangents[-2:])
    return [copy_slices(team, slices, *primals[-2:])], [copy_slices(team, slices, *d_matrices)]


def _reduce_jvp(primals: Values, tangents: Values, *, team: Team, rows: int) -> Any:
    slices, y, dy = Slices(*primals[:-1]), primals[-1], ad.instantiate_zeros(tangents[-1])
    return [_reduce_slices(team, slices, y, rows)], [_reduce_slices(team, slices, dy, rows)]


def _copy_transpose(cotangents: Values, *operands: Any, team: Team) -> Values:
    *tables, x, base = operands
    slices, (cotangent,) = Slices(*tables), cotangents
    ct_x = ct_base = None
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    if ad.is_undefined_primal(x):
        ct_x = _reduce_slices(team, slices, cotangent, x.aval.shape[0])
    if ad.is_undefined_primal(base) and cotangent.size:
        is_written = slices.arrival_of_row(len(cotangent)) >= 0
        unwritten = jnp.where(is_written, -1, lax.iota(jnp.int32, len(cotangent)))
        ct_base = pick(cotangent, unwritten, slices.is_sound)
    return [*[None] * len(tables), ct_x, ct_base]


def _reduce_transpose(cotangents: Values, *operands: Any, team: Team, rows: int) -> Values:
    *tables, y = operands
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    zeros = jnp.zeros_like(cotangent, shape=y.aval.shape)
    return [*[None] * len(tables), copy_slices(team, Slices(*tables), cotangent, zeros)]


copy_slices_p = define("copy_slices", _copy_shapes, _run_copy)
reduce_slices_p = define("reduce_slices", _reduce_shapes, _run_reduce)
ad.primitive_jvps[copy_slices_p] = _copy_jvp
ad.primitive_jvps[reduce_slices_p] = _reduce_jvp
ad.primitive_transposes[copy_slices_p] = _copy_transpose
ad.primitive_transposes[reduce_slices_p] = _reduce_transpose
