"""`MoE.from_pretrained` reads checkpoints in all their forms. These are written without torch."""

import json

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import save_file

from jax_moe_comm._checkpoints import files
from jax_moe_comm.nnx import MoE, Router

from cases import assert_same, draw
from test_nnx import cpu_group, quick_jit
from test_nnx_meshes import ALL_AXES, EXPLICIT, cube_group, values_of
from test_nnx_parts import NoisyRouter, OneMatrix

HIDDEN, INNER, EXPERTS, BLOCK = 64, 32, 4, "model.layers.1.mlp."
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_experts_per_tok": 2}
QWEN = SIZES | {"model_type": "qwen3_moe", "num_experts": EXPERTS}
DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3",
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": INNER,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
BF16 = ml_dtypes.bfloat16
SHAPES = {"gate": (HIDDEN, INNER), "up": (HIDDEN, INNER), "down": (INNER, HIDDEN)}


def qwen_checkpoint(dtype=np.float32):
    """The layer's weights, and the tensors of a model whose layer 0 is dense."""
    rng = np.random.default_rng(100)
    weights = {name: draw(rng, (EXPERTS, *shape), dtype) for name, shape in SHAPES.items()}
    tensors = {
        f"{BLOCK}experts.{e}.{name}_proj.weight": weight[e].T
        for e in range(EXPERTS)
        for name, weight in weights.items()
    }
    weights["router"] = draw(rng, (HIDDEN, EXPERTS), dtype)
    tensors[f"{BLOCK}gate.weight"] = weights["router"].T
    tensors["model.layers.0.mlp.gate_proj.weight"] = weights["up"][0]
    return weights, tensors


def in_block(tensors):
    return {BLOCK + name: tensor for name, tensor in tensors.items()}


def deepseek_checkpoint(has_shared):
    weights, tensors = qwen_checkpoint()
    weights["selection_bias"] = np.arange(EXPERTS, dtype=np.float32)
    tensors[f"{BLOCK}gate.e_score_correction_bias"] = weights["selection_bias"]
    for name in SHAPES if has_shared else ():
        weights[f"shared_{name}"] = -weights[name][0]
        tensors[f"{BLOCK}shared_experts.{name}_proj.weight"] = -weights[name][0].T
    return weights, tensors


def load(path, **options):
    return MoE.from_pretrained(cpu_group(), path, layer=1, **options)


def assert_loads(path, weights, **options):
    jax.tree.map(assert_same, values_of(load(path, **options)), weights)


def write(folder, config, tensors, file_of=None):
    (folder / "config.json").write_text(json.dumps(config))
    by_tensor = {name: file_of(name) if file_of else "model.safetensors" for name in tensors}
    for file in set(by_tensor.values()):
        own = {
            name: np.ascontiguousarray(tensors[name]) for name in tensors if by_tensor[name] == file
        }
        save_file(own, folder / file, metadata={"format": "pt"})
    if file_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": by_tensor}))
    return folder


def file_of_expert(name):
    return f"expert{name.split('.')[5]}" if "experts" in name else "rest"


def test_every_device_gets_its_part_in_the_dtype_asked_for(tmp_path):
    weights, tensors = qwen_checkpoint(ml_dtypes.bfloat16)
    nested = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    write(tmp_path, {"model_type": "multimodal", "text_config": QWEN}, nested)
    options = {"param_dtype": ml_dtypes.bfloat16, "rngs": nnx.Rngs(1), "top_k": 3, **ALL_AXES}
    layer = MoE.from_pretrained(cube_group(EXPLICIT), tmp_path, layer=np.int8(1), **options)
    jax.tree.map(assert_same, values_of(layer), weights)
    assert layer.up[...].addressable_shards[0].data.shape == (2, HIDDEN // 2, INNER // 2)
    assert (layer.up.out_sharding, layer.top_k) == (("ep", "data", "tensor"), 3)


@pytest.mark.rigs("hosts")
def test_a_process_reads_only_its_own_experts(rig, tmp_path):
    weights, tensors = qwen_checkpoint()
    for process in (0, 1):
        (tmp_path / str(process)).mkdir()
        write(tmp_path / str(process), QWEN, tensors, file_of_expert)

    def job(world):
        folder = tmp_path / str(world.process)
        for expert, device in enumerate(world.devices):
            if device.process_index != world.process:
                (folder / f"expert{expert}").unlink()
        assert len(list(folder.glob("expert*"))) == EXPERTS // 2
        layer = MoE.from_pretrained(world.group(world.mesh()), folder, layer=1)
        return nnx.to_pure_dict(nnx.state(layer))

    jax.tree.map(assert_same, rig.run(job, EXPERTS), weights)


def test_a_repository_gives_only_the_files_of_the_layer(tmp_path, monkeypatch, capsys):
    weights, tensors = qwen_checkpoint()
    write(tmp_path, QWEN, tensors, lambda name: f"layer{name.split('.')[2]}")
    fetched = []

    def download(repository, name):
        if repository != "some/model" or not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(files, "_SECONDS_BEFORE_PROGRESS_SHOWS", 0)
    layer = MoE.from_pretrained(cpu_group(), "some/model", layer=1)
    jax.tree.map(assert_same, values_of(layer), weights)
    assert fetched == ["config.json", "model.safetensors.index.json", "layer1"]
    assert "Loading layer 1: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("fused", [False, True], ids=["an expert a tensor", "fused"])
def test_block_fp8(tmp_path, fused):
    """Apart from the fused rows, the blocks at the edges are cut short."""
    rng, block = np.random.default_rng(101), (16 if fused else 24, 20)
    weights, tensors = qwen_checkpoint(ml_dtypes.float8_e4m3fn)
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    tensors[f"{BLOCK}gate.weight"] = weights["router"].T
    for name, (inputs, outputs) in SHAPES.items():
        scales = draw(rng, (EXPERTS, -(-outputs // block[0]), -(-inputs // block[1])))
        for e, row, column in np.ndindex(weights[name].shape):
            weights[name][e, row, column] *= scales[e, column // block[0], row // block[1]]
        for e in range(EXPERTS):
            tensors[f"{BLOCK}experts.{e}.{name}_proj.weight_scale_inv"] = scales[e]
    for suffix in ("", "_scale_inv") * fused:
        gate, up, down = (
            np.stack([tensors.pop(f"{BLOCK}experts.{e}.{n}_proj.weight{suffix}") for e in range(4)])
            for n in SHAPES
        )
        tensors[f"{BLOCK}experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], 1)
        tensors[f"{BLOCK}experts.down_proj{suffix}"] = down
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    write(tmp_path, QWEN | {"quantization_config": quantization}, tensors)
    layer = MoE.from_pretrained(cpu_group(), tmp_path, layer=1)
    jax.tree.map(assert_same, values_of(layer), weights)


def mxfp4_checkpoint(folder):
    """Writes a GPT-OSS layer, and returns its tensors."""
    rng, tensors = np.random.default_rng(102), {}
    for name, inputs, outputs in [("gate_up", HIDDEN, 2 * INNER), ("down", INNER, HIDDEN)]:
        shape, name = (EXPERTS, outputs, inputs // 32), f"{BLOCK}experts.{name}_proj"
        tensors[f"{name}_blocks"] = rng.integers(256, size=(*shape, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = rng.integers(118, 130, shape, dtype=np.uint8)
        tensors[f"{name}_bias"] = draw(rng, shape[:2])
    tensors[f"{BLOCK}router.weight"] = draw(rng, (EXPERTS, HIDDEN))
    tensors[f"{BLOCK}router.bias"] = draw(rng, (EXPERTS,))
    write(folder, SIZES | {"model_type": "gpt_oss", "num_local_experts": EXPERTS}, tensors)
    return tensors


def test_mxfp4(tmp_path):
    tensors = mxfp4_checkpoint(tmp_path)
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def decode(name):
        blocks, scales = (tensors[f"{BLOCK}experts.{name}_{part}"] for part in ("blocks", "scales"))
        i = np.arange(32 * blocks.shape[2])
        codes = blocks[:, :, i // 32, i % 32 // 2] >> (4 * (i % 2)) & 15
        values = (-1) ** (codes // 8) * magnitudes[codes % 8] * 2 ** (scales[:, :, i // 32] - 127.0)
        return np.float32(values).swapaxes(1, 2)

    loaded = values_of(MoE.from_pretrained(cpu_group(), tmp_path, layer=1))
    assert_same(loaded["gate"], decode("gate_up_proj")[..., ::2])
    assert_same(loaded["up"], decode("gate_up_proj")[..., 1::2])
    assert_same(loaded["down"], decode("down_proj"))


@pytest.mark.parametrize(("keys", "expected"), [({}, True), ({"norm_topk_prob": None}, False)])
def test_a_null_in_the_config_is_not_the_default(tmp_path, keys, expected):
    config = QWEN | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 0} | keys
    layer = MoE.from_pretrained(cpu_group(), write(tmp_path, config, qwen_checkpoint()[1]), layer=1)
    assert layer._layer._definition.normalize_top_k is expected


def test_a_users_router_replaces_the_models(tmp_path):
    router, folder = NoisyRouter(nnx.Rngs(0)), write(tmp_path, QWEN, qwen_checkpoint()[1])
    assert MoE.from_pretrained(cpu_group(), folder, layer=1, router=router).router is router


UP = f"{BLOCK}experts.0.up_proj.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "options", "message"),
    [
        ({"model_type": "llama"}, {}, {}, "has the model type 'llama', but the known ones are mix"),
        ({}, {}, {"layer": 0}, r"layer 0 of .* is dense; the layers with experts are \[1\]"),
        ({}, {}, {"layer": 2}, "has no layer 2: it has layers up to 1"),
        ({}, {}, {"layer": -1}, "layer must be at least 0"),
        ({}, {UP: None}, {}, f"has no tensor {UP}$"),
        ({}, {f"{BLOCK}gate.weight": None}, {}, f"has no tensor {BLOCK}gate.weight or"),
        ({}, {UP: np.ones((3, 5))}, {}, rf"{UP} must have shape \(32, 64\) .* has \(3, 5\)"),
        ({}, {UP: np.ones((32, 64), np.int16)}, {}, f"{UP} must have one of the dtypes"),
        ({}, {UP: np.ones((32, 64), np.int32)}, {}, f"{UP} must have a float dtype"),
        ({}, {UP: np.ones((32, 64), np.int8)}, {}, f"{UP} is quantised in another format"),
        ({}, {UP: np.ones((32, 64), np.uint8)}, {}, f"{UP} is quantised in another format"),
        (
            {"quantization_config": {"quant_method": "other"}},
            {UP: np.ones((32, 64), ml_dtypes.float8_e4m3fn)},
            {},
            f"no tensor {UP}_scale_inv; it is quantised by 'other'",
        ),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}},
            {UP: np.ones((32, 64), ml_dtypes.float8_e4m3fn), f"{UP}_scale_inv": np.ones((1, 1))},
            {},
            rf"{UP}_scale_inv must have shape \(4, 8\)",
        ),
        (
            {"quantization_config": {"quant_method": "other"}},
            {UP: np.ones((32, 64), ml_dtypes.float8_e4m3fn), f"{UP}_scale": np.ones(1)},
            {},
            f"{UP}_scale; it is quantised by 'other'",
        ),
        ({"num_experts": None}, {}, {}, "config.json has no num_local_experts or num_experts"),
        ({"hidden_act": "mish"}, {}, {}, "config.json has hidden_act='mish'"),
        ({"mlp_bias": True}, {}, {}, "config.json has mlp_bias=True"),
        ({}, {}, {"router": Router(logit_bias=True)}, "for the weight 'router_bias'"),
        ({}, {}, {"experts": OneMatrix([1])}, "cannot fill experts of your own"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, config, tensors, options, message):
    tensors = {k: v for k, v in (qwen_checkpoint()[1] | tensors).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(
            cpu_group(), write(tmp_path, QWEN | config, tensors), **{"layer": 1} | options
        )


def test_it_is_refused_inside_jit(tmp_path):
    with pytest.raises(ValueError, match="call it outside jit"):
        jax.jit(lambda: load(write(tmp_path, QWEN, qwen_checkpoint()[1])))()


def test_a_float32_router_decides_a_near_tie_beside_bfloat16_experts(tmp_path):
    router = np.zeros((EXPERTS, HIDDEN), np.float32)
    router[:3, 0] = 2, 1, 1 + 2**-10
    write(tmp_path, QWEN, qwen_checkpoint()[1] | {f"{BLOCK}gate.weight": router})
    layer, x = load(tmp_path, param_dtype=BF16), np.eye(1, HIDDEN, dtype=BF16)
    assert quick_jit(lambda: layer(x)[1].expert_load)().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("stored", "param_dtype", "x64", "expected"),
    [
        (np.float32, BF16, False, np.float32),
        (BF16, np.float32, False, np.float32),
        (BF16, BF16, False, BF16),
        (BF16, np.float16, False, np.float32),
        (np.float16, BF16, False, np.float32),
        (np.float64, BF16, False, np.float32),
        (np.float64, BF16, True, np.float64),
    ],
)
def test_what_decides_the_routing_is_not_rounded(tmp_path, stored, param_dtype, x64, expected):
    rng = np.random.default_rng(103)
    router, (bias, selection) = draw(rng, (EXPERTS, HIDDEN), stored), draw(rng, (2, 4), stored)
    own = {"gate.weight": router, "router.bias": bias, "gate.e_score_correction_bias": selection}
    write(tmp_path, QWEN, qwen_checkpoint()[1] | in_block(own))
    options = {"router": Router(logit_bias=True, selection_bias=True), "param_dtype": param_dtype}
    with jax.enable_x64(x64):
        loaded = values_of(load(tmp_path, **options))
    assert_same(loaded["router"], router.T.astype(expected))
    assert_same(loaded["router_bias"], bias.astype(expected))
    assert_same(loaded["selection_bias"], selection.astype(np.float64 if x64 else np.float32))
    assert loaded["up"].dtype == param_dtype


def test_a_quantised_router_is_not_rounded_again(tmp_path):
    codes, scale = np.full((EXPERTS, HIDDEN), 3, ml_dtypes.float8_e4m3fn), np.float32([1 + 2**-10])
    own = in_block({"gate.weight": codes, "gate.weight_scale_inv": scale})
    layer = load(write(tmp_path, QWEN, qwen_checkpoint()[1] | own), param_dtype=BF16)
    assert_same(values_of(layer)["router"], np.full((HIDDEN, EXPERTS), 3 * scale))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_weights_are_not_cast_to_a_dtype_that_needs_scales(tmp_path, dtype):
    with pytest.raises(TypeError, match=f"param_dtype .*{dtype}"):
        load(write(tmp_path, QWEN, qwen_checkpoint()[1]), param_dtype=getattr(ml_dtypes, dtype))
