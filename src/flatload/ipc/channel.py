"""The channel over which two of our processes exchange messages.

A message is any picklable object. Each `FileDescriptor` inside it, such as a shared segment, arrives as a descriptor of
the same open file.

Each end must be open in one process only, or its closing would go unnoticed. So a forked child closes every end that it
inherited, and anything else that was passed to `close_on_fork`.
"""

import array
import errno
import io
import os
import pickle
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol, Self

from flatload._errors import FlatloadError
from flatload._lifetime import WeakKeys
from flatload._signals import ordinary
from flatload.ipc.pickler import PROTOCOL, CompactPickler, reusing_dumps
from flatload.memory.limits import allow_more_files
from flatload.memory.segment import SUPPORTED, FileDescriptor, Segment

_LARGEST_PACKET = 48 * 1024
_MOST_DESCRIPTORS = 253  # The kernel's limit for one packet.
_TRANSIT_SECONDS = 120.0
# Markers sent in place of a pickle: it is in the packet's last descriptor, or it follows in a later packet.
_SPILLED, _CONTINUED = b"\0", b"\1"


class _Closable(Protocol):
    def close(self) -> None: ...


_not_inherited = WeakKeys[None]()


def close_on_fork(*resources: _Closable) -> None:
    """Have forked children close their copies."""
    for resource in resources:
        _not_inherited.add(resource)


def _close_inherited() -> None:
    for resource in _not_inherited:
        resource.close()
    _not_inherited.clear()


if SUPPORTED:
    os.register_at_fork(after_in_child=_close_inherited)
    # Plain ints: arithmetic on the enum members costs more than the system call.
    _SEND = int(socket.MSG_NOSIGNAL)
    _SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
    _RECEIVE = int(socket.MSG_CMSG_CLOEXEC)
    _TRUNCATED = int(socket.MSG_CTRUNC)

_receiving = threading.local()


class _MessagePickler(CompactPickler):
    """Moves a message's descriptors to `enclosed`, and leaves their positions in the pickle."""

    def __init__(self, file: io.BytesIO, enclosed: list[FileDescriptor]) -> None:
        super().__init__(file, PROTOCOL)
        self._enclosed = enclosed

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FileDescriptor):
            return super().reducer_override(value)
        self._enclosed.append(value)
        return _take_enclosed, (type(value), len(self._enclosed) - 1)


def _take_enclosed(kind: type[FileDescriptor], position: int) -> FileDescriptor:
    return kind(_receiving.enclosed[position].detach())


class ChannelClosedError(Exception):
    """The other end has gone, and everything that it sent has been read."""


class Channel:
    """One end of a Unix socket of packets. A message arrives whole or not at all, even if its sender is killed."""

    def __init__(self, end: FileDescriptor) -> None:
        self.fd = end.detach()
        self._socket = socket.socket(fileno=self.fd)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)
        self._enclosed: list[FileDescriptor] = []
        enclosed = self._enclosed
        self._dumps = reusing_dumps(lambda file: _MessagePickler(file, enclosed))
        self._buffer = memoryview(bytearray(_LARGEST_PACKET))
        self._room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
        self.outbox: deque[tuple[bytes, Sequence[FileDescriptor]]] = deque()
        close_on_fork(self)

    @classmethod
    def pair(cls) -> tuple[Self, FileDescriptor]:
        """A new channel, and the descriptor from which another process makes the other end."""
        near, far = (FileDescriptor(end.detach()) for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        return cls(near), far

    def send(self, message: Any, *, wait: bool = True) -> None:
        """Send a message. Without `wait`, what the socket has no room for stays in the outbox until `flush`."""
        try:
            data, enclosed = self._dumps(message), self._enclosed.copy()
        finally:
            self._enclosed.clear()
        if len(data) > _LARGEST_PACKET:
            spill = Segment.create("message")
            spill.write(data, 0)
            data, enclosed = _SPILLED, [*enclosed, spill]
        while len(enclosed) > _MOST_DESCRIPTORS:
            self.outbox.append((_CONTINUED, enclosed[:_MOST_DESCRIPTORS]))
            del enclosed[:_MOST_DESCRIPTORS]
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
                raise ChannelClosedError from None

    def _send_descriptors(self, data: bytes, enclosed: Sequence[FileDescriptor], flags: int) -> None:
        """Send a packet with descriptors, retrying while the user's total in transit exceeds the open-file limit."""
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [one.fd for one in enclosed]))]
        deadline = time.monotonic() + _TRANSIT_SECONDS
        while True:
            try:
                self._socket.sendmsg([data], control, flags)
                return
            except ordinary(OSError) as error:
                if error.errno != errno.ETOOMANYREFS or time.monotonic() > deadline:
                    raise
            if not allow_more_files():
                if flags == _SEND_NOW:
                    raise BlockingIOError
                time.sleep(0.01)

    def receive(self) -> Any:
        """Wait for the next message."""
        enclosed: list[Segment] = []
        while (data := self._receive_packet(enclosed)) == _CONTINUED:
            pass
        if not enclosed:
            return pickle.loads(data)
        _receiving.enclosed = enclosed
        try:
            return pickle.loads(enclosed.pop().map().array().data if data == _SPILLED else data)
        finally:
            _receiving.enclosed = None

    def _receive_packet(self, enclosed: list[Segment]) -> memoryview:
        while True:
            try:
                size, control, flags, _ = self._socket.recvmsg_into([self._buffer], self._room, _RECEIVE)
                break
            except ConnectionResetError:  # A peer left messages unread. That is said once, ahead of what it had sent.
                continue
        if not size:
            raise ChannelClosedError
        for *_, data in control:
            enclosed += map(Segment, array.array("i", data))
        if flags & _TRUNCATED:
            raise FlatloadError(
                "The process has too many open files to receive shared memory. Close some, or raise ulimit -n."
            )
        return self._buffer[:size]

    def readable(self, seconds: float = 0) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self.outbox.clear()
        self._socket.close()
