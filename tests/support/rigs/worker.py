"""A process of a rig. It runs the jobs that arrive on its link, until an empty one."""

import concurrent.futures
import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import jax
from jaxlib import _jax, xla_client

from jax_moe_comm._runtime import bootstrap

from rigs import compile_once
from rigs.world import Shards, World


def run(job, world):
    return jax.tree.map(Shards.of, job(world))


class Threads:
    """One PJRT client per rank, spread over the GPUs. They find each other like processes."""

    def __init__(self, address, size):
        gpus = jax.device_count()  # This also loads the plugin.
        # With one client no Python runs, and so no program is freed, while a call is half enqueued.
        gc.disable()
        self._service = _jax.get_distributed_runtime_service(address, size)
        self._pool = concurrent.futures.ThreadPoolExecutor(size)
        self._clients = list(
            self._pool.map(
                lambda rank: self._connect(address, rank, size, rank % gpus), range(size)
            )
        )

    @staticmethod
    def _connect(address, rank, size, gpu):
        store = _jax.get_distributed_runtime_client(address, rank)
        store.connect()
        options = {
            "platform_name": "cuda",
            "node_id": rank,
            "num_nodes": size,
            "visible_devices": [gpu],
            "preallocate": True,
            "memory_fraction": float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]),
        }
        client = xla_client.make_c_api_client("cuda", options, store)
        bootstrap.stores[client] = store
        return client

    def run(self, job, ranks, *options):
        gc.collect(1)  # The young generations hold what earlier jobs left.
        worlds = [World(client.devices()[:ranks], *options) for client in self._clients[:ranks]]
        futures = [self._pool.submit(run, job, world) for world in worlds]
        for future in concurrent.futures.as_completed(futures):
            future.result()  # The first error is the cause of any others.
        return [future.result() for future in futures]


def main(kind, address, rank, size, gpu, descriptor):
    if kind in ("processes", "threads") and "RIGS_PROGRAMS" in os.environ:
        compile_once.install(os.environ["RIGS_PROGRAMS"])
    gc.freeze()  # Collections need not look at the modules again and again.
    if kind in ("processes", "hosts"):
        jax.distributed.initialize(
            address,
            size if kind == "processes" else 2,
            rank,
            local_device_ids=[gpu],
            coordinator_bind_address=address,
        )
    threads = Threads(address, size) if kind == "threads" else None
    devices = jax.devices()
    if kind == "hosts":
        devices = [device for pair in zip(devices[:4], devices[4:], strict=True) for device in pair]
    link = Connection(descriptor)
    try:
        while message := link.recv_bytes():
            try:
                job, ranks, *options = cloudpickle.loads(message)
                if threads:
                    results = threads.run(job, ranks, *options)
                else:
                    results = [run(job, World(devices[:ranks], *options))]
                reply = cloudpickle.dumps(results), None
            except Exception:
                reply = None, traceback.format_exc()
            link.send(reply)
    except EOFError:
        os._exit(1)  # A distributed shutdown would wait for workers that are gone.


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
