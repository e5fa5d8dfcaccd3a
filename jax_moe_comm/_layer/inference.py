"""When the experts take the kernels that only serve inference, and how a small batch gets there."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_moe_comm._base import constants
from jax_moe_comm._base.compat import default_matmul_precision
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._experts import Inference, Routing, Settings, infer
from jax_moe_comm._group import Group
from jax_moe_comm._layer import local_experts
from jax_moe_comm._layer.usage import Usage, usage_of_one_rank
from jax_moe_comm._matmul import cuda
from jax_moe_comm._ops import names
from jax_moe_comm._parts.experts import ExpertKind
from jax_moe_comm._parts.lora import has_adapters
from jax_moe_comm._parts.quantization import is_quantized
from jax_moe_comm._parts.routers import Router
from jax_moe_comm._plan import Team

Array = jax.Array
Arrays = Mapping[str, Any]


def unless_differentiated(
    quick: Callable[..., Any], general: Callable[..., Any], *operands: Any
) -> Any:
    """`quick(*operands)`, but `general` takes its place wherever JAX differentiates it."""
    function = jax.custom_jvp(quick)

    def with_tangents(primals: Any, tangents: Any) -> Any:
        (values, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        # Frozen arrays must stay constants, or they would cost their gradients' kernels.
        places = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def of_changed(*changed: Array) -> Any:
            given = dict(zip(places, changed, strict=True))
            leaves = (given.get(i, value) for i, value in enumerate(values))
            return general(*jax.tree.unflatten(structure, leaves))

        return jax.jvp(of_changed, [values[i] for i in places], [changes[i] for i in places])

    function.defjvp(with_tangents, symbolic_zeros=True)
    return function(*operands)


def has_kernels(team: Team, dtype: Any, params: Arrays) -> bool:
    """Whether `infer` can take experts of a built-in kind with these arrays."""
    multiple = (
        constants.FP8_WIDTH_MULTIPLE if is_quantized(params) else constants.MATMUL_WIDTH_MULTIPLE
    )
    fits = dtype in cuda.DTYPES and all(n and n % multiple == 0 for n in params["up"].shape[1:])
    return team.has_kernels and fits and not has_adapters(params)


def is_small(team: Team, x: Any, top_k: int, params: Arrays) -> bool:
    """For a batch that drops nothing, has no wire, and is not worth balancing."""
    tokens, width = x.shape
    if not (has_kernels(team, x.dtype, params) and 1 <= tokens <= constants.MOST_SMALL_TOKENS):
        return False
    if team.size == 1:
        return True

    def messages(*field_bytes: int) -> int:
        return sum(-(-size // constants.LONG_MESSAGE_BYTES) for size in field_bytes)

    row_bytes = width * x.dtype.itemsize
    sent = (width, 4 * -(-width // constants.FP8_BLOCK)) if is_quantized(params) else (row_bytes,)
    cells = team.size * tokens * max(messages(*sent, 4 * top_k), messages(row_bytes))
    return (
        team.transport in ("direct", "stream")
        and not team.overlap_sms  # That asks for the calls to run beside other work instead.
        and cells * constants.LONG_CELL_BYTES <= constants.CELLS_BYTES
        and tokens * top_k
        <= min(constants.MAX_BODY_WORDS, constants.MOST_SMALL_CHOICES // team.size)
    )


def fits_router_kernel(router: Router, arrays: Arrays) -> bool:
    """`arrays` are the router's own floats."""
    return (
        arrays["router"].shape[1] <= constants.MOST_ROUTER_COLUMNS
        and router.num_groups <= constants.MOST_ROUTER_GROUPS
        and all(array.dtype in cuda.DTYPES for array in arrays.values())
    )


def small_batch(
    ep: Group,
    kind: ExpertKind,
    x: Array,
    choosing: Arrays,
    params: Arrays,
    weight_inputs: bool,
    routing: Routing | None = None,
) -> tuple[Array, Usage, dict[str, Array]]:
    """`choosing` has "ids" and "weights", or the operands of a `routing`, as `infer` takes them.

    The last result has all that `infer` returns.
    """
    team, slots = ep._team_for("routed_experts"), len(params["up"])
    x, choosing = vary_alike((x, choosing), team.axes)
    choices = len(x) * (routing.top_k if routing else choosing["ids"].shape[1])
    precision = default_matmul_precision()
    settings = Settings(kind, x.dtype, ep.size * choices, (slots,), True, precision, 0, choices)
    inference = Inference(settings, True, team if ep.size > 1 else None, routing, weight_inputs)
    arrays = local_experts.by_slot(ep, local_experts.rounded_like(x, params), None, False)
    results = infer(inference, {**arrays, **choosing, "x": x})
    sizes = results["group_sizes"]
    if ep.size == 1:
        usage = usage_of_one_rank({**choosing, **results}["ids"], sizes)
    else:
        usage = Usage(
            results["expert_load"], results["invalid"], sizes.sum(keepdims=True, dtype=jnp.int32)
        )
    return names.name_output(results["y"]), usage, results
