"""Moving a layer's experts to the slots of a plan."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jax_moe_comm._base import checks
from jax_moe_comm._layer.definition import Definition


def with_plan(layer: Definition, arrays: Mapping[str, Any], slot_experts: Any) -> dict[str, Any]:
    """The arrays that change: those of the experts, and the plan itself."""
    plan = checks.int32_array("slot_experts", slot_experts)
    if not isinstance(slot_experts, jax.core.Tracer):
        _check_complete(np.asarray(slot_experts), layer.sizes["E"])
    table = layer.table
    by_expert = {n: arrays[n] for n in arrays if n not in table or table[n].is_by_expert}
    return _move(layer, by_expert, plan, arrays.get("slot_experts"))


@functools.partial(jax.jit, static_argnums=0)
def _move(layer: Definition, by_expert: dict[str, Any], plan: Any, old_plan: Any) -> dict[str, Any]:
    def move(by_expert: Any, plan: Any, old_plan: Any) -> dict[str, Any]:
        return layer.axes.group.move_experts(by_expert, plan, old_plan) | {"slot_experts": plan}

    specs = layer.specs(by_expert)
    mapped = layer.axes.shard_map(move, (specs, P(), P()), specs | {"slot_experts": P()})
    return mapped(by_expert, plan, old_plan)


def _check_complete(plan: np.ndarray, experts: int) -> None:
    if (unknown := plan[plan >= experts]).size:
        raise ValueError(f"slot_experts holds expert {unknown[0]}, but the layer has {experts}")
    if (missing := np.setdiff1d(np.arange(experts), plan)).size:
        raise ValueError(f"slot_experts must hold every expert, but lacks {missing.tolist()}")
