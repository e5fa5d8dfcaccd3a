"""What a group can do, as pure functions of what its ranks say about themselves."""

import collections
from collections.abc import Iterator, Sequence
from typing import TypedDict

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import nccl


class RankInfo(TypedDict):
    """What a rank tells the others about itself when a group is made."""

    position: int  # Its flat index in the mesh.
    process: int
    host: str
    host_name: str
    device: str  # What its process calls it, for people.
    fabric: (
        str | None
    )  # An NVLink domain of several hosts. It is looked for only if there are such.
    address_space: str
    gpu: str
    sms: int
    has_wgmma: bool
    # To the mesh's GPUs on its host, where known: "self", "nvlink", "pcie" or "none".
    links: dict[str, str]
    paths: dict[str, str]  # To the same GPUs, where known, by NCCL's names such as "PXB".
    pool: tuple[int, int]  # The address and size of XLA's memory; zeros if peers cannot map it.
    pool_obstacle: str | None  # Why they cannot.
    peer_policy: nccl.PeerPolicy


Teams = Sequence[Sequence[RankInfo]]

_IN_ORDER = (
    "so that each host's devices are consecutive along the group's axes, as they are in "
    "jax.devices() if processes are numbered host by host"
)


def candidates(asked: str) -> tuple[str, ...]:
    """The best comes first. `nvshmem` has not run on a real network, so it must be named."""
    return ("direct", "stream") if asked == "auto" else (asked,)


def domain_size(teams: Sequence[Sequence[str]]) -> int:
    """The domains' size, from the name of each rank's host or fabric. Raises if they have none."""
    counts = {count for team in teams for count in collections.Counter(team).values()}
    if len(counts) > 1:
        raise CommError(
            f"the group's hosts hold unequal numbers of its ranks, {sorted(counts)}. Make the mesh "
            f"from the same number of devices of each host, {_IN_ORDER}"
        )
    (size,) = counts
    if any(
        len(set(team[at : at + size])) > 1 for team in teams for at in range(0, len(team), size)
    ):
        raise CommError(
            f"the order of the group's ranks mixes its hosts. Make the mesh {_IN_ORDER}"
        )
    return size


def transports_among(asked: str, teams: Teams) -> tuple[str, ...]:
    """The best native transport that `asked` allows and that can work. Raises if none can."""
    obstacles = {name: obstacle(name, teams) for name in candidates(asked)}
    usable = tuple(name for name, reason in obstacles.items() if reason is None)
    if not usable:
        raise CommError([*obstacles.values()][-1])
    if asked == "auto" and (objection := next(filter(None, _objections_of_nccl(teams)), None)):
        raise CommError(objection)
    return usable[:1]


def keeps_lines_whole(teams: Teams) -> bool:
    """Whether 128-byte stores arrive in one piece, as they do within a GPU and over NVLink."""
    return all(link in ("self", "nvlink") for *_, link in _links(teams))


def sms_per_rank(infos: Sequence[RankInfo], num_sms: int | None) -> int:
    """The same for every rank. Ranks that run side by side on a GPU divide it."""
    sharers = collections.Counter((info["address_space"], info["gpu"]) for info in infos)
    fewest = min(info["sms"] // sharers[info["address_space"], info["gpu"]] for info in infos)
    return max(1, min(fewest, num_sms or fewest))


def shares_a_process(teams: Teams) -> bool:
    """Whether kernels that wait for a peer are launched from one address space on several GPUs."""
    spaces = [info["address_space"] for team in teams if len(team) > 1 for info in team]
    return len(set(spaces)) < len(spaces)


def obstacle(transport: str, teams: Teams) -> str | None:
    """Why a native transport cannot work, if it cannot."""
    infos = [info for team in teams for info in team]
    if transport == "nvshmem":
        most = max(collections.Counter(info["address_space"] for info in infos).values())
        return f"it needs one process per GPU, but a process has {most}" if most > 1 else None
    if any(spans_hosts([team]) and not _share_a_fabric(*team) for team in teams):
        return (
            "the ranks that it would join span several hosts; take transport='auto', or give a "
            "domain_size that keeps each domain on one host or NVLink fabric"
        )
    for info, peer, link in _links(teams):
        if link == "none":
            return f"GPU {info['gpu']} has no peer access to GPU {peer['gpu']}"
    if transport == "direct":
        return next(filter(None, (info["pool_obstacle"] for info in infos)), None)
    return None


def spans_hosts(teams: Teams) -> bool:
    return any(info["host"] != team[0]["host"] for team in teams for info in team)


def _objections_of_nccl(teams: Teams) -> Iterator[str | None]:
    """For teams that have no obstacle, and so are in one fabric if they span hosts."""
    for team in (team for team in teams if len(team) > 1):
        for info in team:
            gpus_on_host = len({peer["gpu"] for peer in team if peer["host"] == info["host"]})
            for peer in team:
                path = info["paths"].get(peer["gpu"]) if peer["host"] == info["host"] else "NVL"
                pair = f"GPUs {info['gpu']} and {peer['gpu']}"
                yield nccl.objection(info["peer_policy"], path, gpus_on_host, pair)


def _share_a_fabric(*infos: RankInfo) -> bool:
    return all(info["fabric"] and info["fabric"] == infos[0]["fabric"] for info in infos)


def _links(teams: Teams) -> Iterator[tuple[RankInfo, RankInfo, str | None]]:
    """A link that a process knows nothing of is None: a test with data will tell."""
    for team in teams:
        for info in team:
            for peer in team:
                if info["host"] == peer["host"]:
                    yield info, peer, info["links"].get(peer["gpu"])
                else:  # Bus ids repeat from host to host.
                    yield info, peer, "nvlink" if _share_a_fabric(info, peer) else None
