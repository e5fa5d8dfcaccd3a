"""A checkpoint's MoE block, as the arguments of a layer and as its arrays."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints.block import Block
from jax_moe_comm._checkpoints.checkpoint import Checkpoint
from jax_moe_comm._checkpoints.files import progress_bar
from jax_moe_comm._checkpoints.reader import Reader
from jax_moe_comm._parts.quantization import SCALES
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
        """`wanted` has the shape, dtype and sharding of the table's weights, and of any scales."""
        weights = self._block.weights(table, sizes, self._options)
        readers = {name: Reader(weight) for name, weight in weights.items()}
        reads = sum(reader.count_reads(wanted[name]) for name, reader in readers.items())
        arrays: dict[str, jax.Array] = {}
        with progress_bar(f"Loading layer {self._layer}", reads, "tensor") as bar:
            for name, reader in readers.items():
                likes = {each: wanted[each] for each in (name, name + SCALES) if each in wanted}
                if name in ROUTING_WEIGHTS:  # Rounding would send near ties to other experts.
                    likes[name] = likes[name].update(dtype=reader.exact_dtype(likes[name].dtype))
                arrays |= zip(
                    likes, reader.to_devices(list(likes.values()), bar.update), strict=True
                )
        self._block.check_index_is_complete()
        return arrays
