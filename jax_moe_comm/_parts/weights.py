"""The shape of each of a layer's weights, and what its dimensions may be sharded over."""

import dataclasses
from collections.abc import Mapping

from jax_moe_comm._base.constants import FP8_BLOCK

# What a dimension can be sharded over, by the argument of the layer that names the mesh axes.
EXPERTS, FSDP, TENSOR = "group", "fsdp_axes", "tensor_axis"
MATRICES = "gate", "up", "down"  # Those of an expert.
# The letters of dimensions, and the arguments that give their sizes.
SIZE_NAMES = {
    "E": "num_experts",
    "P": "num_experts, rounded up to a multiple of the ranks",
    "C": "num_experts plus the router's identity_experts",
    "K": "top_k",
    "V": "the router's vocab_size",
    "A": "the rank of LoRA",
    "H": "hidden_size",
    "F": "intermediate_size",
    "W": "latent_size",
    "I": "the shared intermediate_size",
    "S": "the number of slots",
}


@dataclasses.dataclass(frozen=True)
class Weight:
    # A letter for each dimension, or "1". A small letter counts the fp8 blocks of its capital.
    dims: str
    roles: tuple[str | None, ...] = ()  # What each is sharded over. Empty means replicated.
    is_trained: bool = True

    @property
    def is_by_expert(self) -> bool:
        return EXPERTS in self.roles

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        blocks = {letter.lower(): -(-size // FP8_BLOCK) for letter, size in sizes.items()}
        by_letter = {"1": 1, **sizes, **blocks}
        return tuple(by_letter[letter] for letter in self.dims)


Table = Mapping[str, Weight]
