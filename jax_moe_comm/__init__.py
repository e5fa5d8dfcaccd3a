"""Expert parallelism for Mixture-of-Experts models in JAX."""

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._collectives.splits import Received
from jax_moe_comm._group import Group
from jax_moe_comm._layer.layer import Layer
from jax_moe_comm._layer.routed import routed_experts
from jax_moe_comm._layer.saving import save_pretrained
from jax_moe_comm._layer.slot_planner import plan_slots
from jax_moe_comm._layer.statistics import Details, Stats
from jax_moe_comm._layer.usage import Usage
from jax_moe_comm._layouts import PerExpert, PerRank, Ragged
from jax_moe_comm._matmul import grouped_matmul
from jax_moe_comm._parts.experts import ClampedSwiGLU, GeGLU, SharedExperts, SquaredReLU, SwiGLU
from jax_moe_comm._parts.lora import LoRA
from jax_moe_comm._parts.routers import Router
from jax_moe_comm._quantized import Quantized
from jax_moe_comm._route import Route
from jax_moe_comm._runtime.native import CUSTOM_CALLS
from jax_moe_comm._runtime.selection import available_transports
from jax_moe_comm._runtime.waits import WaitStats

__all__ = [
    "CUSTOM_CALLS",
    "ClampedSwiGLU",
    "CommError",
    "Details",
    "GeGLU",
    "Group",
    "Layer",
    "LoRA",
    "PerExpert",
    "PerRank",
    "Quantized",
    "Ragged",
    "Received",
    "Route",
    "Router",
    "SharedExperts",
    "SquaredReLU",
    "Stats",
    "SwiGLU",
    "Usage",
    "WaitStats",
    "available_transports",
    "grouped_matmul",
    "plan_slots",
    "routed_experts",
    "save_pretrained",
]

# A pickle names the module of each class in it, and only this one is sure to stay.
for _class in (
    ClampedSwiGLU,
    CommError,
    Details,
    GeGLU,
    Layer,
    LoRA,
    Router,
    SharedExperts,
    SquaredReLU,
    Stats,
    SwiGLU,
    Usage,
    WaitStats,
):
    _class.__module__ = __name__
