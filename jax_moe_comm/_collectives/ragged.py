"""`ragged_all_to_all`: the ranks swap and check their tables of slices, and then copy the rows."""

import statistics
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm import _checks, _primitives, _sharding
from jax_moe_comm._payload import Leaf, leading_size
from jax_moe_comm._plan import Pattern, Team
from jax_moe_comm._transports.indexing import pick_rows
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
    tables, x, base = _sharding.vary_alike(
        (tables, source.as_matrix(), target.as_matrix()), team.axes
    )
    if len(tables[0]):
        slices = swap_slices(team, tables, len(x), len(base))
        base = _primitives.name_rows(_primitives.copy_slices(team, slices, x, base))
    return target.from_matrix(base, (len(base),))


def swap_slices(team: Team, tables: list[Array], operand_rows: int, output_rows: int) -> Slices:
    """Tells each rank of the slices for it. `tables` are the four lists of `ragged_all_to_all`."""
    starts, sizes, targets, recv_sizes = _sharding.vary_alike(tables, team.axes)
    columns = [starts, sizes, targets]
    # So few slices fit one call however they overlap, which spares sorting them.
    depth = jnp.full_like(sizes, len(sizes), shape=())
    if len(sizes) > _checks.MAX_TOP_K:
        columns.append(jnp.broadcast_to(Layers.of(starts, sizes, operand_rows).depth, len(sizes)))
    pattern = Pattern("all_to_all", part_of="ragged_all_to_all")
    swapped = _primitives.shuffle(team, pattern, jnp.stack(columns, 1).reshape(team.size, -1))
    swapped = _primitives.name_route(swapped)
    arriving_starts, arriving_sizes, arriving_targets, *depths = swapped.reshape(len(sizes), -1).T
    is_sound = (
        _lie_within(starts, sizes, operand_rows)
        & _lie_within(targets, sizes, output_rows)
        & (arriving_sizes == recv_sizes).all()
        & (Layers.of(arriving_targets, arriving_sizes, output_rows).depth == 1)
    )
    is_sound = _primitives.agree(team, is_sound)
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
    operand, output = _checks.array("operand", operand), _checks.array("output", output)
    leading_size("operand", operand, _checks.MAX_ROWS // max(ranks, _checks.MAX_TOP_K))
    leading_size("output", output, _checks.MAX_ROWS)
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
    groups = [[_checks.integer(name, rank, 0, ranks - 1) for rank in group] for group in given]
    members = sorted(rank for group in groups for rank in group)
    if members != list(range(ranks)) or len(set(map(len, groups))) > 1:
        raise ValueError(
            f"axis_index_groups must be lists of equal length that hold each of the {ranks} ranks "
            f"once, but got {groups}"
        )
    return np.array(groups)


def _checked_lists(lists: dict[str, Any], ranks: int) -> list[Array]:
    arrays = {name: _checks.int32_array(name, values) for name, values in lists.items()}
    # The length that most of them have, so that the error names the odd one out.
    count = statistics.mode(values.size for values in arrays.values())
    for name, values in arrays.items():
        if values.shape != (count,) or count % ranks:
            raise ValueError(
                f"{name} must be a vector as long as the other three, with as many slices for each "
                f"of {ranks} ranks, but has shape {values.shape}"
            )
    return [_sharding.with_explicit_spec(values) for values in arrays.values()]
