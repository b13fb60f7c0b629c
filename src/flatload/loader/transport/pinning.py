"""Copying batches to page-locked memory, as `pin_memory=True` asks."""

import functools
import queue
from collections import Counter
from typing import Any, Self

import torch

from flatload import _torch
from flatload._signals import ordinary
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask
from flatload.loader.threads import start_thread
from flatload.objects.batches import arrays_in

Outcome = queue.SimpleQueue[tuple[Any, Any]]
"""Where the thread puts a pinned batch, and the error that it captured if there is none."""


class BatchPinner:
    """Pins a copy, so a block is never reused while a device is still reading from it.

    With workers a thread copies the next batch while the consumer works on the last. Later batches wait unpinned,
    because torch's pinned allocator never gives memory back.
    """

    def __init__(self) -> None:
        self.batch_bytes = 0
        """What the allocator must hold to pin any one of the batches so far."""
        self._blocks: Counter[int] = Counter()
        self._jobs: queue.SimpleQueue[tuple[list[Any], Outcome] | None] | None = None
        self._started: dict[BatchTask, Outcome] = {}

    @classmethod
    def for_loader(cls, settings: LoaderSettings) -> Self | None:
        """Return a pinner, or None if batches aren't to be pinned. Its warnings are torch's."""
        if not settings.pin_memory:
            return None
        if settings.pin_memory_device:
            _torch.warn(
                "pin_memory_device is deprecated, the current accelerator will be used as the device,"
                f"ignore pin_memory_device='{settings.pin_memory_device}'."
            )
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if accelerator is None or accelerator.type == "mps":
            why = "no accelerator is found, then" if accelerator is None else "not supported on MPS now,"
            _torch.warn(f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.")
            return None
        return cls()

    def pin_in_thread(self, device: int) -> None:
        self._jobs = queue.SimpleQueue()
        start_thread("pin", functools.partial(_serve, self._jobs, device), functools.partial(self._jobs.put, None))

    def start(self, task: BatchTask) -> None:
        """Start pinning a task's batch, if there is a thread to do it."""
        if task.error is not None or task.ended or task in self._started:
            return
        # The allocator rounds each size up to a power of two, and reuses a block only for that same size.
        sizes = (array.nbytes for array in arrays_in(task.batch, _pins_itself) if isinstance(array, torch.Tensor))
        self._blocks |= Counter(1 << (size - 1).bit_length() for size in sizes if size)
        self.batch_bytes = sum(size * count for size, count in self._blocks.items())
        if self._jobs:
            outcome = self._started[task] = Outcome()
            self._jobs.put(([task.batch], outcome))
            task.batch = None

    def finish(self, task: BatchTask) -> None:
        """Give a task that has no error its pinned batch, or the error that pinning raised."""
        self.start(task)
        if self._jobs:
            task.batch, failure = self._started.pop(task).get()
            task.error = failure and _torch.rebuild_error(failure)
            return
        try:
            task.batch = _torch.pin(task.batch)
        except ordinary(Exception) as error:
            task.batch, task.error = None, error

    def forget(self) -> None:
        self._started.clear()

    def close(self) -> None:
        self.forget()
        if jobs := self._jobs:
            self._jobs = None
            jobs.put(None)


def _pins_itself(value: Any) -> bool:
    """torch leaves any other object as it is."""
    return hasattr(type(value), "pin_memory")


def _serve(jobs: queue.SimpleQueue[tuple[list[Any], Outcome] | None], device: int) -> None:
    torch.set_num_threads(1)  # This affects only this thread, and keeps the copies from taking every core.
    is_set_up = False
    while job := jobs.get():
        try:
            if not is_set_up:
                torch.accelerator.set_device_index(device)
                is_set_up = True
            job[1].put((_torch.pin(job[0].pop()), None))
        except BaseException:
            job[1].put((None, _torch.capture_error(f"in pin memory thread for device {device}")))
        del job
