"""What the calls must return, in plain NumPy loops that share nothing with the package.

Arrays have a leading dimension of ranks. Layouts are read only for their class name and options.
"""

import collections
import math

import hypothesis
import ml_dtypes
import numpy as np


def _round_up(value, multiple):
    return math.ceil(value / multiple) * multiple


def _sum_dtype(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def _nearest(values, scale, dtype):
    """`values / scale` on the grid of `dtype`. A scale that is zero or subnormal gives zero."""
    if scale < np.finfo(np.float32).tiny:
        return np.zeros_like(values)
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    return np.clip(values / scale, -largest, largest).astype(dtype).astype(np.float32)


def through_wire(row, wire):
    """A row as it arrives."""
    if wire is None:
        return row
    values = row.astype(np.float32).ravel()
    finite = np.isfinite(values)
    sizes = np.where(finite, np.abs(values), np.float32(0))
    row_scale = sizes.max(initial=0) / np.float32(448 * 6)
    length = {"fp8": 128, "nvfp4": 16}[wire]
    for block in (slice(start, start + length) for start in range(0, len(values), length)):
        clean = np.where(finite[block], values[block], np.float32(0))
        if wire == "fp8":
            scale = sizes[block].max() / np.float32(448)
            restored = _nearest(clean, scale, ml_dtypes.float8_e4m3fn) * scale
        else:
            scale = _nearest(sizes[block].max() / np.float32(6), row_scale, ml_dtypes.float8_e4m3fn)
            codes = _nearest(clean, scale * row_scale, ml_dtypes.float4_e2m1fn)
            restored = codes * (scale * row_scale)
            if not finite[block].all():
                restored[codes != 0] = np.nan
        values[block] = np.where(finite[block], restored, np.nan)
    return values.reshape(row.shape).astype(row.dtype)


class Routing:
    def __init__(self, ids, num_experts, layout):
        self.ids = ids
        self.ranks, self.tokens, self.top_k = ids.shape
        self.experts = num_experts
        self.local = math.ceil(num_experts / self.ranks)
        self.layout = layout
        self.kind = type(layout).__name__
        # (source, token, choice) -> (rank, flat row), for the kept choices.
        self.places = {}
        self.takers = collections.defaultdict(list)
        for choice in np.ndindex(ids.shape):
            if 0 <= int(ids[choice]) < num_experts:
                self.takers[int(ids[choice])].append(choice)
        self.group_sizes = np.zeros((self.ranks, self.local), np.int32)
        getattr(self, f"_place_{self.kind.lower()}")()
        self.rows = math.prod(self.shape)
        states_room = (
            self.kind == "PerRank" or (layout.capacity, layout.capacity_factor) != (None,) * 2
        )
        if not states_room and len(self.places) < sum(map(len, self.takers.values())):
            if hypothesis.currently_in_test_context():
                hypothesis.reject()
            raise OverflowError("repeated ids overflow a layout with no capacity, which is a fault")

    def _place_ragged(self):
        layout, capacity = self.layout, self.layout.capacity
        if capacity is None:
            room = self.ranks * self.tokens * min(self.top_k, self.local)
            if layout.capacity_factor is not None:
                room = math.ceil(layout.capacity_factor * self.tokens * self.top_k)
            padding = layout.align if layout.pad_empty else layout.align - 1
            capacity = _round_up(room + self.local * padding, layout.align)
        self.shape = (capacity,)
        for rank in range(self.ranks):
            start = 0
            for local in range(self.local):
                takers = self.takers[rank * self.local + local]
                for row, choice in enumerate(takers, start):
                    if row < capacity:
                        self.places[choice] = (rank, row)
                end = start + _round_up(len(takers) or int(layout.pad_empty), layout.align)
                self.group_sizes[rank, local] = min(end, capacity) - min(start, capacity)
                start = end

    def _place_perexpert(self):
        capacity = self.layout.capacity
        if capacity is None:
            capacity = self.ranks * self.tokens
            if (factor := self.layout.capacity_factor) is not None:
                capacity = math.ceil(factor * self.ranks * self.tokens * self.top_k / self.experts)
        self.shape = (self.local, capacity)
        for expert, takers in self.takers.items():
            rank, local = divmod(expert, self.local)
            for row, choice in enumerate(takers[:capacity], local * capacity):
                self.places[choice] = (rank, row)

    def _place_perrank(self):
        self.shape = (self.ranks, self.tokens)
        taken = collections.defaultdict(dict)
        for choice in sorted(choice for takers in self.takers.values() for choice in takers):
            source, token, _ = choice
            rank = int(self.ids[choice]) // self.local
            positions = taken[rank, source]
            position = positions.setdefault(token, len(positions))
            self.places[choice] = (rank, source * self.tokens + position)

    def route(self):
        """The public fields of every rank's Route."""
        counts = np.zeros((self.ranks, self.local), np.int32)
        kept = np.zeros(self.ids.shape, bool)
        local_ids = np.full((self.ranks, self.rows, self.top_k), -1, np.int32)
        crossings = set()
        for choice, (rank, row) in self.places.items():
            local = int(self.ids[choice]) % self.local
            counts[rank, local] += 1
            kept[choice] = True
            local_ids[rank, row, choice[2]] = local
            crossings.add((choice[0], rank, choice[1]))
        sent = np.zeros((self.ranks, self.ranks), np.int32)
        for source, rank, _ in crossings:
            sent[source, rank] += 1
        load = np.array([len(self.takers[expert]) for expert in range(self.experts)], np.int32)
        exact = self.ids.astype(object).reshape(self.ranks, -1)
        invalid = (exact >= self.experts).sum(1, np.int32)
        valid = (exact >= 0).sum(1, np.int32) - invalid
        fields = {
            "group_sizes": self.group_sizes if self.kind == "Ragged" else counts,
            "expert_counts": counts,
            "expert_load": np.tile(load, (self.ranks, 1)),
            "send_counts": sent,
            "recv_counts": sent.T,
            "kept": kept,
            "dropped": (valid - kept.sum((1, 2), np.int32))[:, None],
            "invalid": invalid[:, None],
        }
        if self.kind == "PerRank":
            fields["expert_ids"] = local_ids.reshape(self.ranks, *self.shape, self.top_k)
        return fields

    def used(self):
        """Which rows hold a token."""
        return self.scatter(np.ones((self.ranks, self.tokens), bool))

    def specified(self):
        """Which rows have a defined value."""
        if self.layout.zero_padding:
            return np.ones((self.ranks, *self.shape), bool)
        if self.kind == "Ragged":
            return np.arange(self.rows) < self.group_sizes.sum(1, keepdims=True)
        return self.used()

    def scatter(self, x, weights=None, wire=None):
        rows = np.zeros((self.ranks, self.rows, *x.shape[2:]), x.dtype)
        wide = _sum_dtype(x.dtype)
        for choice, place in self.places.items():
            row = through_wire(x[choice[:2]], wire)
            rows[place] = row if weights is None else wide(weights[choice]) * row.astype(wide)
        return rows.reshape(self.ranks, *self.shape, *x.shape[2:])

    def combine(self, y, weights=None, wire=None):
        y = self._flat(y)
        wide = _sum_dtype(y.dtype)
        out = np.zeros((self.ranks, self.tokens, *y.shape[2:]), y.dtype)
        for token in np.ndindex(self.ranks, self.tokens):
            sums = {}
            for j in range(self.top_k):
                rank, row = self.places.get((*token, j), (None, None))
                if rank is None or (self.kind == "PerRank" and rank in sums):
                    continue
                weight = wide(1 if weights is None else weights[(*token, j)])
                sums[rank] = sums.get(rank, wide(0)) + weight * y[rank, row].astype(wide)
            total = wide(0)
            for rank in sorted(sums):
                total = total + through_wire(sums[rank].astype(y.dtype), wire).astype(wide)
            out[token] = total
        return out

    def dots(self, x, y):
        y = self._flat(y).astype(np.float64)
        dots = np.zeros(self.ids.shape)
        for choice, place in self.places.items():
            dots[choice] = np.vdot(x[choice[:2]].astype(np.float64), y[place])
        return dots

    def _flat(self, y):
        return y.reshape(self.ranks, self.rows, *y.shape[1 + len(self.shape) :])


def indexed_moves(send_indices, send_counts, recv_indices, recv_counts):
    """The ((source, row), (destination, row)) pairs of an `all_to_all_indexed`."""
    moves = []
    for source, destination in np.ndindex(send_counts.shape):
        first_sent = send_counts[source, :destination].sum()
        first_received = recv_counts[destination, :source].sum()
        for i in range(send_counts[source, destination]):
            moves.append(
                (
                    (source, send_indices[source, first_sent + i]),
                    (destination, recv_indices[destination, first_received + i]),
                )
            )
    return moves


def split_moves(splits, capacity, align=1, pad_empty=False):
    """The moves of an `all_to_all_v_2d` of `splits[source, rank, expert]`, and its `Received`."""
    ranks, _, experts = splits.shape
    starts = (np.cumsum(splits.reshape(ranks, -1), 1).reshape(splits.shape)) - splits
    offsets = np.zeros((ranks, experts, ranks), np.int32)
    dropped = np.zeros((ranks, 1), np.int32)
    moves = []
    for rank in range(ranks):
        row = 0
        for expert in range(experts):
            group_start = row
            for source in range(ranks):
                offsets[rank, expert, source] = row
                for i in range(splits[source, rank, expert]):
                    if row < capacity:
                        moves.append(((source, starts[source, rank, expert] + i), (rank, row)))
                    else:
                        dropped[rank] += 1
                    row += 1
            row = group_start + _round_up(row - group_start or int(pad_empty), align)
    arrived = splits.transpose(1, 2, 0).astype(np.int32)
    return moves, {"splits": arrived, "offsets": offsets, "dropped": dropped}


def ragged_moves(input_offsets, send_sizes, output_offsets):
    ranks, slices = send_sizes.shape
    return [
        (
            (source, input_offsets[source, number] + i),
            (number * ranks // slices, output_offsets[source, number] + i),
        )
        for source, number in np.ndindex(ranks, slices)
        for i in range(send_sizes[source, number])
    ]


def moved(x, moves, rows):
    """`rows` is what each rank starts with, or how many zero rows."""
    out = np.zeros((len(x), rows, *x.shape[2:]), x.dtype) if np.isscalar(rows) else rows.copy()
    for source, destination in moves:
        out[destination] = x[source]
    return out


def moved_back(y, moves, rows):
    """The transpose of `moved`, in float64."""
    sums = np.zeros((len(y), rows, *y.shape[2:]))
    for source, destination in moves:
        sums[source] += y[destination].astype(np.float64)
    return sums


def balance(ids, experts, spare_slots):
    """`ids` is `[rank, token, choice]`. Returns their slots, and the expert in each spare slot."""
    ranks, own = len(ids), -(-experts // len(ids))
    width, flat = own + spare_slots, ids.ravel()
    slots = np.where(
        flat < 0, -1, np.where(flat < experts, flat // own * width + flat % own, ranks * width)
    )
    spare_experts, open_ranks = np.full((ranks, spare_slots), -1), list(range(ranks))

    def load(rank):
        return int((slots // width == rank).sum())

    target = -(-sum(map(load, range(ranks))) // ranks)
    for _ in range(ranks - 1):
        lender, borrower = max(range(ranks), key=load), min(open_ranks, key=load)
        if load(lender) <= target:
            break
        open_ranks.remove(borrower)
        for spare in range(spare_slots):
            if (room := target - load(borrower)) > 0:
                busiest = max(range(own), key=lambda e, at=lender * width: (slots == at + e).sum())
                moving = np.flatnonzero(slots == lender * width + busiest)[-room:]
                slots[moving] = borrower * width + own + spare
                spare_experts[borrower, spare] = lender * own + busiest
    return slots.reshape(ids.shape).astype(np.int32), spare_experts.ravel().astype(np.int32)
