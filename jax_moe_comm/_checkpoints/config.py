"""The keys of config.json that hold for one decoder layer."""

import pathlib
from typing import Any

from jax_moe_comm._checkpoints import files


class Config:
    """A multimodal model nests them in `text_config`, and that perhaps in `thinker_config`."""

    def __init__(self, file: pathlib.Path, layer: int) -> None:
        self.file, self.layer, outer = file, layer, files.read_json_object(file)
        wrapper = self._object(outer, "thinker_config") or outer
        self._values = self._object(wrapper, "text_config") or wrapper
        if self._values is not outer and "model_type" in outer:
            self._values.setdefault("model_type", f"{outer['model_type']}_text")
        self.weights_file = outer.get("transformers_weights")
        self.quantization = self._object(outer, "quantization_config") or self._object(
            self._values, "quantization_config"
        )
        by_layer = self._object(self._values, "per_layer_config")
        own = [number for number in by_layer if number.lstrip("0") == str(layer).lstrip("0")]
        self._keys_set_for_layer = {key for number in own for key in self._object(by_layer, number)}

    def get(self, key: str, default: Any = None) -> Any:
        """Dots in the key lead into nested objects. A list has a value for each layer."""
        if key in self._keys_set_for_layer:
            raise ValueError(f"{self.file} sets {key} in per_layer_config, which is not supported")
        values, (*parents, last) = self._values, key.split(".")
        for parent in parents:
            values = self._object(values, parent)
        if not isinstance(value := values.get(last, default), list):
            return value
        if self.layer >= len(value):
            raise ValueError(f"{key} in {self.file} has no entry for layer {self.layer}")
        return value[self.layer]

    def _object(self, parent: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(value := parent.get(key) or {}, dict):
            raise TypeError(f"{key} in {self.file} must be an object, but got {value!r}")
        return value
