"""The custom call behind every exchange between ranks."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_moe_comm._base import constants
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._plan import Team
from jax_moe_comm._runtime.native import target_name
from jax_moe_comm._transports.cuda import overlap
from jax_moe_comm._transports.cuda.rows import Rows

Array = jax.Array

# Peers cannot read a constant, so the handler copies it to scratch memory. Whether an operand is
# one is known only then, so there is room for every operand up to this size.
_LARGEST_COPIED_BYTES = 64 << 20


def custom_call(
    name: str,
    team: Team,
    operands: list[Array],
    shapes: list[Any],
    fields: list[Rows],
    *,
    moved_rows: int,
    shared: list[Array],
    staged: Sequence[int] = (),
    aliases: Mapping[int, int] | None = None,
    largest_copied_bytes: float = _LARGEST_COPIED_BYTES,
    collective: str | None = None,
    **attributes: Any,
) -> list[Array]:
    """Calls the handler of that name, which gives results of `shapes`.

    Args:
      fields: the formats of the rows that it moves.
      moved_rows: about how many of each, from which an overlapping call's time is estimated.
      shared: the operands that peers read on `direct`.
      staged: for each of `fields`, the scratch memory that it needs on `direct`.
      aliases: for the index of an operand, that of the result which takes over its buffer.
      largest_copied_bytes: a shared operand of up to this size may be a constant.
      collective: as in `Path`.
      **attributes: the handler's own.
    """
    transport = team.transport
    is_direct = transport == "direct"
    sizes = (operand.size * operand.dtype.itemsize for operand in shared)
    copied = [size for size in sizes if size <= largest_copied_bytes]
    *area_starts, scratch_bytes = _scratch_layout(staged, copied) if is_direct else (0, 0)
    call = {
        "group": np.int64(team.key),
        "transport": np.int64(constants.Transport["DIRECT" if is_direct else "STREAM"]),
        "collective": collective or "a call",  # See ffi/runtime/error_message.h.
        "tag": np.int64(zlib.crc32(" ".join(str(field.dtype) for field in fields).encode())),
    }
    # An attribute cannot be empty.
    formats = np.array([value for field in fields for value in field.format()] or [0], np.int64)
    attributes["scratch_areas"] = np.array(area_starts, np.int64)
    position = _position_p.bind()
    if overlaps := team.overlap_sms > 0:
        position = overlap.announce(team, position)
    # It is never empty, since the handler tells ranks that share a GPU apart by its address.
    scratch = jax.ShapeDtypeStruct((max(scratch_bytes, 1),), np.uint8)
    ffi_call = jax.ffi.ffi_call(
        target_name(transport, name + _handler_variant(team)),
        [scratch, *shapes],
        has_side_effect=True,
        input_output_aliases={
            1 + operand: 1 + result for operand, result in (aliases or {}).items()
        },
    )

    def run(*operands: Array) -> Sequence[Array]:
        return ffi_call(*operands, call=call, formats=formats, **attributes)[1:]

    if overlaps:
        row_bytes = moved_rows * sum(field.row_bytes for field in fields)
        results = overlap.run(team, run, [position, *operands], shapes, row_bytes)
    else:
        # The two barriers keep XLA's dynamic-slice fusion from taking the call in, which it would
        # try wherever an operand or a result is a slice, as in a scan. It would ignore the alias,
        # let an operand overlap a result, and leave the original call beside the fused one.
        results = lax.optimization_barrier(run(position, *lax.optimization_barrier(operands)))
    # JAX takes a custom call's results to be alike on all ranks, which a loop's carry is not.
    return vary(list(results), varying_axes(operands[0]))


def _scratch_layout(staged: Sequence[int], copied: list[int]) -> list[int]:
    """Where each field's area starts, where the room for copies does, and where that ends.

    This alone lays out the scratch memory. The handler only checks that what it stores fits.
    """

    def aligned(size: int) -> int:
        return size + -size % constants.SCRATCH_ALIGNMENT

    copies = sum(map(aligned, copied))
    return list(itertools.accumulate([*map(aligned, staged), copies], initial=0))


def _handler_variant(team: Team) -> str:
    """XLA may record a call in a graph only if nothing is to happen on the host around it."""
    if team.overlap_sms:
        return "_async"
    return "" if team.shares_a_process else "_capturable"


# The device's flat index in the running program's mesh. `lax.axis_index` would compute it from the
# same instruction, but in a kernel of its own.
_position_p = Primitive("moe_position")
_position_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(np.uint32)))
mlir.register_lowering(_position_p, lambda context: [stablehlo.partition_id()])
