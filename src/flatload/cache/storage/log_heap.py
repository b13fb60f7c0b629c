"""The allocator for a pool's values where the kernel can't free the middle of a file, as gVisor's can't.

Values and tables are appended to a log, and freeing one only counts it out. When the log reaches the limit, the store
repairs itself, which slides the live values down and cuts the file short. Values are charged an eighth more than their
size, so there is always that much to gain from it.

As in `heap`, only the table says which values are alive, and a slot never points at bytes that are being written.
"""

import numpy as np

from flatload.cache.storage.heap import Relink
from flatload.cache.storage.space import SharedSparseMemory
from flatload.cache.storage.table import CHECK, KEY, OFFSET, SIZE, Key, Rows
from flatload.memory.segment import round_up

_ALLOCATED, _END = range(2)


class LogHeap:
    def __init__(self, space: SharedSparseMemory, words: memoryview, start: int) -> None:
        self._space, self._words, self._start = space, words, start

    @property
    def allocated(self) -> int:
        return self._words[_ALLOCATED]

    def cost(self, size: int) -> int:
        return size + size // 7 + 1

    def is_full(self, size: int, limit: int) -> bool:
        return self._words[_END] + size > limit

    def _append(self, size: int, alignment: int = 1) -> int:
        offset = round_up(max(self._words[_END], self._start), alignment)
        self._words[_END] = offset + size
        return offset

    def extent(self, size: int, at: int | None = None) -> int:
        offset = self._append(size, round_up(1)) if at is None else at
        self._space.write(bytes(size), offset)
        self._words[_ALLOCATED] += 2 * size  # A repair needs room for the next table.
        return offset

    def free_extent(self, offset: int, size: int) -> None:
        self._words[_ALLOCATED] -= 2 * size

    def add(self, key: Key, value: memoryview) -> int:
        offset = self._append(len(value))
        self._words[_ALLOCATED] += self.cost(len(value))
        self._space.write(value, offset)
        return offset

    def remove(self, offset: int, size: int, relink: Relink) -> None:
        self._words[_ALLOCATED] -= self.cost(size)

    def tidy(self, values: Rows, table: tuple[int, int], relink: Relink) -> int | None:
        """Slide the values down. The table comes last in the log: return where it should move to, if there is room."""
        end = self._start
        for *key, offset, size in values[values[:, OFFSET].argsort()][:, [KEY, CHECK, OFFSET, SIZE]].tolist():
            if offset != end and size:
                data = np.empty(size, np.uint8)
                self._space.read(data, offset)
                # A value that would overlap itself goes by way of the log's end.
                for place in [sum(table), end] if end + size > offset else [end]:
                    self._words[_END] = max(self._words[_END], place + size)
                    self._space.write(data.data, place)
                    relink((key[0], key[1]), place)
            end += size
        self._words[_ALLOCATED] = sum(map(self.cost, values[:, SIZE].tolist())) + 2 * table[1]
        return round_up(end) if round_up(end) + table[1] <= table[0] else None

    def end_at(self, end: int) -> None:
        self._words[_END] = end
        self._space.cut(end)
