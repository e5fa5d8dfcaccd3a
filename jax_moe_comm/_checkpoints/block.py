"""A decoder layer's MoE block: the tensor that holds each weight, and that none is left over."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from jax_moe_comm._checkpoints.checkpoint import Checkpoint, listed
from jax_moe_comm._checkpoints.location import StoredWeight
from jax_moe_comm._checkpoints.models import model_of
from jax_moe_comm._checkpoints.sources import Source
from jax_moe_comm._parts.routers import ROUTING_WEIGHTS
from jax_moe_comm._parts.weights import Table

# What precedes "layers" differs among checkpoints.
_IN_LAYER = re.compile(
    r"((?:(?:model|language_model|backbone|thinker|transformer)\.)*(?:layers|blocks)\.(\d+)\.)"
    r"(\w+)\.(\w+)"
)
# What a decoder layer calls its feed-forward block.
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn", "moe")
_EXPERT = re.compile(r"^experts\.(\d+)\.")
# The weights that a caller can take out of the model's layer, by the option that does so.
_WEIGHTS_BY_OPTION = {
    "router": ROUTING_WEIGHTS,
    "experts": ("gate", "gate_bias", "up_bias", "down_bias", "shared_gate"),
    "shared_experts": ("shared_gate", "shared_up", "shared_down", "shared_router"),
    "latent_size": ("latent_in", "latent_out"),
}


class Block:
    """Names are those within the block, as in a `Source`, unless they are called full."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.model = checkpoint, model_of(checkpoint.config)
        self._candidates = self.model.sources
        self._layer_prefix, self._prefix = _find_prefixes(checkpoint, self.model.beside)
        self._beside = {
            module
            for module in self.model.beside
            if any(name.startswith(f"{self._layer_prefix}{module}.") for name in checkpoint.names)
        }
        self._prefixes = self._prefix, *(f"{self._layer_prefix}{m}." for m in self._beside)
        self.full_names = {name for name in checkpoint.names if name.startswith(self._prefixes)}
        self._names = set(map(self._within, self.full_names))
        if len(self._names) < len(self.full_names):
            raise ValueError(
                f"{checkpoint.path} has tensors both in {self._prefix} and beside it, in "
                f"{listed(self._prefixes[1:])}"
            )

    def weights(
        self, table: Table, sizes: Mapping[str, int], options: Collection[str]
    ) -> dict[str, StoredWeight]:
        """Where each weight is stored. `options` names the arguments that the caller gave.

        Names are enough to find what is left over, so every process refuses it before it fetches
        an expert.
        """
        sources, num_experts = {weight: self._source(weight) for weight in table}, sizes["E"]
        unused = self._names - self._stored_names(sources, num_experts)
        unused -= self._left_out_by_caller(table, num_experts, options)
        unused -= self._shared_expert_of_no_width(unused)
        if unused:
            raise ValueError(
                f"{self._checkpoint.path} has tensors that the layer would not use, so its results "
                f"could differ from the model's: {listed(map(self._full, unused))}"
                f"{self._checkpoint.quantization_hint}"
            )
        return {
            name: StoredWeight(
                self._checkpoint,
                dataclasses.replace(sources[name], name=self._full(sources[name].name)),
                weight.shape(sizes)[weight.is_by_expert :],
                num_experts if weight.is_by_expert else None,
            )
            for name, weight in table.items()
        }

    def check_index_is_complete(self) -> None:
        self._checkpoint.check_index_is_complete(self._prefixes)

    def _full(self, name: str) -> str:
        is_beside = name.partition(".")[0] in self._beside
        return (self._layer_prefix if is_beside else self._prefix) + name

    def _within(self, full_name: str) -> str:
        return full_name.removeprefix(self._prefix).removeprefix(self._layer_prefix)

    def _source(self, weight: str) -> Source:
        # Any expert shows which naming is in use, so a missing one is reported by its own name.
        present = {_for_any_expert(name).removesuffix("_blocks") for name in self._names}
        candidates = self._candidates.get(weight, [])
        for source in candidates:
            if source.name in present:
                return source
        tried = " or ".join(self._full(source.name.format(0)) for source in candidates)
        raise self._checkpoint.missing(f"{tried} for the weight {weight!r}".lstrip())

    def _stored_names(self, sources: Mapping[str, Source], num_experts: int) -> set[str]:
        names = {source.name.format(e) for source in sources.values() for e in range(num_experts)}
        return {
            self._within(part)
            for name in names
            for part in self._checkpoint.parts_of(self._full(name))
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
        if names and all(0 in self._checkpoint.tensor(self._full(n)).shape for n in names):
            return names | gate
        return set()


def _for_any_expert(name: str) -> str:
    return _EXPERT.sub("experts.{}.", name)


def _find_prefixes(checkpoint: Checkpoint, beside: Collection[str]) -> tuple[str, str]:
    """Those of the decoder layer and of its block."""
    layer, matches = (
        checkpoint.config.layer,
        list(filter(None, map(_IN_LAYER.match, checkpoint.names))),
    )
    own = [match for match in matches if int(match[2]) == layer]
    if not own:
        last = max((int(match[2]) for match in matches), default=None)
        found = "no decoder layers" if last is None else f"layers up to {last}"
        raise ValueError(f"{checkpoint.path} has no layer {layer}: it has {found}")

    def block_of(match: re.Match[str]) -> str | None:
        if match[3] in beside:  # Where even the experts are, the block has no name of its own.
            return "mlp" if match[3] == "experts" else None
        is_sparse = match[4] in ("experts", "gate", "router", "input_linear")
        return match[3] if is_sparse and match[3] in _BLOCKS else None

    prefixes = {f"{match[1]}{block}.": match[1] for match in own if (block := block_of(match))}
    if len(prefixes) > 1:
        raise ValueError(
            f"layer {layer} of {checkpoint.path} has several MoE blocks: {listed(prefixes)}"
        )
    if prefixes:
        return prefixes.popitem()[::-1]
    sparse = sorted({int(match[2]) for match in matches if block_of(match)})
    raise ValueError(
        f"layer {layer} of {checkpoint.path} is dense; the layers with experts are {sparse}"
    )
