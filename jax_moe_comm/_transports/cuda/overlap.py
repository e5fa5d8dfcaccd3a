"""Runs a native call on XLA's collective stream, where it may overlap other computation.

XLA turns the call into a start and a done, and its latency-hiding scheduler puts independent work
between the two. It keeps the buffers alive meanwhile, and runs nothing else on that stream, NCCL's
kernels included. Much here suits that scheduler's heuristics, so
tests/transports/test_schedules.py checks the schedules that it makes.
"""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jax_moe_comm._base.compat import lowering_device
from jax_moe_comm._plan import Team

Array = jax.Array
Context = mlir.LoweringRuleContext
Tree = TypeVar("Tree")

# XLA assumes that every call takes this long, and would put that much work beside the last one.
_ASSUMED_NS = 5_000_000
_LAUNCH_NS, _BYTES_PER_NS_AND_SM = 10_000, 28
_SCHEDULER_FLAG = "xla_gpu_enable_latency_hiding_scheduler"

_reasons_given: set[str] = set()


def announce(team: Team, position: Array) -> Array:
    """Returns the rank's position, in a way that prepares the program for overlapping calls."""
    position = _announce_p.bind(position)
    if jax.__version_info__ >= (0, 12):
        return position
    # Older schedulers skip a computation that has no collective of XLA's own. All calls make the
    # same one, so XLA keeps only one in a computation.
    return _send_to_self(team, position)


def run(
    team: Team, call: Callable[..., Any], operands: list[Array], shapes: list[Any], row_bytes: int
) -> list[Array]:
    """Makes the custom call `call(*operands)`, whose rows have about `row_bytes` in all."""
    estimate = _LAUNCH_NS + row_bytes // (team.overlap_sms * _BYTES_PER_NS_AND_SM)
    # The scheduler takes the metadata for the time of the done, and fills the rest with other work.
    done_ns = max(_ASSUMED_NS - estimate, 0)
    results = _async_call_p.bind(*operands, call=call, shapes=tuple(shapes), done_ns=done_ns)
    if len(results) == 1:
        return results
    # Each get-tuple-element of the call inherits its attributes, and jax 0.11 then makes it a start
    # and a done too. The first barrier takes the whole tuple, which leaves none, and the other two
    # keep XLA from pruning the elements that go unused.
    results = _barrier(results)
    return _after(results, _after(operands[0], results))


def _after(earlier: Any, values: Tree) -> Tree:
    """`values`, which XLA may use only once it has `earlier`. That must have another use too."""
    return _barrier((values, earlier))[0]


def _send_to_self(team: Team, word: Array) -> Array:
    """A collective of XLA's own that takes a copy on each device, and no NCCL."""
    axis = team.axes[0]
    return lax.ppermute(word, axis, [(i, i) for i in range(lax.axis_size(axis))])


def _barrier(values: Tree) -> Tree:
    # One that took no time would look like a stall to the scheduler, which would fill that with the
    # work that could run beside a call.
    with set_xla_metadata(latency_metadata=1000):
        return lax.optimization_barrier(values)


def obstacle(device: Any) -> str | None:
    """Why XLA will not run its latency-hiding scheduler for `device`, as far as one can tell."""
    if values := re.findall(rf"--{_SCHEDULER_FLAG}(?:=(\w+))?", os.environ.get("XLA_FLAGS", "")):
        is_off = values[-1].lower() in ("false", "0")
        return f"XLA_FLAGS turns --{_SCHEDULER_FLAG} off" if is_off else None
    capability = getattr(device, "compute_capability", "9.0")
    if capability.partition(".")[0] in ("9", "10"):
        return None
    return f"for compute capability {capability}, XLA needs XLA_FLAGS=--{_SCHEDULER_FLAG}=true"


def _lower_announce(context: Context, position: Any) -> list[Any]:
    if (reason := obstacle(lowering_device(context))) and reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"jax_moe_comm's calls will not overlap computation: {reason}", stacklevel=1)
    return [position]


def _lower_async_call(
    context: Context, *operands: Any, call: Any, shapes: Any, done_ns: int
) -> Any:
    """What `compute_on` lowers to, and the metadata for the scheduler, which that would drop."""
    module = context.module_context
    dialect: Any = func  # Its type stubs lack the constructors that MLIR adds in Python.
    types = [ir.RankedTensorType.get(s.shape, mlir.dtype_to_ir_type(s.dtype)) for s in shapes]
    signature = ir.FunctionType.get([operand.type for operand in operands], types)
    function = dialect.FuncOp("moe_async_call", signature, visibility="private", ip=module.ip)
    module.symbol_table.insert(function)  # This makes its name unique.
    with ir.InsertionPoint(block := function.add_entry_block()):
        dialect.ReturnOp(mlir.lower_fun(call, multiple_results=True)(context, *block.arguments))
    operation = dialect.CallOp(function, list(operands))
    attributes = {
        "_xla_stream_annotation": "collective",
        "inlineable": "false",
        "latency_metadata": str(done_ns),
    }
    operation.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(attributes)
    return operation.results


_announce_p = Primitive("moe_announce_overlap")
_announce_p.def_abstract_eval(lambda position: position)
mlir.register_lowering(_announce_p, _lower_announce)

_async_call_p = Primitive("moe_async_call")
_async_call_p.multiple_results = True
_async_call_p.def_abstract_eval(
    lambda *_, shapes, **params: [jax.core.ShapedArray(s.shape, s.dtype) for s in shapes]
)
mlir.register_lowering(_async_call_p, _lower_async_call)
