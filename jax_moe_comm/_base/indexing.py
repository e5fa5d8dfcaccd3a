"""Counting, picking and placing on one rank. Throughout, an index of -1 stands for none."""

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array


def exclusive_sum(values: Array, axis: int = 0) -> Array:
    return lax.cumsum(values, axis) - values


def count(buckets: Array, size: int) -> Array:
    """How often each of `size` buckets occurs."""
    counts = jnp.zeros(size, jnp.int32)
    return counts.at[buckets].add(1, mode="drop", wrap_negative_indices=False)


def bucket_of(ends: Array, size: int) -> Array:
    """For each of `size` consecutive entries, how many of the sorted `ends` it is not before."""
    # Not a binary search: ptxas 13.0 miscompiles an unrolled one, and a loop is a kernel a step.
    return lax.cumsum(count(ends, size))


def are_runs_within(splits: Array, size: int) -> Array:
    """Whether consecutive runs of these lengths fit `size` entries."""
    ends = lax.cumsum(jnp.clip(splits.ravel(), 0, size + 1))
    return (splits >= 0).all() & ((ends >= 0) & (ends <= size)).all()


def positions_in_buckets(buckets: Array, size: int) -> Array:
    """For each entry, the number of earlier entries in its bucket."""
    flat = jnp.where(buckets < 0, size, buckets).ravel()
    indices = lax.iota(jnp.int32, flat.size)
    in_order, order = lax.sort_key_val(flat, indices, is_stable=True)
    starts = exclusive_sum(count(flat, size + 1))
    positions = jnp.zeros_like(flat).at[order].set(indices - starts[in_order], unique_indices=True)
    return positions.reshape(buckets.shape)


def put(target: Array, indices: Array | tuple[Array, Array], values: Array) -> Array:
    return target.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def pick_rows(source: Array, indices: Array, others: Array | int = 0) -> Array:
    """`source[indices]`, and `others` where there is no index."""
    picked = source.at[indices].get(mode="clip", wrap_negative_indices=False)
    present = lax.expand_dims(indices >= 0, range(indices.ndim, picked.ndim))
    return jnp.where(present, picked, jnp.asarray(others, picked.dtype))


def add_rows(sums: Array, indices: Array, rows: Array) -> Array:
    """Adds `rows[i]` to `sums[indices[i]]` in the dtype of `sums`, with the same bits in every run.

    A GPU's scatter adds repeated indices in any order, so there each repeat takes a pass.
    """
    return lax.platform_dependent(
        sums, indices, rows, cpu=_add_by_scatter, tpu=_add_by_scatter, default=_add_in_passes
    )


def _add_by_scatter(sums: Array, indices: Array, rows: Array) -> Array:
    return sums.at[indices].add(rows.astype(sums.dtype), mode="drop", wrap_negative_indices=False)


def _add_in_passes(sums: Array, indices: Array, rows: Array) -> Array:
    keys = jnp.where(indices < 0, len(sums), indices)
    _, order = lax.sort_key_val(keys, lax.iota(jnp.int32, len(keys)), is_stable=True)
    repeats = count(indices, len(sums))
    starts = exclusive_sum(repeats)

    def add_next_repeat(repeat: Array, sums: Array) -> Array:
        entries = pick_rows(order, jnp.where(repeat < repeats, starts + repeat, -1), -1)
        return sums + pick_rows(rows, entries).astype(sums.dtype)

    return lax.fori_loop(jnp.int32(0), repeats.max(), add_next_repeat, sums)
