"""A grouped matmul and its two transposes, described as one operation.

There are three kinds of array: inputs `[M, K]`, weights `[G, K, N]` and outputs `[M, N]`. Each kind
can be computed from the other two, and is linear in both:

    outputs[i] = inputs @ weights[i]
    inputs     = the sum over i of outputs[i] @ weights[i].T
    weights[i] = inputs.T @ outputs[i], for each group by itself

`i` counts projections of the same inputs, such as a SwiGLU's gate and up. The weights of each are
stored in one or more members, which are read as if concatenated along G.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

import jax

Array = jax.Array
Kind = Literal["inputs", "weights", "outputs"]
KINDS: tuple[Kind, ...] = ("inputs", "weights", "outputs")


@dataclasses.dataclass(frozen=True)
class Product:
    """Everything that is static about a call.

    Attributes:
      result: the kind that is computed.
      members: how many groups each member of the weights holds.
      precision: JAX's default matmul precision where the call was traced.
      shared_sms: how many SMs a persistent kernel gives up whenever another kernel waits for them.
      expected_rows: about how many rows are in use, or None for all. It affects only the speed.
    """

    result: Kind
    rows: int
    input_width: int
    output_width: int
    members: tuple[int, ...]
    precision: str | None
    shared_sms: int
    projections: int = 1
    expected_rows: int | None = None

    @property
    def groups(self) -> int:
        return sum(self.members)

    def shapes(self, kind: Kind) -> list[tuple[int, ...]]:
        if kind == "inputs":
            return [(self.rows, self.input_width)]
        if kind == "outputs":
            return [(self.rows, self.output_width) for _ in range(self.projections)]
        matrix: tuple[int, ...] = self.input_width, self.output_width
        return [(groups, *matrix) for groups in self.members] * self.projections

    def split(self, operands: Sequence[Any]) -> dict[Kind, list[Any]]:
        """Sorts the flat operands into their two kinds."""
        rest = iter(operands)
        kinds = (kind for kind in KINDS if kind != self.result)
        return {kind: [next(rest) for _ in self.shapes(kind)] for kind in kinds}

    def by_projection(self, weights: Sequence[Array]) -> list[list[Array]]:
        count = len(self.members)
        return [list(weights[first : first + count]) for first in range(0, len(weights), count)]

    def member_ranges(self) -> Iterator[tuple[int, int]]:
        """Each member's first group, and the one after its last."""
        return itertools.pairwise(itertools.accumulate(self.members, initial=0))


class Implementation(Protocol):
    """No dimension is empty, and `sizes` are int32 that may be negative or add up to too much."""

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        """The sum of `rows[i] @ weights[i]`, with the weights transposed if it gives inputs."""

    def weights_gradient(
        self, product: Product, sizes: Array, inputs: Array, outputs: Array
    ) -> list[Array]:
        """Each group's `inputs.T @ outputs`, with an array for each member."""
