"""Moving values between tokens, choices and rows, with derivatives of a fixed order of sums.

The transpose of a gather is a scatter-add, which on GPUs adds in any order. But a sorting has the
indices for both directions, so here the transpose is a gather too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.indexing import add_rows, pick_rows
from jax_moe_comm._base.sharding import vary, vary_alike
from jax_moe_comm._experts.steps import Sorted
from jax_moe_comm._ops.primitive import Shapes, define
from jax_moe_comm._plan import sum_dtype

Array = jax.Array


def tokens_to_rows(rows: Sorted, x: Array) -> Array:
    """`[U, H]` to `[M, H]`, with zeros in the unused rows."""
    return _regroup(rows.row_tokens[:, None], rows.choice_rows, x)


def rows_to_tokens(rows: Sorted, terms: Array) -> Array:
    """`[M, H]` to the `[U, H]` sums of each token's rows."""
    return _regroup(rows.choice_rows, rows.row_tokens[:, None], terms)


def choices_to_rows(rows: Sorted, values: Array) -> Array:
    """`[U, k]` to `[M]`, with zeros in the unused rows."""
    tables = rows.row_choices[:, None], rows.choice_rows.reshape(-1, 1)
    return _regroup(*tables, values.reshape(-1, 1))[:, 0]


def rows_to_choices(rows: Sorted, values: Array) -> Array:
    """`[M]` to `[U, k]`, with zeros for the choices that have no row."""
    tables = rows.choice_rows.reshape(-1, 1), rows.row_choices[:, None]
    return _regroup(*tables, values[:, None]).reshape(rows.choice_rows.shape)


# The primitive. Row i of its result is the sum of the rows `sources[i]` of `x`, and `targets` lists
# the same pairs from the side of `x`. One of the two has a single column.


def _regroup(sources: Array, targets: Array, x: Array) -> Array:
    return regroup_p.bind(*vary_alike((sources, targets, x), ()))[0]


def _shapes(sources: Any, targets: Any, x: Any) -> Shapes:
    return [jax.ShapeDtypeStruct((sources.shape[0], x.shape[1]), x.dtype)]


def _run(sources: Array, targets: Array, x: Array) -> list[Array]:
    if sources.shape[1] == 1:
        return [pick_rows(x, sources[:, 0])]
    wide = sum_dtype(x.dtype)

    def by_gathers() -> Array:
        terms = (pick_rows(x, column).astype(wide) for column in jnp.unstack(sources, axis=1))
        return functools.reduce(lax.add, terms)

    def by_scatter() -> Array:  # It touches each row once, though most choices may have none.
        zeros = vary(jnp.zeros((len(sources), x.shape[1]), wide), varying_axes(x))
        return add_rows(zeros, targets[:, 0], x)

    sums = lax.platform_dependent(cpu=by_scatter, tpu=by_scatter, default=by_gathers)
    return [sums.astype(x.dtype)]


def _jvp(primals: Any, tangents: Any) -> Any:
    sources, targets, _ = primals
    return [_regroup(*primals)], [_regroup(sources, targets, ad.instantiate_zeros(tangents[2]))]


def _transpose(cotangents: Any, sources: Array, targets: Array, x: Any) -> Any:
    return None, None, _regroup(targets, sources, ad.instantiate_zeros(cotangents[0]))


regroup_p = define("regroup", _shapes, _run, lambda: slice(2, None))
ad.primitive_jvps[regroup_p] = _jvp
ad.primitive_transposes[regroup_p] = _transpose
