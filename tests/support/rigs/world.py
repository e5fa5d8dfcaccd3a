"""What a job gets, and how its results leave the worker."""

import contextlib
import dataclasses
import fcntl
import math
import os
import threading

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._base.constants import LowLatency

RANKS = 8
TIMEOUT = 20.0


@dataclasses.dataclass
class Shards:
    """The parts of a JAX array that one process holds."""

    shape: tuple
    dtype: np.dtype
    pieces: list

    @classmethod
    def of(cls, value):
        if not isinstance(value, jax.Array):
            return value
        pieces = [(shard.index, np.asarray(shard.data)) for shard in value.addressable_shards]
        return cls(value.shape, value.dtype, pieces)


_calls_under_way = set()


def _as_one_client_would(function, *arguments):
    """Returns once the other threads that are making a call have enqueued it too.

    A client with several devices does that by itself. In the thread rig each rank has a client of
    its own, and could go on to load or free a program while another's launches are still to come.
    """
    _calls_under_way.add(is_enqueued := threading.Event())
    try:
        result = function(*arguments)
    finally:
        _calls_under_way.remove(is_enqueued)
        is_enqueued.set()
    for other in _calls_under_way.copy():
        other.wait()
    return result


@contextlib.contextmanager
def _no_other_rig_starting_nvshmem():
    """While it starts, ranks that share a GPU meet in shared memory of a fixed name."""
    directory = os.open("/dev/shm", os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield
    finally:
        os.close(directory)


class World:
    _has_started_nvshmem = False

    def __init__(
        self, devices, transport, domain_size=None, low_latency=LowLatency.BY_SIZE, overlap=False
    ):
        if domain_size:  # Each process then holds whole domains, as a host does.
            devices = sorted(devices, key=lambda device: device.process_index)
        self.devices = np.array(devices)
        self.transport = transport
        self.domain_size = domain_size
        self.low_latency = low_latency
        self.overlap = overlap
        self.process = devices[0].client.process_index()
        self.own_devices = [device for device in devices if device.process_index == self.process]

    def mesh(self, shape=-1, names=("ep",), explicit=False):
        types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(names)
        return Mesh(self.devices.reshape(shape), names, axis_types=types)

    def group(self, mesh, axes="ep", **options):
        usual = {"transport": self.transport, "timeout": TIMEOUT, "overlap": self.overlap}
        expected = (self.transport,)
        ranks = math.prod(mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes))
        if self.domain_size and ranks > 1:  # A smaller group gets smaller domains, to have several.
            sizes = range(1, min(self.domain_size, ranks - 1) + 1)
            usual["domain_size"] = max(size for size in sizes if ranks % size == 0)
            expected += ("xla",)
        starts_nvshmem = self.transport == "nvshmem" and not World._has_started_nvshmem
        with contextlib.ExitStack() as stack:
            if starts_nvshmem and self.process == 0:
                stack.enter_context(_no_other_rig_starting_nvshmem())
            group = moe.Group(mesh, axes, **usual | options)
        World._has_started_nvshmem |= "nvshmem" in group.transports
        assert "transport" in options or group.transports == expected
        if group.transports in [("direct",), ("direct", "xla"), ("stream",)]:
            self.inject_faults(group)  # An equal group of an earlier job may have left others.
        return group

    def put(self, mesh, tree, spec=P("ep")):  # noqa: B008
        """Shards NumPy arrays, with none of the collectives that `device_put` would run."""
        sharding = NamedSharding(mesh, spec)

        def shard(array):
            indices = sharding.addressable_devices_indices_map(array.shape)
            pieces = [jax.device_put(array[index], device) for device, index in indices.items()]
            return jax.make_array_from_single_device_arrays(array.shape, sharding, pieces)

        return jax.tree.map(shard, tree)

    def call(self, ep, function, *arguments):
        """`ep` is the group, or a list of the groups, that `function` uses."""
        result = _as_one_client_would(function, *arguments)
        jax.tree.map(moe.Group.check, ep)
        return result

    def inject_faults(self, ep, points=(), **options):
        """Sets the delays, at `DelayPoint`s, and the window of programs that have not run yet."""
        bits = sum(1 << point for point in points)
        for endpoint in ep._connection.endpoints.values():
            endpoint.inject_faults(bits, low_latency=int(self.low_latency), **options)

    def error_message(self, ep):
        """Its first sentence, which says what has failed and why."""
        try:
            ep.check()
        except moe.CommError as error:
            return str(error).partition(". ")[0]
        return "no error"
