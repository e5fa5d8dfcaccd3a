"""The names and layouts that checkpoints give the tensors of an MoE block."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

Part = Literal["first half", "second half", "even", "odd"]


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor of an MoE block that holds one of the layer's weights.

    Attributes:
      name: within the block. With "{}" for a number, there is a tensor for each expert.
      is_transposed: whether matrices are `[outputs, inputs]`, as in PyTorch's `Linear`. None means
        that they are unless only the other way fits the tensor's shape.
      part: which outputs the weight is, if the tensor holds both gate and up.
      is_flat: whether the experts' matrices are concatenated instead of stacked.
    """

    name: str
    is_transposed: bool | None = True
    part: Part | None = None
    is_flat: bool = False


# Of a weight's sources, the first that exists counts.
Sources = Mapping[str, list[Source]]


def named(*names: str) -> list[Source]:
    return [Source(name) for name in names]


def _of_each_expert(*names: str) -> list[Source]:
    return [Source(f"experts.{{}}.{name}.weight") for name in names]


def _of_shared(*names: str, part: Part | None = None) -> list[Source]:
    blocks = "shared_expert", "shared_experts", "shared_mlp", "share_expert"
    return [Source(f"{block}.{name}.weight", part=part) for block in blocks for name in names]


def stacked(gate_up: str, down: str, is_transposed: bool | None) -> Sources:
    """Experts in two tensors of these names, or else in a tensor for each."""
    return {
        "gate": [Source(gate_up, is_transposed, "first half"), *_of_each_expert("gate_proj", "w1")],
        "up": [Source(gate_up, is_transposed, "second half"), *_of_each_expert("up_proj", "w3")],
        "down": [Source(down, is_transposed), *_of_each_expert("down_proj", "w2")],
    }


def either(*tables: Sources) -> Sources:
    names = dict.fromkeys(name for table in tables for name in table)
    return {
        name: list(dict.fromkeys(source for table in tables for source in table.get(name, [])))
        for name in names
    }


FUSED = "experts.gate_up_proj", "experts.down_proj"
# Hubs mostly hold a tensor for each expert. transformers fuses those, and may save them either way.
USUAL = either(
    {
        "router": named(
            *("gate.weight", "gate.wg.weight", "router.weight", "router.layer.weight"),
            *("router.gate.weight", "router.classifier.weight"),
        ),
        "router_bias": named("router.bias"),
        "selection_bias": named(
            *(
                f"{module}e_score_correction_bias"
                for module in ("gate.", "", "router.", "experts.", "moe_statics.")
            ),
            *("gate.moe_statics.e_score_correction_bias", "expert_bias", "gate.expert_bias"),
        ),
        "token_experts": [Source("gate.tid2eid", False)],
        "gate": _of_each_expert("gate_proj", "w1"),
        "up": _of_each_expert("up_proj", "w3"),
        "down": _of_each_expert("down_proj", "w2"),
        "shared_gate": _of_shared("gate_proj", "w1", "linear_gate")
        + _of_shared("gate_up_proj", "input_linear", part="first half"),
        "shared_up": _of_shared("up_proj", "w3")
        + _of_shared("gate_up_proj", "input_linear", part="second half"),
        "shared_down": _of_shared("down_proj", "w2", "output_linear"),
        "shared_router": named("shared_expert_gate.weight"),
        "latent_in": named("fc1_latent_proj.weight"),
        "latent_out": named("fc2_latent_proj.weight"),
    },
    stacked(*FUSED, True),
    stacked("input_linear.weight", "output_linear.weight", True),
    {"up": named("experts.up_proj")},
)
