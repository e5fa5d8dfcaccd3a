"""The model types: the parts that each is made of, and the names of its tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jax_moe_comm._checkpoints.config import Config
from jax_moe_comm._parts.experts import ClampedSwiGLU, SharedExperts, SquaredReLU, SwiGLU
from jax_moe_comm._parts.routers import Router

# Gives one argument of the layer.
Argument = Callable[[Config], Any]


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor of an MoE block that holds one of the layer's weights.

    Attributes:
      name: within the block. With "{}" for a number, there is a tensor for each expert.
      is_transposed: whether matrices are `[outputs, inputs]`, as in PyTorch's `Linear`.
      part: which outputs the weight is, if the tensor holds both gate and up.
    """

    name: str
    is_transposed: bool = True
    part: Literal["first half", "second half", "even", "odd"] | None = None


@dataclasses.dataclass(frozen=True)
class Model:
    """How a model type differs from the usual arguments, and from the usual names of tensors.

    Attributes:
      own_arguments: adds to _USUAL_ARGUMENTS, or replaces its entries.
      sources: replaces entries of USUAL_SOURCES.
    """

    own_arguments: Mapping[str, Argument]
    sources: Mapping[str, list[Source]] = dataclasses.field(default_factory=dict)

    def arguments(self, config: Config, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keys behind an argument that the caller gave are not read, so they may be absent."""
        arguments = dict(options)
        for name, read in {**_USUAL_ARGUMENTS, **self.own_arguments}.items():
            if name not in options:
                try:
                    arguments[name] = read(config)
                except (TypeError, ValueError) as error:
                    error.add_note(f"Pass {name}= to decide this in the config's place")
                    raise
        return arguments


def _integer(*synonyms: str) -> Argument:
    """Where a config has several of the keys, the first is the one that transformers obeys."""
    return lambda config: config.integer(*synonyms)


def _normalizes(default: bool) -> Argument:
    return lambda config: config.flag("norm_topk_prob", default)


def _shared(size: int, gated: bool = False) -> SharedExperts | None:
    return SharedExperts(size, gated=gated) if size else None


def _swiglu(config: Config) -> SwiGLU:
    config.refuse_other_than("hidden_act", "silu", "swish")
    config.refuse_other_than("mlp_bias", False)
    if config.quantization.get("quant_method") == "fp8":
        # The fp8 experts of transformers obey these whatever the model type, and no others do.
        config.refuse_other_than("hidden_activation", "silu", "swish")
        for key in ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap"):
            config.refuse_other_than(key)
    return SwiGLU()


def _squared_relu(config: Config) -> SquaredReLU:
    config.refuse_other_than("mlp_hidden_act", "relu2")
    config.refuse_other_than("mlp_bias", False)
    return SquaredReLU()


def _clamped_swiglu(config: Config) -> ClampedSwiGLU:
    config.refuse_other_than("hidden_act", "silu", "swish")
    limit, alpha = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    return ClampedSwiGLU(limit=limit, alpha=alpha)


def _mixtral_router(config: Config) -> Router:
    config.refuse_other_than("router_jitter_noise", 0)
    return Router()


def _sigmoid_in_groups(config: Config) -> Router:
    # transformers skips these two, but the code that comes with DeepSeek's models obeys them.
    config.refuse_other_than("scoring_func", "sigmoid")
    config.refuse_other_than("topk_method", "noaux_tc")
    has_groups = not (config.is_null("n_group") and config.is_null("topk_group"))
    return Router(
        score="sigmoid",
        num_groups=config.integer("n_group") if has_groups else 1,
        top_groups=config.integer("topk_group") if has_groups else None,
        selection_bias=True,
        scale=config.number("routed_scaling_factor"),
    )


def _gpt_oss_top_k(config: Config) -> int:
    """transformers skips OpenAI's key and takes 4, so by itself that key may only say the same."""
    if config.get("num_experts_per_tok") is None:
        config.refuse_other_than("experts_per_token", 4)
    return config.integer("num_experts_per_tok", "experts_per_token")


def _qwen_shared(config: Config) -> SharedExperts | None:
    return _shared(config.count("shared_expert_intermediate_size"), gated=True)


def _deepseek_shared(config: Config) -> SharedExperts | None:
    count = config.count("n_shared_experts")
    return _shared(count and count * config.integer("moe_intermediate_size"))


def _nemotron_shared(config: Config) -> SharedExperts:
    """transformers always builds one, and gives it the dense layers' width if it has none."""
    size = config.count("moe_shared_expert_intermediate_size")
    return SharedExperts(size or config.integer("intermediate_size"))


def _nemotron_latent_size(config: Config) -> int | None:
    return None if config.get("moe_latent_size") is None else config.integer("moe_latent_size")


_USUAL_ARGUMENTS: dict[str, Argument] = {
    "hidden_size": _integer("hidden_size"),
    "intermediate_size": _integer("intermediate_size"),
    "num_experts": _integer("num_local_experts", "num_experts"),
    "top_k": _integer("num_experts_per_tok"),
    "experts": _swiglu,
}
_PREFERS_NUM_EXPERTS = {"num_experts": _integer("num_experts", "num_local_experts")}
_HAS_DENSE_LAYERS = {"intermediate_size": _integer("moe_intermediate_size", "intermediate_size")}
_QWEN_WITH_SHARED = _HAS_DENSE_LAYERS | _PREFERS_NUM_EXPERTS | {"shared_experts": _qwen_shared}
_LIKE_DEEPSEEK = _HAS_DENSE_LAYERS | {
    "num_experts": _integer("num_local_experts", "n_routed_experts"),
    "router": _sigmoid_in_groups,
    "normalize_top_k": _normalizes(True),
}


def _of_each_expert(*names: str) -> list[Source]:
    return [Source(f"experts.{{}}.{name}.weight") for name in names]


def _of_shared(name: str) -> list[Source]:
    return [Source(f"{block}.{name}.weight") for block in ("shared_expert", "shared_experts")]


# Of a weight's sources, the first that exists counts. Hubs mostly hold a tensor for each expert.
# transformers fuses those, and may save them either way.
USUAL_SOURCES = {
    "router": [Source("gate.weight"), Source("router.weight"), Source("router.layer.weight")],
    "router_bias": [Source("router.bias")],
    "selection_bias": [Source("gate.e_score_correction_bias")],
    "gate": [
        *_of_each_expert("gate_proj", "w1"),
        Source("experts.gate_up_proj", part="first half"),
        Source("input_linear.weight", part="first half"),
    ],
    "up": [
        *_of_each_expert("up_proj", "w3"),
        Source("experts.gate_up_proj", part="second half"),
        Source("input_linear.weight", part="second half"),
        Source("experts.up_proj"),
    ],
    "down": [
        *_of_each_expert("down_proj", "w2"),
        Source("experts.down_proj"),
        Source("output_linear.weight"),
    ],
    "shared_gate": _of_shared("gate_proj"),
    "shared_up": _of_shared("up_proj"),
    "shared_down": _of_shared("down_proj"),
    "shared_router": [Source("shared_expert_gate.weight")],
    "latent_in": [Source("fc1_latent_proj.weight")],
    "latent_out": [Source("fc2_latent_proj.weight")],
}
# What a decoder layer calls its feed-forward block.
BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")

MODELS = {
    "mixtral": Model(_PREFERS_NUM_EXPERTS | {"router": _mixtral_router}),
    "granitemoe": Model({}),
    "qwen2_moe": Model(_QWEN_WITH_SHARED | {"normalize_top_k": _normalizes(False)}),
    "qwen3_moe": Model(_HAS_DENSE_LAYERS | {"normalize_top_k": _normalizes(False)}),
    "qwen3_next": Model(_QWEN_WITH_SHARED | {"normalize_top_k": _normalizes(True)}),
    "deepseek_v3": Model(_LIKE_DEEPSEEK | {"shared_experts": _deepseek_shared}),
    "nemotron_h": Model(
        {
            **_LIKE_DEEPSEEK,
            "experts": _squared_relu,
            "shared_experts": _nemotron_shared,
            "latent_size": _nemotron_latent_size,
        }
    ),
    "gpt_oss": Model(
        {
            **_PREFERS_NUM_EXPERTS,
            "top_k": _gpt_oss_top_k,
            "router": lambda config: Router(logit_bias=True),
            "experts": _clamped_swiglu,
        },
        {
            "gate": [Source("experts.gate_up_proj", False, "even")],
            "up": [Source("experts.gate_up_proj", False, "odd")],
            "down": [Source("experts.down_proj", False)],
            "gate_bias": [Source("experts.gate_up_proj_bias", False, "even")],
            "up_bias": [Source("experts.gate_up_proj_bias", False, "odd")],
            "down_bias": [Source("experts.down_proj_bias", False)],
        },
    ),
    "llama4_text": Model(
        {
            "router": lambda config: Router(score="sigmoid", weight_inputs=True),
            "normalize_top_k": lambda config: False,
            "shared_experts": lambda config: SharedExperts(config.integer("intermediate_size")),
        },
        {
            "gate": [
                Source("experts.gate_up_proj", False, "first half"),
                *_of_each_expert("gate_proj"),
            ],
            "up": [
                Source("experts.gate_up_proj", False, "second half"),
                *_of_each_expert("up_proj"),
            ],
            "down": [Source("experts.down_proj", False), *_of_each_expert("down_proj")],
        },
    ),
}
