"""`ragged_all_to_all`: the ranks swap and check their tables of slices, and then copy the rows."""

import statistics
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.indexing import pick_rows
from jax_moe_comm._collectives.whole import agree, shuffle
from jax_moe_comm._ops.names import name_route, name_rows
from jax_moe_comm._ops.payload import Leaf, leading_size
from jax_moe_comm._ops.pick import pick
from jax_moe_comm._ops.primitive import Shapes, Values, define
from jax_moe_comm._plan import Pattern, Team
from jax_moe_comm._transports import flat_backend
from jax_moe_comm._transports.slices import Layers, Slices

Array = jax.Array


def ragged_all_to_all(
    team: Team, operand: Any, output: Any, lists: dict[str, Any], axis_index_groups: Any
) -> Array:
    source, target = _checked_arrays(operand, output, team.size)
    if axis_index_groups is None:
        tables = _checked_lists(lists, team.size)
    else:
        groups = _checked_groups(axis_index_groups, team.size)
        tables = _for_all_ranks(team, groups, _checked_lists(lists, groups.shape[1]))
    tables, x, base = sharding.vary_alike(
        (tables, source.as_matrix(), target.as_matrix()), team.axes
    )
    if len(tables[0]):
        slices = swap_slices(team, tables, len(x), len(base))
        base = name_rows(copy_slices(team, slices, x, base))
    return target.from_matrix(base, (len(base),))


def swap_slices(team: Team, tables: list[Array], operand_rows: int, output_rows: int) -> Slices:
    """Tells each rank of the slices for it. `tables` are the four lists of `ragged_all_to_all`."""
    starts, sizes, targets, recv_sizes = sharding.vary_alike(tables, team.axes)
    columns = [starts, sizes, targets]
    # So few slices fit one call however they overlap, which spares sorting them.
    depth = jnp.full_like(sizes, len(sizes), shape=())
    if len(sizes) > checks.MAX_TOP_K:
        columns.append(jnp.broadcast_to(Layers.of(starts, sizes, operand_rows).depth, len(sizes)))
    pattern = Pattern("all_to_all", part_of="ragged_all_to_all")
    # Not `stack`, which fails under a `vmap` with `spmd_axis_name` unless all columns are batched.
    table = jnp.concatenate([column[:, None] for column in columns], 1)
    swapped = shuffle(team, pattern, table.reshape(team.size, -1))
    swapped = name_route(swapped)
    arriving_starts, arriving_sizes, arriving_targets, *depths = swapped.reshape(len(sizes), -1).T
    is_sound = (
        _lie_within(starts, sizes, operand_rows)
        & _lie_within(targets, sizes, output_rows)
        & (arriving_sizes == recv_sizes).all()
        & (Layers.of(arriving_targets, arriving_sizes, output_rows).depth == 1)
    )
    is_sound = agree(team, is_sound)
    arriving = arriving_starts, arriving_sizes, arriving_targets
    return Slices(starts, sizes, targets, *arriving, depths[0].max() if depths else depth, is_sound)


def _for_all_ranks(team: Team, groups: np.ndarray, tables: list[Array]) -> list[Array]:
    """Tables for the members of this rank's subgroup, with empty slices for all other ranks."""
    if not len(tables[0]):
        return tables
    group_of, place_of = np.divmod(np.argsort(groups.ravel()).astype(np.int32), groups.shape[1])
    own_group = jnp.asarray(group_of)[lax.axis_index(team.axes)]
    places = jnp.where(group_of == own_group, place_of, -1)
    return [pick_rows(table.reshape(groups.shape[1], -1), places).ravel() for table in tables]


def _lie_within(starts: Array, sizes: Array, rows: int) -> Array:
    return ((sizes == 0) | ((sizes > 0) & (starts >= 0) & (starts <= rows - sizes))).all()


def _checked_arrays(operand: Any, output: Any, ranks: int) -> tuple[Leaf, Leaf]:
    operand, output = checks.array("operand", operand), checks.array("output", output)
    leading_size("operand", operand, checks.MAX_ROWS // max(ranks, checks.MAX_TOP_K))
    leading_size("output", output, checks.MAX_ROWS)
    if output.dtype != operand.dtype:
        raise TypeError(
            f"output must have operand's dtype, {operand.dtype}, but has {output.dtype}"
        )
    if output.shape[1:] != operand.shape[1:]:
        raise ValueError(
            f"output must have operand's shape {operand.shape} after its first dimension, but has "
            f"shape {output.shape}"
        )
    return Leaf("operand", operand, 1), Leaf("output", output, 1)


def _checked_groups(axis_index_groups: Iterable[Iterable[int]], ranks: int) -> np.ndarray:
    try:
        given = [list(group) for group in axis_index_groups]
    except TypeError as error:
        raise TypeError(
            f"axis_index_groups must be lists of ranks, but got {axis_index_groups!r}"
        ) from error
    name = "each rank in axis_index_groups"
    groups = [[checks.integer(name, rank, 0, ranks - 1) for rank in group] for group in given]
    members = sorted(rank for group in groups for rank in group)
    if members != list(range(ranks)) or len(set(map(len, groups))) > 1:
        raise ValueError(
            f"axis_index_groups must be lists of equal length that hold each of the {ranks} ranks "
            f"once, but got {groups}"
        )
    return np.array(groups)


def _checked_lists(lists: dict[str, Any], ranks: int) -> list[Array]:
    arrays = {name: checks.int32_array(name, values) for name, values in lists.items()}
    # The length that most of them have, so that the error names the odd one out.
    count = statistics.mode(values.size for values in arrays.values())
    for name, values in arrays.items():
        if values.shape != (count,) or count % ranks:
            raise ValueError(
                f"{name} must be a vector as long as the other three, with as many slices for each "
                f"of {ranks} ranks, but has shape {values.shape}"
            )
    return [sharding.with_explicit_spec(values) for values in arrays.values()]


# The primitives: the movement, and its transpose. Both take only the tables of the slices, so that
# is all that a gradient has to keep. Their lowerings may loop as often as the tables demand, which
# JAX could not transpose by itself.


def copy_slices(team: Team, slices: Slices, x: Array, base: Array) -> Array:
    """`base`, with the slices of all ranks' `x` that are meant for this rank written over it."""
    return copy_slices_p.bind(*sharding.vary_alike((*slices, x, base), ()), team=team)[0]


def _reduce_slices(team: Team, slices: Slices, y: Array, rows: int) -> Array:
    """For each of the operand's rows, the sum of the rows of `y` that it was copied to."""
    return reduce_slices_p.bind(*slices, y, team=team, rows=rows)[0]


def _copy_shapes(*operands: Any, team: Team) -> Shapes:
    return [jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)]


def _reduce_shapes(*operands: Any, team: Team, rows: int) -> Shapes:
    return [jax.ShapeDtypeStruct((rows, operands[-1].shape[1]), operands[-1].dtype)]


def _run_copy(*operands: Array, team: Team) -> list[Array]:
    *tables, x, base = operands
    return [flat_backend(team).copy_slices(team, Slices(*tables), x, base)]


def _run_reduce(*operands: Array, team: Team, rows: int) -> list[Array]:
    *tables, y = operands
    return [flat_backend(team).reduce_slices(team, Slices(*tables), y, rows)]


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


def _matrices(**params: Any) -> slice:
    return slice(len(Slices._fields), None)


copy_slices_p = define("copy_slices", _copy_shapes, _run_copy, _matrices)
reduce_slices_p = define("reduce_slices", _reduce_shapes, _run_reduce, _matrices)
ad.primitive_jvps[copy_slices_p] = _copy_jvp
ad.primitive_jvps[reduce_slices_p] = _reduce_jvp
ad.primitive_transposes[copy_slices_p] = _copy_transpose
ad.primitive_transposes[reduce_slices_p] = _reduce_transpose
