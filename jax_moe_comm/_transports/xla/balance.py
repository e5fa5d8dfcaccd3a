"""Who borrows what in `balance`, in `jax.lax`. ffi/route/balance.cu decides alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.indexing import exclusive_sum, put
from jax_moe_comm._base.sharding import vary_alike
from jax_moe_comm._plan import Team, local_experts

Array = jax.Array


class Loans(NamedTuple):
    """A rank borrows once, from one other, and is closed from then on.

    It takes the last of the choices that an expert's owner still has.
    """

    kept: Array  # [R, L]: how many of each expert's choices stay with its owner
    loads: Array  # [R]
    has_borrowed: Array  # [R]
    spare_experts: Array  # [R, S]
    firsts: Array  # [R, S]: the first of its expert's choices that each spare slot takes


def choose_slots(
    team: Team,
    spare_slots: int,
    domain_size: int,
    room: int,
    ids: Array,
    rows: Array,
    expert_load: Array,
) -> list[Array]:
    """`rows` is where a `Ragged` layout without drops would put each choice."""
    ranks, experts = team.size, len(expert_load)
    own_slots = local_experts(experts, ranks)
    slots = own_slots + spare_slots
    load = jnp.pad(expert_load, (0, ranks * own_slots - experts)).reshape(ranks, own_slots)
    loans = plan_loans(load, spare_slots, domain_size, room)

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


def plan_loans(load: Array, spare_slots: int, domain_size: int, room: int) -> Loans:
    """Evens out each domain by itself, once none has more than `room` rows for each of its ranks.

    `load` is `[R, L]`. With several domains, there must be L spare slots.
    """
    ranks = len(load)
    empty = jnp.full((ranks, spare_slots), -1, jnp.int32)
    loans = Loans(load, load.sum(1, dtype=jnp.int32), jnp.zeros(ranks, bool), empty, empty)
    loans = vary_alike(loans, ())
    if domain_size < ranks:
        loans = _shed_excess(loans, domain_size, room)
    return _even_out(loans, domain_size) if spare_slots else loans


def _shed_excess(loans: Loans, domain_size: int, room: int) -> Loans:
    """Moves the rows that domains have no room for to the domains that have the most."""

    def free_rows(loans: Loans) -> Array:
        return _sums_over_open(loans, domain_size, room - loans.loads)

    def borrow(loans: Loans) -> Loans:
        free = free_rows(loans)
        source, target = lax.argmin(free, 0, jnp.int32), lax.argmax(free, 0, jnp.int32)
        borrower = _extreme(loans, domain_size, target, -1)
        gap, excess = room - loans.loads[borrower], -free[source]
        # The borrower's own domain may need that room. If it does not, a borrower takes only the
        # excess, unless the group cannot afford to lose the rest of its room.
        is_needed = gap > free[target]
        takes_excess = ~is_needed & (excess < gap) & (gap - excess <= free.sum(dtype=jnp.int32))
        lender = _extreme(loans, domain_size, jnp.where(is_needed, target, source), 1)
        return _lend(loans, lender, borrower, jnp.where(takes_excess, excess, gap))

    return lax.while_loop(lambda loans: free_rows(loans).min() < 0, borrow, loans)


def _even_out(loans: Loans, domain_size: int) -> Loans:
    """Fills a domain's lightest open rank up to their mean from the heaviest, and repeats."""
    counts = _sums_over_open(loans, domain_size, jnp.ones_like(loans.loads))
    targets = -(-_sums_over_open(loans, domain_size, loans.loads) // jnp.maximum(counts, 1))

    def borrow(loans: Loans, domain: Array) -> tuple[Loans, None]:
        lender, borrower = (_extreme(loans, domain_size, domain, sign) for sign in (1, -1))
        is_over = ~loans.has_borrowed[lender] & (loans.loads[lender] > targets[domain])
        rows = jnp.where(is_over, targets[domain] - loans.loads[borrower], 0)
        return _lend(loans, lender, borrower, rows), None

    return lax.scan(borrow, loans, jnp.repeat(lax.iota(jnp.int32, len(targets)), domain_size - 1))[
        0
    ]


def _sums_over_open(loans: Loans, domain_size: int, terms: Array) -> Array:
    return jnp.where(loans.has_borrowed, 0, terms).reshape(-1, domain_size).sum(1, dtype=jnp.int32)


def _extreme(loans: Loans, domain_size: int, domain: Array, sign: int) -> Array:
    """The first open rank of the domain whose load times `sign` is largest."""
    loads = jnp.where(loans.has_borrowed, jnp.iinfo(jnp.int32).min, sign * loans.loads)
    return domain * domain_size + lax.argmax(loads.reshape(-1, domain_size)[domain], 0, jnp.int32)


def _lend(loans: Loans, lender: Array, borrower: Array, rows: Array) -> Loans:
    """The busiest experts go first, so that few weights have to move."""
    own_slots = loans.kept.shape[1]
    usable = min(loans.firsts.shape[1], own_slots)
    order = jnp.argsort(-loans.kept[lender], stable=True)[:usable].astype(jnp.int32)
    ends = loans.kept[lender, order]
    taken = jnp.clip(rows - exclusive_sum(ends), 0, ends)
    places = jnp.where(taken > 0, borrower, -1), lax.iota(jnp.int32, usable)
    moved = taken.sum(dtype=jnp.int32)
    return Loans(
        loans.kept.at[lender, order].set(ends - taken),
        loans.loads.at[lender].subtract(moved).at[borrower].add(moved),
        loans.has_borrowed.at[borrower].set(True),
        put(loans.spare_experts, places, lender * own_slots + order),
        put(loans.firsts, places, ends - taken),
    )
