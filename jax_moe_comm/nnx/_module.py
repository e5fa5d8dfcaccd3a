"""`MoE`: a `Layer` whose arrays are the variables of a Flax module."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jax_moe_comm._group import Group
from jax_moe_comm._layer.layer import Layer, RouterFunction, Sharding, open_pretrained
from jax_moe_comm._layer.local_experts import GroupedMatmul
from jax_moe_comm._layer.statistics import Details, Stats
from jax_moe_comm._parts.experts import KINDS_LISTED, ExpertKind, SharedExperts, SwiGLU
from jax_moe_comm._parts.lora import LoRA
from jax_moe_comm._parts.routers import Router

Array = jax.Array


class MoE(nnx.Module):
    """A `jax_moe_comm.Layer` that holds its arrays. That class describes the other arguments.

    Args:
      rngs: its `params` stream draws the weights.
      router: it may also be a module of your own, which may keep state.
      experts: it may also be a module of your own, all of whose arrays are `[E, ...]`. On each rank
        that is called with the arrays of G slots, as `(rows [M, W], group_sizes [G]) -> [M, W]`.

    Attributes:
      router: `[H, E]`, replicated.
      gate: `[E, W, F]`, sharded by expert like the next two.
      up: `[E, W, F]`.
      down: `[E, F, W]`. Other parts add the weights that docs/models.md lists.
    """

    router: Any
    gate: nnx.Param[Array]
    up: nnx.Param[Array]
    down: nnx.Param[Array]

    def __init__(
        self,
        group: Group,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        rngs: nnx.Rngs,
        data_axes: str | tuple[str, ...] = (),
        fsdp_axes: str | tuple[str, ...] = (),
        tensor_axis: str | None = None,
        capacity_factor: float | None = None,
        normalize_top_k: bool = True,
        router: Router | RouterFunction = Router(),  # noqa: B008
        experts: ExpertKind | nnx.Module = SwiGLU(),  # noqa: B008
        shared_experts: SharedExperts | None = None,
        latent_size: int | None = None,
        grouped_matmul: GroupedMatmul | None = None,
        wire: str | None = None,
        chunks: int = 1,
        lora: LoRA | None = None,
        quantization: str | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        _check_rngs(rngs)
        if not isinstance(experts, ExpertKind | nnx.Module):
            raise TypeError(f"experts must be {KINDS_LISTED} or an nnx.Module, but got {experts!r}")
        layer = Layer(
            group,
            hidden_size,
            intermediate_size,
            num_experts=num_experts,
            top_k=top_k,
            data_axes=data_axes,
            fsdp_axes=fsdp_axes,
            tensor_axis=tensor_axis,
            capacity_factor=capacity_factor,
            normalize_top_k=normalize_top_k,
            router=router,
            experts=experts,
            shared_experts=shared_experts,
            latent_size=latent_size,
            grouped_matmul=grouped_matmul,
            wire=wire,
            chunks=chunks,
            lora=lora,
            quantization=quantization,
            param_dtype=param_dtype,
        )
        # A user's modules are attributes, where Flax finds their state. `_bound` hands them back.
        if not isinstance(router, Router):
            self.router = router
        if isinstance(experts, nnx.Module):
            self.experts = _sharded_by_expert(layer, experts)
            self._expert_ndims = _ndims(self.experts)
            layer = _with_experts(layer, None)
        self._layer = layer = layer._replace(_users_router=None)
        kinds = nnx.Param, nnx.Variable
        for kind, arrays, shardings in zip(
            kinds, layer.init(rngs.params()), layer.shardings, strict=True
        ):
            for name, array in arrays.items():
                setattr(self, name, kind(array, **_sharding_metadata(shardings[name].spec)))

    group = property(lambda self: self._layer.group)
    hidden_size = property(lambda self: self._layer.hidden_size)
    intermediate_size = property(lambda self: self._layer.intermediate_size)
    latent_size = property(lambda self: self._layer.latent_size)
    num_experts = property(lambda self: self._layer.num_experts)
    top_k = property(lambda self: self._layer.top_k)

    @classmethod
    def from_pretrained(
        cls, group: Group, path: str | os.PathLike[str], *, layer: int, **options: Any
    ) -> Self:
        """Loads the MoE block of one decoder layer, as `Layer.from_pretrained` does.

        Only adapters are drawn, from `rngs` if that is among the options.
        """
        rngs = options.pop("rngs", None)
        if rngs is not None and options.get("lora"):
            _check_rngs(rngs)
        block = open_pretrained(path, layer, options)
        module = nnx.eval_shape(lambda: cls(group, rngs=nnx.Rngs(0), **block.arguments))
        if not module._layer._definition.router:
            module.router = options["router"]
        key = rngs.params() if rngs is not None and options.get("lora") else jax.random.key(layer)
        for name, array in module._layer._read(block, key).items():
            getattr(module, name).set_value(array)
        return module

    @overload
    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
    ) -> tuple[Array, Stats]: ...

    @overload
    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
        return_details: Literal[True],
    ) -> tuple[Array, Stats, Details]: ...

    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
        return_details: bool = False,
    ) -> tuple[Any, ...]:
        """Runs each token of `x` through its experts, as `Layer.__call__` does."""
        layer, arrays = self._bound()
        options: Any = {"out_sharding": out_sharding, "return_details": return_details}
        return layer(arrays, {}, x, mask, expert_ids=expert_ids, **options)

    def update_selection_bias(self, expert_load: Array, rate: ArrayLike = 1e-3) -> None:
        """Does what `Layer.update_selection_bias` does, in place."""
        bias: Any = getattr(self, "selection_bias", None)
        state = {} if bias is None else {"selection_bias": bias[...]}
        bias[...] = self._layer.update_selection_bias(state, expert_load, rate)["selection_bias"]

    def with_plan(self, slot_experts: ArrayLike) -> Self:
        """Returns a module for serving, as `Layer.with_plan` does. For a stack, use `nnx.vmap`."""
        layer, arrays = self._bound()
        layer, arrays, state = layer.with_plan(arrays, {}, slot_experts)
        planned: Any = nnx.clone(self)
        if "experts" in arrays:
            planned.experts = nnx.merge(nnx.graphdef(self.experts), arrays.pop("experts"))
            layer = _with_experts(layer, None)
        planned.slot_experts = nnx.Variable((arrays | state).pop("slot_experts"))
        nnx.update(planned, arrays)
        planned._layer = layer._replace(_users_router=None)
        return planned

    def _bound(self) -> tuple[Layer, dict[str, Any]]:
        """The layer with the user's modules as they are now, and all of its arrays."""
        layer, definition = self._layer, self._layer._definition
        arrays: dict[str, Any] = {name: getattr(self, name)[...] for name in definition.table}
        if not definition.router:
            layer = layer._replace(_users_router=self.router)
        if not definition.kind:
            if _ndims(self.experts) != self._expert_ndims:
                raise ValueError(
                    "the arrays of experts have gained or lost dimensions. Layers that are stacked "
                    "must be taken apart by scan or vmap"
                )
            graph, arrays["experts"] = nnx.split(self.experts)
            layer = _with_experts(layer, _ModuleAsFunction(graph))
        return layer, arrays


@dataclasses.dataclass(frozen=True)
class _ModuleAsFunction:
    """Unlike a closure it equals the last call's, so that nothing is compiled again."""

    graph: Any = dataclasses.field(hash=False)  # A module may have attributes such as lists.

    def __call__(self, params: Mapping[str, Any], rows: Array, group_sizes: Array) -> Array:
        return nnx.merge(self.graph, params["experts"])(rows, group_sizes)


def _check_rngs(rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, but got {type(rngs).__name__}")


def _with_experts(layer: Layer, experts: Any) -> Layer:
    return layer._replace(_definition=dataclasses.replace(layer._definition, experts=experts))


def _ndims(module: nnx.Module) -> frozenset[tuple[Any, int]]:
    return frozenset((path, len(leaf.shape)) for path, leaf in nnx.to_flat_state(nnx.state(module)))


def _sharding_metadata(spec: P) -> dict[str, Any]:
    """Tells Flax how a variable is sharded, so that checkpoints and optimizers can follow.

    Flax is not to shard it: that would need a mesh context, also for each copy that an optimizer
    makes. The mesh is left out, since with it the layer's state could not be pickled.
    """
    return {"out_sharding": tuple(spec), "eager_sharding": False} if any(spec) else {}


def _sharded_by_expert(layer: Layer, module: nnx.Module) -> nnx.Module:
    """A copy of a user's experts. Variables that say how they are sharded are left as they are."""
    (graph, state), axes = nnx.split(nnx.clone(module)), layer._definition.axes
    layer._definition.check_users_experts(state, are_blocks=False)

    def shard(path: Any, leaf: Any) -> Any:
        spec = axes.users_spec(leaf.shape)
        if not isinstance(leaf, nnx.Variable):
            return axes.place(leaf, spec)
        if leaf.has_metadata("out_sharding"):
            return leaf
        metadata = leaf.get_metadata() | _sharding_metadata(spec)
        return type(leaf).from_metadata(axes.place(leaf.get_value(), spec), metadata)

    return nnx.merge(graph, nnx.map_state(shard, state))
