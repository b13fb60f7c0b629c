"""Recognising the buffers that a loader delivered, without keeping them alive."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flatload._lifetime import WeakKeys
from flatload.doctor.probe.heap.buffers import storage_of
from flatload.objects.batches import weighted_arrays
from flatload.objects.sizes import spread

_MOST_PARTS = 64
_MOST_MARKS = 20_000


def _buffers(batch: Any) -> Iterator[tuple[Any, float]]:
    for array, weight in weighted_arrays(batch, glance=_MOST_PARTS):
        if issubclass(type(array), np.ndarray):
            yield array.base if type(array.base) is np.ndarray else array, weight
        elif (storage := storage_of(array)) is not None:
            yield storage, weight


def _bytes(array: Any) -> int:
    return int(array.nbytes if isinstance(array, np.ndarray) else array.nbytes())


class BatchTracker:
    """Holds weak references to the buffers of a sample of the delivered batches."""

    def __init__(self) -> None:
        self._alive = WeakKeys[None]()
        self.delivered = 0
        self._marked = 0

    def mark(self, batch: Any) -> int:
        """Start tracking a batch's buffers, and return its size in bytes."""
        arrays = {id(array): (array, weight) for array, weight in _buffers(batch)}
        if len(self._alive) < _MOST_MARKS:
            self._marked += 1
            for array, _ in arrays.values():
                self._alive.add(array)
        return int(sum(_bytes(array) * weight for array, weight in arrays.values()))

    def kept(self) -> int:
        """Estimate the bytes of delivered batches that are still alive, whatever holds them."""
        alive = list(self._alive)
        sizes = [_bytes(alive[i]) for i in spread(len(alive), 256)]
        # If only a few buffers are alive they are the current batch's, so don't scale them up.
        return int(sum(sizes) * max(len(alive) / 256, 1) * (self._factor() if len(alive) > _MOST_PARTS else 1))

    def _factor(self) -> float:
        return max(self.delivered / self._marked, 1)

    def weight(self, value: Any) -> float:
        """Return how many delivered buffers this one represents, or 0 if it isn't tracked."""
        return self._factor() if value in self._alive else 0.0
