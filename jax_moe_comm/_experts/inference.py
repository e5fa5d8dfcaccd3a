"""The forward pass as CUDA kernels that keep nothing for a backward pass.

It serves small batches, whose router and exchanges it also takes, and experts in fp8. It has no
derivative, so its callers have a differentiable way to the same result. ffi/mma/calls.h and
ffi/algos/calls.h say what the calls do.

`arrays` is as in `passes.py`, with the slots of the choices as "ids". Tokens that are codes already
come with "x_scales". With a `Routing`, the arrays of `_ROUTER_OPERANDS` replace ids and weights.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_moe_comm import _layouts
from jax_moe_comm._base import constants
from jax_moe_comm._base.constants import MatmulRole, PassRole
from jax_moe_comm._base.sharding import vary_alike, with_explicit_spec
from jax_moe_comm._experts.kernels import sorting_roles, summing_roles
from jax_moe_comm._experts.steps import Settings, Sorted, sorted_like
from jax_moe_comm._matmul import cuda
from jax_moe_comm._matmul.roles import call_by_roles
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._parts import routers
from jax_moe_comm._parts.quantization import SCALES, is_quantized
from jax_moe_comm._parts.routers import Router
from jax_moe_comm._plan import Path, Team
from jax_moe_comm._route import route_shapes
from jax_moe_comm._transports.cuda.calls import call_for_small_batch

Array = jax.Array
Arrays = Mapping[str, Any]
Like = jax.ShapeDtypeStruct
Roles = dict[Any, Any]

_ROUTER_OPERANDS = {
    "router_x": PassRole.ROUTER_INPUTS,
    "router": PassRole.ROUTER,
    "router_bias": PassRole.ROUTER_BIAS,
    "selection_bias": PassRole.SELECTION_BIAS,
    "is_real": PassRole.IS_REAL,
    "replayed_ids": PassRole.REPLAYED_IDS,
    "slot_experts": PassRole.SLOT_EXPERTS,
}


@dataclasses.dataclass(frozen=True)
class Routing:
    router: Router
    top_k: int
    normalizes: bool
    experts: int  # The router's further columns are identity experts.


@dataclasses.dataclass(frozen=True)
class Inference:
    """Everything that is static. Only a small batch may have the last three."""

    settings: Settings
    is_small: bool
    team: Team | None = None  # The ranks that exchange the tokens, if there are several.
    routing: Routing | None = None
    weight_inputs: bool = False


def infer(inference: Inference, arrays: Arrays) -> dict[str, Array]:
    """Returns "y", and the "group_sizes" of the rank's slots.

    A team adds the "expert_load" of all slots and the count of "invalid" ids. A routing adds
    "logits", "expert_ids", their slots as "ids", and "weights".
    """
    arrays = jax.tree.map(with_explicit_spec, dict(arrays))
    leaves, structure = jax.tree.flatten(
        vary_alike(arrays, inference.team.axes if inference.team else ())
    )
    results = inference_p.bind(*leaves, inference=inference, structure=structure)
    return dict(zip(sorted(_results_like(inference, arrays)), results, strict=True))


def _results_like(inference: Inference, arrays: Arrays) -> dict[str, Any]:
    settings, tokens = inference.settings, len(arrays["x"])
    likes = {
        "y": Like(arrays["x"].shape, settings.dtype),
        "group_sizes": Like((settings.slots,), np.int32),
    }
    if inference.team:
        likes["expert_load"] = Like((_all_slots(inference),), np.int32)
        likes["invalid"] = Like((1,), np.int32)
    if inference.routing:
        choices = tokens, inference.routing.top_k
        likes |= {"expert_ids": Like(choices, np.int32), "ids": Like(choices, np.int32)}
        likes["weights"] = Like(choices, np.float32)
        likes["logits"] = Like((tokens, arrays["router"].shape[1]), np.float32)
    return likes


def _all_slots(inference: Inference) -> int:
    return inference.settings.slots * (inference.team.size if inference.team else 1)


def _shapes(*leaves: Any, inference: Inference, structure: Any) -> Shapes:
    arrays = jax.tree.unflatten(structure, [Like(leaf.shape, leaf.dtype) for leaf in leaves])
    return jax.tree.leaves(_results_like(inference, arrays))


def _run(*leaves: Array, inference: Inference, structure: Any) -> list[Array]:
    arrays = jax.tree.unflatten(structure, leaves)
    results = _results_like(inference, arrays)
    # From here on, a `Like` stands for a result of the next call.
    arrays |= results
    roles = {PassRole.SLOT_IDS: arrays["ids"], PassRole.WEIGHTS: arrays["weights"]}
    roles |= _router_roles(arrays) if inference.routing else {}
    inputs = [arrays[name] for name in ("x", "x_scales") if name in arrays]
    if is_quantized(arrays) and "x_scales" not in arrays:
        inputs = list(cuda.quantized_like(arrays["x"]))
        roles |= {
            PassRole.TOKENS: arrays["x"],
            PassRole.CODES: inputs[0],
            PassRole.SCALES: inputs[1],
        }
    if inference.weight_inputs:
        roles[PassRole.ROW_WEIGHTS] = Like((inference.settings.rows,), np.float32)
    run = _with_exchanges if inference.team else _on_one_rank
    return jax.tree.leaves(run(inference, arrays, roles, inputs, results))


def _on_one_rank(
    inference: Inference, arrays: Arrays, roles: Roles, inputs: list[Any], results: Arrays
) -> Arrays:
    rows = sorted_like(inference.settings, arrays["ids"])._replace(
        group_sizes=results["group_sizes"]
    )
    terms = _terms_like(inference, arrays)
    weights = None if inference.weight_inputs else arrays["weights"]
    roles = roles | sorting_roles(rows) | summing_roles(rows, terms, weights)
    roles[PassRole.SUMS] = results["y"]
    return _call_matmuls(inference, arrays, roles, rows, inputs, terms)(results)


def _with_exchanges(
    inference: Inference, arrays: Arrays, roles: Roles, inputs: list[Any], results: Arrays
) -> Arrays:
    """The matmuls are a call apart, as XLA would copy a `scan`'s weights for one between ranks."""
    team, choices, slots = inference.team, arrays["ids"].shape, _all_slots(inference)
    assert team
    layout = _layouts.PerRank(zero_padding=False)
    path = Path(team, _layouts.resolve(layout, team.size, choices[0], choices[1], slots))

    def exchange(name: str, **attributes: Any) -> Any:
        return functools.partial(
            call_for_small_batch, name, path, choices, arrays["x"], **attributes
        )

    def arriving(sent: Any) -> Any:
        return Like((path.layout.rows, sent.shape[1]), sent.dtype)

    payload = [*inputs, arrays["weights"]]
    *arrived, arrived_weights = map(arriving, payload)
    route = dataclasses.replace(
        route_shapes(path.layout, team.size, choices, slots),
        expert_ids=arriving(arrays["ids"]),
        expert_load=results["expert_load"],
        invalid=results["invalid"],
    )
    assert route.expert_ids is not None
    rows = sorted_like(inference.settings, route.expert_ids)._replace(
        group_sizes=results["group_sizes"]
    )
    roles = roles | sorting_roles(rows)
    roles |= {PassRole.PAYLOAD: payload, PassRole.ARRIVED_PAYLOAD: [*arrived, arrived_weights]}
    roles |= {PassRole.ARRIVED_IDS: route.expert_ids, PassRole.ARRIVED_WEIGHTS: arrived_weights}
    dispatch = exchange(
        "small_dispatch", experts=np.int64(slots), router=_router_attributes(inference)
    )
    settled = call_by_roles(dispatch, {"": roles}, jax.tree.leaves(route), reserved=1)
    rows, results, terms = settled(rows), settled(results), _terms_like(inference, arrays)

    roles = {PassRole.ROW_WEIGHTS: settled(roles.get(PassRole.ROW_WEIGHTS))}
    terms = _call_matmuls(inference, arrays, roles, rows, settled(arrived), terms)(terms)

    roles = summing_roles(
        rows, terms, None if inference.weight_inputs else settled(arrived_weights)
    )
    first = [*settled(route._placement()), results["y"]]
    return call_by_roles(exchange("small_combine"), {"": roles}, first, reserved=1)(results)


def _terms_like(inference: Inference, arrays: Arrays) -> Any:
    return Like((inference.settings.rows, arrays["x"].shape[1]), inference.settings.dtype)


def _call_matmuls(
    inference: Inference, arrays: Arrays, roles: Roles, rows: Sorted, inputs: list[Any], terms: Any
) -> Any:
    """`roles` are the pass's own. `inputs` are the tokens, or their codes and their scales."""
    settings, is_fp8 = inference.settings, is_quantized(arrays)
    inner = Like((settings.rows, arrays["up"][0].shape[1 if is_fp8 else 2]), settings.dtype)
    activated = list(cuda.quantized_like(inner)) if is_fp8 else [inner]

    def of_matmul(names: tuple[str, ...], inputs: list[Any]) -> Roles:
        return {
            MatmulRole.INPUTS: inputs[0],
            MatmulRole.INPUT_SCALES: inputs[1:],
            MatmulRole.WEIGHTS: [arrays[name] for name in names],
            MatmulRole.WEIGHT_SCALES: [arrays.get(name + SCALES) for name in names],
            MatmulRole.BIASES: [arrays.get(f"{name}_bias") for name in names],
            MatmulRole.GROUP_SIZES: rows.group_sizes,
            MatmulRole.TILE_COUNTER: Like((1,), np.int32),
        }

    up = of_matmul(settings.kind._inputs, inputs) | {
        MatmulRole.INPUT_TOKENS: rows.row_tokens,
        MatmulRole.ROW_WEIGHTS: roles.get(PassRole.ROW_WEIGHTS),
        MatmulRole.ACTIVATED: activated[0],
        MatmulRole.ACTIVATED_SCALES: activated[1:],
    }
    down = of_matmul(("down",), activated) | {MatmulRole.OUTPUTS: terms}
    attributes = functools.partial(
        cuda.matmul_attributes, settings.product("outputs", [arrays["up"]]), settings.dtype
    )
    launch = functools.partial(
        cuda.call,
        "forward_pass",
        router=_router_attributes(inference),
        up=attributes(len(settings.kind._inputs), settings.kind._in_kernels()),
        down=attributes(1),
        is_small=inference.is_small,
    )
    roles = roles | {PassRole.COUNTERS: Like((constants.PASS_COUNTERS,), np.int32)}
    return call_by_roles(launch, {"": roles, "up_": up, "down_": down})


def _router_roles(arrays: Arrays) -> Roles:
    (tokens, hidden), columns = arrays["router_x"].shape, arrays["router"].shape[1]
    parts, runs = -(-hidden // constants.ROUTER_ROWS), -(-tokens // constants.ROUTER_TOKENS)
    return {role: arrays.get(name) for name, role in _ROUTER_OPERANDS.items()} | {
        PassRole.PARTIAL_LOGITS: Like((parts, tokens, columns), np.float32),
        PassRole.COUNTDOWNS: Like((runs + 1, 2), np.uint32),
        PassRole.LOGITS: arrays["logits"],
        PassRole.EXPERT_IDS: arrays["expert_ids"],
    }


def _router_attributes(inference: Inference) -> dict[str, Any]:
    """RouterAttributes in ffi/xla/pass_frame.h, which are not read without a routing."""
    routing = inference.routing or Routing(Router(), 0, False, 0)
    router = routing.router
    integers = {
        "score": constants.RouterScore[router.score.upper()],
        "num_groups": router.num_groups,
        "top_groups": router.top_groups or router.num_groups,
        "scores_per_group": min(router.scores_per_group, constants.MOST_ROUTER_COLUMNS),
        "experts": routing.experts,
        "slots": _all_slots(inference),
    }
    floats = {"logit_cap": router.logit_cap or 0, "epsilon": router.epsilon, "scale": router.scale}
    return {
        **{name: np.int32(value) for name, value in integers.items()},
        **{name: np.float32(value) for name, value in floats.items()},
        "selects_by_scores": routers.selects_by_scores(router),
        "normalizes": routing.normalizes,
    }


inference_p = define("inference", _shapes, _run)
