"""Building a layer from a checkpoint's config, and filling it with the checkpoint's tensors."""

from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub.utils.tqdm import tqdm
from jax.sharding import Mesh, NamedSharding

from jax_moe_comm import Group, _checks
from jax_moe_comm.nnx._pretrained.block import ROUTING_WEIGHTS, Block
from jax_moe_comm.nnx._pretrained.checkpoint import Checkpoint
from jax_moe_comm.nnx._pretrained.models import MODELS
from jax_moe_comm.nnx._pretrained.reader import Reader
from jax_moe_comm.nnx._weights import EXPERTS

if TYPE_CHECKING:
    from jax_moe_comm.nnx._layer import MoE

Layer = TypeVar("Layer", bound="MoE")

_SECONDS_BEFORE_PROGRESS_SHOWS = 2


def load(cls: type[Layer], group: Group, path: Any, index: Any, options: dict[str, Any]) -> Layer:
    index = _checks.integer("layer", index, 0)
    if isinstance(jax.device_put(0), jax.core.Tracer):
        raise ValueError("from_pretrained reads files to devices, so call it outside jit")
    if isinstance(options.get("experts"), nnx.Module):
        raise ValueError("from_pretrained cannot fill a module of your own, but experts is one")
    param_dtype = jnp.dtype(options.get("param_dtype", jnp.float32))
    if jnp.issubdtype(param_dtype, jnp.floating) and param_dtype.itemsize < 2:
        raise TypeError(
            f"param_dtype must have at least 16 bits, since weights are stored without scales, but "
            f"got {param_dtype}"
        )
    checkpoint = Checkpoint(path, index)
    model = MODELS[checkpoint.config.model_type(list(MODELS))]
    block, arguments = Block(checkpoint, model, index), model.arguments(checkpoint.config, options)
    arguments.pop("rngs", None)  # Nothing is drawn.
    layer = nnx.eval_shape(lambda: cls(group, rngs=nnx.Rngs(0), **arguments))
    if not layer._definition.router:
        layer.router = options["router"]
    if not isinstance(group.mesh, Mesh):
        raise ValueError("from_pretrained needs devices, but the group's mesh is abstract")

    axes, table = layer._definition.axes, layer._definition.table
    sources = block.sources(table, arguments["num_experts"], options)
    title = f"Loading layer {index}"
    with tqdm(total=0, desc=title, unit="tensor", delay=_SECONDS_BEFORE_PROGRESS_SHOWS) as progress:
        jobs = []
        for name, weight in table.items():
            variable, is_by_expert = getattr(layer, name), EXPERTS in weight.roles
            sharding = NamedSharding(group.mesh, weight.spec(axes))
            reader = Reader(checkpoint, block.prefix, sources[name], variable.shape, is_by_expert)
            # Rounding these would send tokens with near ties to other experts.
            dtype = (
                reader.exact_dtype(variable.dtype) if name in ROUTING_WEIGHTS else variable.dtype
            )
            progress.total += reader.count_reads(sharding)
            jobs.append((variable, reader, sharding, dtype))
        for variable, reader, sharding, dtype in jobs:
            variable.set_value(reader.to_devices(sharding, dtype, progress.update))
    checkpoint.check_index_is_complete(block.prefix)
    return layer
