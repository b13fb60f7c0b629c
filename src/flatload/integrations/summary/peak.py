"""Following a job's highest footprint with few readings.

A reading walks the page tables of every process, which takes tens of milliseconds and holds up their page faults. The
machine's total takes microseconds. So a reading is made when that total has risen by enough for a new peak. In a
steep rise, as while workers start, each would be outdone at once, so they wait until it levels off or has gone far.
"""

import math
import os
import re
import time
from collections.abc import Sequence

from flatload.memory import usage

_IN_USE = re.compile(r"^(?:AnonPages|Shmem): +(\d+)", re.MULTILINE)
_LEAST_RISE, _LEAST_RISE_SHARE = 8 << 20, 0.03
_STEEP_SHARE, _FAR_SHARE = 0.01, 0.5
_LEAST_SECONDS = 0.5
# The share of a core that readings may take, and the seconds of it that may be spent at once, as while a job starts.
_TIME_SHARE, _MOST_SAVED_SECONDS = 0.002, 0.125
# A rise in the workers may go unnoticed.
_MOST_SECONDS = 60.0


class PeakFootprint:
    def __init__(self) -> None:
        self.bytes = 0
        self._others = 0
        """What the rest of the machine used at the latest reading."""
        self._guess = 0
        self._read_at, self._credit = -math.inf, _MOST_SAVED_SECONDS

    def note(self, size: int) -> None:
        """The footprint is known to have been at least this."""
        self.bytes = max(self.bytes, size)

    def look(self, roots: Sequence[int], *, is_last: bool = False) -> None:
        """Make a reading of these processes and their descendants, if one is due."""
        in_use = 1024 * sum(map(int, _IN_USE.findall(usage.read_text("/proc/meminfo"))))
        since = time.monotonic() - self._read_at
        credit = min(self._credit + since * _TIME_SHARE, _MOST_SAVED_SECONDS)
        # Another job that shrinks hides a rise in the machine's total, but not one in a training process itself.
        largest = max(map(usage.anonymous_bytes, roots), default=0)
        if usage.shows_sharing():  # Elsewhere that figure includes mapped files.
            self.note(largest)
        guess = max(in_use - self._others, largest)
        is_steep, self._guess = guess - self._guess > _STEEP_SHARE * guess, guess
        has_risen = guess - self.bytes > max(_LEAST_RISE, (_FAR_SHARE if is_steep else _LEAST_RISE_SHARE) * self.bytes)
        # Readings get rarer as the credit runs low, so that some is left for the end of a long rise.
        if is_last or since * credit / _MOST_SAVED_SECONDS >= (_LEAST_SECONDS if has_risen else _MOST_SECONDS):
            started, size = time.thread_time(), _footprint(roots)
            self.note(size)
            self._others = in_use - size
            self._read_at, self._credit = time.monotonic(), credit - (time.thread_time() - started)


def _footprint(roots: Sequence[int]) -> int:
    """The tasks of `srun` are no descendants of the command, and may share segments with one another."""
    anonymous: dict[int, int] = {}
    shared = 0
    for root in roots:
        if root not in anonymous:
            tree = usage.footprint(root)
            shared = sum(usage.shared_segments(anonymous | tree.anonymous).values()) if anonymous else tree.shared
            anonymous |= tree.anonymous
    anonymous.pop(os.getpid(), None)  # A command that is a container's first process adopts the monitor.
    return sum(anonymous.values()) + shared
