"""Decides on the host how many copies each expert gets, and which ranks hold them."""

import numpy as np
from numpy.typing import ArrayLike

from jax_moe_comm._base import checks

# Swaps stop once the busiest rank is this close to the mean.
_EVEN_ENOUGH = 1.001
# To move fewer experts, the busiest rank may have this much more load than in a fresh plan.
_SLACK_TO_STAY = 1.015


def plan_slots(
    expert_load: ArrayLike,
    *,
    num_slots: int,
    num_ranks: int,
    old_slot_experts: ArrayLike | None = None,
    domain_size: int | None = None,
    num_groups: int | None = None,
) -> np.ndarray:
    """Gives the spare slots to the busiest experts, and places all so that ranks' loads are even.

    Copies of one expert go to different ranks while there are ranks left. It runs on the host, and
    the same arguments give the same plan in every process.

    Args:
      expert_load: `[num_experts]`, such as `route.expert_load` added up over some steps.
      num_slots: the experts plus the spare slots, a multiple of `num_ranks`.
      num_ranks: the size of the group.
      old_slot_experts: the plan in use, which may have empty slots or another number of them.
        Experts then stay in their slots, except as needed to bring the busiest rank within 1.5% of
        what a fresh plan gives it.
      domain_size: the ranks of a host, or of whatever else fast links join. Give it together with
        `num_groups`.
      num_groups: the router's groups of consecutive experts. Each then stays within one domain,
        copies included, so a token goes to no more domains than it chose groups.

    Returns:
      `slot_experts`: `[num_slots]` int32, the expert in each slot. Ranks hold consecutive slots.
    """
    load = _checked_load(expert_load)
    ranks = checks.integer("num_ranks", num_ranks, 1, checks.MAX_RANKS)
    slots = checks.integer("num_slots", num_slots, len(load), checks.MAX_EXPERTS)
    if slots % ranks:
        raise ValueError(f"num_slots must be a multiple of num_ranks={ranks}, but got {slots}")
    old = np.empty((ranks, 0), int)
    if old_slot_experts is not None:
        old = _checked_old_plan(old_slot_experts, ranks, len(load))
    if domain_size is None and num_groups is None:
        return _plan(load, slots, old)
    return _plan_by_domain(
        load, slots, old, *_checked_groups(load, slots, ranks, domain_size, num_groups)
    )


def _plan_by_domain(
    load: np.ndarray, slots: int, old: np.ndarray, domains: int, groups: int
) -> np.ndarray:
    """Places groups in domains as experts are placed on ranks, and then plans each domain."""
    by_group = np.arange(len(load)).reshape(groups, -1)
    old = old.reshape(domains, len(old) // domains, old.shape[1])
    old_groups = np.empty((domains, 0), int)
    if old.size:
        held = np.array([[np.isin(group, own).sum() for group in by_group] for own in old])
        old_groups = np.where(held.argmax(0) == np.arange(domains)[:, None], np.arange(groups), -1)
    # Groups of no load fill the places left. Real ones have some, so every domain gets one.
    loads = load[by_group].sum(1) + 1e-9 * (load.sum() or 1)
    loads = np.pad(loads, (0, -groups % domains))
    placed = _plan(loads, len(loads), old_groups).reshape(domains, -1)
    if (placed >= groups).all(1).any():  # Following the old plan has left a domain with none.
        placed = _plan(loads, len(loads), old_groups[:, :0]).reshape(domains, -1)

    plans = []
    for own_groups, own_old in zip(placed, old, strict=True):
        experts = by_group[np.sort(own_groups[own_groups < groups])].ravel()
        own_old = np.where(np.isin(own_old, experts), np.searchsorted(experts, own_old), -1)
        plans.append(experts[_plan(load[experts], slots // domains, own_old)])
    return np.concatenate(plans).astype(np.int32)


def _plan(load: np.ndarray, slots: int, old: np.ndarray) -> np.ndarray:
    """`old` has a row for each rank, which is empty if there is no plan yet."""
    ranks = len(old)
    held = np.array([np.bincount(own[own >= 0], minlength=len(load)) for own in old])

    copies = _resized(np.ones(len(load), int), load, slots)
    fresh = _CopyRanks(load, copies, np.zeros_like(held))
    fresh.swap_until(_EVEN_ENOUGH * load.sum() / ranks)
    if not old.size:
        return _in_slots(fresh.counts(), old)

    limit = _SLACK_TO_STAY * fresh.rank_loads.max()
    candidates = []
    for own_copies in (_resized(np.maximum(held.sum(0), 1), load, slots), copies):
        kept = _CopyRanks(load, own_copies, held)
        kept.swap_until(limit)
        if kept.rank_loads.max() <= limit:
            candidates.append(kept.counts())
    candidates.append(_ranks_reordered(fresh.counts(), held))
    return _in_slots(max(candidates, key=lambda counts: np.minimum(counts, held).sum()), old)


def _resized(copies: np.ndarray, load: np.ndarray, slots: int) -> np.ndarray:
    """Adds the copies needed most, or drops those needed least, until there are `slots`."""
    copies = copies.copy()
    for _ in range(slots - copies.sum()):
        copies[np.argmax(load / copies)] += 1
    for _ in range(copies.sum() - slots):
        copies[np.argmin(np.where(copies > 1, load / np.maximum(copies - 1, 1), np.inf))] -= 1
    return copies


class _CopyRanks:
    """The ranks of all copies, starting from as many of `held[rank, expert]` as can stay.

    Of an expert's c copies, every rank has c // R. The c % R extra ones are on different ranks,
    and only those can move.
    """

    def __init__(self, load: np.ndarray, copies: np.ndarray, held: np.ndarray) -> None:
        self._shares = load / copies
        self._on_every_rank, extras = np.divmod(copies, len(held))
        self._room = extras.sum() // len(held)  # For extra copies, on each rank.
        self._has = np.zeros(held.shape, bool)
        self._used = np.zeros(len(held), int)
        self.rank_loads = np.full(len(held), (self._on_every_rank * self._shares).sum())
        heaviest_first = np.argsort(-self._shares, kind="stable")
        for expert in heaviest_first:
            could_stay = (held[:, expert] > self._on_every_rank[expert]) & (self._used < self._room)
            for rank in self._lightest_first(could_stay)[: extras[expert]]:
                self._set(rank, expert, True)
        missing = extras - self._has.sum(0)
        for expert in np.repeat(heaviest_first, missing[heaviest_first]):
            self._add(int(expert))

    def counts(self) -> np.ndarray:
        """`[ranks, experts]`, how many copies each rank has."""
        return self._on_every_rank + self._has

    def swap_until(self, limit: float) -> None:
        """Swaps copies between the busiest rank and others while that helps and it is over."""
        while self._room and self.rank_loads.max() > limit:
            busiest = int(self.rank_loads.argmax())
            peak = self.rank_loads[busiest]
            ranks, experts = np.divmod(np.flatnonzero(self._has), len(self._shares))
            own = experts[ranks == busiest, None]
            shed = self._shares[own] - self._shares[experts]
            peaks = np.maximum(peak - shed, self.rank_loads[ranks] + shed)
            peaks[self._has[ranks, own] | self._has[busiest, experts]] = np.inf
            given, taken = np.unravel_index(peaks.argmin(), peaks.shape)
            if peaks[given, taken] >= peak * (1 - 1e-9):  # A smaller gain may be only rounding.
                return
            other = int(ranks[taken])
            self._move(own[given, 0], busiest, other)
            self._move(int(experts[taken]), other, busiest)

    def _add(self, expert: int) -> None:
        has_room, lacks_it = self._used < self._room, ~self._has[:, expert]
        if (has_room & lacks_it).any():
            rank = self._lightest_first(has_room & lacks_it)[0]
        else:
            # A full rank makes room. It has more experts than an open one, and so one to give it.
            rank, open_rank = self._lightest_first(lacks_it)[0], self._lightest_first(has_room)[0]
            movable = np.flatnonzero(self._has[rank] & ~self._has[open_rank])
            self._move(movable[self._shares[movable].argmin()], rank, open_rank)
        self._set(rank, expert, True)

    def _lightest_first(self, is_eligible: np.ndarray) -> np.ndarray:
        ranks = np.flatnonzero(is_eligible)
        return ranks[np.argsort(self.rank_loads[ranks], kind="stable")]

    def _move(self, expert: int, source: int, destination: int) -> None:
        self._set(source, expert, False)
        self._set(destination, expert, True)

    def _set(self, rank: int, expert: int, has_it: bool) -> None:
        change = 1 if has_it else -1
        self._has[rank, expert] = has_it
        self._used[rank] += change
        self.rank_loads[rank] += change * self._shares[expert]


def _ranks_reordered(counts: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Gives each row of `counts` to a rank that holds much of it already, the best match first."""
    shared = np.array([np.minimum(held[:, own > 0], own[own > 0]).sum(1) for own in counts])
    reordered = np.empty_like(counts)
    for _ in counts:
        row, rank = np.unravel_index(shared.argmax(), shared.shape)
        reordered[rank] = counts[row]
        shared[row] = shared[:, rank] = -1
    return reordered


def _in_slots(counts: np.ndarray, old: np.ndarray) -> np.ndarray:
    """An expert that stays on its rank keeps its slot. The others fill the rest in order."""
    plan = np.full((len(counts), counts[0].sum()), -1, np.int32)
    for own, left, old_own in zip(plan, counts.copy(), old, strict=True):
        for slot, expert in enumerate(old_own[: len(own)]):
            if expert >= 0 and left[expert]:
                own[slot] = expert
                left[expert] -= 1
        own[own < 0] = np.repeat(np.arange(len(left)), left)
    return plan.ravel()


def _checked_load(expert_load: ArrayLike) -> np.ndarray:
    load = np.asarray(expert_load, np.float64)
    if load.ndim != 1 or not load.size or not ((load >= 0) & np.isfinite(load)).all():
        raise ValueError(
            f"expert_load must be a vector of finite loads of at least 0, but got {expert_load!r}"
        )
    if len(load) > checks.MAX_EXPERTS:
        raise ValueError(
            f"expert_load may list at most {checks.MAX_EXPERTS} experts, but has {len(load)}"
        )
    return load


def _checked_groups(
    load: np.ndarray, slots: int, ranks: int, domain_size: int | None, num_groups: int | None
) -> tuple[int, int]:
    """The numbers of domains and of groups."""
    if domain_size is None or num_groups is None:
        raise ValueError(
            "domain_size and num_groups must be given together, but got "
            f"{domain_size} and {num_groups}"
        )
    domains, rest = divmod(ranks, checks.integer("domain_size", domain_size, 1))
    if rest:
        raise ValueError(f"domain_size must divide num_ranks={ranks}, but got {domain_size}")
    groups = checks.integer("num_groups", num_groups, 1)
    if len(load) % groups:
        raise ValueError(f"num_groups must divide the {len(load)} experts, but got {groups}")
    if groups < domains:
        raise ValueError(
            f"num_groups must be at least the {domains} domains, or some would have no expert, but "
            f"got {groups}"
        )
    if slots < (needed := -(-groups // domains) * (len(load) // groups) * domains):
        raise ValueError(
            f"num_slots must be at least {needed} for {domains} domains to hold {groups} groups "
            f"whole, but got {slots}"
        )
    return domains, groups


def _checked_old_plan(old_slot_experts: ArrayLike, ranks: int, experts: int) -> np.ndarray:
    """The old plan with a row for each rank."""
    old = np.asarray(old_slot_experts)
    if old.ndim != 1 or not 0 < len(old) <= checks.MAX_EXPERTS or len(old) % ranks:
        raise ValueError(
            f"old_slot_experts must list the whole group's slots, up to {checks.MAX_EXPERTS} and "
            f"as many for each of {ranks} ranks, but has shape {old.shape}"
        )
    if not np.issubdtype(old.dtype, np.integer):
        raise TypeError(f"old_slot_experts must have an integer dtype, but has {old.dtype}")
    if int(old.max()) >= experts:
        raise ValueError(
            f"old_slot_experts must hold experts below {experts}, the length of expert_load, but "
            f"holds {old.max()}"
        )
    return old.astype(int).reshape(ranks, -1)
