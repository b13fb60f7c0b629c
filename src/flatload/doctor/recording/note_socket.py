"""The socket that receives the probes' notes. It is abstract, so nothing is left behind if the doctor is killed."""

import os
import select
import socket
import struct
from collections.abc import Iterator

_CREDENTIALS = struct.Struct("3i")
_LARGEST_NOTE = 1 << 18
_MOST_AT_ONCE = 1000


class NoteSocket:
    def __init__(self, address: str | None = None, *, inherited: int | None = None) -> None:
        """`inherited` is the descriptor of one that is bound already."""
        self.address = address or f"flatload-doctor-{os.urandom(12).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, fileno=inherited)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            if inherited is None:
                self._socket.bind("\0" + self.address)
        except OSError:
            self.close()
            raise
        self._socket.setblocking(False)

    def notes(self, seconds: float) -> Iterator[tuple[int, bytes]]:
        """Yield each waiting note with its sender's pid, after waiting up to `seconds` for the first."""
        (poller := select.poll()).register(self._socket, select.POLLIN)
        poller.poll(max(seconds, 0) * 1000)
        for _ in range(_MOST_AT_ONCE):
            try:
                data, extras, _, _ = self._socket.recvmsg(_LARGEST_NOTE, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            pid, user, _ = _CREDENTIALS.unpack(extras[0][2])
            # Anyone on the machine can write to an abstract socket.
            if user == os.getuid():
                yield pid, data

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
