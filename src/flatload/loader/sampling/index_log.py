"""The indices that an epoch has drawn, so that a worker's part of it can be read again from the start."""

import io
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flatload._signals import ordinary
from flatload.ipc.pickler import compact_dumps

# About two million indices. Reading more samples than that again would take too long to be a remedy.
_MOST_BYTES = 8 << 20


@dataclass(frozen=True)
class _SlotIndices:
    data: bytes
    slot: int
    slots: int

    def __iter__(self) -> Iterator[Any]:
        file = io.BytesIO(self.data)
        batches = (pickle.load(file) for _ in iter(lambda: file.tell() < len(self.data), False))
        return itertools.islice(batches, self.slot, None, self.slots)


class IndexLog:
    def __init__(self, *, wanted: bool) -> None:
        self.is_whole = wanted
        self._data = bytearray()
        self._dumps = compact_dumps()

    def add(self, index: Any) -> None:
        try:
            self._data += self._dumps(index)
        except ordinary(Exception):  # Sending it to a worker will raise too, with the better traceback.
            self.drop()
        if len(self._data) > _MOST_BYTES:
            self.drop()

    def drop(self) -> None:
        self.is_whole, self._data = False, bytearray()

    def of_slot(self, slot: int, slots: int) -> _SlotIndices | None:
        """Return the indices of one worker slot's batches, or None if some are missing."""
        return _SlotIndices(bytes(self._data), slot, slots) if self.is_whole else None
