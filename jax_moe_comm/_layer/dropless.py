"""The default way through the experts: a built-in kind, with nothing dropped.

A token goes once to each rank that has any of its experts, with its weights. There the matmuls
gather it for each choice, and one row, its weighted sum on that rank, comes back. Where it can, a
dispatch moves only the ids and the weights, and the experts' passes hide all other exchanges.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base import sharding
from jax_moe_comm._base.compat import default_matmul_precision, make_checkpoints_vary_under_vmap
from jax_moe_comm._experts import Crossing, Inference, Settings, infer, run_experts
from jax_moe_comm._group import Group
from jax_moe_comm._layer import local_experts
from jax_moe_comm._layer.usage import Usage, usage_of_one_rank
from jax_moe_comm._layouts import PerRank, Ragged
from jax_moe_comm._ops import names
from jax_moe_comm._ops.balance import balance, rows_by_domain
from jax_moe_comm._ops.redispatch_and_combine import combine
from jax_moe_comm._parts.experts import ExpertKind
from jax_moe_comm._plan import Path, sum_dtype
from jax_moe_comm._quantized import Quantized
from jax_moe_comm._route import Route
from jax_moe_comm._transports.xla.routing import leading_ranks

Array = jax.Array

make_checkpoints_vary_under_vmap()


@functools.cache  # JAX's caches compare policies by their identity.
def keeping_little(ranks: int) -> Callable[..., bool]:
    """The checkpoint policy by which the backward pass repeats no matmul and no trip over a link.

    It rounds, gathers and borrows the weights again, since those copies would be most of what a
    layer keeps.
    """
    kept = names.ROUTE, names.HIDDEN, names.OUTPUT, *[names.ROWS] * (ranks > 1)
    return jax.checkpoint_policies.save_only_these_names(*kept)


def through_experts(
    ep: Group,
    kind: ExpertKind,
    x: Array,
    ids: Array,
    weights: Array,
    params: Mapping[str, Array],
    *,
    balances: bool,
    is_fused: bool,
    wire: str | None,
    weight_inputs: bool,
    keeps_codes: bool = False,
) -> tuple[Array, Usage]:
    """Only a batch that `balances`, and has no wire, can be fused.

    With `keeps_codes`, experts in fp8 get their inputs as codes, which cannot be differentiated.
    """
    options = ep, kind, balances, is_fused, wire, keeps_codes
    run: Callable[..., Any] = functools.partial(_weighting_outputs, *options)
    run = functools.partial(_weighting_inputs, run) if weight_inputs else run
    # With prevent_cse, a barrier keeps XLA from saving the copies after all. Where there are none,
    # it would only make one, of the weights that a scan slices.
    dtypes = {name: local_experts.computing_dtype(name, params, x.dtype) for name in params}
    copies = balances or weight_inputs or any(params[n].dtype != dtypes[n] for n in params)
    run = jax.checkpoint(run, policy=keeping_little(ep.size), prevent_cse=copies)
    return run(x, ids, weights, params)


def _weighting_inputs(
    run: Callable[..., Any], x: Array, ids: Array, weights: Array, params: Any
) -> tuple[Array, Usage]:
    """Each choice has an input of its own, and so counts as a token."""
    wide = sum_dtype(x.dtype)
    scaled = x.astype(wide)[:, None] * jnp.where(ids >= 0, weights, 0).astype(wide)[..., None]
    ids, ones = ids.reshape(-1, 1), jnp.ones((ids.size, 1), wide)
    y, usage = run(lax.collapse(scaled.astype(x.dtype), 0, 2), ids, ones, params)
    return y.reshape(scaled.shape).astype(wide).sum(1).astype(x.dtype), usage


def _weighting_outputs(
    ep: Group,
    kind: ExpertKind,
    balances: bool,
    is_fused: bool,
    wire: str | None,
    keeps_codes: bool,
    x: Array,
    ids: Array,
    weights: Array,
    params: Mapping[str, Array],
) -> tuple[Array, Usage]:
    team, own_slots = ep._team_for("routed_experts"), len(params["up"])
    x, ids, weights = sharding.vary_alike((x, ids, weights.astype(sum_dtype(x.dtype))), team.axes)
    params = local_experts.rounded_like(x, params)
    spare_experts = load = None
    if balances:
        ids, spare_experts, load = balance(team, ids, ep.size * own_slots, by_domain=True)
    arrays = local_experts.by_slot(ep, params, spare_experts, borrows_matrices=not is_fused)
    settings = Settings(
        kind,
        x.dtype,
        # Unless the ranks are balanced, any of them may get every choice, since ids may repeat.
        rows=rows_by_domain(team, ids.size) if balances else ep.size * ids.size,
        members=(own_slots,) * (1 + balances),
        is_beside_kernels=team.has_kernels,
        precision=default_matmul_precision(),
        shared_sms=team.shared_sms,
        expected_rows=ids.size,
    )

    run = _infer if keeps_codes else run_experts
    if ep.size == 1 and wire is None:
        y, sizes = run(settings, ids, arrays | {"x": x, "weights": weights})
        return names.name_output(y), usage_of_one_rank(ids, sizes)

    payload = {"x": x, "weights": weights}
    if is_fused:
        first = lax.axis_index(ep.axis_names) * len(x)
        payload = {"origins": first + lax.iota(jnp.int32, len(x)), "weights": weights}
    dispatch = _dispatch_packed if balances and ep.size > ids.shape[1] else _dispatch_per_rank
    tokens_wire = local_experts.tokens_wire(params, wire)
    options = {
        "wire": {name: tokens_wire if name == "x" else None for name in payload},
        "dequantize": not (keeps_codes and tokens_wire == "fp8"),
    }
    tokens, slot_ids, route = dispatch(ep, payload, ids, settings.slots, **options)
    if is_fused:
        assert spare_experts is not None
        crossing = Crossing(route._placement(), tokens.pop("origins"), spare_experts)
        path = Path(team, route._layout, pads_cotangents=False)
        settings = dataclasses.replace(settings, path=path)
        y, sizes = run_experts(settings, slot_ids, arrays | tokens | {"x": x}, crossing)
        y = names.name_output(y)
    else:
        sums, sizes = run(settings, slot_ids, arrays | tokens)
        sums = sums.reshape(*route._layout.shape, -1)
        with jax.named_scope("moe_combine"):
            y = combine(team, sums, route, None, wire, pads_cotangents=False)
    load = route.expert_load if load is None else load
    return y, Usage(load, route.dropped + route.invalid, sizes.sum(keepdims=True, dtype=jnp.int32))


def _infer(settings: Settings, ids: Array, arrays: dict[str, Any]) -> tuple[Array, Array]:
    if isinstance(x := arrays["x"], Quantized):
        arrays = arrays | {"x": x.values, "x_scales": x.scales}
    results = infer(Inference(settings, is_small=False), arrays | {"ids": ids})
    return results["y"], results["group_sizes"]


# Both return the payload of the tokens that arrive, the ids of this rank's slots that those chose,
# and the route. The options are those of `Group.dispatch`.


def _dispatch_per_rank(
    ep: Group, payload: dict[str, Array], ids: Array, slots: int, **options: Any
) -> tuple[dict[str, Array], Array, Route]:
    layout = PerRank(zero_padding=False)
    tokens, route = ep.dispatch(payload, ids, num_experts=ep.size * slots, layout=layout, **options)
    tokens, slot_ids = jax.tree.map(lambda a: lax.collapse(a, 0, 2), (tokens, route.expert_ids))
    return tokens, slot_ids, route


def _dispatch_packed(
    ep: Group, payload: dict[str, Array], ids: Array, slots: int, **options: Any
) -> tuple[dict[str, Array], Array, Route]:
    """`PerRank` has room for all ranks' tokens, but a balanced rank gets no more than its rows."""
    payload, ranks = payload | {"ids": ids}, ids // slots
    room = rows_by_domain(ep._team, ids.size)
    layout = Ragged(room, zero_padding=False)
    options["wire"] |= {"ids": None}
    # Each invalid choice stays, so that the route counts it.
    ranks = jnp.where(ranks < ep.size, leading_ranks(ranks), ranks)
    tokens, route = ep.dispatch(payload, ranks, num_experts=ep.size, layout=layout, **options)
    slot_ids = tokens.pop("ids") - lax.axis_index(ep.axis_names) * slots
    is_used = lax.iota(jnp.int32, room) < route.expert_counts
    return tokens, jnp.where(is_used[:, None], slot_ids, -1), route
