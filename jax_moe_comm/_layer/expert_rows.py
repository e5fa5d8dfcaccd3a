"""Which rows of the experts' arrays a router's choices go to.

Without a plan, expert e is row e, and unused rows follow until every rank has as many. With one,
each row is a slot. An identity expert has no row.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._layer.definition import Definition

Array = jax.Array


def is_identity(layer: Definition, expert_ids: Array) -> Array:
    return (expert_ids >= layer.sizes["E"]) & (expert_ids < layer.sizes["C"])


def of_choices(layer: Definition, arrays: Mapping[str, Array], expert_ids: Array) -> Array:
    """An id that names no expert gets a row past the last, so that it counts as dropped."""
    sizes, ids = layer.sizes, expert_ids
    if sizes["C"] > sizes["E"]:
        ids = jnp.where(is_identity(layer, ids), -1, ids)
    if "S" in sizes:
        return layer.axes.group.slot_ids(ids, arrays["slot_experts"])
    return jnp.where(ids < sizes["E"], ids, sizes["P"]) if sizes["P"] > sizes["E"] else ids


def by_expert(layer: Definition, arrays: Mapping[str, Array], row_counts: Array) -> Array:
    if "S" not in layer.sizes:
        return row_counts[: layer.sizes["E"]]
    # Empty slots hold a negative expert.
    totals = jnp.zeros(layer.sizes["E"], jnp.int32).at[arrays["slot_experts"]]
    return totals.add(row_counts, mode="drop", wrap_negative_indices=False)


def groups(layer: Definition) -> dict[str, Any]:
    """The router's limit on a token's groups, if those are equal runs of rows too."""
    sizes, router = layer.sizes, layer.router
    if router is None or "S" in sizes or not sizes["P"] == sizes["E"] == sizes["C"]:
        return {}
    return {"num_groups": router.num_groups, "top_groups": router.top_groups}


def capacity_factor(layer: Definition) -> float | None:
    """`routed_experts` shares the choices among all rows, but the unused ones get none."""
    if layer.capacity_factor is None or "S" in layer.sizes:
        return layer.capacity_factor
    return layer.capacity_factor * (layer.sizes["P"] / layer.sizes["E"])
