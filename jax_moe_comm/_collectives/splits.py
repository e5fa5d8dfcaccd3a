"""`all_to_all_v` and its kin: dispatches whose tokens are already sorted by expert."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.indexing import exclusive_sum
from jax_moe_comm._base.wires import Wires
from jax_moe_comm._collectives.whole import agree
from jax_moe_comm._ops.names import name_output, name_route, name_rows
from jax_moe_comm._ops.payload import Payload, leading_size
from jax_moe_comm._ops.pick import pick
from jax_moe_comm._ops.primitive import Shapes, Values, define, zero_tangent
from jax_moe_comm._ops.redispatch_and_combine import (
    combine_cotangents,
    combine_rows,
    redispatch_tangents,
    rows_like,
    split_placement,
)
from jax_moe_comm._plan import Kind, Path, Placement, RowLayout, Team
from jax_moe_comm._route import route_shapes
from jax_moe_comm._stored import KnownToFlax, exportable
from jax_moe_comm._transports import backend

Array = jax.Array


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Received(metaclass=KnownToFlax):
    """What arrived in `all_to_all_v` or `all_to_all_v_2d`, and the way back.

    It is a pytree of int32 arrays. Like a `Route`, it can be saved and used any number of times,
    and it can leave one `shard_map` and enter another under `P(axis_name)`.

    Attributes:
      splits: the rows of each run, as if there were no capacity. `[R]` by source for
        `all_to_all_v`, and `[L, R]` by local expert and source for `all_to_all_v_2d`.
      offsets: where each run starts, also as if there were no capacity.
      dropped: `[1]`, the rows that this rank had no room for.
    """

    splits: Array
    offsets: Array
    dropped: Array
    _ranks: Array = dataclasses.field(repr=False)
    _rows: Array = dataclasses.field(repr=False)
    _filled: Array = dataclasses.field(repr=False)
    _layout: RowLayout = dataclasses.field(repr=False, metadata={"static": True})


def all_to_all_v(team: Team, x: Any, splits: Any, capacity: int) -> tuple[Any, Received]:
    splits = checks.one_per_rank("splits", splits, team.size)
    out, received = _exchange(team, "all_to_all_v", x, splits[:, None], capacity, 1, False)
    return out, dataclasses.replace(
        received, splits=received.splits[0], offsets=received.offsets[0]
    )


def all_to_all_v_2d(
    team: Team, x: Any, splits: Any, capacity: int, align: int, pad_empty: bool
) -> tuple[Any, Received]:
    splits = checks.int32_array("splits", splits)
    most = checks.MAX_EXPERTS // team.size
    if splits.ndim != 2 or len(splits) != team.size or not 1 <= splits.shape[1] <= most:
        raise ValueError(
            f"splits must have shape [{team.size}, local experts], with from 1 to {most} local "
            f"experts, but has shape {splits.shape}"
        )
    align = checks.integer("align", align, 1, checks.MAX_ROWS // splits.shape[1])
    pad_empty = checks.boolean("pad_empty", pad_empty)
    return _exchange(team, "all_to_all_v_2d", x, splits, capacity, align, pad_empty)


def inverse(team: Team, y: Any, received: Received, capacity: int) -> Any:
    capacity = checks.integer("capacity", capacity, 0, checks.MAX_ROWS)
    placement = _placement_of(received, team.size)
    received._layout.check_origin("received", team)
    rows = leading_size("y", y, checks.MAX_ROWS)
    payload = Payload(y, rows, None, "y")
    placement, matrices = sharding.vary_alike((placement, payload.as_matrices()), team.axes)
    layout = dataclasses.replace(received._layout, shape=(rows,))
    path = Path(team, layout, "all_to_all_v_2d_inverse")
    if rows < received._layout.rows:
        placement = placement.refused_unless(agree(team, (placement.rows < rows).all()))
    outs = [_resized(combine_rows(path, placement, m), capacity, placement) for m in matrices]
    return payload.from_matrices(name_output(outs), (capacity,))


def _exchange(
    team: Team, name: str, x: Any, splits: Array, capacity: int, align: int, pad_empty: bool
) -> tuple[Any, Received]:
    capacity = checks.integer("capacity", capacity, 0, checks.MAX_ROWS)
    tokens = leading_size("x", x, checks.MAX_ROWS // team.size)
    payload = Payload(x, tokens, None)
    layout = RowLayout(Kind.RAGGED, (capacity,), splits.shape[1], True, align, pad_empty)
    splits, matrices = sharding.vary_alike(
        (sharding.with_explicit_spec(splits), payload.as_matrices()), team.axes
    )
    placement, arrived, rows = dispatch_splits(
        Path(team, layout, name), tokens, splits, matrices, payload.wires
    )
    placement, arrived = name_route((placement, arrived))
    loads = arrived.sum(1, dtype=jnp.int32)
    offsets = exclusive_sum(layout.padded(loads))[:, None] + exclusive_sum(arrived, 1)
    dropped = (loads - jnp.maximum(placement.filled, 0)).sum(dtype=jnp.int32, keepdims=True)
    received = Received(arrived, offsets, dropped, *placement, layout.made_by(team))
    return payload.from_matrices(name_rows(rows), (capacity,)), received


def _resized(matrix: Array, rows: int, placement: Placement) -> Array:
    if rows <= len(matrix):
        return matrix[:rows]
    indices = lax.iota(jnp.int32, rows)
    return pick(matrix, jnp.where(indices < len(matrix), indices, -1), placement.is_sound)


def _placement_of(received: Received, ranks: int) -> Placement:
    if not isinstance(received, Received):
        raise TypeError(
            f"received must be what all_to_all_v_2d returned, but got {type(received).__name__}"
        )
    parts = received._ranks, received._rows, received._filled
    placement = Placement(*(checks.int32_array("received", part) for part in parts))
    groups, column = received._layout.groups, (*placement.ranks.shape[:1], 1)
    if [part.shape for part in placement] != [column, column, (groups,)] or (
        received.splits.shape not in [(groups, ranks), (ranks,)]
    ):
        raise ValueError(
            f"received must be one rank's share of an exchange among {ranks} ranks with {groups} "
            f"local experts, but its leaves have shapes {jax.tree.map(jnp.shape, received)}"
        )
    return jax.tree.map(sharding.with_explicit_spec, placement)


# The primitive: `splits, *xs -> *placement, arrived, *rows`.


def dispatch_splits(
    path: Path, tokens: int, splits: Array, xs: Sequence[Array], wires: Wires
) -> tuple[Placement, Array, list[Array]]:
    """A dispatch of runs of `splits[R, L]` tokens. It also returns the `[L, R]` that arrive."""
    placement, (arrived, *rows) = split_placement(
        dispatch_splits_p.bind(splits, *xs, path=path, tokens=tokens, wires=wires)
    )
    return placement, arrived, rows


def _shapes(splits: Any, *xs: Any, path: Path, tokens: int, wires: Wires) -> Shapes:
    placement = route_shapes(path.layout, path.team.size, (tokens, 1), splits.size)._placement()
    arrived = jax.ShapeDtypeStruct(splits.shape[::-1], splits.dtype)
    return [*jax.tree.leaves(placement), arrived, *rows_like(path, xs)]


def _run(splits: Array, *xs: Array, path: Path, tokens: int, wires: Wires) -> list[Array]:
    return jax.tree.leaves(backend(path.team).dispatch_splits(path, tokens, splits, xs, wires))


def _jvp(primals: Values, tangents: Values, *, path: Path, tokens: int, wires: Wires) -> Any:
    placement, arrived, rows = dispatch_splits(path, tokens, primals[0], primals[1:], wires)
    row_tangents = redispatch_tangents(path, name_route(placement), tangents[1:], rows)
    return [*placement, arrived, *rows], [*map(zero_tangent, [*placement, arrived]), *row_tangents]


def _transpose(
    cotangents: Values, splits: Array, *xs: Any, path: Path, tokens: int, wires: Wires
) -> Values:
    placement, *_ = dispatch_splits(path, tokens, splits, [], ())
    known = [None if ad.is_undefined_primal(x) else x for x in xs]
    return [None, *combine_cotangents(path, placement, cotangents[-len(xs) :], known)]


dispatch_splits_p = define("dispatch_splits", _shapes, _run, lambda **_: slice(1, None))
ad.primitive_jvps[dispatch_splits_p] = _jvp
ad.primitive_transposes[dispatch_splits_p] = _transpose
