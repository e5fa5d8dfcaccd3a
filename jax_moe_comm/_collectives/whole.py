"""`all_to_all`, `put` and `broadcast`: whole arrays move in a pattern that is fixed by tracing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.compat import varying_axes, without_varying
from jax_moe_comm._ops.names import name_route, name_rows
from jax_moe_comm._ops.payload import Leaf
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._plan import Pattern, Team
from jax_moe_comm._transports import shuffles

Array = jax.Array


def all_to_all(team: Team, x: Any) -> Any:
    return _shuffle_leaves(team, x, Pattern("all_to_all"))


def put(team: Team, x: Any, perm: Any) -> Any:
    try:
        given = [(source, destination) for source, destination in perm]
    except (TypeError, ValueError) as error:
        raise TypeError(f"perm must list (source, destination) pairs, but got {perm!r}") from error
    sources, destinations = (
        [checks.integer("each rank in perm", pair[side], 0, team.size - 1) for pair in given]
        for side in (0, 1)
    )
    if len(set(sources)) < len(given) or len(set(destinations)) < len(given):
        raise ValueError(f"perm must not repeat a source or a destination, but got {given}")
    return _shuffle_leaves(team, x, Pattern("put", tuple(zip(sources, destinations, strict=True))))


def broadcast(team: Team, x: Any, root: int) -> Any:
    root = checks.integer("root", root, 0, team.size - 1)
    return _shuffle_leaves(team, x, Pattern("broadcast", root=root))


def _shuffle_leaves(team: Team, x: Any, pattern: Pattern) -> Any:
    def move(key_path: Any, value: Any) -> jax.Array:
        name = "x" + jax.tree_util.keystr(key_path)
        leaf = Leaf(name, checks.array(name, value), 0)
        matrix = sharding.vary(leaf.as_matrix(), team.axes)
        if pattern.name == "all_to_all":
            shape = leaf.original.shape
            if not shape or shape[0] % team.size:
                raise ValueError(
                    f"{name} must have a first dimension that {team.size} ranks divide, but has "
                    f"shape {shape}"
                )
            matrix = matrix.reshape(team.size, matrix.size // team.size)
        # Without check_vma nothing varies, and a cotangent is still to be summed over the ranks.
        is_invariant = pattern.name == "broadcast" and bool(varying_axes(matrix))
        moved = shuffle(team, pattern, matrix, is_invariant)
        return leaf.from_matrix(name_rows(moved), ())

    return jax.tree.map_with_path(move, x)


def shuffle(team: Team, pattern: Pattern, x: Array, is_invariant: bool = False) -> Array:
    """`x` has a row for each rank in an `all_to_all`, and otherwise one row."""
    return shuffle_p.bind(x, team=team, pattern=pattern, is_invariant=is_invariant)[0]


def agree(team: Team, is_sound: Array) -> Array:
    """Whether all ranks' indices are sound. A group of kernels learns that by failing instead."""
    if team.transport != "xla":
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
        return [shuffle(team, keep, sharding.vary(cotangent, team.axes))]
    name = {"broadcast": "reduce", "reduce": "broadcast"}.get(pattern.name, pattern.name)
    pairs = tuple((destination, source) for source, destination in pattern.pairs)
    return [shuffle(team, dataclasses.replace(pattern, name=name, pairs=pairs), cotangent)]


shuffle_p = define("shuffle", _shapes, _run, lambda **_: slice(1), _retype)
ad.primitive_jvps[shuffle_p] = _jvp
ad.primitive_transposes[shuffle_p] = _transpose
