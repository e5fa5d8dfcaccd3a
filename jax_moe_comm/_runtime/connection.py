"""The native side of a group in this process: an endpoint for each of its devices."""

import contextlib
import dataclasses
import os
import platform
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_moe_comm._base.errors import CommError
from jax_moe_comm._runtime import devices, fabric, links, nccl, nvshmem, peers, topology, watchdog
from jax_moe_comm._runtime.bootstrap import Bootstrap, attempt_on
from jax_moe_comm._runtime.failures import Failure, FailureAgreement, Network
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.progress import Lag, Progress
from jax_moe_comm._runtime.spec import GroupSpec
from jax_moe_comm._runtime.topology import RankInfo
from jax_moe_comm._runtime.waits import WaitStats

# A failed group's kernels end at once, so work that takes longer than this is waiting elsewhere.
_GRACE_SECONDS = 1.0

# The latest endpoints of this address space, by their group's key and their position.
_endpoints: dict[tuple[int, int], Any] = {}


class Connection:
    """Devices are named by their position: their flat index in the mesh."""

    def __init__(self, spec: GroupSpec) -> None:
        self._spec = spec
        self._bootstrap = Bootstrap(spec.devices, spec.key, spec.timeout)
        self._local = spec.local_devices
        self._timeout = spec.timeout
        self.endpoints: dict[int, Any] = {}
        self.transports: tuple[str, ...] = ()
        self.teams: topology.Teams = ()
        # By endpoint: what the whole group calls each rank of its team, and where that is.
        self._teammates: dict[Any, dict[int, RankInfo]] = {}
        self._mappings: peers.PeerMappings | None = None
        self._failures: FailureAgreement | None = None

    def open(self) -> None:
        """Collective. Leaves a connection alone if it is open in every process."""
        if all(self._bootstrap.run_everywhere(lambda: bool(self.endpoints)).values()):
            return
        self.close()
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        try:
            self._drain(self._is_held_up)
        finally:  # After a trap the wait may raise too, but without the reason.
            if reason := watchdog.notice_trap() or self.failure():
                raise CommError(reason.message, rank=reason.rank)

    def failure(self) -> Failure | None:
        return self._failures.reason() if self._failures else None

    def stats(self) -> dict[int, WaitStats]:
        stats = {}
        for position, endpoint in self.endpoints.copy().items():
            calls, in_team = endpoint.stats()
            waited = np.zeros(self._spec.group_size)
            waited[list(self._teammates[endpoint])] = in_team
            stats[position] = WaitStats(calls, waited)
        return stats

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for endpoint in self.endpoints.values():
            endpoint.set_timeout(seconds)

    def reset(self) -> None:
        def settle() -> None:
            self._drain()
            if "nvshmem" in self.transports:
                nvshmem.flush()

        # No rank clears its mailboxes while a peer can write to them, or calls before all have.
        with self.attempt_to_reset():
            self._bootstrap.run_everywhere(settle)
            self._bootstrap.run_everywhere(self._clear)

    def attempt_to_reset(self) -> contextlib.AbstractContextManager[None]:
        return attempt_on(self._spec, "reset")

    def close(self) -> None:
        """Waits for no other process. Peers keep the memory that they have mapped alive."""
        is_idle = True
        if self.endpoints:
            with contextlib.suppress(RuntimeError):  # Work that failed is over too.
                is_idle = self._drain(self._is_held_up)
        if self._failures:
            self._failures.end(everywhere=False)
        if self._mappings:
            self._mappings.close()
        self._failures = self._mappings = None
        # Queued kernels need their workspaces, and after a trap so do those on other GPUs.
        if watchdog.notice_trap() or not is_idle:
            self.endpoints.clear()
        while self.endpoints:
            endpoint = self.endpoints.popitem()[1]
            endpoint.close()
            if "nvshmem" in self.transports:
                nvshmem.disconnect(endpoint)

    def _connect(self) -> None:
        infos = self._swap_infos()
        teams = [[infos[position] for position in team] for team in self._spec.teams().tolist()]
        self.teams = teams
        self.transports = topology.transports_among(self._spec.transport, teams)
        asks_for_fences = self._bootstrap.run_everywhere(
            lambda: os.environ.get("JAX_MOE_COMM_FENCED", "0") != "0"
        )
        members = []

        def make_endpoints() -> None:
            for position, device in self._local.items():
                info = infos[position]
                team = next(team for team in teams if info in team)
                endpoint = library(self.transports[0]).obtain_endpoint(
                    group=self._spec.key,
                    abstract_group=self._spec.abstract_key,
                    device=device.local_hardware_id,
                    rank=team.index(info),
                    size=len(team),
                    position=position,
                    sms=topology.sms_per_rank(list(infos.values()), None),
                    max_blocks=topology.sms_per_rank(list(infos.values()), self._spec.num_sms),
                    pool_address=info["pool"][0],
                    pool_bytes=info["pool"][1],
                    has_fifos=self.transports != ("direct",),
                    fenced=any(asks_for_fences.values()) or not topology.keeps_lines_whole(teams),
                    all_have_wgmma=all(each["has_wgmma"] for each in team),
                )
                ranks = self._spec.ranks_in_group(position)
                self._teammates[endpoint] = dict(zip(ranks, team, strict=True))
                self.endpoints[position] = _endpoints[self._spec.key, position] = endpoint
                watchdog.watch(endpoint, self._error_of)
                members.append(peers.Member(endpoint, device, info, team))

        self._bootstrap.run_everywhere(make_endpoints)
        self.set_timeout(self._spec.timeout)
        if "nvshmem" in self.transports:
            nvshmem.connect(self._bootstrap, *members)
        else:
            here = {
                position: _endpoints[self._spec.key, position]
                for position, info in infos.items()
                if info["address_space"] == peers.ADDRESS_SPACE and self._spec.size > 1
            }
            for member in members:
                teammates = [here[p["position"]] for p in member.team if p["position"] in here]
                member.endpoint.set_local_ranks(teammates, list(here.values()))
            shares_pools = "direct" in self.transports
            self._mappings = peers.PeerMappings(members)
            if topology.spans_hosts(teams):
                fabric.connect(self._bootstrap, members, shares_pools)
            else:
                self._mappings.connect(self._bootstrap, shares_pools)
        self._bootstrap.run_everywhere(self._clear)

    def _clear(self) -> None:
        if self._failures:
            self._failures.end(everywhere=True)
        for endpoint in self.endpoints.values():
            endpoint.reset()
        self._failures = FailureAgreement(
            self._bootstrap, list(self.endpoints.values()), self._error_of, self._network()
        )

    def _network(self) -> Network | None:
        if not self._spec.hop:
            return None

        def calls() -> dict[int, int]:
            return {position: stats.calls for position, stats in self.stats().items()}

        def finish_work() -> None:
            deadline = time.monotonic() + self._spec.timeout
            self._drain(lambda: self._is_held_up() or time.monotonic() > deadline)

        teams = dataclasses.replace(self._spec, hop=None).teams().tolist()
        progress = Progress(self._bootstrap, teams, calls, lambda: self._timeout)
        return Network(progress, self._error_of_lag, finish_work)

    def _error_of_lag(self, lag: Lag) -> Failure:
        (late,) = (i for team in self.teams for i in team if i["position"] == lag.late_position)
        message = (
            f"the hop between domains failed on rank {lag.rank}: the domain of rank "
            f"{lag.late_rank} did not make the call within {self._timeout:g} s. That was call "
            f"{lag.calls} since the group was made or reset"
        )
        return _blaming(lag.late_rank, late, message)

    def _error_of(self, endpoint: Any) -> Failure | None:
        """The kernels of a hop number only their own ranks, and the user knows the group's."""
        if not (message := endpoint.error_message()):
            return None
        if self._spec.hop:  # A hop refuses a call only over the failure of the one before it.
            message = re.sub("has a negative split[^.]*", "lost the hop between domains", message)
        ranks = list(self._teammates[endpoint])
        message = re.sub(r"(?<=rank )\d+", lambda rank: str(ranks[int(rank[0])]), message)
        culprit = ranks[endpoint.culprit()]
        return _blaming(culprit, self._teammates[endpoint][culprit], message)

    def _is_held_up(self) -> bool:
        """After a hop has failed, queued work may wait for ever in one of XLA's collectives."""
        if not self._spec.hop or not self._failures:
            return False
        return self._failures.seconds_known() > _GRACE_SECONDS

    def _swap_infos(self) -> dict[int, RankInfo]:
        def swap(make_infos: Callable[[], list[RankInfo]]) -> dict[int, RankInfo]:
            by_process = self._bootstrap.run_everywhere(make_infos).values()
            return {info["position"]: info for infos in by_process for info in infos}

        def introduce() -> list[RankInfo]:
            self._drain()  # Compiles what check() runs, while no kernel can be waiting.
            return [self._describe(position) for position in self._local]

        def add_links(position: int) -> RankInfo:
            info = infos[position].copy()
            gpus = [peer["gpu"] for peer in infos.values() if peer["host"] == info["host"]]
            info["links"], info["paths"] = links.survey(info["gpu"], info["links"], gpus)
            if topology.spans_hosts([list(infos.values())]):
                info["fabric"] = fabric.fabric_of(self._local[position])
            return info

        infos = swap(introduce)
        return swap(lambda: [add_links(position) for position in self._local])

    def _describe(self, position: int) -> RankInfo:
        device = self._local[position]
        gpu, sms, links_by_cuda = devices.describe(device)
        try:
            pool, pool_obstacle = devices.memory_pool(device), None
        except CommError as error:
            pool, pool_obstacle = (0, 0), str(error)
        return RankInfo(
            position=position,
            process=device.process_index,
            host=devices.host_id(),
            host_name=platform.node(),
            device=f"cuda:{device.local_hardware_id}",
            fabric=None,
            address_space=peers.ADDRESS_SPACE,
            gpu=gpu,
            sms=sms,
            has_wgmma=library("direct").prepare_kernels(device.local_hardware_id),
            links=links_by_cuda,
            paths={},
            pool=pool,
            pool_obstacle=pool_obstacle,
            peer_policy=nccl.peer_policy(),
        )

    def _drain(self, gives_up: Callable[[], bool] = lambda: False) -> bool:
        return devices.drain(self._local.values(), gives_up)


def _blaming(rank: int, info: RankInfo, message: str) -> Failure:
    place = "host {host_name}, GPU {gpu} ({device} of process {process})".format(**info)
    return Failure(f"{message}. Rank {rank} is on {place}", rank)


class HopConnections:
    """The connections of a group that has kernels for both of its hops."""

    def __init__(self, inner: Connection, outer: Connection) -> None:
        self.inner, self.outer = inner, outer

    def check(self) -> None:
        # A failure between domains fails the hop within them too, but not the other way round.
        try:
            self.inner.check()
        finally:
            if reason := self.outer.failure():
                raise CommError(reason.message, rank=reason.rank)

    def stats(self) -> dict[int, WaitStats]:
        outer = self.outer.stats()
        return {position: own + outer[position] for position, own in self.inner.stats().items()}

    def set_timeout(self, seconds: float) -> None:
        self.outer.set_timeout(seconds)
        self.inner.set_timeout(seconds)

    def reset(self) -> None:
        with self.outer.attempt_to_reset():
            self.outer.reset()
            self.inner.reset()

    def close(self) -> None:
        self.outer.close()
        self.inner.close()
