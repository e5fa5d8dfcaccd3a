"""Picks a group's transports, and keeps the connections that equal groups share."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from jax_moe_comm._base.errors import CommError, warn_caller
from jax_moe_comm._plan import Hops, Team
from jax_moe_comm._runtime import devices, fabric, topology
from jax_moe_comm._runtime.bootstrap import Bootstrap, PeerAbsentError, attempt_on
from jax_moe_comm._runtime.connection import Connection, HopConnections
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.spec import GroupSpec

# A compiled program can outlive its Group, so only close() ends a connection.
_connections: dict[tuple[Any, int], Connection] = {}
_reasons_given: set[str] = set()
_latest_reasons: dict[GroupSpec, str] = {}


def available_transports() -> tuple[str, ...]:
    """The names of the transports that this install can run on this machine."""
    device = jax.local_devices()[0]
    names = []
    with contextlib.suppress(CommError):  # Each step needs the one before.
        devices.require_cuda(device)
        devices.describe(device)
        with contextlib.suppress(CommError):
            devices.memory_pool(device)
            names.append("direct")
        names.append("stream")
        library("nvshmem")
        names.append("nvshmem")
    return *names, "xla"


def join(spec: GroupSpec) -> tuple[Team, Connection | HopConnections | None]:
    """Collective. Picks the transports, and returns their connection if they have one here."""
    with attempt_on(spec, "make"):
        return _join_hops(spec)


def _join_hops(spec: GroupSpec) -> tuple[Team, Connection | HopConnections | None]:
    try:
        domain_size = spec.domain_size or find_domain_size(spec)
    except PeerAbsentError:
        raise
    except CommError as error:
        _fall_back(
            spec, "sending tokens to each rank separately, on its 'xla' transport", str(error)
        )
        return _portable(spec), None
    if domain_size == spec.size:
        return _join_flat(spec)
    is_named_between = spec.transport == "nvshmem"
    within, between = ("auto", "nvshmem") if is_named_between else (spec.transport, "xla")
    outer, outer_connection = _join_flat(spec.hop_between(domain_size, between))
    inner, inner_connection = _join_flat(spec.hop_within(domain_size, within))
    team = dataclasses.replace(_portable(spec), hops=Hops(inner, outer))
    if inner_connection and outer_connection:
        return team, HopConnections(inner_connection, outer_connection)
    return team, inner_connection or outer_connection


def find_domain_size(spec: GroupSpec) -> int:
    """Collective. A named transport keeps the group flat. So do TPUs, whose links span hosts."""
    local = spec.local_devices
    if spec.transport != "auto" or not local or spec.devices[0].platform not in ("gpu", "cpu"):
        return spec.size
    bootstrap = Bootstrap(spec.devices, spec.key, spec.timeout)
    if len(bootstrap.processes) == 1:
        return spec.size
    by_process = bootstrap.run_everywhere(devices.host_id)
    hosts = np.array([by_process[device.process_index] for device in spec.devices], object)
    if len(set(hosts)) == 1:
        return spec.size
    found = bootstrap.run_everywhere(lambda: [(p, fabric.fabric_of(local[p])) for p in local])
    fabrics = dict(pair for pairs in found.values() for pair in pairs)
    domains = np.array([fabrics[position] or host for position, host in enumerate(hosts)], object)
    with contextlib.suppress(CommError):  # Uneven parts of fabrics may still be even hosts.
        return topology.domain_size(domains[spec.teams()].tolist())
    return topology.domain_size(hosts[spec.teams()].tolist())


def reason_for_fallback(spec: GroupSpec) -> str | None:
    """Why "auto" last settled for a slower transport for this group, or for one of its hops."""
    return _latest_reasons.get(spec)


def _portable(spec: GroupSpec) -> Team:
    platform = spec.devices[0].platform if spec.devices else jax.default_backend()
    return Team(
        spec.axes, spec.size, "xla", spec.key, stride=spec.stride, is_on_cpus=platform == "cpu"
    )


def _has_gpus(spec: GroupSpec) -> bool:
    return any(device.platform == "gpu" for device in spec.devices)


def _join_flat(spec: GroupSpec) -> tuple[Team, Connection | None]:
    if spec.transport == "xla" or (spec.transport == "auto" and not _has_gpus(spec)):
        return _portable(spec), None
    try:
        team, connection = _connect(spec)
    except PeerAbsentError:
        raise
    except CommError as error:
        if spec.transport != "auto":
            raise CommError(f"transport={spec.transport!r} cannot work here: {error}") from error
        _fall_back(spec, "using its slower 'xla' transport on GPUs", str(error))
        return _portable(spec), None
    if spec.transport == "auto" and connection and team.transport != "direct":
        reason = str(topology.obstacle("direct", connection.teams))
        _fall_back(spec, "using its slower 'stream' transport on GPUs", reason)
    return team, connection


def _fall_back(spec: GroupSpec, fallback: str, reason: str) -> None:
    """Warns once of each reason."""
    _latest_reasons[dataclasses.replace(spec, hop=None)] = reason
    if reason in _reasons_given:
        return
    _reasons_given.add(reason)
    warn_caller(f"jax_moe_comm is {fallback}, because {reason}")


def _connect(spec: GroupSpec) -> tuple[Team, Connection | None]:
    if spec.devices:
        devices.require_cuda(spec.devices[0])
    if spec.local_devices:
        connection = _connections.setdefault(spec.connection_key, Connection(spec))
        connection.open()
        transports, shares = connection.transports, topology.shares_a_process(connection.teams)
    else:
        if spec.transport == "auto":
            library()
        elif spec.devices:
            # Compiling for these devices needs the handlers, but lowering must work without them.
            with contextlib.suppress(CommError):
                library()  # It has the handlers that all native transports share.
                library(spec.transport)
        connection, transports = None, topology.candidates(spec.transport)[:1]
        processes = [device.process_index for device in spec.devices]
        # A program for an abstract mesh may be exported, and then run by any processes.
        shares = spec.size > 1 and (not processes or len(set(processes)) < len(processes))
    overlap_sms = spec.overlap * (spec.num_sms or 0)
    team = Team(
        spec.axes, spec.size, transports[0], spec.key, shares, overlap_sms, stride=spec.stride
    )
    return team, connection
