"""The two links between the main process and one of its children: a socket for messages, and a lifeline.

Each end must be open in one process only, or its closing would go unnoticed. So a forked child closes every end that
was claimed with `keep_private`.
"""

import array
import contextlib
import fcntl
import os
import pickle
import select
import signal
import socket
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from flatload._errors import FlatloadError
from flatload.containers.codec import CompactPickler
from flatload.memory.segment import Descriptor, Segment

_LARGEST_PACKET = 48 * 1024
_MOST_DESCRIPTORS = 253  # The kernel's limit for one packet.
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


os.register_at_fork(after_in_child=_close_inherited)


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
        self._dumps = CompactPickler().dumps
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
                    fds = array.array("i", [descriptor.fd for descriptor in enclosed])
                    self._socket.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], flags)
                else:
                    self._socket.send(data, flags)
                self.outbox.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()
            if wait:
                raise ClosedError from None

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
                "The process has too many open files to receive a batch. Close some, or raise the limit with ulimit -n."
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


# Plain ints: arithmetic on the enum members costs more than the system call.
_SEND = int(socket.MSG_NOSIGNAL)
_SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_RECEIVE = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)


class Link:
    """The main process's ends. `far_ends` go to the child, which passes them to `connect`."""

    def __init__(self) -> None:
        near, far = (Descriptor(end.detach()) for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        watched, self.lifeline = map(Descriptor, os.pipe())
        keep_private(self.lifeline)
        self.channel = Channel(near)
        self.far_ends = far, watched

    def handed_over(self) -> None:
        for end in self.far_ends:
            end.close()

    def cut(self) -> None:
        """Kill the child, if it has connected. Unlike a pid, a lifeline can't come to mean another process."""
        self.channel.close()
        self.lifeline.close()


def connect(ends: Sequence[Descriptor]) -> Channel:
    """In the child: have the kernel kill this process when the main one closes the lifeline, or dies.

    That needs neither a thread nor the GIL, so it also ends a worker that is stuck in C code.
    """
    end, watched = ends
    fcntl.fcntl(watched.fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(watched.fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(watched.fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(watched.fd, 1)
        os._exit(0)  # It was closed before the signal was set up.
    watched.detach()
    # The main process decides what Ctrl-C means. Unlike SIG_IGN, a handler isn't passed on to programs that we run.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    return Channel(end)
