"""Predicts a round trip across hosts from the rates of the links. It measures nothing."""

import argparse
import math

from jax_moe_comm._transports.domains import room_per_domain
from jax_moe_comm._transports.xla.calls import room_per_rank

TOKENS, ROW_BYTES, EXPERTS, TOP_K = 4096, 7168 * 2, 256, 8


def chance_of_choosing(parts: int) -> float:
    """That a token with distinct random experts has one in a given part of them."""
    return 1 - math.comb(EXPERTS - EXPERTS // parts, TOP_K) / math.comb(EXPERTS, TOP_K)


def predict(hosts: int, gpus: int, network: float, nvlink: float, memory: float) -> list[str]:
    """Each way's rows a token over the network, and the time of both directions."""
    ranks = hosts * gpus
    to_a_rank, to_a_host = chance_of_choosing(ranks), chance_of_choosing(hosts)
    # XLA's all_to_all sends its whole buffer, which has room to spare.
    room_for_rank = room_per_rank(TOKENS, TOKENS * TOP_K / ranks) / TOKENS
    room_for_host = room_per_domain(TOKENS, TOP_K, hosts) / TOKENS

    def flat(rows: float, passes: int) -> tuple[float, float]:
        across = (ranks - gpus) * rows
        links = max(across / network, (gpus - 1) * rows / nvlink)
        return across, links + (TOP_K + passes * ranks * rows) / memory

    def two_level(rows: float, passes: int) -> tuple[float, float]:
        across, within = (hosts - 1) * rows, hosts * (gpus - 1) * to_a_rank
        return across, across / network + within / nvlink + (TOP_K + passes * hosts * rows) / memory

    # The last number counts the passes over the rows that cross, besides the experts' own rows.
    ways = flat(room_for_rank, 4), flat(to_a_rank, 2), two_level(room_for_host, 6)
    return [
        f"{rows:.1f} rows, {2 * TOKENS * ROW_BYTES * time_per_row / 1e6:.1f} ms"
        for rows, time_per_row in (*ways, two_level(to_a_host, 4))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=8, choices=[1, 2, 4, 8], help="in each host")
    parser.add_argument("--network", type=float, default=50, help="GB/s of a GPU, each way")
    parser.add_argument("--nvlink", type=float, default=450, help="GB/s of a GPU, each way")
    parser.add_argument("--memory", type=float, default=3350, help="GB/s")
    options = parser.parse_args()
    print("| hosts | flat `xla` | flat `nvshmem` | two hops, NCCL | two hops, `nvshmem` |")
    print("|---|---|---|---|---|")
    for hosts in (2, 4, 8, 16, 32):
        print(f"| {hosts} | {' | '.join(predict(hosts, **vars(options)))} |")


if __name__ == "__main__":
    main()
