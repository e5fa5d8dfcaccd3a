"""The files of a checkpoint, in a folder or in a repository."""

import fnmatch
import json
import os
import pathlib
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

_SECONDS_BEFORE_PROGRESS_SHOWS = 2
# Hidden files, and copies of the weights in other formats, which would not have the new values.
_NOT_COPIED = [
    *(".*", "*/.*", "*pytorch_model*", "*consolidated*", "original/*", "metal/*", "onnx/*"),
    *("*.pt", "*.pth", "*.h5", "*.msgpack", "*.ot", "*.onnx", "*.gguf"),
]


def fetch(path: str, name: str) -> pathlib.Path:
    """Links are not followed, since a snapshot's lead to blobs whose names tell a user nothing."""
    if os.path.isdir(path):
        if not (file := pathlib.Path(path, name)).is_file():
            raise FileNotFoundError(f"{path} has no file {name}")
        return file
    try:
        return pathlib.Path(huggingface_hub.hf_hub_download(path, name))
    except HFValidationError as error:
        raise FileNotFoundError(f"{path} is no folder and no repository name") from error
    except LocalEntryNotFoundError as error:  # Without a network. It is a FileNotFoundError.
        error.add_note(f"{path} is no folder, so it was taken for a repository")
        raise
    except EntryNotFoundError as error:
        raise FileNotFoundError(f"{path} has no file {name}") from error


def fetch_if_present(path: str, name: str) -> pathlib.Path | None:
    try:
        return fetch(path, name)
    except FileNotFoundError:
        return None


def worth_copying(path: str) -> dict[str, pathlib.Path]:
    """A checkpoint's files, by their names within it. Those of a repository are downloaded."""
    if not os.path.isdir(path):
        path = huggingface_hub.snapshot_download(path, ignore_patterns=_NOT_COPIED)

    def model_type(folder: pathlib.Path) -> Any:
        config = folder / "config.json"
        return read_json_object(config).get("model_type") if config.is_file() else None

    found, own_type = {}, model_type(pathlib.Path(path))
    for parent, folders, names in os.walk(path, followlinks=True):
        # A folder with a model of the same type is another checkpoint, such as an earlier step's.
        folders[:] = [
            name
            for name in folders
            if not own_type or model_type(pathlib.Path(parent, name)) != own_type
        ]
        for file in (pathlib.Path(parent, name) for name in names):
            name = file.relative_to(path).as_posix()
            if not any(fnmatch.fnmatch(name, pattern) for pattern in _NOT_COPIED):
                found[name] = file
    return dict(sorted(found.items()))


def progress_bar(title: str, total: int, unit: str, is_shown: bool = True) -> Any:
    options = {"unit_scale": unit == "B", "delay": _SECONDS_BEFORE_PROGRESS_SHOWS}
    return tqdm(total=total, desc=title, unit=unit, disable=not is_shown, **options)


def read_json_object(file: pathlib.Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is no valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object, but holds {value!r:.60}")
    return value
