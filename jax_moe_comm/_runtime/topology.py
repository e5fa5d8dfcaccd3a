"""What a group can do, as pure functions of what its ranks say about themselves."""

import collections
from collections.abc import Iterator, Sequence
from typing import TypedDict

from jax_moe_comm._errors import CommError


class Card(TypedDict):
    """A rank's introduction to the others."""

    position: int  # Its flat index in the mesh.
    process: int
    host: str
    address_space: str
    gpu: str
    sms: int
    # To each GPU that its process can see: "self", "nvlink", "pcie" or "none".
    links: dict[str, str]
    pool: tuple[int, int]  # The address and size of XLA's memory; zeros if peers cannot map it.


Teams = Sequence[Sequence[Card]]


def wanted_transports(asked: str) -> tuple[str, ...]:
    """`nvshmem` has not run on a real network, so it is only ever taken by name."""
    return ("direct", "stream") if asked == "auto" else (asked,)


def transports_among(asked: str, teams: Teams) -> tuple[str, ...]:
    """The native transports that `asked` allows and that can work. Raises if there are none."""
    obstacles = {name: _obstacle(name, teams) for name in wanted_transports(asked)}
    if usable := tuple(name for name, obstacle in obstacles.items() if obstacle is None):
        return usable
    raise CommError([*obstacles.values()][-1])


def keeps_lines_whole(teams: Teams) -> bool:
    """Whether 128-byte stores arrive in one piece, as they do within a GPU and over NVLink."""
    return all(link in ("self", "nvlink") for *_, link in _links(teams))


def sms_per_rank(cards: Sequence[Card], num_sms: int | None) -> int:
    """The same for every rank. Ranks that run side by side on a GPU divide it."""
    sharers = collections.Counter((card["address_space"], card["gpu"]) for card in cards)
    fewest = min(card["sms"] // sharers[card["address_space"], card["gpu"]] for card in cards)
    return max(1, min(fewest, num_sms or fewest))


def _obstacle(transport: str, teams: Teams) -> str | None:
    cards = [card for team in teams for card in team]
    if transport == "nvshmem":
        most = max(collections.Counter(card["address_space"] for card in cards).values())
        return f"it needs one process per GPU, but a process has {most}" if most > 1 else None
    if any(card["host"] != team[0]["host"] for team in teams for card in team):
        return "the group spans several hosts, where the only kernels are transport='nvshmem'"
    for card, peer, link in _links(teams):
        if link == "none":
            return f"GPU {card['gpu']} has no peer access to GPU {peer['gpu']}"
    if transport == "direct" and not all(card["pool"][1] for card in cards):
        return (
            "XLA's GPU memory is not one preallocated pool; unset XLA_PYTHON_CLIENT_PREALLOCATE "
            "and XLA_PYTHON_CLIENT_ALLOCATOR, and leave XLA_PYTHON_CLIENT_MEM_FRACTION room"
        )
    return None


def _links(teams: Teams) -> Iterator[tuple[Card, Card, str | None]]:
    """A link to a GPU that a process cannot see is None: mapping its memory will tell."""
    for team in teams:
        for card in team:
            for peer in team:
                yield card, peer, card["links"].get(peer["gpu"])
