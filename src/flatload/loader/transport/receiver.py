"""Receiving the next batch while the consumer is busy, so that it can be pinned before it is asked for."""

import select
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_LONGEST_WAIT_MS = 100
_BLIND_WAIT_MS = 2

Step = Callable[[], list[int] | None]
"""Does what can be done now. It returns the descriptors to wait for before the next step, or None if it is done."""


class BackgroundReceiver:
    """Runs steps in a thread, between `start` and `stop`. Whoever else touches what they do must hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._thread = ThreadPoolExecutor(1, "flatload-receive")
        self._turn = 0
        self._error: Exception | None = None

    def start(self, step: Step) -> None:
        self._thread.submit(self._run, step, self._turn)

    def _run(self, step: Step, turn: int) -> None:
        while True:
            with self.lock:
                try:
                    if turn != self._turn or (descriptors := step()) is None:
                        return
                except Exception as error:
                    self._error = error
                    return
            # Without the lock these may be closed and reused, which only makes the wait longer or shorter.
            poller = select.poll()
            for descriptor in descriptors:
                poller.register(descriptor, select.POLLIN)
            poller.poll(_LONGEST_WAIT_MS if descriptors else _BLIND_WAIT_MS)

    def stop(self) -> None:
        """No step runs after this. It raises what the last one did."""
        with self.lock:
            self._turn += 1
            errors, self._error = [self._error], None
        if errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]

    def close(self) -> None:
        with self.lock:
            self._turn, self._error = self._turn + 1, None
        self._thread.shutdown(wait=False, cancel_futures=True)
