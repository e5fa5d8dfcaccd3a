"""Predicts a round trip and a training step across hosts from links' rates. It measures nothing.

The shape is DeepSeek-V3's. Links have no latency, and nothing overlaps.
"""

import argparse
import collections
import dataclasses
import math

import jax
import numpy as np
from sections import stretched

from jax_moe_comm._transports.domains import FURTHER_ROUNDS_PER_FIRST, room_per_domain
from jax_moe_comm._transports.expert_hops import sets_of_pairs
from jax_moe_comm._transports.xla.balance import plan_loans
from jax_moe_comm._transports.xla.calls import room_per_rank

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 4096, 7168, 2048, 256, 8
ROW_BYTES, EXPERT_BYTES = 2 * HIDDEN, 6 * HIDDEN * INNER
HOSTS = 2, 4, 8, 16, 32


def chance_of_choosing(parts: int) -> float:
    """That a token with distinct random experts has one in a given part of them."""
    return 1 - math.comb(EXPERTS - EXPERTS // parts, TOP_K) / math.comb(EXPERTS, TOP_K)


@dataclasses.dataclass(frozen=True)
class Cluster:
    hosts: int
    gpus: int
    network: float  # These three are in bytes a nanosecond.
    nvlink: float
    memory: float
    tflops: float

    @property
    def ranks(self) -> int:
        return self.hosts * self.gpus

    # Both take the rows a token that go to each peer, and the passes over those in memory. They
    # give the rows a token that cross the network each way, and the milliseconds of a round trip.

    def flat(self, rows: float, passes: int) -> tuple[float, float]:
        across = (self.ranks - self.gpus) * rows
        links = max(across / self.network, (self.gpus - 1) * rows / self.nvlink)
        return across, _trip_ms(links + (TOP_K + passes * self.ranks * rows) / self.memory)

    def two_hops(self, rows: float, passes: int) -> tuple[float, float]:
        across = (self.hosts - 1) * rows
        within = self.hosts * (self.gpus - 1) * chance_of_choosing(self.ranks)
        in_memory = (TOP_K + passes * self.hosts * rows) / self.memory
        return across, _trip_ms(across / self.network + within / self.nvlink + in_memory)

    def round_trips(self) -> list[str]:
        """XLA's all_to_all sends its whole buffer, which has room to spare."""
        ways = [
            self.flat(room_per_rank(TOKENS, TOKENS * TOP_K / self.ranks) / TOKENS, 4),
            self.flat(chance_of_choosing(self.ranks), 2),
            self.two_hops(room_per_domain(TOKENS, TOP_K, self.hosts) / TOKENS, 6),
            self.two_hops(room_per_domain(TOKENS, TOP_K, self.hosts, 4, 8) / TOKENS, 6),
            self.two_hops(chance_of_choosing(self.hosts), 4),
        ]
        return [f"{rows:.1f} rows, {ms:.1f} ms" for rows, ms in ways]

    def step(self, ids: np.ndarray) -> list[float]:
        """The experts that cross, and the milliseconds of matmuls, tokens, and borrowed weights."""
        own, choices = EXPERTS // self.ranks, TOKENS * TOP_K
        load = np.bincount(ids.ravel(), minlength=EXPERTS) * (self.ranks * TOKENS) // len(ids)
        sizes = own, self.gpus, math.ceil(1.25 * choices)
        loans = jax.device_get(_plan_loans(load.reshape(self.ranks, own).astype(np.int32), *sizes))
        matmuls = 18 * HIDDEN * INNER * int(loans.loads.max()) / self.tflops / 1e9

        # Each expert's choices are taken to be in its owner's host, which overstates the busiest.
        hosts = ids // (own * self.gpus)
        visits = TOKENS * max((hosts == host).any(1).mean() for host in range(self.hosts))
        room = room_per_domain(TOKENS, TOP_K, self.hosts)
        further = -(-room // FURTHER_ROUNDS_PER_FIRST)
        room += further * math.ceil(max(visits - room, 0) / further)
        tokens = 2 * self.two_hops(room / TOKENS, 6)[1]

        borrowers, slots = np.nonzero(loans.spare_experts >= 0)
        experts = loans.spare_experts[borrowers, slots]
        senders, receivers = experts // (own * self.gpus), borrowers // self.gpus
        crosses = senders != receivers
        crossings = set(zip(experts[crosses], senders[crosses], receivers[crosses], strict=True))
        by_pair = collections.Counter((sender, receiver) for _, sender, receiver in crossings)
        rounds = sum(max(by_pair[pair] for pair in pairs) for pairs in sets_of_pairs(self.hosts))
        # The busiest rank of each hop within a host: lending, dealing out tiles, and collecting.
        within = experts[~crosses] // own, np.unique(experts[crosses]) // own, borrowers[crosses]
        trips = sum(np.bincount(ranks, minlength=1).max() for ranks in within)
        each_pass = EXPERT_BYTES * (trips / self.nvlink + rounds / self.gpus / self.network) / 1e6
        return [len(crossings), matmuls, tokens, 3 * each_pass]


_plan_loans = jax.jit(plan_loans, static_argnums=(1, 2, 3))


def _trip_ms(ns_per_byte_of_a_token: float) -> float:
    return 2 * TOKENS * ROW_BYTES * ns_per_byte_of_a_token / 1e6


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    for hosts, cells in zip(
        ["hosts", "---", *HOSTS], [columns, ["---"] * len(columns), *rows], strict=True
    ):
        print(f"| {hosts} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=8, choices=[1, 2, 4, 8], help="in each host")
    parser.add_argument("--network", type=float, default=50, help="GB/s of a GPU, each way")
    parser.add_argument("--nvlink", type=float, default=450, help="GB/s of a GPU, each way")
    parser.add_argument("--memory", type=float, default=3350, help="GB/s")
    parser.add_argument("--tflops", type=float, default=600, help="of the experts' matmuls")
    parser.add_argument("--routing", help="an .npz file of ids below 64, instead of random ones")
    options = vars(parser.parse_args())
    if path := options.pop("routing"):
        routings = [
            stretched(ids, EXPERTS, TOP_K) for task in np.load(path).values() for ids in task
        ]
    else:
        routings = [np.argsort(np.random.default_rng(0).random((8192, EXPERTS)))[:, :TOP_K]]
    clusters = [Cluster(hosts, **options) for hosts in HOSTS]
    print("Predicted: a round trip of tokens that choose at random")
    ways = ["flat `xla`", "flat `nvshmem`", "two hops, NCCL", "the same, 4 of 8 groups"]
    print_table([*ways, "two hops, `nvshmem`"], [cluster.round_trips() for cluster in clusters])
    print("\nPredicted: a training step of the experts, as the mean over the routings")
    steps = [np.mean([cluster.step(ids) for ids in routings], 0) for cluster in clusters]
    columns = ["experts that cross", "matmuls, ms", "tokens", "borrowed weights", "the step"]
    print_table(columns, [[f"{x:.1f}" for x in (*step, sum(step[1:]))] for step in steps])


if __name__ == "__main__":
    main()
