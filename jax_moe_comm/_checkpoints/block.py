"""A decoder layer's MoE block: the tensor that holds each weight, and that none is left over."""

import re
from collections.abc import Collection, Mapping

from jax_moe_comm._checkpoints import models
from jax_moe_comm._checkpoints.checkpoint import Checkpoint, listed
from jax_moe_comm._checkpoints.models import Source
from jax_moe_comm._parts.routers import ROUTING_WEIGHTS

_EXPERT = re.compile(r"^experts\.(\d+)\.")
# The weights that a caller can take out of the model's layer, by the option that does so.
_WEIGHTS_BY_OPTION = {
    "router": ROUTING_WEIGHTS,
    "experts": ("gate", "gate_bias", "up_bias", "down_bias", "shared_gate"),
    "shared_experts": ("shared_gate", "shared_up", "shared_down", "shared_router"),
    "latent_size": ("latent_in", "latent_out"),
}


class Block:
    """Only `prefix` is a full name. All others are those within the block, as in a `Source`."""

    def __init__(self, checkpoint: Checkpoint, model: models.Model, layer: int) -> None:
        self._checkpoint, self.prefix = checkpoint, _find_prefix(checkpoint, layer)
        self._candidates = {**models.USUAL_SOURCES, **model.sources}
        self._names = {
            name.removeprefix(self.prefix)
            for name in checkpoint.names
            if name.startswith(self.prefix)
        }

    def sources(
        self, weights: Collection[str], num_experts: int, options: Collection[str]
    ) -> dict[str, Source]:
        """The source of each weight. `options` names the arguments that the caller gave.

        Names are enough to find what is left over, so every process refuses it before it fetches
        an expert.
        """
        sources = {weight: self._source(weight) for weight in weights}
        unused = self._names - self._stored_names(sources, num_experts)
        unused -= self._left_out_by_caller(weights, num_experts, options)
        unused -= self._shared_expert_of_no_width(unused)
        if unused:
            raise ValueError(
                f"{self._checkpoint.path} has tensors that the layer would not use, so its results "
                f"could differ from the model's: {listed(self.prefix + name for name in unused)}"
                f"{self._checkpoint.quantization_hint}"
            )
        return sources

    def _source(self, weight: str) -> Source:
        # Any expert shows which naming is in use, so a missing one is reported by its own name.
        present = {_for_any_expert(name).removesuffix("_blocks") for name in self._names}
        candidates = self._candidates.get(weight, [])
        for source in candidates:
            if source.name in present:
                return source
        tried = " or ".join(self.prefix + source.name.format(0) for source in candidates)
        raise self._checkpoint.missing(f"{tried} for the weight {weight!r}".lstrip())

    def _stored_names(self, sources: Mapping[str, Source], num_experts: int) -> set[str]:
        names = {source.name.format(e) for source in sources.values() for e in range(num_experts)}
        return {
            part.removeprefix(self.prefix)
            for name in names
            for part in self._checkpoint.parts_of(self.prefix + name)
        }

    def _left_out_by_caller(
        self, weights: Collection[str], num_experts: int, options: Collection[str]
    ) -> set[str]:
        """A matrix that an option leaves out takes its bias and its scales with it."""
        stems = tuple(
            source.name.removesuffix("weight")
            for option in options
            for weight in _WEIGHTS_BY_OPTION.get(option, ())
            if weight not in weights
            for source in self._candidates.get(weight, [])
        )

        def is_left_out(name: str) -> bool:
            expert = _EXPERT.match(name)
            if expert and int(expert[1]) >= num_experts:
                return "num_experts" in options
            return _for_any_expert(name).startswith(stems)

        return set(filter(is_left_out, self._names))

    def _shared_expert_of_no_width(self, unused: set[str]) -> set[str]:
        """For a width of 0, transformers saves empty matrices, and a gate that scales nothing."""
        *matrices, gate = (
            unused & {source.name for source in self._candidates[weight]}
            for weight in _WEIGHTS_BY_OPTION["shared_experts"]
        )
        names = set[str]().union(*matrices)
        if names and all(0 in self._checkpoint.tensor(self.prefix + n).shape for n in names):
            return names | gate
        return set()


def _for_any_expert(name: str) -> str:
    return _EXPERT.sub("experts.{}.", name)


def _find_prefix(checkpoint: Checkpoint, layer: int) -> str:
    """What precedes "layers" differs among checkpoints."""
    pattern = re.compile(r"((?:(?:model|language_model|backbone)\.)*layers\.(\d+)\.)(\w+)\.(\w+)")
    matches = list(filter(None, map(pattern.match, checkpoint.names)))
    own = [match for match in matches if int(match[2]) == layer]
    if not own:
        last = max((int(match[2]) for match in matches), default=None)
        found = "no decoder layers" if last is None else f"layers up to {last}"
        raise ValueError(f"{checkpoint.path} has no layer {layer}: it has {found}")

    def is_sparse(match: re.Match[str]) -> bool:
        parts = "experts", "gate", "router", "input_linear"
        return match[3] in models.BLOCKS and match[4] in parts

    prefixes = {f"{match[1]}{match[3]}." for match in own if is_sparse(match)}
    if len(prefixes) > 1:
        raise ValueError(
            f"layer {layer} of {checkpoint.path} has several MoE blocks: {listed(prefixes)}"
        )
    if prefixes:
        return prefixes.pop()
    sparse = sorted({int(match[2]) for match in matches if is_sparse(match)})
    raise ValueError(
        f"layer {layer} of {checkpoint.path} is dense; the layers with experts are {sparse}"
    )
