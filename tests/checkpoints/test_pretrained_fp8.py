"""Loading and saving with `quantization="fp8"`."""

import jax
import numpy as np
import pytest

import jax_moe_comm as moe

from cases import assert_same, draw
from layer_oracle import widened
from test_fp8 import E4M3, MATRICES
from test_nnx_meshes import ALL_AXES, EXPLICIT, cube_group, values_of
from test_pretrained import BLOCK, EXPERTS, QWEN, UP, load, qwen_checkpoint, write
from test_saving import contents


@pytest.mark.parametrize(("block", "keeps_bits"), [(128, True), (256, True), (64, False)])
def test_block_fp8_keeps_its_bits_where_its_blocks_allow(tmp_path, block, keeps_bits):
    rng, sizes = np.random.default_rng(160), {"hidden_size": 256, "intermediate_size": 512}
    tensors, codes, scales = {f"{BLOCK}gate.weight": draw(rng, (EXPERTS, 256))}, {}, {}
    for name, shape in zip(MATRICES, [(512, 256), (512, 256), (256, 512)], strict=True):
        codes[name] = draw(rng, (EXPERTS, *shape), E4M3)
        scales[name] = rng.uniform(1, 2, (EXPERTS, *np.array(shape) // block)).astype(np.float32)
        for e in range(EXPERTS):
            stem = f"{BLOCK}experts.{e}.{name}_proj.weight"
            tensors |= {stem: codes[name][e], f"{stem}_scale_inv": scales[name][e]}
    quantization = {"quant_method": "fp8", "weight_block_size": [block, block]}
    (source := tmp_path / "source").mkdir()
    write(source, QWEN | sizes | {"quantization_config": quantization}, tensors)

    options = {"layer": 1, "quantization": "fp8", **ALL_AXES}
    loaded = moe.Layer.from_pretrained(cube_group(EXPLICIT), source, **options)
    state, plain = jax.device_get(loaded[2]), values_of(load(source))
    for name in MATRICES:
        values = widened(state[name], state[f"{name}_scales"])
        np.testing.assert_allclose(values, plain[name], rtol=0 if keeps_bits else 2**-4, atol=1e-4)
        assert np.array_equal(state[name], codes[name]) == keeps_bits
    moe.save_pretrained(tmp_path / "saved", {1: loaded}, source=source)
    assert (contents(tmp_path / "saved") == contents(source)) == keeps_bits


def test_any_other_checkpoint_is_quantised_and_saved_as_it_then_computes(tmp_path):
    (source := tmp_path / "source").mkdir()
    weights, tensors = qwen_checkpoint()
    module = load(write(source, QWEN, tensors), quantization="fp8", lora=moe.LoRA(2))
    moe.save_pretrained(tmp_path / "saved", {1: module}, source=source)
    arrays, saved = values_of(module), values_of(load(tmp_path / "saved"))
    for name in MATRICES:
        assert (abs(arrays[name].astype(np.float32)).max((1, 2)) == 448).all()
        assert_same(saved[name], widened(arrays[name], arrays[f"{name}_scales"]))
        np.testing.assert_allclose(saved[name], weights[name], rtol=2**-4, atol=1e-4)

    tensors[UP][0, 0] = np.inf
    with pytest.raises(ValueError, match=f"{UP} has values that are not finite"):
        load(write(source, QWEN, tensors), quantization="fp8")
