"""`ragged_all_to_all`: a row of the operand is a token, and each slice that holds it a choice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm import _checks, _primitives, _sharding
from jax_moe_comm._compat import varying_axes
from jax_moe_comm._payload import Leaf, leading_size
from jax_moe_comm._plan import Kind, Path, Pattern, Plan, RowLayout, Team
from jax_moe_comm._transports.indexing import bucket_of

Array = jax.Array

_NAME = "ragged_all_to_all"


class _Slices(NamedTuple):
    starts: Array
    sizes: Array
    ranks: Array
    targets: Array  # Where each starts on its rank.


def ragged_all_to_all(team: Team, operand: Any, output: Any, lists: dict[str, Any]) -> Array:
    source, target = _checked_arrays(operand, output, team.size)
    (starts, sizes, targets, recv_sizes), x, base = _sharding.vary_alike(
        (_checked_lists(lists, team.size), source.as_matrix(), target.as_matrix()), team.axes
    )
    count, per_rank = len(sizes), len(sizes) // team.size
    if count == 0:
        return target.from_matrix(base, (len(base),))
    numbers = _sharding.vary(jnp.arange(count, dtype=jnp.int32), varying_axes(sizes))
    slices = _Slices(starts, sizes, numbers // per_rank, targets)
    # A plan has a column for each slice that a row may be in. `xla` needs a buffer for each column.
    columns = 1 if team.transports == ("xla",) else _checks.MAX_TOP_K
    slice_of_row, is_disjoint = _cover(starts, sizes, len(x))

    notes = [targets, sizes, numbers]
    if count > columns:
        notes.append(jnp.broadcast_to(is_disjoint.astype(jnp.int32), count))
    swapped = _primitives.shuffle(
        team, Pattern("all_to_all", part_of=_NAME), jnp.stack(notes, 1).reshape(team.size, -1)
    )
    landings, arriving_sizes, arriving_numbers, *are_disjoint = swapped.reshape(count, -1).T
    arrival_of_row, lands_apart = _cover(landings, arriving_sizes, len(base))
    is_written = arrival_of_row >= 0
    is_sound = (
        _lie_within(starts, sizes, len(x))
        & _lie_within(targets, sizes, len(base))
        & (arriving_sizes == recv_sizes).all()
        & lands_apart
    )

    def send(chosen: _Slices, is_written: Array, base: Array) -> Array:
        """The arrays of `chosen` broadcast to a row for each of the operand's."""
        offsets = jnp.arange(len(x), dtype=jnp.int32)[:, None] - chosen.starts
        holds = (offsets >= 0) & (offsets < chosen.sizes) & is_sound
        plan = Plan(
            jnp.where(holds, chosen.ranks, -1),
            jnp.where(holds, chosen.targets + offsets, -1),
            jnp.full(1, len(base), jnp.int32),
        )
        # With one slice for each rank, no row has siblings there.
        kind = Kind.PER_RANK if per_rank == 1 else Kind.RAGGED
        path = Path(team, RowLayout(kind, (len(base),), 1, False), _NAME, may_refuse=True)
        return _primitives.overwrite(path, plan.refused_unless(is_sound), is_written, x, base)

    def send_disjoint(base: Array) -> Array:
        chosen = jax.tree.map(lambda values: values[slice_of_row, None], slices)
        own_sizes = jnp.where(slice_of_row[:, None] >= 0, chosen.sizes, 0)
        return send(chosen._replace(sizes=own_sizes), is_written, base)

    def send_in_turns(base: Array) -> Array:
        turns = jax.tree.map(
            lambda values: jnp.pad(values, (0, -count % columns)).reshape(-1, columns), slices
        )
        turn_of_row = jnp.where(is_written, arriving_numbers[arrival_of_row] // columns, -1)

        def step(base: Array, turn: tuple[Array, _Slices]) -> tuple[Array, None]:
            return send(turn[1], turn_of_row == turn[0], base), None

        return lax.scan(step, base, (jnp.arange(len(turns.sizes), dtype=jnp.int32), turns))[0]

    if count <= columns:
        result = send(slices, is_written, base)
    elif x.size == 0 or base.size == 0:
        result = send_disjoint(base)
    else:  # All ranks have heard the same, and so decide alike.
        result = lax.cond(are_disjoint[0].all(), send_disjoint, send_in_turns, base)
    return target.from_matrix(result, (len(base),))


def _cover(starts: Array, sizes: Array, rows: int) -> tuple[Array, Array]:
    """The slice that holds each row or -1, and whether the slices are disjoint, as that needs."""
    starts = jnp.where(sizes > 0, starts, rows)
    starts, ends, order = lax.sort(
        (starts, starts + sizes, jnp.arange(len(sizes), dtype=jnp.int32)), is_stable=True
    )
    last = bucket_of(starts, rows) - 1
    holds = (last >= 0) & (jnp.arange(rows, dtype=jnp.int32) < ends[last])
    return jnp.where(holds, order[last], -1), (ends[:-1] <= starts[1:]).all()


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


def _checked_lists(lists: dict[str, Any], ranks: int) -> list[Array]:
    arrays = {name: _checks.int32_array(name, values) for name, values in lists.items()}
    count = arrays["input_offsets"].size
    for name, values in arrays.items():
        if values.shape != (count,) or count % ranks:
            raise ValueError(
                f"{name} must be a vector as long as the other three, with as many slices for each "
                f"of {ranks} ranks, but has shape {values.shape}"
            )
    return [_sharding.with_explicit_spec(values) for values in arrays.values()]
