"""Shares out the GPU among tests that run side by side.

Starting a crew takes longer than most tests, and the GPU's memory holds only so many. So one pool
keeps the crews of a whole run, and lends each job the smallest one that can run it. With
pytest-xdist the pool lives in the controlling process, and a thread there acts for each worker.
The pool tells its clients apart by their threads.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import tempfile
import threading
import time
from multiprocessing.connection import Client, Listener

from rigs import hardware
from rigs.crew import Crew, CrewSpec

# A job waits this long for a busy crew before it starts another like it.
_PATIENCE_SECONDS = 1.5
# A crew that has been idle for this long gives way to one that is in more demand.
_STALE_SECONDS = 15.0
# A crew keeps the NCCL communicators of all its jobs, and so outgrows what it has asked for.
_SHARE_OF_GPU = 0.7


@dataclasses.dataclass(eq=False)
class _SharedCrew:
    spec: CrewSpec
    gib: float
    idle_since: float | None = None

    def __post_init__(self):
        self.output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.crew = Crew(self.spec, self.output)


class Pool:
    """`gib` is the GPU memory that it may give out. The default is 70% of one GPU's."""

    def __init__(self, gib=None):
        self._gib = gib
        self._changed = threading.Condition()  # Guards all of the following.
        self._crews = []
        self._reserved = collections.Counter()  # GiB by client.
        self._awaiting_memory = []
        self._tests = {}  # By client: how many tests its running one allows at a time.
        self._awaiting_turn = []

    def gpus(self):
        """How many there are, and the GiB of each."""
        with self._changed:
            return _probe()

    def begin_test(self, at_a_time):
        """Waits its turn among the GPU tests. One that is to be alone also gets an empty GPU."""
        me = threading.get_ident()
        with self._changed, _queued(self._awaiting_turn, self._changed):
            self._changed.wait_for(
                lambda: (
                    self._awaiting_turn[0] == me
                    and len(self._tests) < min([at_a_time, *self._tests.values()])
                )
            )
            self._tests[me] = at_a_time
            while at_a_time == 1 and self._end_an_idle_crew():
                pass

    def end_test(self):
        with self._changed:
            self._tests.pop(threading.get_ident(), None)
            self._changed.notify_all()

    def reserve(self, gib):
        """Waits until there is room for processes that the client starts itself."""
        with self._changed:
            self._make_room(gib, lambda: False)
            self._reserved[threading.get_ident()] += gib

    def release(self, gib=math.inf):
        me = threading.get_ident()
        with self._changed:
            self._reserved[me] -= gib
            if self._reserved[me] < 1e-6:
                del self._reserved[me]
            self._changed.notify_all()

    def run(self, spec, gib, *job):
        """`Crew.run` on a crew like `spec`, which would take `gib` if it had to be started."""
        shared = self._borrow(spec, gib)
        start = shared.output.seek(0, os.SEEK_END)
        try:
            return shared.crew.run(*job)
        except Exception as error:
            shared.output.seek(start)
            if output := shared.output.read().decode(errors="replace"):
                error.add_note(f"The workers wrote:\n{output[-6000:]}")
            raise
        finally:
            self._take_back(shared)

    def close(self):
        with self._changed:
            for shared in self._crews:
                shared.crew.end()

    def _borrow(self, spec, gib):
        def suitable():
            return [shared for shared in self._crews if shared.spec.can_replace(spec)]

        def smallest_idle():
            idle = [shared for shared in suitable() if shared.idle_since is not None]
            return min(idle, key=lambda shared: shared.spec.ranks, default=None)

        with self._changed:
            patience = _PATIENCE_SECONDS
            while not self._changed.wait_for(lambda: smallest_idle() or not suitable(), patience):
                if not self._awaiting_memory and self._end_stale_crews_for(gib):
                    break
            else:
                self._make_room(gib, smallest_idle)
            if shared := smallest_idle():
                shared.idle_since = None
                return shared
            self._crews.append(shared := _SharedCrew(spec, gib))
            return shared

    def _take_back(self, shared):
        with self._changed:
            shared.idle_since = time.monotonic()
            if shared.crew.has_ended:
                self._crews.remove(shared)
                shared.output.close()
            self._changed.notify_all()

    def _has_room(self, gib):
        used = self._reserved.total() + sum(shared.gib for shared in self._crews)
        return not gib or not used or used + gib <= (self._gib or _SHARE_OF_GPU * _probe()[1])

    def _make_room(self, gib, is_served):
        """Clients get room in the order in which they ask, so that a large request has its turn."""
        me = threading.get_ident()
        if not gib or me in self._reserved:  # Two that hold memory could wait for each other.
            return
        with _queued(self._awaiting_memory, self._changed):
            while not is_served():
                is_next = self._awaiting_memory[0] == me
                if is_next and self._has_room(gib):
                    return
                if not (is_next and self._end_an_idle_crew()):
                    self._changed.wait()

    def _end_stale_crews_for(self, gib):
        while not self._has_room(gib):
            if not self._end_an_idle_crew(_STALE_SECONDS):
                return False
        return True

    def _end_an_idle_crew(self, idle_seconds=0.0):
        """Ends the one on the GPU that will be missed least, and says whether there was one."""
        now = time.monotonic()

        def value(shared):
            is_stale = now - shared.idle_since > _STALE_SECONDS
            is_unique = sum(other.spec == shared.spec for other in self._crews) == 1
            return not is_stale, is_unique, shared.idle_since

        idle = [
            shared
            for shared in self._crews
            if shared.gib and shared.idle_since and now - shared.idle_since >= idle_seconds
        ]
        if not idle:
            return False
        shared = min(idle, key=value)
        shared.idle_since = None
        self._changed.release()  # The driver can take seconds to free a process's memory.
        try:
            shared.crew.end()
        finally:
            self._changed.acquire()
        self._take_back(shared)
        return True


@contextlib.contextmanager
def _queued(queue, changed):
    queue.append(threading.get_ident())
    try:
        yield
    finally:
        queue.remove(threading.get_ident())
        changed.notify_all()


_probe = functools.cache(hardware.probe)


def serve(pool):
    """Answers `RemotePool`s from now on. Returns their address, which only this user can open."""
    listener = Listener(family="AF_UNIX", backlog=64)

    def answer(link):
        with link, contextlib.suppress(EOFError, OSError):
            while True:
                method, arguments = link.recv()
                try:
                    reply = getattr(pool, method)(*arguments), None
                except Exception as error:
                    reply = None, error
                link.send(reply)
        pool.release()  # The client may have died in a test.
        pool.end_test()

    def accept():
        while True:
            threading.Thread(target=answer, args=[listener.accept()], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener.address


class RemotePool:
    """Has the methods of the `Pool` that is served at `address`."""

    def __init__(self, address):
        self._link = Client(address)

    def close(self):
        self._link.close()

    def __getattr__(self, method):
        def call(*arguments):
            self._link.send((method, arguments))
            result, error = self._link.recv()
            if error:
                raise error
            return result

        return call
