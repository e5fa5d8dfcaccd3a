"""`Layer`: a whole MoE layer, as functions of dicts of arrays."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jax_moe_comm._base import checks
from jax_moe_comm._base.errors import warn_caller
from jax_moe_comm._group import Group
from jax_moe_comm._layer import initial, serving
from jax_moe_comm._layer.definition import Definition
from jax_moe_comm._layer.forward import Given, forward
from jax_moe_comm._layer.local_experts import ExpertFunction, GroupedMatmul
from jax_moe_comm._layer.statistics import Details, Stats
from jax_moe_comm._layer.tokens import TokenSplit, checked_expert_ids, checked_tokens
from jax_moe_comm._parts import routers
from jax_moe_comm._parts.experts import ExpertKind, SharedExperts, SwiGLU
from jax_moe_comm._parts.lora import LoRA, is_adapter
from jax_moe_comm._parts.routers import Router

Array = jax.Array
Arrays = Mapping[str, Any]
Sharding = P | NamedSharding | None
RouterFunction = Callable[[Array], tuple[Array, Array, Array]]


@jax.tree_util.register_static
class Layer:
    """A router, and experts that are sharded over a group. By default: top-k softmax and SwiGLU.

    It is hashable and holds no arrays. Those are in two flat dicts: `params`, which an optimizer
    may change, and `state`, which it must not. docs/models.md has their names. The router computes
    in float32, and the experts in the dtype of the input.

    Call it on whole arrays, also inside a `shard_map` over axes that are not the layer's own.
    Inside one over all of its axes, it takes and returns each device's blocks.

    Args:
      group: the ranks that share the experts.
      hidden_size: H, the width of a token.
      intermediate_size: F, the width inside each expert.
      num_experts: E. If the R ranks do not divide it, the experts' arrays have `R * ceil(E / R)`
        rows, of which those after the first E are unused.
      top_k: how many experts each token chooses.
      data_axes: further mesh axes that the batch is sharded over. Experts are replicated over them.
      fsdp_axes: further mesh axes that the experts' weights are stored over, and gathered from for
        each call. The batch is sharded over them too.
      tensor_axis: a mesh axis that splits the experts' inner width, and so their work.
      capacity_factor: None drops nothing: large batches are balanced over the ranks, and small
        ones get room for the worst routing. A number is the room for each expert's rows as a
        multiple of an even share, or for each rank's with your own `grouped_matmul` or experts.
      normalize_top_k: whether a `Router` scales a token's weights to add up to 1.
      router: a `Router`, or your own function. That takes `x` as the layer got it, and returns
        `(expert_ids [..., k], weights [..., k], probabilities [..., E])`.
      experts: `SwiGLU()`, `GeGLU()`, `ClampedSwiGLU()`, `SquaredReLU()`, or your own function, as
        for `routed_experts`. It gets all entries of `params` and `state` that are not the layer's
        own. Add those yourself, as arrays `[E, ...]`, with the shardings of `expert_shardings`.
      shared_experts: a `SharedExperts`, whose output is added to that of the routed ones.
      latent_size: W. Tokens are projected to this width before the exchange, and back after it.
        None means no projection, and W = H.
      grouped_matmul: `(rows [M, K], weights [G, K, N], group_sizes [G]) -> [M, N]`, for rows in the
        `Ragged` layout. It may return anything in the rows after the last group. None means the
        library's, or with a `capacity_factor`, a batched matmul in the `PerExpert` layout.
      wire: None, "fp8" or "nvfp4": how rows travel, both ways.
      chunks: how many parts of each device's tokens go through the experts one after another. That
        lowers the memory, except on CPUs, and the backward pass computes each part again. Each
        balances by itself, and a `capacity_factor` holds for each.
      lora: a `LoRA`. Only its adapters are then `params`, and all other arrays are `state`.
      quantization: None, or "fp8". The routed experts' matrices are then `state`, in e4m3 with a
        scale for each block of 128 x 128, and their inputs are quantised as on the fp8 wire.
      param_dtype: the dtype that all other weights are stored in.
    """

    def __init__(
        self,
        group: Group,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        data_axes: str | tuple[str, ...] = (),
        fsdp_axes: str | tuple[str, ...] = (),
        tensor_axis: str | None = None,
        capacity_factor: float | None = None,
        normalize_top_k: bool = True,
        router: Router | RouterFunction = Router(),  # noqa: B008
        experts: ExpertKind | ExpertFunction = SwiGLU(),  # noqa: B008
        shared_experts: SharedExperts | None = None,
        latent_size: int | None = None,
        grouped_matmul: GroupedMatmul | None = None,
        wire: str | None = None,
        chunks: int = 1,
        lora: LoRA | None = None,
        quantization: str | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self._definition = definition = Definition.checked(
            group,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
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
        )
        self._users_router = None if isinstance(router, Router) else router
        if not jnp.issubdtype(param_dtype, jnp.floating) or jnp.dtype(param_dtype).itemsize < 2:
            raise TypeError(
                "param_dtype must be a float dtype of at least 16 bits, since weights are stored "
                f"without scales, but got {param_dtype!r}"
            )
        self._param_dtype = jax.dtypes.canonicalize_dtype(param_dtype)
        if definition.router and definition.top_k == 1 and definition.normalize_top_k:
            warn_caller(
                "with top_k=1 and normalize_top_k=True every token's weight is the same constant, "
                "so the router cannot learn from the output: pass normalize_top_k=False"
            )

    group = property(lambda self: self._definition.axes.group)
    hidden_size = property(lambda self: self._definition.sizes["H"])
    intermediate_size = property(lambda self: self._definition.sizes["F"])
    latent_size = property(lambda self: self._definition.sizes.get("W"))
    num_experts = property(lambda self: self._definition.sizes["E"])
    top_k = property(lambda self: self._definition.top_k)

    @property
    def shardings(self) -> tuple[dict[str, NamedSharding], dict[str, NamedSharding]]:
        """Those of `params` and of `state`, but for the arrays of your own experts."""
        axes, table = self._definition.axes, self._definition.table
        return self._split({n: NamedSharding(axes.group.mesh, axes.spec(table[n])) for n in table})

    def expert_shardings(self, arrays: Any) -> Any:
        """For a pytree of your own experts' arrays: split by expert, and over `fsdp_axes`."""
        axes = self._definition.axes
        self._definition.check_users_experts(arrays, are_blocks=False)
        return jax.tree.map(
            lambda a: NamedSharding(axes.group.mesh, axes.users_spec(a.shape)), arrays
        )

    def init(self, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """Draws `(params, state)`. They are sharded, and their values do not depend on the mesh."""
        if "S" in self._definition.sizes:
            raise ValueError("this layer follows a plan: call init first, and then with_plan")
        names = tuple(self._definition.table)
        return self._split(initial.draw(self._definition, self._param_dtype, names, key))

    @classmethod
    def from_pretrained(
        cls, group: Group, path: str | os.PathLike[str], *, layer: int, **options: Any
    ) -> tuple[Self, dict[str, Array], dict[str, Array]]:
        """Loads the MoE block of one decoder layer of a Hugging Face model.

        Each process reads only the experts that its devices hold. Quantised weights are
        dequantised to `param_dtype`, unless `quantization` keeps them. docs/models.md lists the
        model types. Adapters are drawn from a key that is made of `layer`.

        Args:
          group: the ranks that share the experts.
          path: a folder with config.json and safetensors files, or the name of a repository.
          layer: the index of the decoder layer.
          **options: arguments of the constructor. They override what the model's config says.

        Returns:
          The layer, its `params` and its `state`.
        """
        block = open_pretrained(path, layer, options)
        loaded = cls(group, **block.arguments)
        return loaded, *loaded._split(loaded._read(block, jax.random.key(layer)))

    @overload
    def __call__(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
    ) -> tuple[Array, Stats]: ...

    @overload
    def __call__(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
        return_details: Literal[True],
    ) -> tuple[Array, Stats, Details]: ...

    def __call__(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        mask: Array | None = None,
        *,
        expert_ids: Array | None = None,
        out_sharding: Sharding = None,
        return_details: bool = False,
    ) -> tuple[Any, ...]:
        """Runs each token through its experts.

        Args:
          params: from `init`, `from_pretrained` or `with_plan`, like `state`. To freeze an array,
            move it to `state`.
          x: `[batch, ..., H]` floats, of any shape and sharding.
          mask: `[batch, ...]` booleans or integers, False or 0 for padding. Padding takes no
            capacity, counts in no statistic, and gives zeros.
          expert_ids: `[batch, ..., k]` integers: choices to replay, such as those in the `Details`
            of an earlier call. They get the weights that the router gives them now, so it keeps its
            gradient. A negative id is no choice.
          out_sharding: how the result is sharded. Tokens are split the same way, so none moves if
            `x` has this sharding. None splits the batch over the further axes and then the
            group's, or if it does not divide, gives the sharding of `x`.
          return_details: whether to return further statistics as a third result.

        Returns:
          An array like `x`, and the statistics.
        """
        definition = self._definition
        axes, sizes = definition.axes, definition.sizes
        wants_details = checks.boolean("return_details", return_details)
        are_blocks = axes.are_manual()
        if are_blocks and out_sharding is not None:
            raise ValueError(
                f"out_sharding must be None when the layer gets blocks, but is {out_sharding}"
            )
        arrays = definition.checked_arrays(params, state, are_blocks)
        has_mask = mask is not None
        x, mask = checked_tokens(x, mask, sizes["H"])
        split = None if are_blocks else TokenSplit.of(axes, x, out_sharding)

        given: Given = None
        if expert_ids is not None:
            if self._users_router is not None:
                raise ValueError("expert_ids needs a Router: your own can return those ids itself")
            given = checked_expert_ids(expert_ids, mask.shape, definition.top_k)
        elif "V" in sizes:
            raise ValueError(
                "this layer routes by token id, so it needs expert_ids: each token's row of the "
                "table token_experts in its state"
            )
        elif self._users_router is not None:
            is_real = axes.fit(mask, P(*jax.typeof(x).sharding.spec[:-1]))
            result = self._users_router(jnp.where(is_real[..., None], x, 0))
            given = routers.checked_choices(result, mask.shape, definition.top_k, sizes["E"])
        return forward(definition, split, wants_details, has_mask, arrays, x, mask, given)

    def update_selection_bias(
        self, state: Arrays, expert_load: Array, rate: ArrayLike = 1e-3
    ) -> dict[str, Any]:
        """Evens out the load with no loss term, as DeepSeek-V3 does. Call it once in each step.

        Args:
          state: the layer's.
          expert_load: `[E]`, from the `Stats` of the step's batch, or summed over its parts.
          rate: the bias of an expert below the mean load rises by this, and one above it falls.

        Returns:
          The new state.
        """
        if "selection_bias" not in self._definition.table:
            raise ValueError("the layer has no selection bias: pass Router(selection_bias=True)")
        if "selection_bias" not in state:
            raise ValueError(f"state must have the selection_bias, but has {list(state)}")
        bias = state["selection_bias"]
        load = checks.array("expert_load", expert_load).astype(jnp.float32)
        if load.shape != bias.shape:
            raise ValueError(f"expert_load must have shape {bias.shape}, but has {load.shape}")
        # The last dimension holds the experts, also in layers that are stacked for `scan`.
        direction = jnp.sign(load.mean(-1, keepdims=True) - load)
        step = jnp.asarray(rate, jnp.float32) * direction
        return {**state, "selection_bias": bias + step.astype(bias.dtype)}

    def with_plan(
        self, params: Arrays, state: Arrays, slot_experts: ArrayLike
    ) -> tuple[Self, dict[str, Any], dict[str, Any]]:
        """Returns a layer for serving, which holds its experts in the slots of a plan.

        It computes the same, but a `capacity_factor` then gives each slot an even share. Its
        `Stats` still count by expert. Training it would let the copies of an expert drift apart. A
        new plan of the same size needs no new compilation.

        Args:
          params: this layer's, like `state`.
          slot_experts: `[num_slots]`, from `plan_slots`. This layer may follow another plan.

        Returns:
          The new layer, its `params` and its `state`.
        """
        if self._definition.axes.are_manual():
            raise ValueError("with_plan takes whole arrays, so call it outside the shard_map")
        arrays = self._definition.checked_arrays(params, state, are_blocks=False)
        moved = serving.with_plan(self._definition, arrays, slot_experts)
        planned = self._replace(_definition=self._definition.with_slots(len(moved["slot_experts"])))
        new_params = {name: moved.pop(name, params[name]) for name in params}
        return planned, new_params, {**state, **moved}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._definition)

    def __repr__(self) -> str:
        names = "hidden_size", "intermediate_size", "num_experts", "top_k"
        return f"Layer({self.group}, {', '.join(f'{n}={getattr(self, n)}' for n in names)})"

    def _replace(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def _split(self, by_name: Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
        """Into the entries of `params` and those of `state`."""
        table = self._definition.table
        params = {name: by_name[name] for name in table if table[name].is_trained}
        return params, {name: by_name[name] for name in table if name not in params}

    def _read(self, block: Any, key: Array) -> dict[str, Array]:
        """Adapters are drawn from the key, and all other arrays are read."""
        if not isinstance(self.group.mesh, Mesh):
            raise ValueError("from_pretrained needs devices, but the group's mesh is abstract")
        table, sizes = self._definition.table, self._definition.sizes
        wanted = {
            name: jax.ShapeDtypeStruct(
                table[name].shape(sizes),
                initial.stored_dtype(self._definition, name, self._param_dtype),
                sharding=sharding,
            )
            for shardings in self.shardings
            for name, sharding in shardings.items()
        }
        adapters = tuple(filter(is_adapter, table))
        arrays = block.read(self._definition.model_weights, sizes, wanted)
        if adapters:
            arrays |= initial.draw(self._definition, self._param_dtype, adapters, key)
        return arrays


def open_pretrained(path: Any, layer: Any, options: Mapping[str, Any]) -> Any:
    # The packages that read checkpoints are optional.
    from jax_moe_comm._checkpoints import PretrainedBlock

    return PretrainedBlock(path, layer, options)
