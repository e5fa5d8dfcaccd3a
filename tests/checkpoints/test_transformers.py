"""Whole models of transformers: unusual configs, what it opens, its loss and its formats."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import jax_moe_comm as moe
from jax_moe_comm.nnx import LoRA, MoE

from cases import assert_close, assert_same, draw
from test_nnx import cpu_group, quick_jit
from test_nnx_meshes import values_of
from test_pretrained import BLOCK, load, mxfp4_checkpoint, qwen_checkpoint, write
from test_pretrained import QWEN as QWEN_CONFIG

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

HIDDEN, E8M0 = 32, ml_dtypes.float8_e8m0fnu
COMMON = {
    "vocab_size": 16,
    "hidden_size": HIDDEN,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 12, "mlp_only_layers": [0]}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
CONFIGS = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 20},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_next": QWEN | {"shared_expert_intermediate_size": 20, "linear_num_value_heads": 16},
    "deepseek_v3": GROUPS
    | {"moe_intermediate_size": 12, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": 8, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 8},
    "nemotron_h": GROUPS
    | {"layers_block_type": ["mlp", "moe"], "moe_intermediate_size": 12, "moe_latent_size": 8}
    | {"moe_shared_expert_intermediate_size": 20},
}


def first(result):
    return result[0] if isinstance(result, tuple) else result


def block_of(model):
    children = dict(model.model.layers[1].named_children())
    (name,) = children.keys() & {"mlp", "block_sparse_moe", "feed_forward", "mixer"}
    return children[name]


def model_and_block(rng, config):
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    block = block_of(model)
    drawn = {name: draw(rng, value.shape) / 4 for name, value in block.state_dict().items()}
    block.load_state_dict({name: torch.tensor(value) for name, value in drawn.items()})
    return model, block


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_next", "gpt_oss"])
def test_transformers_opens_what_was_saved(model_type, tmp_path):
    rng = np.random.default_rng(110)
    config = transformers.AutoConfig.for_model(model_type, **COMMON | CONFIGS[model_type])
    model_and_block(rng, config)[0].save_pretrained(tmp_path / "source", max_shard_size="20KB")
    layer = MoE.from_pretrained(cpu_group(), tmp_path / "source", layer=1, lora=LoRA(2, alpha=1))
    nnx.update(layer, jax.tree.map(lambda a: draw(rng, a.shape) / 4, nnx.state(layer, nnx.Param)))
    norm, x = draw(rng, (HIDDEN,)), draw(rng, (1, 8, HIDDEN))
    options = {"source": tmp_path / "source", "tensors": {"model.norm.weight": norm}}
    moe.save_pretrained(tmp_path / "tuned", {1: layer}, **options)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", experts_implementation="eager"
    )
    theirs = first(block_of(model)(torch.tensor(x))).detach().numpy()
    assert_close(np.asarray(quick_jit(lambda: layer(x)[0])()), theirs, tolerance=1e-4)
    assert_same(model.model.norm.weight.detach().numpy(), norm)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mixtral", {"hidden_act": "swish", "moe_intermediate_size": 5, "norm_topk_prob": False}),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 8}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("deepseek_v3", {"n_shared_experts": 0, "num_local_experts": 16}),
        ("gpt_oss", {"experts_per_token": 2, "swiglu_alpha": 1.0, "num_experts": 4}),
        ("llama4_text", {"router_jitter_noise": 0.5}),
        ("nemotron_h", {"moe_shared_expert_intermediate_size": 0, "hidden_act": "gelu"}),
    ],
)
def test_an_unusual_config_means_what_it_does_there(model_type, keys, tmp_path):
    rng, keys = np.random.default_rng(112), COMMON | CONFIGS[model_type] | keys
    model, block = model_and_block(rng, transformers.AutoConfig.for_model(model_type, **keys))
    model.save_pretrained(tmp_path)
    # Saving has merged each alias into its key.
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": model_type}))
    layer, x = MoE.from_pretrained(cpu_group(), tmp_path, layer=1), draw(rng, (1, 8, HIDDEN))
    theirs = first(block(torch.tensor(x))).reshape(x.shape).detach().numpy()
    assert_close(np.asarray(quick_jit(lambda: layer(x)[0])()), theirs, tolerance=1e-4)


def test_the_balance_loss_is_theirs_divided_by_top_k(tmp_path):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    config = transformers.MixtralConfig(**COMMON, initializer_range=0.3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    layer = MoE.from_pretrained(cpu_group(), tmp_path, layer=0)
    x = draw(np.random.default_rng(111), (10, HIDDEN))
    theirs = load_balancing_loss_func((torch.tensor(x @ np.asarray(layer.router[...])),), 8, 3)
    assert quick_jit(lambda: layer(x)[1].balance_loss)() == pytest.approx(theirs.item() / 3)


def test_mxfp4_is_decoded_as_they_do(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = mxfp4_checkpoint(tmp_path)
    packed = (torch.tensor(tensors[f"{BLOCK}experts.down_proj_{n}"]) for n in ("blocks", "scales"))
    theirs = convert_moe_packed_tensors(*packed, dtype=torch.float32).numpy()
    assert_same(values_of(MoE.from_pretrained(cpu_group(), tmp_path, layer=1))["down"], theirs)


def test_the_formats_of_deepseek_v4_are_decoded_as_they_do(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rng, (_, tensors) = np.random.default_rng(115), qwen_checkpoint()
    up, down = (f"{BLOCK}experts.0.{name}_proj." for name in ("up", "down"))
    packed, exponents = rng.integers(-128, 128, (32, 32), np.int8), rng.integers(120, 130, (32, 2))
    tensors[f"{up}weight"], tensors[f"{up}scale"] = packed, np.exp2(exponents - 127.0).astype(E8M0)
    tensors[f"{down}weight"] = np.full((64, 32), 3, ml_dtypes.float8_e4m3fn)
    tensors[f"{down}scale"] = np.full((1, 1), 0.25, E8M0)
    loaded = values_of(load(write(tmp_path, QWEN_CONFIG, tensors)))
    scales = torch.tensor(tensors[f"{up}scale"].astype(np.float32))
    theirs = Fp8Dequantize(None)._dequantize_one(torch.tensor(packed), scales, torch.float32)
    assert_same(loaded["up"][0], theirs.numpy().T)
    assert (loaded["down"][0] == 0.75).all()
