"""A checkpoint's MoE block, as the arguments of a layer and as its arrays."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints.block import Block
from jax_moe_comm._checkpoints.checkpoint import Checkpoint
from jax_moe_comm._checkpoints.files import progress_bar
from jax_moe_comm._checkpoints.reader import Reader
from jax_moe_comm._parts.routers import ROUTING_WEIGHTS
from jax_moe_comm._parts.weights import Table


class PretrainedBlock:
    """`arguments` are those of the layer: the caller's `options`, and the rest from the config."""

    def __init__(self, path: Any, layer: Any, options: Mapping[str, Any]) -> None:
        self._layer, self._options = checks.integer("layer", layer, 0), options
        if isinstance(jax.device_put(0), jax.core.Tracer):
            raise ValueError("from_pretrained reads files to devices, so call it outside jit")
        if callable(options.get("experts")):
            raise ValueError("from_pretrained cannot fill experts of your own: leave `experts` out")
        checkpoint = Checkpoint(path, self._layer)
        self._block = Block(checkpoint)
        self.arguments = self._block.model.arguments(checkpoint.config, options)

    def read(
        self, table: Table, sizes: Mapping[str, int], wanted: Mapping[str, Any]
    ) -> dict[str, jax.Array]:
        """`wanted` has the shape, the dtype and the sharding of each weight of the table."""
        weights, arrays = self._block.weights(table, sizes, self._options), {}
        readers = {name: Reader(weight, wanted[name].shape) for name, weight in weights.items()}
        reads = sum(reader.count_reads(wanted[name].sharding) for name, reader in readers.items())
        with progress_bar(f"Loading layer {self._layer}", reads, "tensor") as bar:
            for name, reader in readers.items():
                dtype = wanted[name].dtype
                if name in ROUTING_WEIGHTS:  # Rounding would send near ties to other experts.
                    dtype = reader.exact_dtype(dtype)
                arrays[name] = reader.to_devices(wanted[name].sharding, dtype, bar.update)
        self._block.check_index_is_complete()
        return arrays
