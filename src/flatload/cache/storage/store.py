"""A pool's contents: byte strings by key, within a limit. Locking is the caller's job.

    offset 0          a header: the counts below, the heap's words, the caller's words, the policy's words
    shelves, extents  the values (heap.py), and the table (table.py) in an extent of its own

`read` needs a shared lock and an undamaged store. Every other method goes through `change` under an exclusive lock,
which marks the store as damaged while it works. A process that finds that mark left behind repairs the store from the
table, and loses at most the values that were being written or evicted.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from flatload.cache.storage import heap, policy
from flatload.cache.storage.log_heap import LogHeap
from flatload.cache.storage.space import PAGE, Bytes, Copy, SharedSparseMemory, SparseMemory
from flatload.cache.storage.table import (
    COUNTER,
    HITS,
    KEY,
    KIND,
    LAST_USE,
    MISSES,
    MOST_LOAD,
    OFFSET,
    ON_TRIAL,
    OWNER,
    SETTLED,
    SIZE,
    SLOT_BYTES,
    WIDTH,
    CacheIndex,
    Key,
    Rows,
)
from flatload.memory.segment import round_up

T = TypeVar("T")
Spans = tuple[Sequence[int], int]
"""Parts of a value: where each starts, and the length that they all have."""
Request = tuple[int, Key, Spans | None, bool]
"""What to read: the cache, the key, the parts or None for all, and whether a miss is final, and so counts."""

_DAMAGED, _CHANGES, _TABLE, _SLOTS, _TRIAL_SLOTS, _TRIAL_BYTES, _HAND, _HEAP = range(8)
_SPARE = _HEAP + heap.WORDS
_SAMPLED_SLOTS = 512
_BYTE = np.dtype(np.uint8)
_NEVER = (1 << 63) - 1


def _table_bytes(grade: int) -> int:
    return PAGE * math.ceil(1.5**grade)


class StoreNotReadyError(Exception):
    """A read can't go ahead until the store has been repaired, or given a counter, under the exclusive lock."""


def _counter_key(owner: int, thread_number: int) -> Key:
    return (owner + thread_number * 0x9E3779B97F4A7C16) % (1 << 63) | 1, owner


class CacheStore:
    def __init__(self, space: SparseMemory, largest_limit: int, spare_words: int) -> None:
        self._space = space
        history = _SPARE + spare_words
        self._header_bytes = round_up((history + policy.MissHistory.words_for(largest_limit)) * 8)
        self._header = space.words(0, self._header_bytes)
        self.spare = self._header[_SPARE:history]
        """Header words that the store leaves for its caller to use."""
        words = self._header[_HEAP:_SPARE]
        self._heap: heap.ValueHeap | LogHeap = heap.ValueHeap(space, words)
        if isinstance(space, SharedSparseMemory) and not space.is_sparse:
            self._heap = LogHeap(space, words, self._header_bytes)
        self._misses = policy.MissHistory(self._header[history:])
        self._mapped: tuple[int, CacheIndex] = 0, CacheIndex(memoryview(bytes(SLOT_BYTES)).cast("q"))
        self._counters: dict[tuple[int, int], int | None] = {}
        """The slots of counters, by cache and thread number. They stay where they are until the next change."""
        self._seen_changes = -1

    @property
    def used(self) -> int:
        return self._header_bytes + self._heap.allocated

    def _table_extent(self) -> tuple[int, int]:
        """Return the table's offset and size. One word encodes both, so that replacing the table is atomic."""
        grade = self._header[_TABLE] % PAGE
        return self._header[_TABLE] - grade, _table_bytes(grade)

    def _table(self) -> CacheIndex:
        name, table = self._mapped
        if name != self._header[_TABLE]:
            table = CacheIndex(self._space.words(*self._table_extent()))
            self._mapped = self._header[_TABLE], table
        return table

    def read(self, thread_number: int, request: Request, ready: bool = False) -> Copy | None:
        """Return a copy of a value or of parts of it, or None.

        Unless `ready` is true, it raises StoreNotReadyError if the store is damaged or lacks the thread's counter.
        """
        owner, key, spans, final = request
        if self._seen_changes != self._header[_CHANGES]:
            self._catch_up()
        table = self._mapped[1]
        counter = self._counters.get((owner, thread_number))
        if counter is None:
            counter = self._counters[owner, thread_number] = table.find(_counter_key(owner, thread_number))
        words, slot = table.words, table.find(key)
        if counter is None:
            if not ready:
                raise StoreNotReadyError
        elif slot is not None:
            words[counter + HITS] += 1
        elif final:
            words[counter + MISSES] += 1
        if slot is None:
            return None
        words[slot + LAST_USE] = time.monotonic_ns()  # Readers may race here, which is harmless.
        if spans is None:
            return self._space.copy(words[slot + OFFSET], words[slot + SIZE])
        return self._copy_spans(words[slot + OFFSET], *spans)

    def _catch_up(self) -> None:
        """Renew what reads rely on between two changes. Several threads may do this at once."""
        if self._header[_DAMAGED]:
            raise StoreNotReadyError
        self._table()
        self._counters = {}
        self._seen_changes = self._header[_CHANGES]

    def _copy_spans(self, offset: int, starts: Sequence[int], length: int) -> Bytes:
        copy = np.empty(len(starts) * length, _BYTE)
        if len(starts) == 1:
            self._space.read(copy, offset + starts[0])
        else:
            for part, start in zip(copy.reshape(-1, length), starts, strict=True):
                self._space.read(part, offset + start)
        return copy

    def rows_of(self, owners: Collection[int]) -> tuple[Rows, npt.NDArray[np.bool_]]:
        """All slots, and which of them belong to these caches."""
        rows = self._table().rows
        return rows, (rows[:, KEY] != 0) & np.isin(rows[:, OWNER], list(owners))

    def change(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function with the store marked as damaged. The mark stays if it raises or the process dies."""
        repair = self._header[_DAMAGED] or not self._header[_TABLE]
        self._header[_CHANGES] += 1
        self._header[_DAMAGED] = 1
        if repair:
            self._repair()
        result = function(*args)
        self._header[_DAMAGED] = 0
        return result

    def add_counter(self, owner: int, thread_number: int, limit: int) -> bool:
        """Add a thread's hit and miss counter. Return False if it exists already or doesn't fit."""
        if self._table().find(_counter_key(owner, thread_number)) is not None or not self._make_room(None, limit):
            return False
        self._table().insert((*_counter_key(owner, thread_number), owner, COUNTER, 0, 0, 0))
        self._header[_SLOTS] += 1
        return True

    def put(self, owner: int, key: Key, value: memoryview, limit: int) -> None:
        size = len(value)
        self._make_room(None, limit)  # The limit may have fallen.
        if self._table().find(key) is not None or not self.could_hold(size, limit):
            return
        now = time.monotonic_ns()
        if self._settled_share(size, limit) > 1 - policy.WINDOW:
            self._misses.note_miss(key, now, self._header[_SLOTS])
        self._drop_stale(size, limit)
        if not self._make_room(size, limit):
            return
        kind = ON_TRIAL if self._settled_share(size, limit) > 1 - policy.WINDOW else SETTLED
        if self._heap.is_full(size + self._table_extent()[1], limit):
            self._repair()
        offset = self._heap.add(key, value)
        self._table().insert((*key, owner, kind, offset, size, now))
        self._count(kind, size, 1)

    def could_hold(self, size: int, limit: int) -> bool:
        return self._header_bytes + self._table_extent()[1] + max(round_up(size), self._heap.cost(size) - PAGE) <= limit

    def drop(self, owners: Collection[int]) -> None:
        """Remove the values and counters of these caches."""
        rows, theirs = self.rows_of(owners)
        if theirs.any():
            rows[theirs, KEY] = 0
            self._repair()

    def _count(self, kind: int, size: int, step: int) -> None:
        self._header[_SLOTS] += step
        if kind == ON_TRIAL:
            self._header[_TRIAL_SLOTS] += step
            self._header[_TRIAL_BYTES] += step * size

    def _can_grow_table(self, limit: int) -> bool:
        """Whether a larger table fits beside the current one, since both exist while it is rebuilt."""
        return self.used + _table_bytes(self._header[_TABLE] % PAGE + 1) <= limit

    def _settled_share(self, more: int, limit: int) -> float:
        """Return the share of the limit that would be used with `more` bytes, not counting values on trial."""
        share = (self.used - self._header[_TRIAL_BYTES] + more) / limit
        if self._can_grow_table(limit):
            return share
        return max(share, (self._header[_SLOTS] - self._header[_TRIAL_SLOTS] + bool(more)) / self._table().most)

    def _drop_stale(self, size: int, limit: int) -> None:
        """Evict stale settled values, if there are any, until a new value has room to settle."""
        while self._misses.horizon and self._settled_share(size, limit) > 1 - policy.WINDOW:
            self._misses.spend()
            if not self._evict(_SAMPLED_SLOTS, SETTLED, self._misses.horizon):
                return

    def _make_room(self, size: int | None, limit: int) -> bool:
        """Evict until a slot is free, and also `size` bytes if given. Return False if that is impossible."""
        while True:
            crowded = self._header[_SLOTS] >= self._table().most
            if crowded and self._can_grow_table(limit):
                self._rebuild_table(self._table().live(), self._header[_TABLE] % PAGE + 1)
            elif not crowded and self.used + (0 if size is None else self._heap.cost(size)) <= limit:
                return True
            else:
                # Allow settled values half the window as slack, or partly filled pages would slowly evict them.
                spare_settled = self._header[_TRIAL_SLOTS] and self._settled_share(0, limit) <= 1 - policy.WINDOW / 2
                if not (self._evict_any(ON_TRIAL) if spare_settled else self._evict_any(SETTLED, ON_TRIAL)):
                    return False

    def _evict_any(self, *kinds: int) -> bool:
        """Evict a value of the first of these kinds that the pool has."""
        counts = [_SAMPLED_SLOTS << 3 * step for step in range(self._table().capacity.bit_length() // 3 + 1)]
        return any(self._evict(count, kind, _NEVER) for kind in kinds for count in counts)

    def _evict(self, count: int, kind: int, before: int) -> bool:
        """Among `count` slots, evict the least recently used value of a kind, if it was last used before `before`."""
        table = self._table()
        self._header[_HAND] = (self._header[_HAND] + _SAMPLED_SLOTS) % table.capacity
        first = max(min(self._header[_HAND], table.capacity - count), 0)
        found = policy.least_recent(table.rows[first : first + count], kind, before)
        if found is None:
            return False
        slot = (first + found) * WIDTH
        offset, size = table.words[slot + OFFSET], table.words[slot + SIZE]
        table.remove(slot)
        self._count(kind, size, -1)
        self._heap.remove(offset, size, self._relink)
        return True

    def _relink(self, key: Key, offset: int) -> None:
        table = self._table()
        slot = table.find(key)
        assert slot is not None
        table.words[slot + OFFSET] = offset

    def _rebuild_table(self, rows: Rows, grade: int, at: int | None = None) -> None:
        offset = self._heap.extent(_table_bytes(grade), at)
        CacheIndex(self._space.words(offset, _table_bytes(grade))).fill(rows)
        old, old_bytes = self._table_extent()
        self._header[_TABLE] = offset + grade
        if old:
            self._heap.free_extent(old, old_bytes)

    def _repair(self) -> None:
        rows, grade = self._table().live(), 0
        while int(_table_bytes(grade) // SLOT_BYTES * MOST_LOAD) < len(rows):
            grade += 1
        self._rebuild_table(rows, grade)
        if (at := self._heap.tidy(rows[rows[:, KIND] != COUNTER], self._table_extent(), self._relink)) is not None:
            self._rebuild_table(self._table().live(), grade, at)
        self._heap.end_at(sum(self._table_extent()))
        trial = rows[rows[:, KIND] == ON_TRIAL, SIZE]
        self._header[_SLOTS] = len(rows)
        self._header[_TRIAL_SLOTS] = len(trial)
        self._header[_TRIAL_BYTES] = int(trial.sum())
