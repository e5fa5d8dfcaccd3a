"""Each key of config.json that bears on the MoE block is obeyed, or refused by its name."""

import pytest

from jax_moe_comm.nnx import Router, SharedExperts, SwiGLU

from test_pretrained import (
    DEEPSEEK,
    INNER,
    QWEN,
    assert_loads,
    deepseek_checkpoint,
    load,
    qwen_checkpoint,
    write,
)

FP8 = {"quantization_config": {"quant_method": "fp8"}}


def checkpoint_for(config):
    is_deepseek = config["model_type"] == "deepseek_v3"
    return deepseek_checkpoint(config["n_shared_experts"]) if is_deepseek else qwen_checkpoint()


@pytest.mark.parametrize(
    "config",
    [
        QWEN | {"hidden_act": "swish"},
        QWEN | {"mlp_bias": None},
        QWEN | {"mlp_hidden_act": "relu2"},
        QWEN | {"swiglu_limit": 1.0},
        QWEN | {"per_layer_config": {"0": {"num_experts_per_tok": 1}, "1": {"head_dim": 4}}},
        QWEN | {"model_type": "mixtral", "router_jitter_noise": 0.0},
        QWEN | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": None},
        DEEPSEEK | {"n_shared_experts": None},
        DEEPSEEK | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ],
)
def test_what_asks_for_nothing_else_is_accepted(tmp_path, config):
    weights, tensors = checkpoint_for(config)
    assert_loads(write(tmp_path, config, tensors), weights)


def test_nulls_for_the_groups_mean_no_groups(tmp_path):
    config = DEEPSEEK | {"n_group": None, "topk_group": None}
    layer = load(write(tmp_path, config, checkpoint_for(config)[1]))
    assert layer._layer._definition.router == Router(
        score="sigmoid", selection_bias=True, scale=2.5
    )


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (QWEN | {"model_type": "mixtral"}, "router_jitter_noise", 0.02),
        (QWEN | {"mlp_hidden_act": "silu"}, "hidden_act", "mish"),
        (QWEN | {"model_type": "gpt_oss", "num_experts_per_tok": None}, "experts_per_token", 2),
        (QWEN | FP8, "swiglu_limit", 7.0),
        (QWEN | FP8, "swiglu_alpha", 1.702),
        (QWEN | FP8, "mlp_gate_softcap", 5.0),
        (QWEN | FP8, "hidden_activation", "gelu"),
        (QWEN, "per_layer_config", {"01": {"num_experts_per_tok": 1}}),
        (QWEN, "transformers_weights", "newer.safetensors"),
        (QWEN, "norm_topk_prob", "false"),
        (QWEN, "num_experts_per_tok", "2"),
        (QWEN, "text_config", "qwen3_moe"),
        (QWEN, "quantization_config", "fp8"),
        (DEEPSEEK, "scoring_func", "softmax"),
        (DEEPSEEK, "topk_method", "greedy"),
        (DEEPSEEK, "n_shared_experts", "1"),
        (DEEPSEEK, "routed_scaling_factor", 0),
    ],
)
def test_what_cannot_be_obeyed_is_named(tmp_path, config, key, value):
    write(tmp_path, config | {key: value}, checkpoint_for(config)[1])
    with pytest.raises((ValueError, TypeError), match=key) as raised:
        load(tmp_path)
    assert str(tmp_path / "config.json") in str(raised.value)


@pytest.mark.parametrize(
    ("config", "absent", "option", "value"),
    [
        (QWEN, "num_experts_per_tok", "top_k", 3),
        (QWEN, "num_experts", "num_experts", 4),
        (QWEN, "hidden_size", "hidden_size", 64),
        (QWEN, "intermediate_size", "intermediate_size", INNER),
        (DEEPSEEK, "n_shared_experts", "shared_experts", SharedExperts(INNER)),
        (DEEPSEEK, "n_group", "router", Router(score="sigmoid", selection_bias=True)),
        (QWEN | {"hidden_act": "mish"}, None, "experts", SwiGLU()),
        (QWEN | {"model_type": "mixtral", "router_jitter_noise": 0.02}, None, "router", Router()),
    ],
)
def test_an_option_stands_in_for_its_keys(tmp_path, config, absent, option, value):
    weights, tensors = checkpoint_for(config)
    write(tmp_path, {key: config[key] for key in config if key != absent}, tensors)
    with pytest.raises(ValueError, match=f"Pass {option}="):
        load(tmp_path)
    assert_loads(tmp_path, weights, **{option: value})
