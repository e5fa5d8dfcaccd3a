"""Low-rank adapters, which are trained in place of the experts' matrices."""

import dataclasses
from collections.abc import Iterable

from jax_moe_comm._base import checks
from jax_moe_comm._parts.weights import MATRICES, Table, Weight

A, B = "_lora_a", "_lora_b"


@dataclasses.dataclass(frozen=True)
class LoRA:
    """Freezes a layer, and gives each matrix W of its routed and shared experts two adapters.

    Those are `W_lora_a` `[..., inputs, rank]` and `W_lora_b` `[..., rank, outputs]`, which starts
    at zero. The layer computes with `W + alpha / rank * a @ b`, and only the adapters are `params`.

    Attributes:
      rank: the adapters' inner width.
      alpha: None means the rank.
    """

    rank: int
    alpha: float | None = None

    def __post_init__(self) -> None:
        rank = checks.integer("the rank of LoRA", self.rank, 1)
        alpha = checks.positive_number("alpha", rank if self.alpha is None else self.alpha)
        object.__setattr__(self, "rank", rank)
        object.__setattr__(self, "alpha", alpha)

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


def adapters_of(table: Table) -> dict[str, Weight]:
    """Each is sharded as its matrix is along the dimensions that they share."""
    adapters = {}
    for name, weight in table.items():
        if name.removeprefix("shared_") in MATRICES:
            dims, roles = weight.dims, weight.roles
            adapters[name + A] = Weight(dims[:-1] + "A", (*roles[:-1], None))
            adapters[name + B] = Weight(dims[:-2] + "A" + dims[-1], (*roles[:-2], None, roles[-1]))
    return adapters


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def has_adapters(names: Iterable[str]) -> bool:
    return any(map(is_adapter, names))
