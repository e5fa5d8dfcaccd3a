"""Who borrows what in `balance`, in `jax.lax`. ffi/route/balance.cu decides alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.indexing import exclusive_sum, put
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._plan import Team, local_experts

Array = jax.Array


class _Loans(NamedTuple):
    """A borrower takes the last of the choices that an expert's owner still has."""

    kept: Array  # [R, L]: how many of each expert's choices stay with its owner
    loads: Array  # [R]
    has_borrowed: Array  # [R]
    spare_experts: Array  # [R, S]
    firsts: Array  # [R, S]: the first of its expert's choices that each spare slot takes


def choose_slots(
    team: Team, spare_slots: int, ids: Array, rows: Array, expert_load: Array
) -> list[Array]:
    """`rows` is where a `Ragged` layout without drops would put each choice."""
    ranks, experts = team.size, len(expert_load)
    own_slots = local_experts(experts, ranks)
    slots = own_slots + spare_slots
    load = jnp.pad(expert_load, (0, ranks * own_slots - experts)).reshape(ranks, own_slots)
    loans = _even_out(load, spare_slots)

    expert = jnp.clip(ids, 0, experts - 1)
    position = rows - exclusive_sum(load, 1).ravel()[expert]
    chosen = expert // own_slots * slots + expert % own_slots
    if spare_slots:
        # Of an expert's spare slots, a choice takes the last one that starts at or before it.
        borrowers, spares = (lax.broadcasted_iota(jnp.int32, loans.firsts.shape, d) for d in (0, 1))
        none = jnp.full((experts, ranks), -1, jnp.int32)
        firsts = put(none, (loans.spare_experts, borrowers), loans.firsts)[expert]
        borrower = lax.argmax(jnp.where(firsts <= position[..., None], firsts, -1), 2, jnp.int32)
        spare = put(none, (loans.spare_experts, borrowers), spares)[expert, borrower]
        is_lent = position >= loans.kept.ravel()[expert]
        chosen = jnp.where(is_lent, borrower * slots + own_slots + spare, chosen)
    slot_ids = jnp.where(ids < 0, -1, jnp.where(ids < experts, chosen, ranks * slots))
    return [slot_ids, loans.spare_experts.ravel()]


def _even_out(load: Array, spare_slots: int) -> _Loans:
    """Fills the lightest rank up to the mean from the heaviest, and repeats."""
    ranks, own_slots = load.shape
    loads, usable = load.sum(1, dtype=jnp.int32), min(spare_slots, own_slots)
    target = -(-loads.sum(dtype=jnp.int32) // ranks)

    def borrow(loans: _Loans, _: None) -> tuple[_Loans, None]:
        lender = lax.argmax(loans.loads, 0, jnp.int32)
        open_loads = jnp.where(loans.has_borrowed, jnp.iinfo(jnp.int32).max, loans.loads)
        borrower = lax.argmin(open_loads, 0, jnp.int32)
        room = jnp.where(loans.loads[lender] > target, target - loans.loads[borrower], 0)
        # The busiest experts go first, so that few weights have to move.
        order = jnp.argsort(-loans.kept[lender], stable=True)[:usable].astype(jnp.int32)
        ends = loans.kept[lender, order]
        taken = jnp.clip(room - exclusive_sum(ends), 0, ends)
        places = jnp.where(taken > 0, borrower, -1), lax.iota(jnp.int32, usable)
        moved = taken.sum(dtype=jnp.int32)
        return _Loans(
            loans.kept.at[lender, order].set(ends - taken),
            loans.loads.at[lender].subtract(moved).at[borrower].add(moved),
            loans.has_borrowed.at[borrower].set(True),
            put(loans.spare_experts, places, lender * own_slots + order),
            put(loans.firsts, places, ends - taken),
        ), None

    empty = jnp.full((ranks, spare_slots), -1, jnp.int32)
    loans = vary_alike(_Loans(load, loads, jnp.zeros(ranks, bool), empty, empty), ())
    return lax.scan(borrow, loans, length=ranks - 1)[0] if spare_slots else loans
