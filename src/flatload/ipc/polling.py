"""Waiting for messages that may come very fast."""

import os
import select
import time

_SPIN_SECONDS = 0.0005


class SpinningPoll:
    """A poll that spins briefly before it sleeps, as long as its waits stay that short.

    Waking a sleeping process costs the sender more than a tiny batch costs to make, above all in a virtual machine.
    """

    def __init__(self) -> None:
        poller = select.poll()
        self.register, self.modify, self.unregister = poller.register, poller.modify, poller.unregister
        self._poll = poller.poll
        self._is_busy = False

    def wait(self, seconds: float | None = None) -> list[tuple[int, int]]:
        """Return the descriptors that have events, with their events. The list is empty if the time runs out."""
        if (events := self._poll(0)) or seconds == 0:
            return events
        until = time.monotonic() + _SPIN_SECONDS
        while self._is_busy and not events and time.monotonic() < until:
            os.sched_yield()
            events = self._poll(0)
        events = events or self._poll(None if seconds is None else seconds * 1000)
        self._is_busy = time.monotonic() < until
        return events
