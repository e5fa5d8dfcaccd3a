"""`save_pretrained`: from layers on the devices of all processes to the first one's disk."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_moe_comm._base import checks
from jax_moe_comm._layer.definition import Definition
from jax_moe_comm._layer.layer import Layer
from jax_moe_comm._parts import lora
from jax_moe_comm._parts.quantization import SCALES

_MESSAGE_BYTES = 1024


def save_pretrained(
    destination: str | os.PathLike[str],
    blocks: Mapping[int, Any],
    *,
    source: str | os.PathLike[str],
    tensors: Mapping[str, Any] | None = None,
) -> None:
    """Writes the Hugging Face checkpoint at `source` again, with some MoE blocks replaced.

    Names, layouts, dtypes and block-fp8 are the source's, and adapters are merged. Call it in every
    process, outside `jit`. The first process alone reads and writes files. config.json comes last,
    so a folder that has it is complete.

    Args:
      destination: a folder that is new or empty.
      blocks: for a decoder layer's index, an `nnx.MoE` or `(layer, params, state)`.
      source: a folder or the name of a repository, as for `Layer.from_pretrained`.
      tensors: new values for other tensors, by their names and in their shapes in the source.
    """
    # The packages that read checkpoints are optional.
    from jax_moe_comm._checkpoints import Writer, progress_bar

    if isinstance(jax.device_put(0), jax.core.Tracer):
        raise ValueError("save_pretrained writes files, so call it outside jit")
    layers = {
        checks.integer("a key of blocks", index, 0): _Block.checked(f"blocks[{index}]", block)
        for index, block in _checked_mapping("blocks", blocks).items()
    }
    others = _checked_mapping("tensors", {} if tensors is None else tensors)
    for name, values in others.items():
        if not isinstance(values, jax.Array | np.ndarray):
            raise TypeError(
                f"tensors[{name!r}] must be a JAX or NumPy array, but got {type(values).__name__}"
            )
    writer: Any = None

    def copy_files() -> Iterator[bool]:
        nonlocal writer
        writer = Writer(destination, source)
        for index, block in layers.items():
            writer.expect_block(
                index, block.layer.model_weights, block.layer.sizes, block.arguments
            )
        for name, values in others.items():
            writer.expect_tensor(name, values)
        files = writer.files_to_copy()
        sizes = {name: file.stat().st_size for name, file in files.items()}
        with progress_bar("Copying", sum(sizes.values()), "B") as bar:
            for name, file in files.items():
                yield True  # No process is to wait in one collective for the whole copy.
                writer.draft.copy(file, name)
                bar.update(sizes[name])

    steps = sum(1 + block.layer.sizes["E"] for block in layers.values()) + len(others)
    try:
        with jax.set_mesh(None):  # Under a mesh, one device's shard could not be sliced.
            copying = copy_files()
            while _in_first_process(next, copying, False):
                pass
            with progress_bar("Saving", steps, "part", is_shown=writer is not None) as bar:
                # All processes must gather in the same order.
                for index in sorted(layers):
                    for expert, arrays in layers[index].parts():
                        _in_first_process(Writer.write_weights, writer, index, expert, arrays)
                        bar.update()
                for name in sorted(others):
                    _in_first_process(Writer.write_tensor, writer, name, _to_host(others[name]))
                    bar.update()
            _in_first_process(lambda: writer.draft.finish())
    except BaseException:
        if writer is not None:
            writer.draft.discard()
        raise


@dataclasses.dataclass(frozen=True)
class _Block:
    layer: Definition
    arrays: Mapping[str, jax.Array]

    @classmethod
    def checked(cls, name: str, block: Any) -> "_Block":
        if hasattr(block, "_bound"):  # An nnx.MoE, whose class would need Flax.
            block = *block._bound(), {}
        if not (
            isinstance(block, tuple | list) and len(block) == 3 and isinstance(block[0], Layer)
        ):
            raise TypeError(
                f"{name} must be an nnx.MoE or (layer, params, state), but got {block!r:.80}"
            )
        layer = block[0]._definition
        if not (layer.router and layer.kind):
            raise ValueError(f"{name} has a router or experts of your own, which no checkpoint has")
        return cls(layer, layer.checked_arrays(block[1], block[2], are_blocks=False))

    @property
    def arguments(self) -> dict[str, Any]:
        names = "top_k", "normalize_top_k", "router", "experts", "shared_experts"
        return {name: getattr(self.layer, name) for name in names}

    def parts(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """On the host: the weights of no single expert, and then each expert's."""
        table = self.layer.model_weights
        yield 0, {name: self._merged(name) for name in table if not table[name].is_by_expert}
        experts = range(self.layer.sizes["E"])
        plan = _to_host(self.arrays["slot_experts"]) if "S" in self.layer.sizes else experts
        for expert in experts:
            row = list(plan).index(expert)
            yield expert, {n: self._merged(n, row) for n in table if table[n].is_by_expert}

    def _merged(self, name: str, row: int | None = None) -> np.ndarray:
        from jax_moe_comm._checkpoints import block_fp8

        matrix = _to_host(self.arrays[name], row)
        if name + SCALES in self.arrays:
            matrix = block_fp8.dequantize(matrix, _to_host(self.arrays[name + SCALES], row)).T
        if not self.layer.lora or name + lora.A not in self.arrays:
            return matrix
        wide = np.promote_types(matrix.dtype, np.float32)
        a, b = (_to_host(self.arrays[name + each], row).astype(wide) for each in (lora.A, lora.B))
        # An untrained adapter is to change no bit, not even a zero's sign.
        return matrix.astype(wide) + self.layer.lora.scale * a @ b if b.any() else matrix


def _checked_mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, but got {type(value).__name__}")
    return value


def _to_host(array: jax.Array | np.ndarray, row: int | None = None) -> np.ndarray:
    """The array, or one row of it, in every process."""
    if isinstance(array, np.ndarray):
        return array
    is_here = array.is_fully_addressable or array.is_fully_replicated
    shards = array.addressable_shards
    values = np.zeros(array.shape[row is not None :], array.dtype)
    for shard in shards[:1] if array.is_fully_replicated else shards:
        if shard.replica_id and not array.is_fully_replicated:
            continue
        if row is None:
            # JAX would keep the host's copy of the shard itself for as long as the array lives.
            values[shard.index] = shard.data.copy()
        elif row in (rows := range(len(array))[shard.index[0]]):
            values[shard.index[1:]] = shard.data[rows.index(row)]
    if is_here:
        return values
    # Each byte is zero in all processes but one.
    parts = multihost_utils.process_allgather(values.reshape(-1).view(np.uint8))
    return np.bitwise_or.reduce(parts).view(values.dtype).reshape(values.shape)


def _in_first_process(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the result is true. If the call fails, all processes raise, so that none waits."""
    if jax.process_count() == 1:
        return bool(function(*arguments))
    result, message, failure = False, b"", None
    if jax.process_index() == 0:
        try:
            result = bool(function(*arguments))
        except Exception as error:
            failure, message = error, f"{type(error).__name__}: {error}".encode()
    packet = (bytes([result]) + message).ljust(_MESSAGE_BYTES, b"\0")[:_MESSAGE_BYTES]
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(packet, np.uint8)).astype(np.uint8)
    if message := shared[1:].tobytes().rstrip(b"\0"):
        raise failure or RuntimeError(
            f"process 0 could not save: {message.decode(errors='replace')}"
        )
    return bool(shared[0])
