"""Picking rows on one rank, with a transpose that gives the same bits in every run.

The transpose of `x[indices]` is a scatter-add, which on GPUs adds repeated indices in any order and
in the rows' own dtype.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_moe_comm._base.bits import from_bits, poisoned_unless, to_bits
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.indexing import add_rows, pick_rows
from jax_moe_comm._base.sharding import vary, vary_alike
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._plan import sum_dtype

Array = jax.Array


def pick(x: Array, indices: Array, is_sound: Array) -> Array:
    """`x[indices]`, with zeros where an index is -1.

    Unless `is_sound`, the result is poisoned, and so are its derivatives in both directions.
    """
    # Some operations on empty arrays forget to vary.
    operands = vary_alike((indices, is_sound, x), ())
    return pick_p.bind(*operands, rows=len(indices), transposed=False)[0]


def _shapes(indices: Any, is_sound: Any, x: Any, *, rows: int, transposed: bool) -> Shapes:
    return [jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype)]


def _run(indices: Array, is_sound: Array, x: Array, *, rows: int, transposed: bool) -> list[Array]:
    if rows == 0 or len(x) == 0:
        result = jnp.zeros((rows, x.shape[1]), x.dtype)
    elif transposed:
        zeros = vary(jnp.zeros((rows, x.shape[1]), sum_dtype(x.dtype)), varying_axes(x))
        result = add_rows(zeros, indices, x).astype(x.dtype)
    else:
        result = from_bits(pick_rows(to_bits(x), indices), x.dtype)
    return [poisoned_unless(is_sound, result)]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    tangent = ad.instantiate_zeros(tangents[-1])
    return pick_p.bind(*primals, **params), pick_p.bind(*primals[:-1], tangent, **params)


def _transpose(
    cotangents: Any, indices: Array, is_sound: Array, x: Any, *, rows: int, transposed: bool
) -> Any:
    operands = indices, is_sound, ad.instantiate_zeros(cotangents[0])
    return None, None, *pick_p.bind(*operands, rows=x.aval.shape[0], transposed=not transposed)


pick_p = define("pick", _shapes, _run, lambda **_: slice(2, None))
ad.primitive_jvps[pick_p] = _jvp
ad.primitive_transposes[pick_p] = _transpose
