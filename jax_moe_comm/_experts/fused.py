"""The steps with each exchange hidden behind a matmul, in one custom call of `direct`.

An exchange is held back until the pass's next matmul, so the order of a pass decides what hides
what. One that finds no matmul is a call of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_moe_comm._base.constants import FusedExchange
from jax_moe_comm._base.constants import MatmulRole as Role
from jax_moe_comm._experts.exchanges import Crossing
from jax_moe_comm._experts.kernels import Kernels
from jax_moe_comm._experts.steps import Matrices, Sorted, Tree
from jax_moe_comm._matmul.product import Kind
from jax_moe_comm._plan import Team
from jax_moe_comm._transports.cuda import fused

Array = jax.Array
Like = jax.ShapeDtypeStruct


@dataclasses.dataclass(eq=False)
class _Awaited:
    """A result of an exchange, which has a value once that has been called."""

    index: int
    shape: tuple[int, ...]
    dtype: Any
    value: Array | None = None


@dataclasses.dataclass(frozen=True)
class _Held:
    exchange: fused.Exchange
    results: list[Any]  # An `_Awaited` for each.
    alone: Callable[[], Any]  # Gives the same results by calls of their own.

    def settle(self, values: Any) -> None:
        for awaited, value in zip(self.results, jax.tree.leaves(values), strict=True):
            awaited.value = value


@dataclasses.dataclass
class Fused(Kernels):
    _held: _Held | None = None

    def fetch(
        self, rows: Sorted, x: Array, needed: Matrices, later: Matrices
    ) -> tuple[Array, Matrices]:
        matrices = {**needed, **later}
        own, spares = [each for (each,) in matrices.values()], _crossing(rows).spare_experts
        arrived, *borrowed = self._hold(
            fused.fetch(_arrivals(rows), x, spares, own, len(needed)),
            lambda: [self.send_tokens(rows, x), self._borrowed_alone(rows, matrices)],
        )
        return arrived, _with_second_members(matrices, borrowed)

    def borrow(self, rows: Sorted, matrices: Matrices) -> Matrices:
        own = [each for (each,) in matrices.values()]
        exchange = fused.lend(_crossing(rows).spare_experts, own)
        borrowed = self._hold(exchange, lambda: self._borrowed_alone(rows, matrices))
        return _with_second_members(matrices, borrowed)

    def give_back(self, rows: Sorted, gradients: Matrices) -> Matrices:
        if not gradients:
            return gradients
        totals = self._hold(
            fused.add_gradients(_crossing(rows).spare_experts, list(gradients.values())),
            lambda: list(Kernels.give_back(self, rows, gradients).values()),
        )
        return {name: [total] for name, total in zip(gradients, totals, strict=True)}

    def sum_and_send_back(self, rows: Sorted, terms: Any, weights: Array | None) -> Array:
        ranks = _crossing(rows).placement.ranks
        return self._hold(
            fused.send_sums(self._team, _arrivals(rows), ranks, terms, weights),
            lambda: Kernels.sum_and_send_back(self, rows, terms, weights),
        )[0]

    def multiply_and_send_back(
        self, rows: Sorted, multiply: Callable[[], Array], width: int, weights: Array | None
    ) -> Array:
        total = self.sum_and_send_back(rows, self._rows_like(width), weights)
        multiply()
        return total

    def finish(self, results: Tree) -> Tree:
        self._call_alone()
        return _settled(results)

    @property
    def _team(self) -> Team:
        assert self.settings.path
        return self.settings.path.team

    def _borrowed_alone(self, rows: Sorted, matrices: Matrices) -> list[Array]:
        return [borrowed for _, borrowed in Kernels.borrow(self, rows, matrices).values()]

    def _hold(self, exchange: fused.Exchange, alone: Callable[[], Any]) -> list[Any]:
        self._call_alone()
        results = [_Awaited(i, like.shape, like.dtype) for i, like in enumerate(exchange.results)]
        self._held = _Held(exchange, results, alone)
        return results

    def _call_alone(self) -> None:
        held, self._held = self._held, None
        if held:
            held.settle(held.alone())

    def _matmul(
        self,
        result: Kind,
        rows: Sorted,
        weights: Sequence[Any],
        operands: Mapping[Role, Sequence[Array]],
        likes: Mapping[Role, Sequence[Like]],
        **options: Any,
    ) -> dict[Role, list[Array]]:
        # Only a fetch tells its matmul what has arrived.
        if self._held and self._held.exchange.kind != FusedExchange.FETCH:
            inputs = jax.tree.leaves((weights, operands))
            if any(each is awaited for each in inputs for awaited in self._held.results):
                self._call_alone()
        held, self._held = self._held, None
        if held:
            options["launch"] = functools.partial(self._call_with_matmul, held)
        return super()._matmul(result, rows, *_settled((weights, operands)), likes, **options)

    def _call_with_matmul(
        self, held: _Held, operands: list[Any], likes: list[Like], **attributes: Any
    ) -> list[Array]:
        operands = [each.index if isinstance(each, _Awaited) else each for each in operands]
        own, of_matmul = fused.call(self._team, held.exchange, operands, likes, **attributes)
        held.settle(own)
        return of_matmul


def _settled(tree: Tree) -> Tree:
    def settled(leaf: Any) -> Any:
        return leaf.value if isinstance(leaf, _Awaited) and leaf.value is not None else leaf

    return jax.tree.map(settled, tree)


def _crossing(rows: Sorted) -> Crossing:
    assert rows.crossing
    return rows.crossing


def _arrivals(rows: Sorted) -> fused.Arrivals:
    return fused.Arrivals(_crossing(rows).origins, rows.choice_rows, rows.row_tokens)


def _with_second_members(matrices: Matrices, seconds: list[Any]) -> Matrices:
    pairs = zip(matrices.items(), seconds, strict=True)
    return {name: [*members, second] for (name, members), second in pairs}
