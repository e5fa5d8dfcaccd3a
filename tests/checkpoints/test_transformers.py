"""Each model type gives the output and the gradients of its block in transformers."""

import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx

from jax_moe_comm.nnx import MoE

from cases import assert_close, assert_same, draw
from test_nnx import cpu_group, quick_jit
from test_nnx_meshes import values_of
from test_pretrained import BLOCK, mxfp4_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

HIDDEN = 32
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


def model_and_block(rng, config):
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    children = dict(model.model.layers[1].named_children())
    (block,) = (
        children[n] for n in children.keys() & {"mlp", "block_sparse_moe", "feed_forward", "mixer"}
    )
    drawn = {name: draw(rng, value.shape) / 4 for name, value in block.state_dict().items()}
    block.load_state_dict({name: torch.tensor(value) for name, value in drawn.items()})
    return model, block


@pytest.mark.parametrize("model_type", CONFIGS)
def test_it_matches_transformers(model_type, tmp_path):
    rng = np.random.default_rng(110)
    config = transformers.AutoConfig.for_model(model_type, **COMMON | CONFIGS[model_type])
    model, block = model_and_block(rng, config)

    def saved_and_loaded(name, **options):
        model.save_pretrained(tmp_path / name, **options)
        return MoE.from_pretrained(cpu_group(), tmp_path / name, layer=1, data_axes="data")

    layer = saved_and_loaded("as on the hub", max_shard_size="20KB")
    fused = saved_and_loaded("fused", save_original_format=False)
    jax.tree.map(assert_same, values_of(fused), values_of(layer))

    x, cotangent = draw(rng, (2, 1, 23, HIDDEN))
    their_x = torch.tensor(x, requires_grad=True)
    their_y = first(block(their_x)).reshape(x.shape)
    their_y.backward(torch.tensor(cotangent))

    @quick_jit
    def ours(layer):
        y, pull_back = jax.vjp(lambda layer, x: layer(x)[0], layer, x)
        return y, *pull_back(cotangent)

    y, d_layer, d_x = jax.device_get(ours(layer))
    check = functools.partial(assert_close, tolerance=1e-4)
    jax.tree.map(check, (y, d_x), (their_y.detach().numpy(), their_x.grad.numpy()))
    # The output has shown that loading is right, so it can bring their gradients into our layout.
    for parameter in block.parameters():
        parameter.data = parameter.grad
    expected = nnx.state(saved_and_loaded("gradients"), nnx.Param)
    jax.tree.map(check, nnx.state(d_layer, nnx.Param), jax.device_get(expected))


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
