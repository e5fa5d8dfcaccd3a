"""Runs jobs on eight ranks, wherever they live, so that one suite serves every transport.

A job is a function of a `World` (see world.py). Every process or thread with one of the job's ranks
runs it, and the JAX arrays that they return are put together as NumPy arrays.

| rig       | ranks                                                               |
|-----------|---------------------------------------------------------------------|
| cpu       | eight CPU devices of one process                                    |
| hosts     | four CPU devices in each of two processes, which take turns         |
| gpus      | the GPUs of one process                                             |
| processes | a process each, spread over the GPUs; on one GPU they take turns    |
| threads   | a thread and a PJRT client each, spread likewise, but side by side  |
"""

import functools
import subprocess
import sys

import cloudpickle
import jax
import numpy as np

from jax_moe_comm._base.constants import LowLatency

from rigs.crew import JOB_TIMEOUT, Crew, CrewSpec, environment
from rigs.crew import ROOT as ROOT
from rigs.pool import Pool
from rigs.world import RANKS, Shards

# conftest.py replaces it with the one that all processes of a run share.
gpu_pool = Pool()

# Autotuning is slow, and when sharded it waits for every process, also those outside a job's mesh.
_GPU = {
    "JAX_PLATFORMS": "cuda",
    "XLA_FLAGS": "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0",
}
# Compiling is most of the time that these tests take, and this makes it a third.
_CPU = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
}
ENVIRONMENTS = {
    "cpu": _CPU | {"JAX_NUM_CPU_DEVICES": str(RANKS)},
    "hosts": _CPU | {"JAX_NUM_CPU_DEVICES": str(RANKS // 2)},
    "gpus": _GPU | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"},
    "processes": _GPU
    | {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.005",
        "NCCL_SOCKET_IFNAME": "lo",  # NVSHMEM's settings follow these two.
        "NCCL_IB_DISABLE": "1",
        "NVSHMEM_CUMEM_GRANULARITY": str(128 << 20),
    },
    "threads": _GPU
    | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # For the default client, which goes unused.
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.005",
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # Or ranks would share hardware queues.
    },
}


# Besides XLA's pool: a process's CUDA context and libraries, and a rank's groups.
_PROCESS_GIB, _RANK_GIB = 0.7, 0.25


@functools.cache
def gpu_count():
    return gpu_pool.gpus()[0]


def _gib_needed(settings, processes=1, ranks=1):
    if "cuda" not in settings.get("JAX_PLATFORMS", ""):
        return 0
    fraction = float(settings.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
    return processes * _PROCESS_GIB + ranks * (_RANK_GIB + fraction * gpu_pool.gpus()[1])


def run_alone(*arguments, **settings):
    """Runs Python in a process of its own, and returns what it printed."""
    gpu_pool.reserve(gib := _gib_needed(settings))
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment(**settings),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=JOB_TIMEOUT,
        )
    finally:
        gpu_pool.release(gib)
    assert done.returncode == 0, done.stdout
    return done.stdout


class Rig:
    """`settings` add to the workers' environment, and `wrapper` goes before their command.

    A `shared` rig has no workers of its own. Each of its jobs borrows some from the pool. With
    `hides_other_gpus`, each process gets its GPU through CUDA_VISIBLE_DEVICES, as under Slurm.
    """

    def __init__(
        self,
        kind,
        transport,
        ranks=RANKS,
        wrapper=(),
        domain_size=None,
        shared=False,
        hides_other_gpus=False,
        **settings,
    ):
        self.kind = kind
        self.transport = transport
        self.domain_size = domain_size
        # XLA may fuse a product with its sum, and each domain's sum is rounded once more.
        self.sums_exactly = transport != "xla" and not domain_size
        # These two are for the groups that its jobs make.
        self.low_latency = LowLatency.BY_SIZE
        self.overlap = False
        self.hides_other_gpus = hides_other_gpus
        self._ranks = ranks
        self._wrapper = tuple(wrapper)
        self._is_shared = shared
        self._settings = ENVIRONMENTS[kind] | settings
        self._crews = {}  # By their number of ranks.
        self._reserved_gib = 0

    def run(self, job, ranks):
        """Returns the job's result, with its arrays put together from all ranks."""
        return jax.tree.map(_assemble, *self.run_each(job, ranks))

    def run_each(self, job, ranks, victim=None):
        """Returns what the job returned in each process or thread, but for one that is to die."""
        if self.kind == "gpus" and ranks > gpu_count():
            import pytest  # The workers import this module too, and start faster without it.

            pytest.skip(f"the job needs {ranks} GPUs")
        spec = self._spec(ranks)
        gib = _gib_needed(spec.settings, spec.processes, 1 if self.kind == "gpus" else spec.ranks)
        run = (
            functools.partial(gpu_pool.run, spec, gib) if self._is_shared else self._own(spec, gib)
        )
        message = cloudpickle.dumps(
            (job, ranks, self.transport, self.domain_size, self.low_latency, self.overlap)
        )
        replies = run(message, ranks, victim)
        return [result for reply in replies for result in cloudpickle.loads(reply)]

    def takes_turns(self, ranks):
        """Whether so many ranks share GPUs by time slices, which makes a call take milliseconds."""
        return self.kind == "processes" and ranks > gpu_count()

    def most_side_by_side(self):
        return RANKS if self.kind == "threads" else min(RANKS, gpu_count())

    def finish(self):
        """Lets the workers leave as a program does, and returns their exit statuses."""
        return [status for crew in self._crews.values() for status in crew.finish()]

    def close(self):
        while self._crews:
            self._crews.popitem()[1].end()
        gpu_pool.release(self._reserved_gib)
        self._reserved_gib = 0

    def _spec(self, ranks):
        starts_nvshmem, size = self.transport == "nvshmem", self._ranks
        if starts_nvshmem:
            size = ranks
        elif self._is_shared and self.kind in ("processes", "threads"):
            size = next((fewer for fewer in (2, 4) if ranks <= fewer), size)
        gpus = gpu_count() if self.kind == "processes" else 0
        return CrewSpec(
            self.kind,
            size,
            self._settings,
            self._wrapper,
            gpus,
            starts_nvshmem,
            self.hides_other_gpus,
        )

    def _own(self, spec, gib):
        if spec.ranks not in self._crews:
            gpu_pool.reserve(gib)
            self._reserved_gib += gib
        if spec.ranks not in self._crews or self._crews[spec.ranks].has_ended:
            self._crews[spec.ranks] = Crew(spec)
        return self._crews[spec.ranks].run


def _assemble(first, *others):
    if not isinstance(first, Shards):
        for other in others:
            np.testing.assert_equal(other, first)
        return first
    whole = np.empty(first.shape, first.dtype)
    for shards in (first, *others):
        for index, data in shards.pieces:
            whole[index] = data
    return whole
