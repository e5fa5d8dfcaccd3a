"""Every MoE type of transformers gives its block's output and gradients, or names what it lacks."""

import copy
import filecmp
import functools
import json

import huggingface_hub
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm._checkpoints.config import Config
from jax_moe_comm._checkpoints.models import LACKING, MODELS

from cases import assert_close, assert_same, draw
from test_nnx import quick_jit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from registry import HIDDEN, LAYER, MODEL_TYPES, Block, small_keys, text_class  # noqa: E402

TEXT_TYPES = {name: text_class(transformers.CONFIG_MAPPING[name]) for name in MODEL_TYPES}
LOADED = [name for name in MODEL_TYPES if TEXT_TYPES[name].model_type not in LACKING]
check = functools.partial(assert_close, tolerance=1e-4)


@pytest.fixture(scope="module")
def load():
    """On one device, which compiles fastest. Other tests shard the parts that the types use."""
    ep = moe.Group(Mesh(np.array(jax.devices()[:1]), ("ep",)), "ep")
    return functools.partial(moe.Layer.from_pretrained, ep, layer=LAYER)


@quick_jit
def output_and_gradients(layer, params, state, x, cotangent, expert_ids):
    def call(params, x):
        return layer(params, state, x, expert_ids=expert_ids)[0]

    y, pull_back = jax.vjp(call, params, x)
    return y, *pull_back(cotangent)


def assert_matches(rng, block, load, folder, token_ids=None):
    layer, params, state = load(block.save(folder / "as on the hub", max_shard_size="20KB"))
    fused = load(block.save(folder / "fused", save_original_format=False))
    assert fused[0] == layer
    jax.tree.map(assert_same, *jax.device_get((fused[1:], (params, state))))

    x, cotangent = draw(rng, (2, 1, 23, HIDDEN))
    their_x = torch.tensor(x, requires_grad=True)
    their_y = block(their_x, **{} if token_ids is None else {"input_ids": torch.tensor(token_ids)})
    their_y.backward(torch.tensor(cotangent))
    ids = None if token_ids is None else np.asarray(state["token_experts"])[token_ids]
    y, d_params, d_x = jax.device_get(output_and_gradients(layer, params, state, x, cotangent, ids))
    jax.tree.map(check, (y, d_x), (their_y.detach().numpy(), their_x.grad.numpy()))

    # The output has shown that loading is right, so it can bring their gradients into our layout.
    for tensor in block.tensors().values():
        tensor.data = tensor.data if tensor.grad is None else tensor.grad
    gradients = block.save(folder / "gradients", max_shard_size="20KB")
    jax.tree.map(check, d_params, jax.device_get(load(gradients)[1]))

    # Saved over other values, the layer must give the files that it came from.
    moe.save_pretrained(
        folder / "saved", {load.keywords["layer"]: (layer, params, state)}, source=gradients
    )
    names = [file.name for file in (folder / "as on the hub").iterdir()]
    assert filecmp.cmpfiles(folder / "as on the hub", folder / "saved", names, False)[0] == names


@pytest.mark.parametrize("model_type", LOADED)
def test_it_matches_transformers(model_type, load, tmp_path):
    rng = np.random.default_rng(110)
    assert_matches(rng, Block(rng, model_type), load, tmp_path)


def test_a_layer_that_routes_by_token_id(load, tmp_path):
    rng = np.random.default_rng(113)
    block, load = Block(rng, "deepseek_v4", layer=1), functools.partial(load, layer=1)
    assert_matches(rng, block, load, tmp_path, token_ids=rng.integers(16, size=(1, 23)))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mixtral", {"hidden_act": "gelu"}),
        ("qwen2_moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("aria_text", {"hidden_act": "gelu_new"}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("cohere2_moe", {"num_shared_experts": 0, "expert_selection_fn": "softmax"}),
        ("cohere2_moe", {"shared_expert_combination_strategy": "sum"}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": True}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 1, 1, 2, 1]}),
        ("bailing_hybrid", {"share_expert_swiglu_limit_list": None}),
        ("qwen3_vl_moe", {"moe_intermediate_size": HIDDEN // 2}),
    ],
    ids=str,
)
def test_other_settings(model_type, keys, load, tmp_path):
    rng = np.random.default_rng(114)
    assert_matches(rng, Block(rng, model_type, **keys), load, tmp_path)


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES.keys() - {*LOADED}))
def test_a_type_that_cannot_be_expressed_names_what_it_lacks(model_type, load, tmp_path):
    transformers.CONFIG_MAPPING[model_type]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=LACKING[TEXT_TYPES[model_type].model_type]):
        load(tmp_path)


def test_the_registry_has_every_row_but_that_of_kimi_k2():
    assert MODELS.keys() - {each.model_type for each in TEXT_TYPES.values()} == {"kimi_k2"}
    assert MODELS["kimi_k2"] is MODELS["deepseek_v3"]


@pytest.mark.parametrize("config_class", dict.fromkeys(TEXT_TYPES[name] for name in LOADED))
def test_absent_keys_and_synonyms_are_refused_or_mean_what_they_do_there(config_class, tmp_path):
    def arguments(keys):
        (tmp_path / "config.json").write_text(json.dumps(keys))
        config = Config(tmp_path / "config.json", LAYER)
        return MODELS[config_class.model_type].arguments(config, {})

    small = small_keys(config_class)
    # Without this key the loader tries the dense layers' width, and the tensors' shapes check that.
    absents = small.keys() - {"moe_intermediate_size"}
    variants = [{k: v for k, v in small.items() if k != absent} for absent in sorted(absents)]
    for pair in config_class.attribute_map.items():
        for key, synonym in (pair, pair[::-1]):
            if type(value := small.get(key)) in (int, bool) and synonym not in small:
                variants.append(small | {synonym: not value if type(value) is bool else 2 * value})
    assert arguments(small)["hidden_size"] == HIDDEN
    for keys in variants:
        try:
            ours, resolved = arguments(keys), config_class(**copy.deepcopy(keys)).to_dict()
        except (ValueError, huggingface_hub.errors.StrictDataclassError):  # One of them refuses it.
            continue
        assert ours == arguments(resolved), keys
