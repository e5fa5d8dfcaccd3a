"""An expert-parallel Mixture-of-Experts layer for Flax NNX, and the parts that it is made of."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("jax_moe_comm.nnx needs Flax, which the flax extra installs")
    raise

from jax_moe_comm._layer.statistics import Details, Stats
from jax_moe_comm._parts.experts import ClampedSwiGLU, GeGLU, SharedExperts, SquaredReLU, SwiGLU
from jax_moe_comm._parts.lora import LoRA
from jax_moe_comm._parts.routers import Router
from jax_moe_comm.nnx._module import MoE

__all__ = [
    "ClampedSwiGLU",
    "Details",
    "GeGLU",
    "LoRA",
    "MoE",
    "Router",
    "SharedExperts",
    "SquaredReLU",
    "Stats",
    "SwiGLU",
]

MoE.__module__ = __name__  # A pickle names the module of each class, and this one is sure to stay.
