"""Slices in `jax.lax` collectives: each rank asks the others for the rows that its output needs.

A row of the output has one source, so slices that overlap in the operand need no extra work. A rank
asks for each row once, however many of its slices hold it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.bits import from_bits, poisoned_unless, to_bits
from jax_moe_comm._base.compat import varying_axes
from jax_moe_comm._base.indexing import add_rows, count, exclusive_sum, pick_rows, put
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._plan import Team, sum_dtype
from jax_moe_comm._transports.slices import Slices
from jax_moe_comm._transports.xla import rounds
from jax_moe_comm._transports.xla.calls import room_per_rank, swap

Array = jax.Array


def copy_slices(team: Team, slices: Slices, x: Array, base: Array) -> Array:
    def step(seats: Array, requests: Array, out: Array) -> Array:
        return pick_rows(swap(team, pick_rows(to_bits(x), requests)), seats, out)

    if x.size and base.size:
        bits = _in_rounds(team, slices, len(x), len(base), step, to_bits(base))
        base = from_bits(bits, base.dtype)
    return poisoned_unless(slices.is_sound, base)


def reduce_slices(team: Team, slices: Slices, y: Array, rows: int) -> Array:
    wide = sum_dtype(y.dtype)

    def step(seats: Array, requests: Array, sums: Array) -> Array:
        # No request is below -1. Constant zeros would be written early, for all rounds at once.
        zeros = jnp.broadcast_to((requests < -1)[:, None], (len(requests), y.shape[1]))
        own_sums = add_rows(zeros.astype(wide), seats, y).astype(y.dtype)
        return add_rows(sums, requests, from_bits(swap(team, to_bits(own_sums)), y.dtype))

    sums = vary(jnp.zeros((rows, y.shape[1]), wide), varying_axes(y))
    if sums.size and y.size:
        sums = _in_rounds(team, slices, rows, len(y), step, sums)
    return poisoned_unless(slices.is_sound, sums.astype(y.dtype))


def _in_rounds(
    team: Team,
    slices: Slices,
    operand_rows: int,
    output_rows: int,
    step: Callable[[Array, Array, Array], Array],
    state: Array,
) -> Array:
    """Calls `step(seats, requests, state)` for each `all_to_all` that the slices need.

    A seat is a row of its buffers. `seats` has the seat of each row of this rank's output, and
    `requests` the row of this rank's operand that belongs in each seat. Both are -1 where unused.
    """
    arrival = slices.arrival_of_row(output_rows)
    sources = jnp.where(arrival >= 0, arrival // (len(slices.sizes) // team.size), team.size)
    shifts = slices.arriving_starts - slices.arriving_targets
    wanted = lax.iota(jnp.int32, output_rows) + pick_rows(shifts, arrival)
    positions = jnp.where(arrival >= 0, _positions_of_distinct(sources, wanted, team.size + 1), -1)
    most = min(operand_rows, output_rows)
    room = room_per_rank(most, most / team.size)

    def run_round(index: Array | int, state: Array) -> Array:
        seats = jnp.where(positions // room == index, sources * room + positions % room, -1)
        requests = put(jnp.full(team.size * room, -1, jnp.int32), seats, wanted)
        return step(seats, swap(team, requests), state)

    if room == most:
        return run_round(0, state)
    needed = lax.pmax(positions.max() // room + 1, team.axes)
    return rounds.repeat(run_round, state, range(-(-most // room)), needed)


def _positions_of_distinct(buckets: Array, values: Array, size: int) -> Array:
    """For each entry, the number of distinct smaller values in its bucket, of `size` buckets."""
    places = lax.iota(jnp.int32, len(values))
    buckets, values, order = lax.sort((buckets, values, places), num_keys=2)
    is_new = (places == 0) | (buckets != jnp.roll(buckets, 1)) | (values != jnp.roll(values, 1))
    starts = exclusive_sum(count(jnp.where(is_new, buckets, -1), size))
    positions = lax.cumsum(is_new.astype(jnp.int32)) - 1 - starts[buckets]
    return jnp.zeros_like(positions).at[order].set(positions, unique_indices=True)
