"""The steps that the experts' passes are made of.

A rank holds U tokens with k choices each. Every choice of one of its G slots gets one of M rows.
With a `Crossing`, the steps also fetch those tokens from their ranks, which have T each, and borrow
the weights of the spare slots.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from jax_moe_comm._experts import exchanges
from jax_moe_comm._experts.exchanges import Crossing
from jax_moe_comm._matmul.product import Kind, Product
from jax_moe_comm._parts.experts import ExpertKind
from jax_moe_comm._plan import Path

Array = jax.Array
# A matrix for each slot, in arrays that are read as if concatenated: own experts, then borrowed.
Members = Sequence[Array]
Matrices = Mapping[str, Members]
Tree = TypeVar("Tree")


class Codes(NamedTuple):
    """A matrix in fp8 for each slot, as `_matmul/fp8.py` takes them. It never has a `Crossing`."""

    members: Members
    scales: Array


Matrix = Members | Codes


def members_of(matrix: Matrix) -> Members:
    return matrix.members if isinstance(matrix, Codes) else matrix


def input_width(matrix: Matrix) -> int:
    return members_of(matrix)[0].shape[2 if isinstance(matrix, Codes) else 1]


def output_width(matrix: Matrix) -> int:
    return members_of(matrix)[0].shape[1 if isinstance(matrix, Codes) else 2]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that is static. `precision` and the next two are as in `Product`."""

    kind: ExpertKind
    dtype: Any
    rows: int  # M
    members: tuple[int, ...]  # The slots of each member.
    is_beside_kernels: bool  # Whether the exchanges around the experts are CUDA kernels.
    precision: str | None
    shared_sms: int
    expected_rows: int
    path: Path | None = None  # That of the `Crossing`, if there is one.
    is_fp8: bool = False  # Whether the experts' matrices are `Codes`.

    @property
    def slots(self) -> int:
        return sum(self.members)

    def product(self, result: Kind, weights: Sequence[Any]) -> Product:
        """For the `Matrix` of each projection, or anything that has their shapes."""
        return Product(
            result,
            self.rows,
            input_width(weights[0]),
            output_width(weights[0]),
            tuple(member.shape[0] for member in members_of(weights[0])),
            self.precision,
            self.shared_sms,
            len(weights),
            self.expected_rows,
        )


class Sorted(NamedTuple):
    """Rows are in the order of (slot, token, choice). -1 stands for none."""

    group_sizes: Array  # [G]
    choice_rows: Array  # [U, k]
    row_choices: Array  # [M], as flat indices of the choices
    row_tokens: Array  # [M]
    crossing: Crossing | None = None


class Adapter(NamedTuple):
    """Adds `a @ bs[i]` to the matrix of projection i. Each array has all slots."""

    a: Array
    bs: list[Array]


class LowRankTerm(NamedTuple):
    """Adds `narrow @ matrices[i]` to projection i, or `narrow @ matrices[0].T` to a gradient."""

    narrow: Array  # [M, rank]
    matrices: list[Array]


class Activated(NamedTuple):
    rows: Array
    hidden: list[Array]  # The pre-activations, if they are kept.
    narrow: Array | None  # With an adapter, the gathered `x @ a`.


class Differentiated(NamedTuple):
    """With a = activation(hidden), s for the `[M]` weights and g = gathered dy @ down.T."""

    weighted: Array  # s * a
    d_hidden: list[Array]  # The gradients of `hidden`, from s * g.
    dots: Array  # [M]: g . a
    narrow: Array | None  # With an adapter, the gathered `dy @ b.T`.


class Steps(Protocol):
    """Unused rows may hold anything, in operands and in results.

    An operand that is `gathered` has a row for each token, and stands for the rows of those. It is
    always a single array.
    """

    settings: Settings

    def sort(self, ids: Array) -> Sorted:
        """An id that is no slot's gets no row."""

    def as_inputs(self, values: Array) -> Array:
        """What the experts make of a matrix's inputs, which those in fp8 round to codes."""
        return values

    def activate(
        self,
        rows: Sorted,
        x: Array,
        weights: list[Matrix],
        biases: list[Array],
        keeps_hidden: bool,
        adapter: Adapter | None = None,
    ) -> Activated:
        """The activation of the gathered `x`'s projections.

        Here and in `differentiate`, the activation has been through `as_inputs`.
        """

    def project(
        self,
        rows: Sorted,
        inputs: Array,
        weights: Matrix,
        biases: list[Array],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        """`inputs @ weights`, plus the bias if there is one."""

    def sum_by_token(self, rows: Sorted, terms: Array, weights: Array | None) -> Array:
        """`[U, H]`: each token's rows times its `[U, k]` weights, added up in float32 or more."""

    def differentiate(
        self,
        rows: Sorted,
        dy: Array,
        down: Matrix,
        hidden: list[Array],
        row_weights: Array,
        adapter: Adapter | None = None,
    ) -> Differentiated:
        """The gradient of `down`'s inputs, taken on through the activation."""

    def inputs_gradient(
        self,
        rows: Sorted,
        outputs: list[Array],
        weights: list[Matrix],
        gathered: bool = False,
        term: LowRankTerm | None = None,
    ) -> Array:
        """The sum of `outputs[i] @ weights[i].T`."""

    def weights_gradient(
        self,
        rows: Sorted,
        inputs: Array,
        outputs: list[Array],
        members: tuple[int, ...],
        gathered: Kind | None,
    ) -> list[Members]:
        """Each group's `inputs.T @ outputs[i]`. A second member's empty groups are unspecified."""

    # The exchanges, which change nothing without a crossing. Their results may only be passed to
    # other steps, until `finish` has made arrays of them.

    def fetch(
        self, rows: Sorted, x: Array, needed: Matrices, later: Matrices
    ) -> tuple[Array, Matrices]:
        """The U tokens, and both kinds of matrices borrowed. The next matmul reads the `needed`."""
        return self.send_tokens(rows, x), self.borrow(rows, {**needed, **later})

    def send_tokens(self, rows: Sorted, x: Array) -> Array:
        path = self.settings.path
        return exchanges.send_tokens(path, rows.crossing, x) if path and rows.crossing else x

    def borrow(self, rows: Sorted, matrices: Matrices) -> Matrices:
        """Gives the rank's own experts a second member, with those of its spare slots."""
        if not (self.settings.path and rows.crossing):
            return matrices
        team, spares = self.settings.path.team, rows.crossing.spare_experts
        return {n: exchanges.own_and_borrowed(team, own, spares) for n, (own,) in matrices.items()}

    def give_back(self, rows: Sorted, gradients: Matrices) -> Matrices:
        """The transpose of `borrow`."""
        if not (self.settings.path and rows.crossing):
            return gradients
        team, spares = self.settings.path.team, rows.crossing.spare_experts
        return {n: [exchanges.with_returned(team, list(g), spares)] for n, g in gradients.items()}

    def send_back(self, rows: Sorted, sums: Array) -> Array:
        """`[T, H]`: for each token, the total of its `[U, H]` sums on all ranks."""
        path = self.settings.path
        return exchanges.send_back(path, rows.crossing, sums) if path and rows.crossing else sums

    def sum_and_send_back(self, rows: Sorted, terms: Array, weights: Array | None) -> Array:
        return self.send_back(rows, self.sum_by_token(rows, terms, weights))

    def multiply_and_send_back(
        self, rows: Sorted, multiply: Callable[[], Array], width: int, weights: Array | None
    ) -> Array:
        """`multiply` is one step, which gathers nothing, and gives terms of that width."""
        return self.sum_and_send_back(rows, multiply(), weights)

    def finish(self, results: Tree) -> Tree:
        return results


def weights_like(inputs: Array, outputs: list[Array], members: tuple[int, ...]) -> list[list[Any]]:
    """The shapes of what `Steps.weights_gradient` returns."""
    widths = inputs.shape[1], outputs[0].shape[1]
    return [[jax.ShapeDtypeStruct((n, *widths), inputs.dtype) for n in members] for _ in outputs]


def sorted_like(settings: Settings, ids: Array) -> Sorted:
    shapes = (settings.slots,), ids.shape, (settings.rows,), (settings.rows,)
    likes: Any = (jax.ShapeDtypeStruct(shape, "int32") for shape in shapes)
    return Sorted(*likes)
