"""The files of a checkpoint, in a folder or in a repository."""

import json
import os
import pathlib
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError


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


def read_json_object(file: pathlib.Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is no valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object, but holds {value!r:.60}")
    return value
