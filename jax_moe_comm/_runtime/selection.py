"""Picks a group's transports, and keeps the connections that equal groups share."""

import contextlib
import warnings

import jax

from jax_moe_comm._errors import CommError
from jax_moe_comm._runtime import devices
from jax_moe_comm._runtime.bootstrap import PeerAbsentError
from jax_moe_comm._runtime.connection import Connection
from jax_moe_comm._runtime.native import library
from jax_moe_comm._runtime.spec import GroupSpec
from jax_moe_comm._runtime.topology import wanted_transports

Choice = tuple[tuple[str, ...], Connection | None]

# A compiled program can outlive its Group, so only close() ends a connection.
_connections: dict[GroupSpec, Connection] = {}
_reasons_given: set[str] = set()


def available_transports() -> tuple[str, ...]:
    """The names of the transports that this install can run on this machine."""
    device = jax.local_devices()[0]
    names = []
    with contextlib.suppress(CommError):  # Each step needs the one before.
        devices.require_cuda(device)
        names += ["stream"] if devices.memory_pool(device) is None else ["direct", "stream"]
        library("nvshmem")
        names.append("nvshmem")
    return *names, "xla"


def choose_transports(spec: GroupSpec) -> Choice:
    """Collective. Returns the transports, and their connection if they have one here."""
    on_gpus = any(device.platform == "gpu" for device in spec.devices)
    if spec.transport == "xla" or (spec.transport == "auto" and not on_gpus):
        return ("xla",), None
    try:
        return _connect(spec)
    except PeerAbsentError:
        raise
    except CommError as error:
        if spec.transport != "auto":
            raise CommError(f"transport={spec.transport!r} cannot work here: {error}") from error
        if str(error) not in _reasons_given:
            _reasons_given.add(str(error))
            warnings.warn(
                f"jax_moe_comm is using its slower 'xla' transport on GPUs, because {error}",
                stacklevel=3,
            )
        return ("xla",), None


def _connect(spec: GroupSpec) -> Choice:
    if spec.devices:
        devices.require_cuda(spec.devices[0])
    if not spec.local_devices:
        if spec.transport == "auto":
            library()
        return wanted_transports(spec.transport), None
    connection = _connections.setdefault(spec, Connection(spec))
    connection.open()
    return connection.transports, connection
