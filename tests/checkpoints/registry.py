"""Builds the MoE block of any model type in transformers' registry, small and off its defaults.

The rest of the model stays on the meta device, and only the block is saved.
"""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from cases import draw

HIDDEN, LAYERS, LAYER, VOCABULARY = 32, 5, 3, 16
_AUTO_CLASSES = {
    transformers.AutoModelForImageTextToText: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    transformers.AutoModelForCausalLM: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
}
# Each value differs from the others of its kind, so that reading a wrong key shows.
_BY_FIELD = {
    r"hidden_size|d_model": HIDDEN,
    r"vocab_size": VOCABULARY,
    r"num_hidden_layers|n_layers|num_layers": LAYERS,
    r"(pad|bos|eos)_token_id": 0,
    r"num_attention_heads|num_key_value_heads|n_heads|mamba_n_heads": 2,
    r"intermediate_size|ffn_hidden_size": 24,
    r"moe_intermediate_size|expert_ffn_hidden_size": 12,
    r".*share.*(intermediate_size|dim)": 20,
    r"moe_latent_size": 8,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": 12,
    r"num_experts_per_tok|moe_topk|moe_top_k|moe_k": 3,
    r"(n|num|moe_num)_shared_experts": 3,
    r"n_group": 4,
    r"topk_group": 2,
    r".*(routed_scaling_factor|router_scaling_factor|route_scale)": 1.25,
    r"swiglu_limit": 0.75,
    r"swiglu_alpha": 1.4,
    r"expert_swiglu_limit_list|swiglu_limits": [0, 0, 2, 0.75, 0],
    r"share_expert_swiglu_limit_list|swiglu_limits_shared": [0, 0, 2, 0.5, 0],
    r"moe_router_logit_softcapping": 1.5,
    r"zero_expert_num": 5,
    r"topk_method": "group_limited_greedy",
    r"expert_selection_fn": "sigmoid",
    r"expert_layer_period": 2,
    r"enable_moe_block|is_moe": True,
}
_BY_TYPE = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * LAYERS},
    "dots3_note": {f"{n}_config": {"adapter_out_dim": HIDDEN} for n in ("vision", "audio")},
    "kolibri1_1": {"index_num_heads": 1},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "qwen4_exp_text": {"layer_types": ["linear_attention"] * LAYERS},
    "axk2": {"n_group": None, "topk_group": None},
    "nemotron_h": {"layers_block_type": ["mlp", "moe"] * 2 + ["mlp"]},
}
# Of the wrappers that take any type, these have experts by default.
_WRAPPED = {"kimi_k25": "deepseek_v3", "nemotron_h_omni": "nemotron_h"}


def _inner(config_class):
    """The name and the class of the config that a wrapper nests, if it is one."""
    for name in ("thinker_config", "text_config"):
        if inner := config_class.sub_configs.get(name):
            if inner is transformers.AutoConfig:
                inner = transformers.CONFIG_MAPPING[_WRAPPED.get(config_class.model_type, "llama")]
            return name, inner
    return None, None


def text_class(config_class):
    inner = _inner(config_class)[1]
    return text_class(inner) if inner else config_class


def _fields(config_class):
    if not dataclasses.is_dataclass(config_class):
        return {}
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _has_experts(config_class):
    config_class = text_class(config_class)
    fields = _fields(config_class.sub_configs.get("ffn_config", config_class))
    return any("experts" in name for name in fields)


# Where a wrapper is in both of the registry's tables, the multimodal model counts.
MODEL_TYPES = {
    name: auto_class
    for auto_class, table in reversed(_AUTO_CLASSES.items())
    for name in getattr(modeling_auto, table)
    if name in transformers.CONFIG_MAPPING and _has_experts(transformers.CONFIG_MAPPING[name])
}


def small_keys(config_class):
    keys = {}
    for name, default in _fields(config_class).items():
        for pattern, value in _BY_FIELD.items():
            if re.fullmatch(pattern, name):
                keys[name] = value
        if name == "norm_topk_prob":
            keys[name] = not default
        elif name == "ffn_config":
            keys[name] = small_keys(config_class.sub_configs[name])
    return keys | _BY_TYPE.get(config_class.model_type, {})


def small_config(config_class, **text_keys):
    name, inner = _inner(config_class)
    if inner:
        own = _BY_TYPE.get(config_class.model_type, {})
        return config_class(**own, **{name: small_config(inner, **text_keys).to_dict()})
    return config_class(**small_keys(config_class) | text_keys)


class Block:
    """The modules of one decoder layer that make up its MoE block, with random weights."""

    def __init__(self, rng, model_type, layer=LAYER, **keys):
        config = small_config(transformers.CONFIG_MAPPING[model_type], **keys)
        with torch.device("meta"):
            self.model = MODEL_TYPES[model_type].from_config(config, experts_implementation="eager")
        modules = dict(self.model.eval().named_modules())
        pattern = rf"(?!.*(vision|visual|talker|mtp)).*\.(layers|blocks)\.{layer}\.\w+\.experts"
        (name,) = (n.removesuffix(".experts") for n in modules if re.fullmatch(pattern, n))
        shared = name.rpartition(".")[0] + ".shared_mlp"  # Granite's is beside its block.
        self.modules = {
            n: modules[n].to_empty(device="cpu") for n in (name, shared) if n in modules
        }
        for name, tensor in self.tensors().items():
            if tensor.is_floating_point():
                values = draw(rng, tensor.shape) / (16 if "bias" in name else 4)
                tensor.data = torch.tensor(values)
            else:
                tensor.data = torch.tensor(rng.random((VOCABULARY, 12)).argsort()[:, :3].copy())

    def tensors(self):
        return {
            f"{prefix}.{name}": tensor
            for prefix, module in self.modules.items()
            for name, tensor in module.state_dict(keep_vars=True).items()
        }

    def __call__(self, x, **keywords):
        results = [module(x, **keywords) for module in self.modules.values()]
        return sum((y[0] if isinstance(y, tuple) else y).reshape(x.shape) for y in results)

    def save(self, folder, **options):
        tensors = {name: tensor.detach() for name, tensor in self.tensors().items()}
        self.model.save_pretrained(folder, state_dict=tensors, **options)
        return folder
