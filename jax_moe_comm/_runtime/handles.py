"""Passes the file descriptors of GPU memory between the processes of a group on one host.

Whoever holds such a descriptor can read and write that memory. So a process only ever sends them,
and only to an address that one of the group's processes announced and that the same user listens
on. Each address holds a secret, without which a connection is thrown away.
"""

import contextlib
import json
import os
import secrets
import socket
import struct
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from jax_moe_comm._base.errors import CommError

_TIMEOUT = 60.0
_MAX_DESCRIPTORS = 1
_MAX_MESSAGE_BYTES = 4096
_WAYS = ("name", "directory")

Address = dict[str, str]


class Listener:
    """Accepts connections until `cleanup` is closed. The connections outlast it.

    Containers on one host may share their network or a directory, and seldom both. So it listens
    under an abstract name, which the network's processes can reach, and in a private directory.
    """

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jax_moe_comm_"))
        name = f"\0jax_moe_comm_{secrets.token_hex(16)}"
        self.address = {"name": name, "directory": directory, "secret": secrets.token_hex(16)}
        self._sockets = {way: cleanup.enter_context(_new_socket()) for way in _WAYS}
        for way, listening in self._sockets.items():
            with _socket_path(self.address, way) as path:
                listening.bind(path)
            listening.listen(socket.SOMAXCONN)

    def accept(self) -> list[socket.socket]:
        """The connections that the group's processes have made by now."""
        connections = []
        for listening in self._sockets.values():
            listening.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while connection := listening.accept()[0]:
                    if self._knows_secret(connection):
                        connection.settimeout(_TIMEOUT)
                        connections.append(connection)
                    else:
                        connection.close()
        return connections

    def _knows_secret(self, connection: socket.socket) -> bool:
        try:
            said = connection.recv(_MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except OSError:
            return False
        return secrets.compare_digest(said, self.address["secret"].encode())


def connect(address: Address) -> socket.socket:
    """Does not wait for the listener to accept."""
    for way in _WAYS:
        connection = _new_socket()
        with contextlib.suppress(OSError), _socket_path(address, way) as path:
            connection.connect(path)
            if _user_of(connection) == os.geteuid():
                connection.send(address["secret"].encode())
                return connection
        connection.close()
    raise CommError(
        "the group's processes cannot pass memory handles to each other: on one host they must "
        "have the same user, and share either their network namespace or TMPDIR"
    )


def send(connection: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], descriptors)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """The caller closes the descriptors. Raises ConnectionError if the other side has closed."""
    text, descriptors, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    if not text:
        raise ConnectionResetError("another process has closed the group")
    return json.loads(text), descriptors


@contextlib.contextmanager
def _socket_path(address: Address, way: str) -> Iterator[str]:
    if way == "name":
        yield address["name"]
        return
    # A socket's path may have only 107 bytes, so the directory is named by a descriptor.
    directory = os.open(address["directory"], os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/socket"
    finally:
        os.close(directory)


def _user_of(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")  # The process, its user and its group.
    return credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )[1]


def _new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(_TIMEOUT)
    return connection
