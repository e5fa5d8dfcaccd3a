"""The kernels that fill a step's spare slots: one picks their experts, and one lends weights."""

from typing import Any

import jax
import numpy as np

from jax_moe_comm._plan import Team
from jax_moe_comm._runtime.native import target_name
from jax_moe_comm._transports.cuda.custom_call import custom_call
from jax_moe_comm._transports.cuda.rows import Rows

Array = jax.Array


def choose_slots(
    team: Team,
    spare_slots: int,
    domain_size: int,
    room: int,
    ids: Array,
    rows: Array,
    expert_load: Array,
) -> list[Array]:
    shapes = [jax.ShapeDtypeStruct(s, np.int32) for s in (ids.shape, (team.size * spare_slots,))]
    call = jax.ffi.ffi_call(target_name("direct", "choose_slots"), shapes)
    sizes = {"ranks": team.size, "domain_size": domain_size, "room": room}
    return list(call(ids, rows, expert_load, **jax.tree.map(np.int64, sizes)))


def lend(team: Team, spare_experts: Array, own: Array) -> Array:
    spare_slots = len(spare_experts) // team.size
    return _call(team, own, spare_slots, [spare_experts, own], shared=[], adds_gradients=False)


def add_gradients(team: Team, spare_experts: Array, spare: Array, own: Array) -> Array:
    options = {"shared": [spare], "aliases": {2: 0}}
    return _call(team, own, len(spare), [spare_experts, spare, own], adds_gradients=True, **options)


def lending_attributes(
    local_experts: int, spare_slots: int, matrices: int, adds_gradients: bool
) -> dict[str, Any]:
    """LendingAttributes in ffi/xla/fused_frame.h."""
    sizes = {"local_experts": local_experts, "spare_slots": spare_slots, "matrices": matrices}
    return {key: np.int64(size) for key, size in sizes.items()} | {"adds_gradients": adds_gradients}


def _call(
    team: Team,
    own: Array,
    spare_slots: int,
    operands: list[Array],
    adds_gradients: bool,
    **options: Any,
) -> Array:
    rows = Rows.of(own, None, computes=True)
    result = rows.result(len(own) if adds_gradients else spare_slots)
    options["lending"] = lending_attributes(len(own), spare_slots, 1, adds_gradients)
    (moved,) = custom_call(
        "lend", team, operands, [result], [rows], moved_rows=spare_slots, **options
    )
    return moved
