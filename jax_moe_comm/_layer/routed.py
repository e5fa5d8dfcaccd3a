"""One rank's way from chosen experts to results: balance, dispatch, the experts and combine."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._base import checks, sharding
from jax_moe_comm._base.constants import MATMUL_WIDTH_MULTIPLE
from jax_moe_comm._base.wires import check_wire
from jax_moe_comm._group import Group
from jax_moe_comm._layer import dropless, inference, local_experts
from jax_moe_comm._layer.local_experts import ExpertFunction
from jax_moe_comm._layer.usage import Usage
from jax_moe_comm._layouts import PerExpert, Ragged
from jax_moe_comm._matmul import cuda
from jax_moe_comm._ops.balance import balance, rows_by_domain
from jax_moe_comm._ops.dispatch import checked_ids
from jax_moe_comm._parts import lora, quantization
from jax_moe_comm._parts.experts import KINDS_LISTED, ExpertKind, SwiGLU, routed_weights
from jax_moe_comm._plan import Team
from jax_moe_comm._route import Route

Array = jax.Array


def routed_experts(
    ep: Group,
    x: Array,
    expert_ids: Array,
    weights: Array,
    params: Mapping[str, Any],
    experts: ExpertKind | ExpertFunction = SwiGLU(),  # noqa: B008
    capacity_factor: float | None = None,
    wire: str | None = None,
    *,
    weight_inputs: bool = False,
    num_groups: int = 1,
    top_groups: int | None = None,
) -> tuple[Array, Usage]:
    """Runs this rank's tokens through the experts that they chose, on whichever rank those are.

    Call it inside a `shard_map` over the group's axes. With L experts on each of R ranks, expert
    `e` is row `e % L` of the arrays of rank `e // L`.

    Args:
      ep: the ranks that share the experts.
      x: `[T, H]` floats. The experts compute in this dtype.
      expert_ids: `[T, k]` integers. They may repeat, and a negative one is no choice.
      weights: `[T, k]` floats, the factor of each choice.
      params: this rank's arrays `[L, ...]`. For SwiGLU those are `gate` and `up` `[L, H, F]`, and
        `down` `[L, F, H]`. docs/models.md has the names for the other kinds. If every matrix W has
        the adapters `W_lora_a` and `W_lora_b` too, the experts compute with `W + a @ b`. With
        `W_scales`, the matrices are in fp8, as in a layer with `quantization="fp8"`.
      experts: `SwiGLU()`, `GeGLU()`, `ClampedSwiGLU()`, `SquaredReLU()`, or a function
        `(params, rows [M, H], group_sizes [G]) -> [M, H]` for rows in the `Ragged` layout. Its
        `params` have a row for each of G slots, since the rank may have borrowed experts.
      capacity_factor: None drops nothing: large batches are balanced over the ranks, and small
        ones get room for the worst routing. A number is the room for each expert's rows as a
        multiple of an even share, or for each rank's if `experts` is a function.
      wire: None, "fp8" or "nvfp4": how rows travel, both ways.
      weight_inputs: whether the weights scale the experts' inputs instead of their outputs.
      num_groups: how many equal groups of consecutive experts the router has.
      top_groups: how many of them a token's experts are in, or None for all. Across domains, a
        limit makes the buffers smaller. Tokens that exceed it cost time, and lose nothing.

    Returns:
      An array like `x` with each token's weighted sum, and the `Usage`.
    """
    check_group("ep", ep)
    num_groups = checks.integer("num_groups", num_groups, 1, checks.MAX_EXPERTS)
    if top_groups is not None:
        ep = ep._for_router(checks.integer("top_groups", top_groups, 1, num_groups), num_groups)
    team = ep._team_for("routed_experts")
    capacity_factor = checked_options(experts, capacity_factor, wire)
    weight_inputs = checks.boolean("weight_inputs", weight_inputs)
    x, ids, weights = _checked_choices(ep, x, expert_ids, weights)
    params = _checked_params(params, experts, x.shape[1], ep.size)
    own_slots = len(jax.tree.leaves(params)[0])
    num_experts = slots = ep.size * own_slots
    if not len(x):  # The compiler of jax 0.11 can crash on the gradient of an empty matmul.
        counts = (jnp.zeros(size, jnp.int32) for size in (num_experts, 1, 1))
        return sharding.vary_alike((jnp.zeros_like(x), Usage(*counts)), ep.axis_names)
    balances = capacity_factor is None and _is_worth_balancing(ep.size, x, ids.shape[1], params)
    if isinstance(experts, ExpertKind) and capacity_factor is None:
        return _dropless(ep, experts, x, ids, weights, params, balances, wire, weight_inputs)

    load = None
    capacity: dict[str, Any] = {"capacity_factor": capacity_factor}
    if balances:
        ids, spare_experts, load = balance(team, ids, num_experts, by_domain=True)
        params = local_experts.joined_with_borrowed(ep, params, spare_experts)
        slots, capacity = 2 * num_experts, {"capacity": rows_by_domain(team, ids.size)}
    elif capacity_factor is None:  # Any rank may get every choice, since ids may repeat.
        capacity = {"capacity": ep.size * ids.size}
    tokens_wire = (
        local_experts.tokens_wire(params, wire) if isinstance(experts, ExpertKind) else wire
    )
    dispatch = functools.partial(
        _dispatch, ep, x, ids, weights if weight_inputs else None, slots, tokens_wire
    )

    if isinstance(experts, ExpertKind):
        rows, route = dispatch(PerExpert(**capacity))
        y = local_experts.batched(experts, local_experts.rounded_like(rows, params), rows)
    else:
        rows, route = dispatch(Ragged(**capacity))
        result = experts(params, rows, route.group_sizes)
        y = checks.result_like("experts", result, rows.shape, f"rows {rows.shape}").astype(x.dtype)
    output = ep.combine(y, route, None if weight_inputs else weights, wire=wire)
    load = route.expert_load if load is None else load
    rank_rows = route.expert_counts.sum(keepdims=True, dtype=jnp.int32)
    return output, Usage(load, route.dropped + route.invalid, rank_rows)


def is_small_batch(ep: Group, x: Any, top_k: int, params: Any, wire: str | None) -> bool:
    """Whether built-in experts that drop nothing take these tokens in four launches."""
    fits = wire is None and inference.is_small(ep._team, x, top_k, params)
    return fits and not _is_worth_balancing(ep.size, x, top_k, params)


def _dropless(
    ep: Group,
    kind: ExpertKind,
    x: Array,
    ids: Array,
    weights: Array,
    params: dict[str, Any],
    balances: bool,
    wire: str | None,
    weight_inputs: bool,
) -> tuple[Array, Usage]:
    is_quantized = quantization.is_quantized(params)
    can_fuse = not is_quantized and _can_fuse(ep._team, x.dtype, params["up"].shape[1:])
    general = functools.partial(
        dropless.through_experts,
        ep,
        kind,
        balances=balances,
        is_fused=balances and wire is None and can_fuse,
        wire=wire,
        weight_inputs=weight_inputs,
    )

    def of_small_batch(x: Array, ids: Array, weights: Array, params: Any) -> tuple[Array, Usage]:
        choices = {"ids": ids, "weights": weights.astype(jnp.float32)}
        return inference.small_batch(ep, kind, x, choices, params, weight_inputs)[:2]

    quick: Callable[..., Any]
    if is_small_batch(ep, x, ids.shape[1], params, wire):
        quick = of_small_batch
    elif is_quantized and inference.has_kernels(ep._team, x.dtype, params):
        quick = functools.partial(general, keeps_codes=True)
    else:
        return general(x, ids, weights, params)
    return inference.unless_differentiated(quick, general, x, ids, weights, params)


def _dispatch(
    ep: Group,
    x: Array,
    ids: Array,
    input_weights: Array | None,
    slots: int,
    wire: str | None,
    layout: Ragged | PerExpert,
) -> tuple[Array, Route]:
    if input_weights is not None and ids.shape[1] > 1:
        _, route = ep.dispatch((), ids, num_experts=slots, layout=layout)
        return ep.redispatch(x, route, input_weights, wire=wire), route
    if input_weights is not None:
        # With one choice a token can be scaled first, which saves a call.
        x = x * input_weights.astype(x.dtype)
    return ep.dispatch(x, ids, num_experts=slots, layout=layout, wire=wire)


def _is_worth_balancing(ranks: int, x: Any, top_k: int, params: Any) -> bool:
    """Whether spare slots take less memory than room for the worst routing would.

    For smaller batches, moving the weights would also cost more time than balancing saves.
    """
    leaves, width = jax.tree.leaves(params), x.shape[1]
    own_slots, weight_values = len(leaves[0]), sum(leaf.size for leaf in leaves)
    # A row is held as input and output, and about once more at the inner width of each matrix.
    row_values = 2 * width + weight_values // (own_slots * width)
    has_slots = 2 * ranks * own_slots <= checks.MAX_EXPERTS
    return has_slots and (ranks - 1) * len(x) * top_k * row_values > weight_values


def _can_fuse(team: Team, dtype: Any, widths: tuple[int, ...]) -> bool:
    """A group that overlaps has asked for its calls to run beside other work instead."""
    fits_kernels = dtype in cuda.DTYPES and all(
        n and n % MATMUL_WIDTH_MULTIPLE == 0 for n in widths
    )
    return team.transport == "direct" and not team.overlap_sms and fits_kernels


def check_group(name: str, group: Any) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"{name} must be a jax_moe_comm.Group, but got {type(group).__name__}")


def checked_options(experts: Any, capacity_factor: Any, wire: Any) -> float | None:
    """Returns the capacity factor."""
    if not isinstance(experts, ExpertKind) and (isinstance(experts, type) or not callable(experts)):
        raise TypeError(f"experts must be {KINDS_LISTED} or your own, but got {experts!r}")
    check_wire(wire)
    if capacity_factor is None:
        return None
    return checks.positive_number("capacity_factor", capacity_factor)


def _checked_choices(ep: Group, x: Any, ids: Any, weights: Any) -> tuple[Array, Array, Array]:
    x, ids, weights = (
        checks.array("x", x),
        checked_ids(ids, ep.size),
        checks.array("weights", weights),
    )
    checks.floating("x", x)
    checks.floating("weights", weights)
    if x.ndim != 2 or len(x) != len(ids) or not x.shape[1]:
        raise ValueError(
            f"x must have shape [{len(ids)}, H], a row for each of expert_ids, but has shape "
            f"{x.shape}"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"weights must have the shape of expert_ids, {ids.shape}, but has shape {weights.shape}"
        )
    return x, ids, weights


def _checked_params(params: Any, experts: Any, width: int, ranks: int) -> dict[str, Any]:
    if not isinstance(params, Mapping) or not jax.tree.leaves(params):
        raise TypeError(f"params must be a dict of this rank's arrays, but got {params!r}")
    named, structure = jax.tree.flatten_with_path(dict(params))
    arrays = {f"params{jax.tree_util.keystr(path)}": value for path, value in named}
    arrays = {name: checks.array(name, value) for name, value in arrays.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    heights, most = {shape[:1] for shape in shapes.values()}, checks.MAX_EXPERTS // ranks
    if len(heights) > 1 or not 1 <= sum(*heights) <= most:
        raise ValueError(
            f"params must all have shape [L, ...], a row for each of this rank's 1 to {most} "
            f"experts, but have {shapes}"
        )
    checked = jax.tree.unflatten(structure, arrays.values())
    if isinstance(experts, ExpertKind):
        table = routed_weights(experts, "H")
        table |= lora.adapters_of(table) if lora.has_adapters(map(str, checked)) else {}
        is_quantized = quantization.is_quantized(checked)
        table = quantization.quantized(table) if is_quantized else table
        if checked.keys() != table.keys() or len(arrays) != len(table):
            raise ValueError(
                f"params must have the arrays {list(table)} for {experts}, but has {list(shapes)}"
            )
        inner = checked["up"].shape[-2 if is_quantized and checked["up"].ndim > 1 else -1]
        sizes = {"E": len(checked["up"]), "H": width, "F": inner}
        sizes["A"] = checked.get("up" + lora.A, checked["up"]).shape[-1]
        for name, weight in table.items():
            checks.floating(f"params['{name}']", checked[name])
            if is_quantized:
                quantization.check_dtype(f"params['{name}']", name, checked[name].dtype)
            if checked[name].shape != weight.shape(sizes):
                is_narrow = checked[name].dtype.itemsize == 1 and not is_quantized
                raise ValueError(
                    f"params['{name}'] must have shape {weight.shape(sizes)} to fit x and "
                    f"params['up'], but has shape {checked[name].shape}"
                    + ". To lie as [L, outputs, inputs], fp8 matrices need their scales"
                    * is_narrow
                )
    return checked
