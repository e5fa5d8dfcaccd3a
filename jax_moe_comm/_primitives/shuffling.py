"""Moving whole arrays between ranks, in a pattern that is known when they are traced."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_moe_comm._compat import without_varying
from jax_moe_comm._plan import Pattern, Team
from jax_moe_comm._primitives.names import name_route
from jax_moe_comm._primitives.operations import Shapes, define
from jax_moe_comm._sharding import vary
from jax_moe_comm._transports import shuffles

Array = jax.Array


def shuffle(team: Team, pattern: Pattern, x: Array, is_invariant: bool = False) -> Array:
    """`x` has a row for each rank in an `all_to_all`, and otherwise one row."""
    return shuffle_p.bind(x, team=team, pattern=pattern, is_invariant=is_invariant)[0]


def agree(team: Team, is_sound: Array) -> Array:
    """Whether all ranks' indices are sound. A group of kernels learns that by failing instead."""
    if team.transports != ("xla",):
        return is_sound
    verdicts = jnp.broadcast_to(is_sound, (team.size, 1))
    return name_route(shuffle(team, Pattern("all_to_all"), verdicts)).all()


def _shapes(x: Any, **params: Any) -> Shapes:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype)]


def _retype(result: Any, *, team: Team, pattern: Pattern, is_invariant: bool) -> Any:
    return without_varying(result, team.axes) if is_invariant else result


def _run(x: Array, *, team: Team, pattern: Pattern, is_invariant: bool) -> list[Array]:
    return [shuffles.run(team, pattern, x)]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    tangent = ad.instantiate_zeros(tangents[0])
    return shuffle_p.bind(*primals, **params), shuffle_p.bind(tangent, **params)


def _transpose(cotangents: Any, x: Any, *, team: Team, pattern: Pattern, is_invariant: bool) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    if is_invariant:  # Then it is summed over the ranks already, and the root keeps its copy.
        keep = Pattern("put", ((pattern.root, pattern.root),), part_of="broadcast")
        return [shuffle(team, keep, vary(cotangent, team.axes))]
    name = {"broadcast": "reduce", "reduce": "broadcast"}.get(pattern.name, pattern.name)
    pairs = tuple((destination, source) for source, destination in pattern.pairs)
    return [shuffle(team, dataclasses.replace(pattern, name=name, pairs=pairs), cotangent)]


shuffle_p = define("shuffle", _shapes, _run, _retype)
ad.primitive_jvps[shuffle_p] = _jvp
ad.primitive_transposes[shuffle_p] = _transpose
