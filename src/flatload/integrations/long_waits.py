"""Under `flatload run`: saying what a loader waits for, once in a wait that is far longer than any before it."""

import os
import sys
from collections.abc import Callable

from flatload._signals import suppress

LEAST_SECONDS = 60
_TIMES_THE_LONGEST = 3


class LongWaits:
    def __init__(self) -> None:
        self._longest = self._latest = 0

    def __call__(self, seconds: int, describe: Callable[[], str]) -> None:
        if seconds <= self._latest:  # The wait before this one has ended.
            self._longest = max(self._longest, self._latest)
        self._latest = seconds
        if seconds == max(LEAST_SECONDS, _TIMES_THE_LONGEST * self._longest):
            with suppress(OSError, ValueError):
                print(
                    f"flatload: no batch has come for {seconds} s. {describe()} To see where it is, run "
                    f"`flatload doctor --pid {os.getpid()} --seconds 45` on {os.uname().nodename}.",
                    file=sys.stderr,
                    flush=True,
                )
