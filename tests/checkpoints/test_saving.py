"""`save_pretrained` on checkpoints that are written without torch."""

import errno
import json
import pathlib
import shutil

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest

import jax_moe_comm as moe
from jax_moe_comm._checkpoints import files, writer
from jax_moe_comm._checkpoints.checkpoint import Checkpoint

import layer_oracle
from cases import assert_close, assert_same, draw
from test_nnx import cpu_group
from test_nnx_meshes import ALL_AXES, EXPLICIT, cube_group
from test_pretrained import (
    BF16,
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
    mxfp4_checkpoint,
    qwen_checkpoint,
    write,
)

DENSE, E4M3 = "model.layers.0.mlp.gate_proj.weight", ml_dtypes.float8_e4m3fn


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    return write(folder, QWEN, qwen_checkpoint()[1], file_of_expert)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


def load(folder, ep=None, **options):
    return moe.Layer.from_pretrained(ep or cpu_group(), folder, layer=1, **options)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_a_block_with_untrained_adapters_comes_back_bit_for_bit(source, saved):
    tensors = qwen_checkpoint(BF16)[1]
    tensors[UP][0, :3] = -0.0, np.inf, -np.inf
    write(source, QWEN, tensors, file_of_expert)
    stale = "pytorch_model.bin", ".git/HEAD", "other/model.pt", "step-1/config.json"
    for name in ("tokenizer.json", "templates/tools.jinja", *stale):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps(QWEN))
    expected = {name: data for name, data in contents(source).items() if name not in stale}
    (source / "linked").symlink_to(source / "templates")
    block = load(source, cube_group(EXPLICIT), lora=moe.LoRA(2), **ALL_AXES)
    with jax.set_mesh(block[0].group.mesh):
        moe.save_pretrained(saved, {1: block}, source=source)
    assert contents(saved) == expected | {"linked/tools.jinja": expected["templates/tools.jinja"]}


def test_adapters_are_merged_and_copies_and_unused_rows_are_left_out(source, saved):
    rng, (weights, tensors) = np.random.default_rng(140), deepseek_checkpoint(True)
    write(source, DEEPSEEK, tensors, file_of_expert)
    ep, lora = moe.Group(jax.make_mesh((3,), ("ep",)), "ep"), moe.LoRA(2, alpha=3)
    layer, params, state = load(source, ep, lora=lora)
    assert state["up"].shape == (6, HIDDEN, INNER)
    params = {name: draw(rng, array.shape) for name, array in params.items()}
    own = {name: a if name.startswith("shared") else a[:EXPERTS] for name, a in params.items()}
    planned = layer.with_plan(params, state, np.array([3, -1, 1, 0, 3, 2]))
    for name, block in {"plain": (layer, params, state), "planned": planned}.items():
        moe.save_pretrained(saved / name, {1: block}, source=source)
        loaded = jax.device_get(load(saved / name)[1:])
        jax.tree.map(assert_close, loaded[0] | loaded[1], layer_oracle.merged(weights | own, lora))


@pytest.mark.parametrize("scales_dtype", [np.float32, BF16, ml_dtypes.float8_e8m0fnu])
def test_block_fp8_keeps_the_bits_of_unchanged_blocks(tmp_path, saved, scales_dtype):
    """Gate and up share a tensor, and its second row of blocks. Loading rounds to bfloat16."""
    rng, (_, tensors) = np.random.default_rng(141), qwen_checkpoint(BF16)
    fused = f"{BLOCK}experts.gate_up_proj"
    tensors = {n: t for n, t in tensors.items() if "experts" not in n or "down" in n}
    tensors[fused] = draw(rng, (EXPERTS, 2 * INNER, HIDDEN), E4M3)
    tensors[f"{fused}_scale_inv"] = rng.uniform(1, 9, (EXPERTS, 3, 4)).astype(scales_dtype)
    config = QWEN | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 20]}}
    (source := tmp_path / "source").mkdir()
    layer, params, state = load(write(source, config, tensors), param_dtype=BF16)
    moe.save_pretrained(saved / "same", {1: (layer, params, state)}, source=source)
    assert contents(saved / "same") == contents(source)

    params = {name: np.array(array) for name, array in params.items()}
    params["up"][2, 61, 3], params["gate"][1, :20, :24] = 12345, 0
    moe.save_pretrained(saved / "new", {1: (layer, params, state)}, source=source)
    old, new = (Checkpoint(f, 1).tensor(fused).read(...) for f in (source, saved / "new"))
    changed = {(e, row // 24, column // 20) for e, row, column in np.argwhere(old != new)}
    assert changed == {(2, 1, 3), (1, 0, 0)}
    old[2, INNER + 3, 61], old[1, :24, :20] = 12345, 0
    np.testing.assert_allclose(new, old, rtol=2**-4, atol=12345 / 448 * 2**-9)


def test_a_repository_is_downloaded_and_progress_shows(source, saved, monkeypatch, capsys):
    def download(repository, name):
        if not (source / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(source / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(source))
    monkeypatch.setattr(files, "_SECONDS_BEFORE_PROGRESS_SHOWS", 0)
    moe.save_pretrained(saved, {1: load(source)}, source="some/model")
    assert contents(saved) == contents(source)
    shown = capsys.readouterr().err
    assert "Copying: 100%" in shown and "Saving: 100%" in shown


@pytest.mark.rigs("hosts")
def test_two_processes_save_together_and_fail_together(rig, source, saved):
    weights, tensors = qwen_checkpoint()

    def job(world):
        mesh = world.mesh((2, 2), ("ep", "data"))
        layer, params, state = load(source, world.group(mesh), fsdp_axes="data")
        doubled = jax.jit(lambda params: jax.tree.map(lambda a: 2 * a, params))(params)
        options = {"source": source if world.process == 0 else "/absent"}
        options["tensors"] = {DENSE: world.put(mesh, -tensors[DENSE])}
        moe.save_pretrained(saved, {1: (layer, doubled, state)}, **options)
        with pytest.raises(
            (FileExistsError, RuntimeError), match="must be a new or an empty folder"
        ):
            moe.save_pretrained(saved, {1: (layer, params, state)}, **options)
        return (saved / "config.json").exists()

    assert rig.run_each(job, 4) == [True, True]
    assert_loads(saved, {name: 2 * weight for name, weight in weights.items()})
    assert_same(Checkpoint(saved, 0).tensor(DENSE).read(...), -tensors[DENSE])


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(shutil, "copyfile", 3), (writer.Writer, "_write", 5), (pathlib.Path, "rename", 6)],
)
def test_no_folder_looks_complete_before_it_is(source, saved, monkeypatch, owner, name, calls):
    """What a kill would leave is what the failing call sees. The last rename is the seventh."""
    block, original, seen = load(source), getattr(owner, name), []

    def fail_later(*arguments):
        seen.append((saved / "config.json").exists())
        if len(seen) > calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(owner, name, fail_later)
        moe.save_pretrained(saved, {1: block}, source=source)
    assert not any(seen) and not any(saved.iterdir())
    moe.save_pretrained(saved, {1: block}, source=source)
    assert contents(saved) == contents(source)


def test_a_destination_with_files_is_left_alone(source):
    before = contents(source)
    with pytest.raises(FileExistsError, match=f"{source} must be a new or an empty folder"):
        moe.save_pretrained(source, {1: load(source)}, source=source)
    assert contents(source) == before


def test_an_index_cannot_lead_out_of_the_destination(source, saved):
    index = source / "model.safetensors.index.json"
    shutil.copy(source / "rest", source.parent / "outside")
    index.write_text(json.dumps({"weight_map": {DENSE: "../outside"}}))
    with pytest.raises(FileNotFoundError, match=r"has no file \.\./outside to copy"):
        moe.save_pretrained(saved, {}, source=source)


def test_mxfp4_is_refused(tmp_path, saved):
    mxfp4_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="is quantised as MXFP4, but only block-fp8 is written"):
        moe.save_pretrained(saved, {1: load(tmp_path)}, source=tmp_path)
    assert not saved.exists()


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.float16, 7e4), (BF16, 1e300), (np.float32, -1e39)]
)
def test_a_value_that_the_stored_dtype_cannot_hold_is_refused(source, saved, dtype, value):
    write(source, QWEN, qwen_checkpoint(dtype)[1], file_of_expert)
    tensors = {DENSE: np.full((HIDDEN, INNER), value)}
    with pytest.raises(ValueError, match=f"is stored as {np.dtype(dtype)}, which cannot hold"):
        moe.save_pretrained(saved, {}, source=source, tensors=tensors)


def test_an_argument_that_the_config_does_not_show_warns(source, saved):
    with pytest.warns(UserWarning, match="layer 1 has top_k=3, but config.json .* means 2"):
        moe.save_pretrained(saved, {1: load(source, top_k=3)}, source=source)


@pytest.mark.parametrize(
    ("index", "options", "tensors", "message"),
    [
        (0, {}, {}, "layer 0 of .* is dense"),
        ("1", {}, {}, "a key of blocks must be a Python integer"),
        (1, {"intermediate_size": 8}, {}, r"gate_proj.weight must have shape \(8, 64\)"),
        (1, {"num_experts": 2}, {}, "has tensors that the layer would not use"),
        (1, {"shared_experts": moe.SharedExperts(8)}, {}, "for the weight 'shared_gate'"),
        (1, {"router": print}, {}, "has a router or experts of your own"),
        (1, {}, {UP: np.ones((INNER, HIDDEN))}, "since blocks replaces that too"),
        (1, {}, {"absent": np.ones(1)}, "has no tensor absent"),
        (1, {}, {DENSE: np.ones(1)}, r"must have shape \(64, 32\) to fit the source"),
        (1, {}, {DENSE: np.ones((HIDDEN, INNER), int)}, "must have a float dtype"),
        (1, {}, {DENSE: [1.0]}, "must be a JAX or NumPy array"),
    ],
)
@pytest.mark.filterwarnings("ignore:layer 1 has")
def test_what_is_wrong_is_named_before_anything_is_written(
    source, saved, index, options, tensors, message
):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_experts": EXPERTS, "top_k": 2}
    layer = moe.Layer(cpu_group(), **sizes | options)
    shapes = jax.eval_shape(layer.init, jax.random.key(0))
    block = layer, *jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    with pytest.raises((ValueError, TypeError), match=message):
        moe.save_pretrained(saved, {index: block}, source=source, tensors=tensors)
    assert not saved.exists()
