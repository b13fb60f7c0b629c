"""Append-only storage that many packed columns share, so that they cost one descriptor between them."""

from typing import Any

import numpy as np
import numpy.typing as npt

from flatload.memory import segment
from flatload.memory.segment import Segment, SegmentMapping, round_up

# Below this, a copy in each process is cheaper than a descriptor and a mapping.
_HEAP_LIMIT = 128 * 1024
_ALIGNMENT = 64


class Arena:
    """Bytes that are written once, by one process, and then read by any. A small arena stays on the heap."""

    def __init__(self, *, copy_on_write: bool = False) -> None:
        """With `copy_on_write`, a reader may write to its views, and other processes don't see those writes."""
        self.size = 0
        self._copy_on_write = copy_on_write
        self._store: bytearray | Segment = bytearray()
        self._mapping: SegmentMapping | None = None

    def align(self) -> int:
        """Pad to where the next array may start, and return that offset."""
        self.append(bytes(round_up(self.size, _ALIGNMENT) - self.size))
        return self.size

    def append(self, data: bytes | bytearray | memoryview) -> None:
        if isinstance(self._store, bytearray) and segment.SUPPORTED and self.size + len(data) > _HEAP_LIMIT:
            heap, self._store = self._store, Segment.create("packed")
            self._store.write(heap, 0)
        if isinstance(self._store, Segment):
            self._store.write(data, self.size)
        else:
            try:
                self._store += data
            except BufferError:  # A reader has a view of it, and keeps the old copy.
                self._store = self._store + data
        self.size += len(data)

    def append_array(self, array: npt.NDArray[Any]) -> int:
        """Store an array's bytes in C order, and return their offset."""
        offset = self.align()
        self.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return offset

    def view(self, start: int, stop: int) -> memoryview:
        if isinstance(self._store, bytearray):
            return memoryview(self._store)[start:stop]
        return self._map(self._store, stop).array().data[start:stop]

    def discard(self, start: int, stop: int) -> None:
        """Free a range that nothing will read again."""
        if isinstance(self._store, Segment):
            self._map(self._store, stop).discard(start, stop)

    def _map(self, store: Segment, stop: int) -> SegmentMapping:
        if self._mapping is None or self._mapping.size < stop:
            self._mapping = store.map(private=self._copy_on_write)
        return self._mapping

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapping": None}
