"""Finding a key's position in a column: an open-addressed table with double hashing, built with numpy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from flatload.containers.chunks import TEXT
from flatload.containers.columns import BlobColumn, Column, NumberColumn
from flatload.containers.hashing import hash_keys, stable_hash
from flatload.memory.arena import Arena

try:
    from flatload.containers import _lookup

    _COMPILED = True
except ImportError:  # It was installed without a compiler.
    _COMPILED = False

_STEP = 1 << 16
_EMPTY = memoryview(b"")


@dataclass(eq=False)
class KeyIndex:
    keys: Column
    table: NumberColumn
    """It has a prime length, and is at most half full. An empty slot is zero. Any other holds a position plus one, and
    in the spare bits below that the lowest bits of the key's hash, which save reading most keys that don't match."""
    portable: bool
    """False if some key's hash depends on the process. Another process then builds a table of its own."""

    @classmethod
    def build(cls, keys: Column, arena: Arena, hashes: "KeyHashes | None" = None) -> Self:
        """Build an index of keys that have no duplicates."""
        hashes = hashes or KeyHashes.of(keys)
        return cls(keys, NumberColumn.of_indices(arena, _fill_table(hashes.values)), hashes.portable)

    def finder(self, values: Column | None = None) -> Callable[[Any], int]:
        """Return a function that gives a key's position or -1, and may start to fetch that item of `values`."""
        keys, general = self.keys, self._general_finder()
        if not _COMPILED:
            return general
        if isinstance(keys, NumberColumn) and np.dtype(keys.kind).kind == "i":
            stored = keys.view(), _EMPTY
        elif isinstance(keys, BlobColumn) and keys.kind == TEXT:
            stored = keys.views()[0], keys.bounds.view()
        else:
            return general
        first_read = values.bounds if isinstance(values, BlobColumn) else values
        read_next = first_read.view() if isinstance(first_read, NumberColumn) else _EMPTY
        return _lookup.Finder(self.table.view(), *stored, read_next, _spare_bits(len(keys)), general)

    def _general_finder(self) -> Callable[[Any], int]:
        table, size, read = self.table.view(), len(self.table), self.keys.read
        spare = _spare_bits(len(self.keys))
        mask = (1 << spare) - 1

        def find(key: Any) -> int:
            kind = type(key)
            code = hash(key) if kind is int else stable_hash(key)
            slot = code % size
            while entry := table[slot]:
                if not (entry ^ code) & mask:
                    stored = read(position := (entry >> spare) - 1)
                    # Unlike types are compared only if their hashes agree, as in a dict: a numpy scalar would compare
                    # itself with each element of a tuple.
                    if (type(stored) is kind is not tuple or stable_hash(stored) == code) and stored == key:
                        return position
                slot = (slot + 1 + code % (size - 2)) % size
            return -1

        return find

    def __reduce__(self) -> tuple[Any, ...]:
        if self.portable:
            return KeyIndex, (self.keys, self.table, True)
        return KeyIndex.build, (self.keys, Arena())


@dataclass(frozen=True)
class KeyHashes:
    values: npt.NDArray[np.int64]
    portable: bool

    @classmethod
    def of(cls, keys: Column) -> Self:
        values, portable, source = np.empty(len(keys), np.int64), True, iter(keys)
        for start in range(0, len(keys), 4096):
            values[start : start + 4096], holds = hash_keys(list(islice(source, 4096)))
            portable &= holds
        return cls(values, portable)

    def repeats(self, keys: Column) -> Iterator[tuple[int, int]]:
        """For each key that equals an earlier one, yield the earlier key's position and its own."""
        ordered = np.sort(self.values)
        clashing = ordered[1:][ordered[1:] == ordered[:-1]]
        first: dict[Any, int] = {}
        for position in map(int, np.flatnonzero(np.isin(self.values, clashing))):
            earlier = first.setdefault(keys.read(position), position)
            if earlier != position:
                yield earlier, position


def _spare_bits(keys: int) -> int:
    return max(32 - keys.bit_length(), 0)


def _fill_table(hashes: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    size = next(n for n in count(2 * len(hashes) + 3, 2) if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))
    table = np.zeros(size, np.uint32 if len(hashes) < 1 << 32 else np.int64)
    spare = _spare_bits(len(hashes))
    for start in range(0, len(hashes), _STEP):
        codes = hashes[start : start + _STEP]
        entries = (np.arange(1, len(codes) + 1) + start) << spare | codes & ((1 << spare) - 1)
        slots, steps = codes % size, 1 + codes % (size - 2)
        while len(entries):
            # Of the keys that want one free slot, one write wins. The others probe on, as if the slot had been full.
            free = table[slots] == 0
            table[slots[free]] = entries[free]
            waiting = table[slots] != entries
            entries, steps = entries[waiting], steps[waiting]
            slots = (slots[waiting] + steps) % size
    return table
