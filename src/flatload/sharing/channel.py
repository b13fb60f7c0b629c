"""Messages and descriptors between two processes.

Each end must be open in one process only, or its closing would go unnoticed. So a forked child closes every end that
was claimed with `keep_private`.
"""

import array
import contextlib
import errno
import os
import pickle
import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from flatload._errors import FlatloadError
from flatload.containers.codec import compact_dumps
from flatload.memory.limits import allow_more_files
from flatload.memory.segment import SUPPORTED, Descriptor, Segment

_LARGEST_PACKET = 48 * 1024
_MOST_DESCRIPTORS = 253  # The kernel's limit for one packet.
_TRANSIT_SECONDS = 120.0
_SPILLED = b"\0"


class _Closable(Protocol):
    def close(self) -> None: ...


_private: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def keep_private(*resources: _Closable) -> None:
    """Have forked children close their copies."""
    _private.update(resources)


def _close_inherited() -> None:
    for resource in list(_private):
        resource.close()
    _private.clear()


if SUPPORTED:
    os.register_at_fork(after_in_child=_close_inherited)
    # Plain ints: arithmetic on the enum members costs more than the system call.
    _SEND = int(socket.MSG_NOSIGNAL)
    _SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
    _RECEIVE = int(socket.MSG_CMSG_CLOEXEC)
    _TRUNCATED = int(socket.MSG_CTRUNC)


class ClosedError(Exception):
    """The other end has gone, and everything that it sent has been read."""


class Channel:
    """Pickled messages, with descriptors. A packet arrives whole or not at all, even if its sender is killed."""

    def __init__(self, end: Descriptor) -> None:
        self.fd = end.detach()
        self._socket = socket.socket(fileno=self.fd)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)
        self._dumps = compact_dumps()
        self._buffer = memoryview(bytearray(_LARGEST_PACKET))
        self._room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
        self.outbox: deque[tuple[bytes, Sequence[Descriptor]]] = deque()
        keep_private(self)

    def send(self, message: Any, enclosed: Sequence[Descriptor] = (), *, wait: bool = True) -> None:
        """Without `wait`, what the socket has no room for stays in the outbox until `flush`."""
        data = self._dumps(message)
        if len(data) > _LARGEST_PACKET:
            spill = Segment.create("message")
            spill.write(data, 0)
            data, enclosed = _SPILLED, [*enclosed, spill]
        self.outbox.append((data, enclosed))
        self.flush(wait=wait)

    def flush(self, *, wait: bool = False) -> None:
        flags = _SEND if wait else _SEND_NOW
        try:
            while self.outbox:
                data, enclosed = self.outbox[0]
                if enclosed:
                    self._send_descriptors(data, enclosed, flags)
                else:
                    self._socket.send(data, flags)
                self.outbox.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()
            if wait:
                raise ClosedError from None

    def _send_descriptors(self, data: bytes, enclosed: Sequence[Descriptor], flags: int) -> None:
        """Linux holds all of a user's descriptors in transit to the sender's limit on open files."""
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [one.fd for one in enclosed]))]
        deadline = time.monotonic() + _TRANSIT_SECONDS
        while True:
            try:
                self._socket.sendmsg([data], control, flags)
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS or time.monotonic() > deadline:
                    raise
            if not allow_more_files():
                if flags == _SEND_NOW:
                    raise BlockingIOError
                time.sleep(0.01)

    def receive(self) -> tuple[Any, list[Segment]]:
        while True:
            # A peer that left messages unread is reported once as a reset, ahead of what it had sent.
            with contextlib.suppress(ConnectionResetError):
                size, control, flags, _ = self._socket.recvmsg_into([self._buffer], self._room, _RECEIVE)
                break
        if not size:
            raise ClosedError
        enclosed = [Segment(fd) for *_, data in control for fd in array.array("i", data)] if control else []
        if flags & _TRUNCATED:
            raise FlatloadError(
                "The process has too many open files to receive shared memory. Close some, or raise ulimit -n."
            )
        if size == len(_SPILLED):
            return pickle.loads(enclosed.pop().map().array().data), enclosed
        return pickle.loads(self._buffer[:size]), enclosed

    def readable(self) -> bool:
        return bool(self._poller.poll(0))

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self.outbox.clear()
        self._socket.close()
