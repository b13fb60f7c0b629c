"""The index of a pool: a hash table of int64s with linear probing.

A slot is live only while its first word isn't zero, and that word is written last and cleared first. So if a writer
dies, every live slot is still complete. Some may be unreachable or duplicated until the table is rebuilt.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Key = tuple[int, int]
"""128 bits of a digest. The first half is odd."""
Rows = npt.NDArray[np.int64]

KEY, CHECK, OWNER, KIND, OFFSET, SIZE, LAST_USE = range(WIDTH := 7)
SETTLED, ON_TRIAL, COUNTER = range(3)
"""The kinds of slot. A counter holds one thread's hits and misses for one cache, in place of a value."""
HITS, MISSES = OFFSET, SIZE

SLOT_BYTES = WIDTH * 8
MOST_LOAD = 0.7


class CacheIndex:
    """The hash table. A slot is identified by the position of its first word."""

    def __init__(self, words: memoryview) -> None:
        self.words = words
        self.capacity = len(words) // WIDTH
        self.most = int(self.capacity * MOST_LOAD)
        self._end = self.capacity * WIDTH
        self.rows: Rows = np.asarray(words)[: self._end].reshape(-1, WIDTH)

    def _home(self, first: int) -> int:
        return (first >> 1) % self.capacity * WIDTH

    def find(self, key: Key) -> int | None:
        first, check = key
        words, slot = self.words, (first >> 1) % self.capacity * WIDTH  # `_home`, inline since every hit comes here.
        while found := words[slot]:
            if found == first and words[slot + CHECK] == check:
                return slot
            slot = (slot + WIDTH) % self._end
        return None

    def insert(self, row: Sequence[int]) -> None:
        slot = self._home(row[KEY])
        while self.words[slot]:
            slot = (slot + WIDTH) % self._end
        self._write(slot, row)

    def _write(self, slot: int, row: Sequence[int]) -> None:
        self.rows[slot // WIDTH, CHECK:] = row[CHECK:]
        self.words[slot] = row[KEY]

    def remove(self, hole: int) -> None:
        """Clear a slot, and move later slots up so that no search stops early at the gap."""
        words, slot = self.words, hole
        words[hole] = 0
        while first := words[slot := (slot + WIDTH) % self._end]:
            if (slot - self._home(first)) % self._end >= (slot - hole) % self._end:
                self._write(hole, words[slot : slot + WIDTH].tolist())
                words[slot], hole = 0, slot

    def live(self) -> Rows:
        """Return a copy of the live slots, without duplicates."""
        keys, positions = np.unique(self.rows[:, KEY], return_index=True)
        live: Rows = self.rows[positions[keys != 0]]
        return live

    def fill(self, rows: Rows) -> None:
        """Insert many rows into a new table that nobody can see yet."""
        homes = (rows[:, KEY] >> 1) % self.capacity
        order, steps = np.argsort(homes), np.arange(len(rows))
        # Sorted by home slot, each row goes to its home slot or just after the previous row.
        places = np.maximum.accumulate(homes[order] - steps) + steps
        inside = places < self.capacity
        self.rows[places[inside]] = rows[order[inside]]
        for row in rows[order[~inside]].tolist():
            self.insert(row)
