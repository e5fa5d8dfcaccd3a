"""The layer's computation: on the whole batch, and on each device's tokens."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_moe_comm._base import sharding
from jax_moe_comm._layer import expert_rows, small_batch
from jax_moe_comm._layer.definition import Definition
from jax_moe_comm._layer.dropless import keeping_little
from jax_moe_comm._layer.inference import unless_differentiated
from jax_moe_comm._layer.local_experts import WithUsersMatmul, computing_dtype
from jax_moe_comm._layer.mesh import MeshAxes, names_in
from jax_moe_comm._layer.routed import routed_experts
from jax_moe_comm._layer.statistics import Details, Stats, summarize
from jax_moe_comm._layer.tokens import TokenSplit
from jax_moe_comm._layer.usage import Usage
from jax_moe_comm._ops import names
from jax_moe_comm._parts import experts, lora, routers
from jax_moe_comm._parts.routers import Choices
from jax_moe_comm._transports.xla import rounds

Array = jax.Array
Arrays = Mapping[str, Any]
Results = tuple[Array, Stats, Details]
# What a user's router chose, or the ids that the layer's own router is to replay.
Given = Choices | Array | None

# With chunks, a layer keeps no rows of the routed experts. This name is for its other products.
_DENSE = "moe_dense"
_KEEPS_NO_CHUNK = jax.checkpoint_policies.save_only_these_names(names.ROUTE, _DENSE)


# With jit, an eager call compiles once, and equal layers of a model are traced once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def forward(
    layer: Definition,
    split: TokenSplit | None,
    wants_details: bool,
    has_mask: bool,
    arrays: Arrays,
    x: Array,
    is_real: Array,
    given: Given,
) -> tuple[Any, ...]:
    """`split` is None if the operands are one device's blocks. Without a mask, all are real."""
    axes, specs = layer.axes, layer.specs(arrays)
    if x.size == 0:
        return _of_no_tokens(layer, split, arrays, x)[: 2 + wants_details]
    on_one_device = functools.partial(
        _on_one_device, layer, specs, has_mask or bool(split and split.pads)
    )
    if split is None:
        flat = jax.tree.map(lambda a: lax.collapse(a, 0, x.ndim - 1), (x, is_real, given))
        y, stats, details = on_one_device(arrays, *sharding.vary(flat, axes.batch))
    else:
        by_batch: Any = P(axes.batch)
        z_loss: Any = P() if layer.router else None
        y, stats, details = axes.shard_map(
            on_one_device,
            (specs, by_batch, by_batch, by_batch),
            (by_batch, P(), Details(z_loss, by_batch, by_batch, by_batch)),
            # Pallas kernels, which a user's code is likely to call, do not say how results vary.
            check_vma=bool(layer.kind) and layer.grouped_matmul is None,
        )(arrays, *split.split((x, is_real, given)))

    def by_token(flat: Array, split: TokenSplit | None) -> Array:
        return split.join(flat) if split else flat.reshape(*x.shape[:-1], -1)

    if not wants_details:
        return by_token(y, split), stats
    ids, probabilities = (
        by_token(flat, split and split.with_whole_rows())
        for flat in (details.expert_ids, details.probabilities)
    )
    return by_token(y, split), stats, Details(details.z_loss, details.rank_rows, ids, probabilities)


def _of_no_tokens(layer: Definition, split: TokenSplit | None, arrays: Arrays, x: Array) -> Results:
    """The compiler of jax 0.11 crashes on the empty arrays that a `shard_map` keeps for `grad`."""
    zero, axes, columns = jnp.zeros((), jnp.float32), layer.axes, layer.sizes["C"]
    stats = Stats(zero, jnp.zeros(columns, jnp.int32), jnp.zeros((), jnp.int32))
    details = Details(
        zero if layer.router else None,
        jnp.zeros(axes.size(axes.batch) if split else 1, jnp.int32),
        jnp.zeros((*x.shape[:-1], layer.top_k), jnp.int32),
        jnp.zeros((*x.shape[:-1], columns), jnp.float32),
    )
    y = jnp.zeros_like(x)
    if split:
        # If nothing used the weights, jit would not learn their devices, and could not shard y or
        # their gradients over Explicit axes.
        def touch(arrays: Arrays) -> Array:
            firsts = [leaf.ravel()[:1].astype(x.dtype) for leaf in jax.tree.leaves(arrays)]
            return sum(sharding.vary(firsts, axes.all), jnp.zeros(1, x.dtype))

        y += axes.shard_map(touch, (layer.specs(arrays),), P(axes.all))(arrays).sum()
    return (
        y if split is None or split.result_spec is None else axes.fit(y, split.result_spec),
        stats,
        details,
    )


def _on_one_device(
    layer: Definition,
    specs: Arrays,
    has_padding: bool,
    stored: Arrays,
    tokens: Array,
    is_real: Array,
    given: Given,
) -> Results:
    general = functools.partial(_differentiably, layer, specs)
    if isinstance(given, Choices) or not small_batch.takes_router(layer, stored, tokens):
        return general(stored, tokens, is_real, given)

    def quick(stored: Arrays, tokens: Array, is_real: Array, replayed_ids: Array | None) -> Results:
        options = tokens, is_real if has_padding else None, replayed_ids
        through = functools.partial(small_batch.through_router_and_experts, layer, stored, *options)
        return _around_experts(layer, specs, stored, _masked(tokens, is_real), is_real, through)

    return unless_differentiated(quick, general, stored, tokens, is_real, given)


def _masked(tokens: Array, is_real: Array) -> Array:
    """Padding may hold NaNs, which would reach the gradients of the weights."""
    # The checkpoint keeps a flag for each token, where JAX would keep one for each value.
    return jax.checkpoint(jnp.where, prevent_cse=False)(is_real[:, None], tokens, 0)


def _differentiably(
    layer: Definition, specs: Arrays, stored: Arrays, tokens: Array, is_real: Array, given: Given
) -> Results:
    run: Callable[..., Results] = functools.partial(_of_masked_tokens, layer, specs)
    if layer.is_dropless_and_built_in:
        policy = keeping_little(layer.axes.group.size) if layer.chunks == 1 else _KEEPS_NO_CHUNK
        # prevent_cse is for copies of the weights, which XLA would otherwise save after all.
        is_rounded = stored["up"].dtype != computing_dtype("up", stored, tokens.dtype)
        run = jax.checkpoint(run, policy=policy, prevent_cse=is_rounded or bool(layer.axes.fsdp))
    return run(stored, _masked(tokens, is_real), is_real, given)


def _of_masked_tokens(
    layer: Definition,
    specs: Arrays,
    stored: Arrays,
    tokens: Array,
    is_real: Array,
    given: Given,
) -> Results:
    if not isinstance(given, Choices):
        assert layer.router
        options = layer.top_k, layer.normalize_top_k, _keeps_logits(layer)
        given = routers.choose(layer.router, stored, tokens, *options, replayed_ids=given)
    choices = given._replace(expert_ids=jnp.where(is_real[:, None], given.expert_ids, -1))
    ids = expert_rows.of_choices(layer, stored, choices.expert_ids)

    def through(params_of: Callable[[], Arrays], inputs: Array) -> tuple[Array, Usage, Choices]:
        def through_experts(inputs: Array, ids: Array, weights: Array) -> tuple[Array, Usage]:
            kind = layer.experts
            if layer.kind and layer.grouped_matmul:
                kind = WithUsersMatmul(layer.kind, layer.grouped_matmul)
            options = params_of(), kind, expert_rows.capacity_factor(layer), layer.wire
            weight_inputs = layer.router is not None and layer.router.weight_inputs
            return routed_experts(
                layer.axes.group,
                inputs,
                ids,
                weights,
                *options,
                weight_inputs=weight_inputs,
                **expert_rows.groups(layer),
            )

        return *_in_chunks(layer, through_experts, inputs, ids, choices.weights), choices

    return _around_experts(layer, specs, stored, tokens, is_real, through)


def _around_experts(
    layer: Definition,
    specs: Arrays,
    stored: Arrays,
    tokens: Array,
    is_real: Array,
    through: Callable[[Callable[[], Arrays], Array], tuple[Array, Usage, Choices]],
) -> Results:
    """`through` takes a function that gives the routed experts' arrays, and their inputs."""
    axes, table, dtype = layer.axes, layer.table, tokens.dtype
    routed = [name for name in stored if name not in table or table[name].is_by_expert]
    others = stored.keys() - {*routed, *routers.ROUTING_WEIGHTS, "slot_experts"}
    dtypes = {n: computing_dtype(n, stored, dtype) for n in table}
    varying = {
        name: sharding.vary_before_rounding(stored[name], axes.all, dtypes[name])
        for name in sorted({*routed, *others} & table.keys())
    }

    def for_computing(name: str) -> Any:
        if name not in table:  # A user's experts choose their own dtypes.
            return jax.tree.map(functools.partial(_gathered, axes), specs[name], stored[name])
        gather = functools.partial(_gathered, axes, specs[name])
        part = varying[name]
        part = part * layer.lora.scale if layer.lora and name.endswith(lora.B) else part
        weight = _rounded_and_gathered(gather, dtypes[name], part)
        return _on_first_position(axes, weight) if name.endswith("down_bias") else weight

    # Each device along the tensor axis gives a part of the tokens' gradient. Saying so here has
    # JAX add those up for each token, and not for each of its k rows.
    tokens = sharding.vary(tokens, axes.tensor)
    dense = {name: for_computing(name) for name in sorted(others)}
    inputs = _name_dense(tokens @ dense["latent_in"]) if "latent_in" in dense else tokens
    y, usage, choices = through(lambda: {name: for_computing(name) for name in routed}, inputs)
    if identity_experts := layer.sizes["C"] - layer.sizes["E"]:
        is_identity = expert_rows.is_identity(layer, choices.expert_ids)
        factors = jnp.where(is_identity, choices.weights, 0).sum(1, keepdims=True)
        y += _on_first_position(axes, inputs * factors.astype(dtype))
    y = _name_dense(y) @ dense["latent_out"] if "latent_out" in dense else y
    if layer.shared_experts:
        scale = layer.shared_experts.scale
        shared = experts.apply_shared(layer.shared_kind, scale, dense, tokens, _name_dense)
        y += jnp.where(is_real[:, None], shared, 0)
    if axes.tensor:
        y = lax.psum(y, axes.tensor)

    usage = usage._replace(expert_load=expert_rows.by_expert(layer, stored, usage.expert_load))
    return y, *summarize(axes, choices, is_real, usage, identity_experts)


def _on_first_position(axes: MeshAxes, term: Array) -> Array:
    """The outputs along the tensor axis are added up, and must hold this term once."""
    return jnp.where(lax.axis_index(axes.tensor) == 0, term, 0) if axes.tensor else term


def _keeps_logits(layer: Definition) -> bool:
    """Whether they are under a tenth of a token and its pre-activations in 16 bits."""
    inner = layer.sizes.get("F", 0) // layer.axes.size(layer.axes.tensor)
    return 20 * layer.sizes["C"] <= layer.sizes["H"] + 2 * layer.top_k * inner


def _name_dense(products: Any) -> Any:
    return names.name_hidden(names.name_matrices(products, _DENSE))


def _gathered(axes: MeshAxes, spec: P, part: Array) -> Array:
    """Joins the parts of a weight that are stored along the `fsdp` axes."""
    for dim, entry in enumerate(spec):
        if axes.fsdp and names_in(entry) == axes.fsdp:
            return lax.all_gather(part, axes.fsdp, axis=dim, tiled=True)
    return part


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _rounded_and_gathered(gather: Callable[[Array], Array], dtype: DTypeLike, part: Array) -> Array:
    """Rounding first halves the bytes that are gathered."""
    return gather(part.astype(dtype))


@_rounded_and_gathered.defjvp
def _gathered_and_rounded(
    gather: Callable[[Array], Array],
    dtype: DTypeLike,
    primals: tuple[Array],
    tangents: tuple[Array],
) -> tuple[Array, Array]:
    """A tangent is rounded last, so that gradients are summed over the devices before that."""
    return _rounded_and_gathered(gather, dtype, *primals), gather(*tangents).astype(dtype)


def _in_chunks(
    layer: Definition,
    run: Callable[..., tuple[Array, Usage]],
    tokens: Array,
    ids: Array,
    weights: Array,
) -> tuple[Array, Usage]:
    """Takes equal runs of tokens one after another, of which the last may end in padding."""
    size = -(-len(tokens) // layer.chunks)
    if size == len(tokens):
        return run(tokens, ids, weights)

    def split(array: Array, padding: int) -> Array:
        padded = jnp.pad(array, ((0, -len(array) % size), (0, 0)), constant_values=padding)
        return padded.reshape(-1, size, array.shape[1])

    # Without the checkpoint, the backward pass would keep all chunks' rows and borrowed weights.
    one_chunk = jax.checkpoint(lambda operands: run(*operands), prevent_cse=False)
    chunks = split(tokens, 0), split(ids, -1), split(weights, 0)
    y, usages = rounds.map_calls(layer.axes.group._team, one_chunk, chunks)
    totals = (counts.sum(0, dtype=jnp.int32) for counts in usages)
    return lax.collapse(y, 0, 2)[: len(tokens)], Usage(*totals)
