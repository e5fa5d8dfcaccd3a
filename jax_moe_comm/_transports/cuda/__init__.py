"""The transports with kernels: each operation is one custom call.

Those that involve peers go to ffi/xla/handlers.cc, and the others to ffi/xla/local_handlers.cc.
"""

from jax_moe_comm._transports.cuda.balance import add_gradients, choose_slots, lend
from jax_moe_comm._transports.cuda.calls import (
    combine,
    dispatch,
    dispatch_splits,
    overwrite,
    redispatch,
    weighted_redispatch,
)
from jax_moe_comm._transports.cuda.rows import FLOAT_TYPES
from jax_moe_comm._transports.cuda.slices import copy_slices, reduce_slices

__all__ = [
    "FLOAT_TYPES",
    "add_gradients",
    "choose_slots",
    "combine",
    "copy_slices",
    "dispatch",
    "dispatch_splits",
    "lend",
    "overwrite",
    "redispatch",
    "reduce_slices",
    "weighted_redispatch",
]
