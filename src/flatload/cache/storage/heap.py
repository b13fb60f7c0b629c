"""The allocator for a pool's values. Memory doesn't fragment, whatever their sizes.

A large value gets an extent: its own pages, at an offset that is never reused. A small one gets a cell on the shelf
(size class) that fits it, after a copy of its key. When a cell is freed, the shelf's last cell moves into the gap.

Only the hash table says which values are alive. Bytes are written before a slot points at them and freed after none
does, and a shelf's count is never less than its number of values. `tidy` repairs the heap to match the table.
"""

import struct
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from flatload.cache.storage.space import END, SparseMemory
from flatload.cache.storage.table import OFFSET, SIZE, Key, Rows
from flatload.memory.segment import round_up

_KEY = struct.Struct("qq")
# Cell sizes rise by at most 3% from 1 KiB on. Beyond the largest, rounding up to whole pages wastes no more than that.
_CELLS = [*range(32, 1024, 16), *(steps << shift for shift in range(5, 12) for steps in range(32, 64))]
_LARGEST_SMALL = _CELLS[-1] - _KEY.size
_SHELF_BYTES = 1 << 44
_EXTENTS = (len(_CELLS) + 1) * _SHELF_BYTES

_ALLOCATED, _EXTENTS_MADE, _COUNTS = range(3)
WORDS = _COUNTS + len(_CELLS)

Relink = Callable[[Key, int], None]
"""Points a key's slot at a new offset."""


def _shelf(size: int) -> int:
    return bisect_left(_CELLS, size + _KEY.size)


def _cell(shelf: int, number: int) -> int:
    return (shelf + 1) * _SHELF_BYTES + number * _CELLS[shelf]


class ValueHeap:
    def __init__(self, space: SparseMemory, words: memoryview) -> None:
        self._space, self._words = space, words

    @property
    def allocated(self) -> int:
        return self._words[_ALLOCATED]

    def cost(self, size: int) -> int:
        """Return how much `allocated` would rise if a value of this size were added now."""
        if size > _LARGEST_SMALL:
            return round_up(size)
        shelf = _shelf(size)
        count = self._words[_COUNTS + shelf]
        return round_up(_cell(shelf, count + 1)) - round_up(_cell(shelf, count))

    def is_full(self, size: int, limit: int) -> bool:
        """Whether it must be tidied before a value is added. Freed pages go back at once, so it never must."""
        return False

    def end_at(self, end: int) -> None:
        """Nothing beyond this offset is in use."""

    def extent(self, size: int, at: int | None = None) -> int:
        offset = _EXTENTS + self._words[_EXTENTS_MADE]
        self._words[_EXTENTS_MADE] += round_up(size)
        self._words[_ALLOCATED] += round_up(size)
        return offset

    def free_extent(self, offset: int, size: int) -> None:
        self._space.discard(offset, offset + round_up(size))
        self._words[_ALLOCATED] -= round_up(size)

    def add(self, key: Key, value: memoryview) -> int:
        if len(value) > _LARGEST_SMALL:
            offset = self.extent(len(value))
            self._space.write(value, offset)
            return offset
        shelf = _shelf(len(value))
        cell = _cell(shelf, self._words[_COUNTS + shelf])
        self._words[_ALLOCATED] += self.cost(len(value))
        self._words[_COUNTS + shelf] += 1
        self._space.write((_KEY.pack(*key) + value).ljust(_CELLS[shelf], b"\0"), cell)
        return cell + _KEY.size

    def remove(self, offset: int, size: int, relink: Relink) -> None:
        if size > _LARGEST_SMALL:
            self.free_extent(offset, size)
            return
        shelf = _shelf(size)
        last = _cell(shelf, self._words[_COUNTS + shelf] - 1)
        if offset - _KEY.size != last:
            self._move(shelf, last, offset - _KEY.size, relink)
        self._space.discard(round_up(last), round_up(last + _CELLS[shelf]))
        self._words[_COUNTS + shelf] -= 1
        self._words[_ALLOCATED] -= self.cost(size)

    def _move(self, shelf: int, cell: int, to: int, relink: Relink) -> None:
        data = np.empty(_CELLS[shelf], np.uint8)
        self._space.read(data, cell)
        self._space.write(data.data, to)
        relink(_KEY.unpack_from(data.data), to + _KEY.size)

    def tidy(self, values: Rows, table: tuple[int, int], relink: Relink) -> int | None:
        """Free everything but these values and the table's extent. If this is cut short, it can be run again."""
        offsets = np.sort(values[:, OFFSET])
        allocated = 0
        for shelf, cell_bytes in enumerate(_CELLS):
            start = _cell(shelf, 0)
            low, high = np.searchsorted(offsets, (start, start + _SHELF_BYTES))
            numbers, count = (offsets[low:high] - start) // cell_bytes, int(high - low)
            if not count and not self._words[_COUNTS + shelf]:
                continue
            gaps = np.setdiff1d(np.arange(count), numbers, assume_unique=True)
            for number, gap in zip(numbers[numbers >= count].tolist(), gaps.tolist(), strict=True):
                self._move(shelf, _cell(shelf, number), _cell(shelf, gap), relink)
            self._space.discard(round_up(_cell(shelf, count)), start + _SHELF_BYTES)
            self._words[_COUNTS + shelf] = count
            allocated += round_up(count * cell_bytes)

        end = _EXTENTS
        large = values[values[:, OFFSET] >= _EXTENTS]
        for offset, size in sorted([table, *zip(large[:, OFFSET].tolist(), large[:, SIZE].tolist(), strict=True)]):
            self._space.discard(end, offset)
            end = offset + round_up(size)
            allocated += round_up(size)
        self._space.discard(end, END)
        self._words[_ALLOCATED] = allocated
        return None  # The table can stay where it is.
