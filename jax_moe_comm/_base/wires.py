"""The wires that users can name, and the one for `dequantize=False`, which they cannot."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_comm._base import constants
from jax_moe_comm._base.constants import FP8_BLOCK

Wire = str | None
Wires = tuple[Wire, ...]

WIRES = tuple(None if wire.name == "PLAIN" else wire.name.lower() for wire in constants.Wire)
# A matrix on this wire arrives as two: its e4m3 codes, and their scales.
FP8_KEPT = "fp8_kept"


def check_wire(wire: Any, context: str = "") -> None:
    if not (wire is None or isinstance(wire, str)) or wire not in WIRES:
        raise ValueError(f"wire must be one of {WIRES}{context}, but got {wire!r}")


def arriving_shapes(rows: int, matrix: Any, wire: Wire) -> list[jax.ShapeDtypeStruct]:
    """What so many rows like those of `matrix` arrive as."""
    width = matrix.shape[1]
    if wire != FP8_KEPT:
        return [jax.ShapeDtypeStruct((rows, width), matrix.dtype)]
    return [
        jax.ShapeDtypeStruct((rows, width), jnp.float8_e4m3fn),
        jax.ShapeDtypeStruct((rows, -(-width // FP8_BLOCK)), jnp.float32),
    ]
