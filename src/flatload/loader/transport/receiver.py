"""Receiving the next batch while the consumer is busy, so that it can be pinned before it is asked for."""

import multiprocessing.util
import os
import queue
import select
import threading
from collections.abc import Callable

import torch

from flatload._signals import ordinary
from flatload.loader.threads import start_thread

_LONGEST_WAIT_MS = 100
_BLIND_WAIT_MS = 2
_CLOSING_SECONDS = 0.5

Step = Callable[[], list[int] | None]
"""Does what can be done now. It returns the descriptors to wait for before the next step, or None if it is done."""


class BackgroundReceiver:
    """Runs steps in a thread, between `start` and `stop`. Whoever else touches what they do must hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._requests: queue.SimpleQueue[tuple[Step, int] | None] = queue.SimpleQueue()
        self._pid, self._turn = os.getpid(), 0
        self._error: Exception | None = None
        self._cleanups: list[Callable[[], None]] = []
        self.device = 0
        """The thread's current device. A batch is unpickled there, which may run the user's code."""
        self._has_started = False
        self._thread: int | None = None

    def start(self, step: Step) -> None:
        if not self._has_started:
            self._has_started = True
            start_thread("receive", self._serve, self._end_thread)
        self._requests.put((step, self._turn))

    def _end_thread(self) -> None:
        self._turn += 1
        self._requests.put(None)

    def _serve(self) -> None:
        self._thread = threading.get_ident()
        if self.device:
            torch.accelerator.set_device_index(self.device)
        while request := self._requests.get():
            self._run(*request)
        with self.lock:
            self._clean_up()

    def _run(self, step: Step, turn: int) -> None:
        # At exit multiprocessing ends the workers, and a step would replace them.
        while not multiprocessing.util.is_exiting():
            with self.lock:
                try:
                    if turn != self._turn or (descriptors := step()) is None:
                        return
                except ordinary(Exception) as error:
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

    def close(self, cleanup: Callable[[], None]) -> None:
        """End the thread, and call `cleanup` when no step is running.

        The thread calls it if a step is slow, or if this call comes from within one.
        """
        if self._pid != os.getpid():  # The fork may have come in the middle of a step.
            return
        self._turn += 1
        self._cleanups.append(cleanup)
        try:
            if threading.get_ident() != self._thread and self.lock.acquire(timeout=_CLOSING_SECONDS):
                try:
                    self._clean_up()
                finally:
                    self.lock.release()
        finally:
            self._requests.put(None)

    def _clean_up(self) -> None:
        self._error = None
        while self._cleanups:
            self._cleanups.pop()()
