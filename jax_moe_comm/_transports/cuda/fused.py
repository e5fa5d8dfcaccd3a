"""The exchanges that a matmul can hide. ffi/algos/calls.h says what each does."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_comm._base import constants
from jax_moe_comm._base.constants import FusedExchange
from jax_moe_comm._plan import Team
from jax_moe_comm._transports.cuda.balance import lending_attributes
from jax_moe_comm._transports.cuda.custom_call import custom_call
from jax_moe_comm._transports.cuda.rows import Rows

Array = jax.Array
Like = jax.ShapeDtypeStruct


class Arrivals(NamedTuple):
    """The tables of SortedArrivals."""

    origins: Array
    choice_rows: Array
    row_tokens: Array


@dataclasses.dataclass(frozen=True)
class Exchange:
    """An exchange's half of a fused call. `options` are those of `custom_call`."""

    kind: FusedExchange
    operands: list[Array]
    results: list[Like]
    formats: list[Rows]
    options: Mapping[str, Any]
    # The handler reads these two whatever the kind, but only what that kind needs.
    lending: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fused: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def fetch(
    arrivals: Arrivals, x: Array, spare_experts: Array, own: Sequence[Array], needed: int
) -> Exchange:
    """Its results are the tokens that arrive, and the spare slots of each of `own`."""
    lent = lend(spare_experts, own)
    return Exchange(
        FusedExchange.FETCH,
        [*arrivals, x, *lent.operands],
        [Like((len(arrivals.origins), x.shape[1]), x.dtype), *lent.results],
        [_format(x.shape[1], x.dtype), *lent.formats],
        {"shared": [x], "largest_copied_bytes": math.inf},
        lent.lending,
        _sizes(arrivals, len(x)) | {"needed_matrices": np.int64(needed)},
    )


def send_sums(
    team: Team, arrivals: Arrivals, ranks: Array, terms: Array | Like, weights: Array | None
) -> Exchange:
    """`terms` is only a shape if the matmul computes them."""
    (tokens, top_k), width = ranks.shape, terms.shape[1]
    staged = tokens * constants.staging_rows(top_k, team.size)
    flags = {"is_weighted": weights is not None, "sums_computed_rows": isinstance(terms, Like)}
    given = [each for each in (weights, terms) if not (each is None or isinstance(each, Like))]
    return Exchange(
        FusedExchange.SEND_SUMS,
        [*arrivals, ranks, *given],
        [Like((tokens, width), terms.dtype)],
        [_format(width, terms.dtype)],
        {"staged": [staged * width * terms.dtype.itemsize]},
        fused=_sizes(arrivals, tokens) | flags,
    )


def lend(spare_experts: Array, own: Sequence[Array]) -> Exchange:
    """A rank has as many spare slots as experts, and all matrices are of one size."""
    return _lending([spare_experts, *own], own, adds_gradients=False)


def add_gradients(spare_experts: Array, members: Sequence[Sequence[Array]]) -> Exchange:
    """Each matrix has the gradients of the rank's own experts, and then of its spare slots."""
    operands = [spare_experts, *(each for own, spare in members for each in (spare, own))]
    exchange = _lending(operands, [own for own, _ in members], adds_gradients=True)
    aliases = {2 + 2 * index: 1 + index for index in range(len(members))}
    return dataclasses.replace(exchange, options={"aliases": aliases})


def call(
    team: Team,
    exchange: Exchange,
    operands: Sequence[Array | int],
    results: Sequence[Like],
    **attributes: Any,
) -> tuple[list[Array], list[Array]]:
    """Returns the results of the exchange, and those of the matmul.

    The other arguments are the matmul's. A number among its operands stands for that result of the
    exchange.
    """
    own_results = [Like((constants.ROW_WINDOWS,), np.uint32), *exchange.results]
    arrays = [*exchange.operands, *(each for each in operands if not isinstance(each, int))]
    # The handler's buffers start with the rank's position, and its results with scratch memory.
    given, first_result = iter(range(1 + len(exchange.operands), 1 + len(arrays))), 2 + len(arrays)
    places = [first_result + 1 + x if isinstance(x, int) else next(given) for x in operands]
    places += [first_result + len(own_results) + index for index in range(len(results))]
    unused = dict.fromkeys(("source_tokens", "top_k", "arrivals", "needed_matrices"), np.int64(0))
    fused = unused | {"is_weighted": False, "sums_computed_rows": False} | dict(exchange.fused)
    returned = custom_call(
        "fused",
        team,
        arrays,
        [*own_results, *results],
        exchange.formats,
        moved_rows=0,
        **{"shared": [], **exchange.options},
        lending=exchange.lending or lending_attributes(0, 0, 0, False),
        fused=fused | {"exchange": np.int64(exchange.kind)},
        places=np.array(places, np.int32),
        **attributes,
    )
    return returned[1 : len(own_results)], returned[len(own_results) :]


def _lending(operands: list[Array], own: Sequence[Array], adds_gradients: bool) -> Exchange:
    experts = len(own[0])
    return Exchange(
        FusedExchange.LENDING,
        operands,
        [Like(matrix.shape, matrix.dtype) for matrix in own],
        [_format(own[0].size // experts, own[0].dtype)],
        {},
        lending_attributes(experts, experts, len(own), adds_gradients),
    )


def _format(width: int, dtype: Any) -> Rows:
    like: Any = Like((1, width), dtype)
    return Rows.of(like, None, computes=True)


def _sizes(arrivals: Arrivals, source_tokens: int) -> dict[str, Any]:
    count, top_k = arrivals.choice_rows.shape
    sizes = {"source_tokens": source_tokens, "top_k": top_k, "arrivals": count}
    return {key: np.int64(size) for key, size in sizes.items()}
