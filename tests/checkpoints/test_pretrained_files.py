"""A checkpoint's files are found, and one that is missing, broken or ambiguous is named."""

import re

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from test_pretrained import QWEN, assert_loads, file_of_expert, load, qwen_checkpoint, write

INDEX = "model.safetensors.index.json"


@pytest.fixture(params=["folder", "repository"])
def path(request, tmp_path, monkeypatch):
    """Leads to the files in `tmp_path`."""

    def download(repository, name):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path if request.param == "folder" else "some/model"


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    weights, tensors = qwen_checkpoint()
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert_loads(f"~/{write(tmp_path, QWEN, tensors).name}", weights)


def test_a_single_file_beside_shards_is_ambiguous(tmp_path, path):
    write(tmp_path, QWEN, qwen_checkpoint()[1])
    write(tmp_path, QWEN, qwen_checkpoint()[1], file_of_expert)
    with pytest.raises(ValueError, match=f"has both model.safetensors and {INDEX}"):
        load(path)


@pytest.mark.parametrize("experts_file", ["model.safetensors", "experts.safetensors"])
def test_an_index_may_list_the_single_file(tmp_path, path, experts_file):
    weights, tensors = qwen_checkpoint()
    write(
        tmp_path, QWEN, tensors, lambda n: experts_file if "experts" in n else "model.safetensors"
    )
    assert_loads(path, weights)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"weight_map": {"mod',
        b"{}",
        b"[]",
        b"null",
        b'{"\xe9": 1}',
        b'{"weight_map": {"a": 1}}',
    ],
)
def test_broken_json_is_named(tmp_path, path, name, content):
    file = write(tmp_path, QWEN, qwen_checkpoint()[1], file_of_expert) / name
    file.write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(str(file))):
        load(path)


def test_a_broken_shard_of_a_snapshot_is_not_named_by_its_blob(tmp_path, path):
    shard = write(tmp_path, QWEN, qwen_checkpoint()[1], file_of_expert) / "expert2"
    blob = shard.rename(tmp_path / "0123abcd")
    blob.write_bytes(blob.read_bytes()[:-1])
    shard.symlink_to(blob)
    with pytest.raises(ValueError, match="expert2 is no valid safetensors file"):
        load(path)
    blob.unlink()
    with pytest.raises(FileNotFoundError, match="has no file expert2"):
        load(path)


def test_a_shard_that_lacks_its_tensor_is_named(tmp_path):
    write(tmp_path, QWEN, qwen_checkpoint()[1], file_of_expert)
    (tmp_path / "expert2").write_bytes((tmp_path / "expert1").read_bytes())
    with pytest.raises(ValueError, match=r"experts\.2\.gate_proj\.weight in expert2"):
        load(tmp_path)


def test_missing_and_broken_files_are_named(tmp_path):
    file = write(tmp_path, QWEN, qwen_checkpoint()[1]) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is no valid safetensors file"):
        load(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors are read"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is no folder"):
        load(tmp_path / "absent")
