"""The arrays of routed experts whose matrices are stored in fp8."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from jax_moe_comm._parts.weights import MATRICES, Table, Weight

SCALES = "_scales"


def quantized(table: Table) -> dict[str, Weight]:
    """Each matrix lies as `[experts, outputs, inputs]`, and has a scale for each of its blocks."""
    result = {}
    for name, weight in table.items():
        if name in MATRICES:
            experts, inputs, outputs = list(weight.dims)
            roles = weight.roles[0], weight.roles[2], weight.roles[1]
            result[name] = Weight(experts + outputs + inputs, roles, is_trained=False)
            blocks = (outputs + inputs).lower()
            result[name + SCALES] = Weight(experts + blocks, roles, is_trained=False)
        else:
            result[name] = weight
    return result


def is_quantized(names: Collection[str]) -> bool:
    return "up" + SCALES in names


def is_codes_or_scales(name: str, names: Collection[str]) -> bool:
    """These keep their dtypes, whatever that of the tokens."""
    return is_quantized(names) and dtype_of(name) is not None


def dtype_of(name: str) -> Any:
    """None for an array that quantising leaves alone."""
    if name.removesuffix(SCALES) not in MATRICES:
        return None
    return jnp.dtype(jnp.float8_e4m3fn if name in MATRICES else jnp.float32)


def check_dtype(label: str, name: str, dtype: Any) -> None:
    if (needed := dtype_of(name)) is not None and dtype != needed:
        raise TypeError(f"{label} must have dtype {needed} in fp8 experts, but has {dtype}")
