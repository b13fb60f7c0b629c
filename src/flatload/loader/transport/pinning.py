"""Copying batches to page-locked memory, as `pin_memory=True` asks."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch

from flatload import _torch
from flatload.loader.settings import LoaderSettings


class BatchPinner:
    """Pins a copy, so a block is never reused while a device is still reading from it.

    With workers the copying is done by a thread, for batches that are ready, while the consumer works on earlier ones.
    """

    def __init__(self, *, in_thread: bool) -> None:
        self._thread = None
        if in_thread:
            self._device = torch.accelerator.current_device_index()
            self._thread = ThreadPoolExecutor(1, "flatload-pin", _set_up_thread, (self._device,))

    @classmethod
    def for_loader(cls, settings: LoaderSettings) -> Self | None:
        """Return a pinner, or None if batches aren't to be pinned. Like torch, it warns with a plain UserWarning."""
        if not settings.pin_memory:
            return None
        if settings.pin_memory_device:
            warnings.warn("pin_memory_device is deprecated and ignored: the current accelerator is used.", stacklevel=2)
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if accelerator is None or accelerator.type == "mps":
            message = (
                "'pin_memory' argument is set as true but no accelerator is found that can use it, so it is ignored."
            )
            warnings.warn(message, stacklevel=2)
            return None
        return cls(in_thread=settings.num_workers > 0)

    def start(self, batch: Any) -> Any:
        """Start pinning a batch. Pass the result to `finish`."""
        return self._thread.submit(self._pin, batch) if self._thread else batch

    def _pin(self, batch: Any) -> tuple[Any, Any]:
        try:
            return _torch.pin(batch), None
        except Exception:
            return None, _torch.capture_error(f"in pin memory thread for device {self._device}")

    def finish(self, started: Any) -> tuple[Any, BaseException | None]:
        if self._thread is None:
            try:
                return _torch.pin(started), None
            except Exception as error:
                return None, error
        future: Future[tuple[Any, Any]] = started
        batch, failure = future.result()
        return batch, failure and _torch.rebuild_error(failure)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)


def _set_up_thread(device: int) -> None:
    torch.set_num_threads(1)  # This affects only this thread, and keeps the copies from taking every core.
    torch.accelerator.set_device_index(device)
