"""A checkpoint's MoE block, as the arguments of a layer and as its arrays."""

from collections.abc import Mapping
from typing import Any

import jax
from huggingface_hub.utils.tqdm import tqdm

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints.block import Block
from jax_moe_comm._checkpoints.checkpoint import Checkpoint
from jax_moe_comm._checkpoints.models import MODELS
from jax_moe_comm._checkpoints.reader import Reader
from jax_moe_comm._parts.routers import ROUTING_WEIGHTS
from jax_moe_comm._parts.weights import Table

_SECONDS_BEFORE_PROGRESS_SHOWS = 2


class PretrainedBlock:
    """`arguments` are those of the layer: the caller's `options`, and the rest from the config."""

    def __init__(self, path: Any, layer: Any, options: Mapping[str, Any]) -> None:
        self._layer, self._options = checks.integer("layer", layer, 0), options
        if isinstance(jax.device_put(0), jax.core.Tracer):
            raise ValueError("from_pretrained reads files to devices, so call it outside jit")
        if callable(options.get("experts")):
            raise ValueError("from_pretrained cannot fill experts of your own: leave `experts` out")
        self._checkpoint = Checkpoint(path, self._layer)
        model = MODELS[self._checkpoint.config.model_type(list(MODELS))]
        self._block = Block(self._checkpoint, model, self._layer)
        self.arguments = model.arguments(self._checkpoint.config, options)

    def read(self, table: Table, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
        """`wanted` has the shape, the dtype and the sharding of each weight of the table."""
        checkpoint, prefix = self._checkpoint, self._block.prefix
        sources = self._block.sources(table, self.arguments["num_experts"], self._options)
        readers = {
            name: Reader(checkpoint, prefix, sources[name], wanted[name].shape, weight.is_by_expert)
            for name, weight in table.items()
        }
        reads = sum(reader.count_reads(wanted[name].sharding) for name, reader in readers.items())
        title, arrays = f"Loading layer {self._layer}", {}
        with tqdm(
            total=reads, desc=title, unit="tensor", delay=_SECONDS_BEFORE_PROGRESS_SHOWS
        ) as bar:
            for name, reader in readers.items():
                dtype = wanted[name].dtype
                if name in ROUTING_WEIGHTS:  # Rounding would send near ties to other experts.
                    dtype = reader.exact_dtype(dtype)
                arrays[name] = reader.to_devices(wanted[name].sharding, dtype, bar.update)
        checkpoint.check_index_is_complete(prefix)
        return arrays
