"""The portable transport, made of `jax.lax` collectives."""

from jax_moe_comm._transports.xla.balance import choose_slots
from jax_moe_comm._transports.xla.calls import (
    combine,
    dispatch,
    dispatch_splits,
    redispatch,
    weighted_redispatch,
)
from jax_moe_comm._transports.xla.slices import copy_slices, reduce_slices

__all__ = [
    "choose_slots",
    "combine",
    "copy_slices",
    "dispatch",
    "dispatch_splits",
    "redispatch",
    "reduce_slices",
    "weighted_redispatch",
]
