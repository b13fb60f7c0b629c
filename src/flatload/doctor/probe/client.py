"""The probe's connection to the recorder, and its budget of CPU time."""

import contextlib
import gc
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

from flatload._signals import ordinary

COMPARED_EPOCHS = 4
"""What is read is compared in so many epochs of each dataset."""
# The probe's share of the process's lifetime. With the recorder's, it keeps the doctor well under a tenth of the run.
_TIME_SHARE = 0.02
_MOST_SAVED_SECONDS = 1.0


class RecorderClient:
    def __init__(self, address: str) -> None:
        self._address = "\0" + address
        self.open = True
        self.has_stepped = False
        """`backward` has been called since the last batch."""
        self.may_split_model = False
        self.restart()

    def restart(self) -> None:
        self._credit, self._counted = 0.0, time.monotonic()

    def close(self) -> None:
        self.open = False

    def send(self, subject: str, *, patience: float = 0.5, **fields: Any) -> None:
        """Send a note to the recorder. After `patience` seconds it is dropped, so as not to stall the program."""
        if not self.open:
            return
        note = json.dumps({"subject": subject, "time": time.monotonic(), **fields}, ensure_ascii=False)
        try:
            # Open a socket for each note, since the program may close descriptors that it doesn't know, or count them.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(patience)
                sender.connect(self._address)  # In gVisor only a connected socket is ever ready to write.
                sender.send(note.encode(errors="replace"))
        except ConnectionRefusedError:
            self.close()
        except ordinary(OSError):
            pass

    def credit(self) -> float:
        """Return the seconds left in the budget for inspections. It is negative after a long one."""
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._counted) * _TIME_SHARE, _MOST_SAVED_SECONDS)
        self._counted = now
        return self._credit

    @contextlib.contextmanager
    def inspecting(self) -> Iterator[None]:
        """Run an inspection: charge its time, pause the collector, and report any exception instead of raising it."""
        collecting, started = gc.isenabled(), time.thread_time()
        gc.disable()
        try:
            yield
        except ordinary(Exception) as error:
            self.send("fault", text=f"{type(error).__name__}: {error}"[:200])
        finally:
            self._credit = self.credit() - (time.thread_time() - started)
            if collecting:
                gc.enable()
