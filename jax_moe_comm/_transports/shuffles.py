"""Patterns of whole arrays: as XLA's own collectives, or as placements for the CUDA kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_moe_comm._base.bits import from_bits, to_bits
from jax_moe_comm._base.checks import MAX_TOP_K
from jax_moe_comm._plan import Kind, Path, Pattern, Placement, RowLayout, Team, sum_dtype
from jax_moe_comm._transports import cuda, domains
from jax_moe_comm._transports.xla.calls import swap

Array = jax.Array

# Arrays are cut into tiles of up to this size, which the kernels hand out to their warps as rows.
_TILE_BYTES = 4096


def run(team: Team, pattern: Pattern, x: Array) -> Array:
    """For an `all_to_all`, `team` may also be one hop of a group."""
    if x.size == 0:
        return x
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if team.transport == "xla":
        moved = _with_collectives(team, pattern, _padded(x, max(8 // bits, 1)))
    else:
        width = _tile_width(x.shape[1], bits)
        moved = _along_a_placement(team, pattern, _padded(x, width).reshape(-1, width))
    return moved.reshape(len(x), -1)[:, : x.shape[1]]


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple)))


def _tile_width(values: int, bits: int) -> int:
    """One that divides `values`, unless that would make tiles tiny or cut a 32-bit word."""
    most = _TILE_BYTES * 8 // bits
    if values <= most:
        return values + -values % max(32 // bits, 1)
    divisor = math.gcd(values, most)
    return divisor if divisor >= most // 8 else most


def _with_collectives(team: Team, pattern: Pattern, x: Array) -> Array:
    is_root = lax.axis_index(team.axes) == pattern.root
    if team.hops:
        x = from_bits(domains.after_inner_barrier(team, pattern.collective, to_bits(x)), x.dtype)
    if pattern.name == "reduce":
        return jnp.where(is_root, lax.psum(x.astype(sum_dtype(x.dtype)), team.axes), 0).astype(
            x.dtype
        )
    bits = to_bits(x)
    if pattern.name == "all_to_all":
        bits = swap(team, bits)
    elif pattern.name == "broadcast":
        # NCCL adds no 16-bit integers.
        words = bits.astype(jnp.uint32) if bits.dtype == jnp.uint16 else bits
        bits = lax.psum(jnp.where(is_root, words, 0), team.axes).astype(bits.dtype)
    else:
        # ppermute numbers ranks in the order of the mesh's axes, whatever order it is given.
        mesh = jax.sharding.get_abstract_mesh()
        axes = sorted(team.axes, key=mesh.axis_names.index)
        numbers = np.arange(team.size).reshape([mesh.shape[axis] for axis in axes])
        number = numbers.transpose([axes.index(axis) for axis in team.axes]).ravel().tolist()
        bits = lax.ppermute(bits, tuple(axes), [(number[a], number[b]) for a, b in pattern.pairs])
    return from_bits(bits, x.dtype)


def _along_a_placement(team: Team, pattern: Pattern, tiles: Array) -> Array:
    rank, count = lax.axis_index(team.axes) // (team.stride or 1) % team.size, len(tiles)
    path = Path(team, RowLayout(Kind.PER_RANK, (count,), 1, True), pattern.collective)
    index = jnp.arange(count, dtype=jnp.int32)[:, None]

    def placement(ranks: Array, rows: Array, filled: Array | int = count) -> Placement:
        ranks, rows = jnp.broadcast_arrays(ranks, rows)
        return Placement(ranks, rows, jnp.full(1, filled, jnp.int32))

    if pattern.name == "broadcast":  # Every rank pulls, so their number has no limit.
        return cuda.combine(path, placement(jnp.int32(pattern.root), index), tiles, None, None)
    if pattern.name == "reduce":
        total = jnp.zeros(tiles.shape, sum_dtype(tiles.dtype))
        for first in range(0, team.size, MAX_TOP_K):
            sources = jnp.arange(first, min(first + MAX_TOP_K, team.size), dtype=jnp.int32)
            sums = placement(jnp.where(rank == pattern.root, sources, -1), index)
            total += cuda.combine(path, sums, tiles, None, None).astype(total.dtype)
        return total.astype(tiles.dtype)
    if pattern.name == "all_to_all":
        share = count // team.size
        moves = placement(index // share, rank * share + index % share)
    else:
        destinations, filled = np.full(team.size, -1, np.int32), np.zeros(team.size, np.int32)
        for source, destination in pattern.pairs:
            destinations[source], filled[destination] = destination, count
        moves = placement(jnp.asarray(destinations)[rank], index, jnp.asarray(filled)[rank])
    return cuda.redispatch(path, moves, [tiles], [None])[0]
