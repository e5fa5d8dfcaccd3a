"""The keys of config.json, each checked when it is read."""

import pathlib
from collections.abc import Sequence
from typing import Any

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints import files


class Config:
    """What holds for one decoder layer. A multimodal model nests that in `text_config`."""

    def __init__(self, file: pathlib.Path, layer: int) -> None:
        self.file, outer = file, files.read_json_object(file)
        self._values = self._object(outer, "text_config") or outer
        self.weights_file = outer.get("transformers_weights")
        self.quantization = self._object(outer, "quantization_config") or self._object(
            self._values, "quantization_config"
        )
        by_layer = self._object(self._values, "per_layer_config")
        own = [number for number in by_layer if number.lstrip("0") == str(layer).lstrip("0")]
        self._keys_set_for_layer = {key for number in own for key in self._object(by_layer, number)}

    def get(self, key: str, default: Any = None) -> Any:
        if key in self._keys_set_for_layer:
            raise ValueError(f"{self.file} sets {key} in per_layer_config, which is not supported")
        return self._values.get(key, default)

    def is_null(self, key: str) -> bool:
        """A null turns a part off, whereas transformers has a default for an absent key."""
        return self.get(key, default=0) is None

    def integer(self, *synonyms: str, low: int = 1) -> int:
        key = self._first_present(synonyms)
        return checks.integer(f"{key} in {self.file}", self.get(key), low)

    def count(self, key: str) -> int:
        return 0 if self.is_null(key) else self.integer(key, low=0)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(self._first_present([key]) if default is None else key, default)
        return checks.positive_number(f"{key} in {self.file}", value)

    def flag(self, key: str, default: bool) -> bool:
        """transformers takes a null for False, and an absent key for the model's default."""
        if (value := self.get(key, default)) not in (True, False, None):
            raise TypeError(f"{key} in {self.file} must be true or false, but got {value!r}")
        return bool(value)

    def model_type(self, known: Sequence[str]) -> str:
        if (value := self.get(self._first_present(["model_type"]))) not in known:
            raise ValueError(
                f"{self.file} has the model type {value!r}, but the known ones are "
                f"{', '.join(known)}"
            )
        return value

    def refuse_other_than(self, key: str, *built: Any) -> None:
        """An absent key, or a null, asks for nothing else."""
        if (value := self.get(key)) not in (None, *built):
            supported = f"only {built[0]!r} is built" if built else "that is not built"
            raise ValueError(f"{self.file} has {key}={value!r}, but {supported}")

    def _first_present(self, synonyms: Sequence[str]) -> str:
        for key in synonyms:
            if self.get(key) is not None:
                return key
        raise ValueError(f"{self.file} has no {' or '.join(synonyms)}")

    def _object(self, parent: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(value := parent.get(key) or {}, dict):
            raise TypeError(f"{key} in {self.file} must be an object, but got {value!r}")
        return value
