"""Copying batches to page-locked memory, as `pin_memory=True` asks."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch

from flatload import _torch
from flatload.loader.fetch.batches import arrays_in
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask


class BatchPinner:
    """Pins a copy, so a block is never reused while a device is still reading from it.

    With workers a thread copies the next batch while the consumer works on the last. Later batches wait unpinned,
    because torch's pinned allocator never gives memory back.
    """

    def __init__(self, *, in_thread: bool) -> None:
        self.batch_bytes = 0
        """What the allocator must hold to pin any one of the batches so far."""
        self._blocks: Counter[int] = Counter()
        self._started: dict[BatchTask, Future[tuple[Any, Any]]] = {}
        self._thread = None
        if in_thread:
            self._device = torch.accelerator.current_device_index()
            self._thread = ThreadPoolExecutor(1, "flatload-pin", _set_up_thread, (self._device,))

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
        return cls(in_thread=settings.num_workers > 0)

    def start(self, task: BatchTask) -> None:
        """Start pinning a task's batch, if there is a thread to do it."""
        if task.error is not None or task.ended or task in self._started:
            return
        # The allocator rounds each size up to a power of two, and reuses a block only for that same size.
        sizes = (array.nbytes for array in arrays_in(task.batch) if isinstance(array, torch.Tensor))
        self._blocks |= Counter(1 << (size - 1).bit_length() for size in sizes if size)
        self.batch_bytes = sum(size * count for size, count in self._blocks.items())
        if self._thread:
            self._started[task] = self._thread.submit(self._pin, [task.batch])
            task.batch = None

    def _pin(self, batch: list[Any]) -> tuple[Any, Any]:
        try:
            return _torch.pin(batch.pop()), None
        except Exception:
            return None, _torch.capture_error(f"in pin memory thread for device {self._device}")

    def finish(self, task: BatchTask) -> None:
        """Give a task that has no error its pinned batch, or the error that pinning raised."""
        self.start(task)
        if self._thread:
            task.batch, failure = self._started.pop(task).result()
            task.error = failure and _torch.rebuild_error(failure)
            return
        try:
            task.batch = _torch.pin(task.batch)
        except Exception as error:
            task.batch, task.error = None, error

    def forget(self) -> None:
        self._started.clear()

    def close(self) -> None:
        self.forget()
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)


def _set_up_thread(device: int) -> None:
    torch.set_num_threads(1)  # This affects only this thread, and keeps the copies from taking every core.
    torch.accelerator.set_device_index(device)
