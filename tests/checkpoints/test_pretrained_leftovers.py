"""Every tensor of an MoE block is used, left out by the caller, or named in an error."""

import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_moe_comm.nnx import Router, SquaredReLU, SwiGLU

from cases import assert_same
from test_nnx_meshes import values_of
from test_pretrained import (
    BLOCK,
    DEEPSEEK,
    EXPERTS,
    HIDDEN,
    INNER,
    QWEN,
    UP,
    assert_loads,
    deepseek_checkpoint,
    file_of_expert,
    in_block,
    load,
    mxfp4_checkpoint,
    qwen_checkpoint,
    write,
)

ONE = np.ones(1, np.float32)


def own_router(x):
    raise AssertionError("loading calls no router")


def without(weights, *starts):
    return {name: weight for name, weight in weights.items() if not name.startswith(starts)}


@pytest.mark.parametrize(
    "name",
    [
        "experts.3.up_proj.bias",
        "experts.4.up_proj.weight",
        "experts.0.w1.weight",
        "experts.gate_up_proj",
        "experts.1.up_proj.weight_scale",
        "experts.1.up_proj.weight_scale_inv",
        "experts.1.up_proj.input_scale",
        "experts.1.up_proj.weight_scales",
        "gate.bias",
        "gate.e_score_correction_bias",
        "router.weight",
        "shared_expert_gate.weight",
        "fc1_latent_proj.weight",
    ],
)
def test_a_leftover_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=re.escape(BLOCK + name)):
        load(write(tmp_path, QWEN, qwen_checkpoint()[1] | in_block({name: ONE})))


@pytest.mark.parametrize("count", [0, None])
def test_shared_experts_that_the_config_denies_are_named(tmp_path, count):
    write(tmp_path, DEEPSEEK | {"n_shared_experts": count}, deepseek_checkpoint(True)[1])
    with pytest.raises(ValueError, match=r"shared_experts\.down.*experts\.gate.*experts\.up_proj"):
        load(tmp_path)


def test_leftovers_are_counted_before_any_shard_is_needed(tmp_path):
    biases = in_block({f"experts.{e}.up_proj.bias": ONE for e in range(EXPERTS)})
    write(tmp_path, QWEN, qwen_checkpoint()[1] | biases, lambda name: "shard")
    (tmp_path / "shard").unlink()
    with pytest.raises(ValueError, match=r"experts\.0\.up_proj\.bias \(and 3 more like it\)$"):
        load(tmp_path)


def test_a_plain_copy_of_an_mxfp4_tensor_is_named(tmp_path):
    tensors = mxfp4_checkpoint(tmp_path) | in_block({"experts.down_proj": ONE})
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"{BLOCK}experts\.down_proj$"):
        load(tmp_path)


@pytest.mark.parametrize("name", [f"{BLOCK}gate.bias", UP], ids=["unlisted", "listed elsewhere"])
def test_a_tensor_that_the_index_hides_is_named(tmp_path, name):
    shard = write(tmp_path, QWEN, qwen_checkpoint()[1], file_of_expert) / "rest"
    save_file(load_file(shard) | {name: ONE}, shard)
    with pytest.raises(ValueError, match=f"rest of .* does not list in that file: {name}"):
        load(tmp_path)


def test_a_second_block_of_the_layer_is_named(tmp_path):
    second = {"model.layers.1.block_sparse_moe.gate.weight": ONE}
    with pytest.raises(ValueError, match=f"layers.1.block_sparse_moe., {BLOCK}"):
        load(write(tmp_path, QWEN, qwen_checkpoint()[1] | second))


@pytest.mark.parametrize("scale", ["input_scale", "activation_scale"])
def test_the_scale_of_an_fp8_matrixs_inputs_changes_no_weight(tmp_path, scale):
    weights, tensors = qwen_checkpoint()
    tensors[UP], weights["up"][0] = np.full((INNER, HIDDEN), 3, ml_dtypes.float8_e4m3fn), 6
    tensors |= {f"{UP}_scale_inv": 2 * ONE, UP.replace("weight", scale): 5 * ONE}
    assert_loads(write(tmp_path, QWEN, tensors), weights)


@pytest.mark.parametrize(
    ("options", "left_out"),
    [
        ({"shared_experts": None}, ["shared_"]),
        ({"router": Router()}, ["selection_bias"]),
        ({"router": own_router}, ["router", "selection_bias"]),
        ({"experts": SquaredReLU()}, ["gate", "shared_gate"]),
    ],
)
def test_an_option_leaves_out_its_own_tensors_and_no_others(tmp_path, options, left_out):
    weights, tensors = deepseek_checkpoint(True)
    assert_loads(write(tmp_path, DEEPSEEK, tensors), without(weights, *left_out), **options)
    write(tmp_path, DEEPSEEK, tensors | in_block({"experts.0.up_proj.bias": ONE}))
    with pytest.raises(ValueError, match=rf"model's: {BLOCK}experts\.0\.up_proj\.bias$"):
        load(tmp_path, **options)


def test_a_caller_may_leave_out_experts_and_a_latent_projection(tmp_path):
    weights, tensors = qwen_checkpoint()
    write(tmp_path, QWEN, tensors | in_block({"fc1_latent_proj.weight": ONE}))
    first_two = {name: weight[:2] for name, weight in without(weights, "router").items()}
    assert_loads(tmp_path, first_two, router=own_router, num_experts=2, latent_size=None)


def test_a_caller_may_leave_out_biases(tmp_path):
    mxfp4_checkpoint(tmp_path)
    plain = values_of(load(tmp_path, router=Router(), experts=SwiGLU()))
    assert plain.keys() == {"router", "gate", "up", "down"}
    assert_same(plain["down"], values_of(load(tmp_path))["down"])
