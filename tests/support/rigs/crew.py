"""The worker processes of one rig: starting them, giving them a job, and ending them."""

import contextlib
import dataclasses
import multiprocessing.connection
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

JOB_TIMEOUT = 180
ROOT = pathlib.Path(__file__).parents[3]
# A job may use functions from any of the tests' folders.
_FOLDERS = sorted({str(module.parent) for module in ROOT.glob("tests/*/*.py")})


def environment(**settings):
    given = [variables.get("PYTHONPATH") for variables in (settings, os.environ)]
    paths = [*_FOLDERS, str(ROOT), *given]
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        return f"127.0.0.1:{free_port.getsockname()[1]}"


@dataclasses.dataclass(frozen=True)
class CrewSpec:
    kind: str
    ranks: int
    settings: dict  # Added to the workers' environment.
    wrapper: tuple  # Goes before their command.
    gpus: int
    # NVSHMEM's groups span all the processes that it was started with.
    starts_nvshmem: bool
    hides_other_gpus: bool = False

    @property
    def processes(self):
        return {"processes": self.ranks, "hosts": 2}.get(self.kind, 1)

    def place(self, rank):
        """What a worker adds to its environment, and its number for its GPU."""
        if self.kind != "processes":
            return {}, 0
        # NCCL takes one rank for each GPU of a host, so ranks that share one must seem to be apart.
        host, gpu = divmod(rank, self.gpus)
        settings = {"NCCL_HOSTID": f"host{host}"} if self.ranks > self.gpus else {}
        if not self.hides_other_gpus:
            return settings, gpu
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return settings | {
            "CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu)
        }, 0

    def can_replace(self, other):
        """Whether a crew of this spec can run the jobs of the other."""
        is_large_enough = self.ranks >= other.ranks and not self.starts_nvshmem
        return other == (dataclasses.replace(self, ranks=other.ranks) if is_large_enough else self)


class Crew:
    """The workers write to `output`, or else to this process's own streams."""

    def __init__(self, spec, output=None):
        self._spec, self._processes, self._links = spec, [], []
        address = free_address()
        for rank in range(spec.processes):
            ours, theirs = multiprocessing.Pipe()
            settings, gpu = spec.place(rank)
            arguments = map(str, [spec.kind, address, rank, spec.ranks, gpu, theirs.fileno()])
            with theirs:
                process = subprocess.Popen(
                    [
                        *spec.wrapper,
                        sys.executable,
                        pathlib.Path(__file__).with_name("worker.py"),
                        *arguments,
                    ],
                    env=environment(**spec.settings | settings),
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            self._processes.append(process)
            self._links.append(ours)

    @property
    def has_ended(self):
        return not self._links

    def run(self, message, ranks, victim):
        """Returns the pickled results of each process with one of the ranks, but for the victim."""
        links = self._links[:ranks]
        try:
            for link in links:
                link.send_bytes(message)
            return _collect([link for rank, link in enumerate(links) if rank != victim])
        except BaseException as error:
            # A worker may be gone, or its ranks stuck waiting for one that failed.
            if self._spec.kind != "cpu" or not isinstance(error, AssertionError):
                self.end()
            raise

    def finish(self):
        """Lets the workers leave as a program does, and returns their exit statuses."""
        for link in self._links:
            link.send_bytes(b"")
        return [process.wait(JOB_TIMEOUT) for process in self._processes]

    def end(self):
        processes, links, self._processes, self._links = self._processes, self._links, [], []
        for process in reversed(processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process, link in zip(processes, links, strict=True):
            process.wait()
            link.close()


def _collect(links):
    deadline = time.monotonic() + JOB_TIMEOUT
    results = {}
    while waiting := [link for link in links if link not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            raise TimeoutError(f"the job ran for more than {JOB_TIMEOUT} s")
        for link in ready:
            results[link], error = link.recv()
            if error:
                raise AssertionError(error)
    return [results[link] for link in links]
