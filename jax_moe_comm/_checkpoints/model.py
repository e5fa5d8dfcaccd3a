"""One model type: the arguments of its layer, and where its tensors are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_moe_comm._checkpoints.config import Config
from jax_moe_comm._checkpoints.keys import evaluate
from jax_moe_comm._checkpoints.sources import USUAL, Sources


@dataclasses.dataclass(frozen=True)
class Model:
    """A row of the table in `models.py`.

    Attributes:
      terms: for each argument of the layer, how it follows from the config. See `keys.py`.
      sources: those of each weight.
      beside: modules of the decoder layer that belong to the block without being inside it.
    """

    terms: Mapping[str, Any]
    sources: Sources = dataclasses.field(default_factory=lambda: USUAL)
    beside: tuple[str, ...] = ()

    def but(
        self, sources: Sources | None = None, beside: tuple[str, ...] = (), **terms: Any
    ) -> "Model":
        """This row with some entries replaced."""
        return Model(
            {**self.terms, **terms}, {**self.sources, **(sources or {})}, beside or self.beside
        )

    def arguments(self, config: Config, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keys behind an argument that the caller gave are not read, so they may be absent."""
        arguments = dict(options)
        for name, term in self.terms.items():
            if name not in options:
                try:
                    arguments[name] = evaluate(term, config)
                except (TypeError, ValueError) as error:
                    error.add_note(f"Pass {name}= to decide this in the config's place")
                    raise
        return arguments
