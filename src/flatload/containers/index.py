"""Finding a key's position in a column: an open-addressed table with double hashing, built with numpy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from flatload.containers.columns import Column, NumberColumn
from flatload.containers.hashing import hash_keys, stable_hash
from flatload.memory.arena import Arena

_STEP = 1 << 16


@dataclass(eq=False)
class KeyIndex:
    keys: Column
    table: NumberColumn
    """Each slot holds a position plus one, or zero. It has a prime length, and is at most half full."""
    portable: bool
    """False if some key's hash depends on the process. Another process then builds a table of its own."""

    @classmethod
    def build(cls, keys: Column, arena: Arena, hashes: "KeyHashes | None" = None) -> Self:
        """Build an index of keys that have no duplicates."""
        hashes = hashes or KeyHashes.of(keys)
        return cls(keys, NumberColumn.of_indices(arena, _fill_table(hashes.values)), hashes.portable)

    @cached_property
    def find(self) -> Callable[[Any], int]:
        """A function that returns a key's position, or -1."""
        table, size, read = self.table.view(), len(self.table), self.keys.read

        def find(key: Any) -> int:
            kind = type(key)
            code = hash(key) if kind is int else stable_hash(key)
            slot = code % size
            while entry := table[slot]:
                stored = read(entry - 1)
                # Unlike types are compared only if their hashes agree, as in a dict: a numpy scalar would compare
                # itself with each element of a tuple.
                if (type(stored) is kind is not tuple or stable_hash(stored) == code) and stored == key:
                    return entry - 1
                slot = (slot + 1 + code % (size - 2)) % size
            return -1

        if not isinstance(self.keys, NumberColumn):
            return find
        numbers = self.keys.view()

        def find_number(key: Any) -> int:
            """Fast path for int keys, the commonest kind, which need no check of types."""
            if type(key) is not int:
                return find(key)
            code = hash(key)
            slot = code % size
            while (position := table[slot] - 1) >= 0 and numbers[position] != key:
                slot = (slot + 1 + code % (size - 2)) % size
            return position

        return find_number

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


def _fill_table(hashes: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    size = next(n for n in count(2 * len(hashes) + 3, 2) if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))
    table = np.zeros(size, np.uint32 if len(hashes) < (1 << 32) - 1 else np.int64)
    for start in range(0, len(hashes), _STEP):
        codes = hashes[start : start + _STEP]
        entries, slots, steps = np.arange(1, len(codes) + 1) + start, codes % size, 1 + codes % (size - 2)
        while len(entries):
            # Of the keys that want one free slot, one write wins. The others probe on, as if the slot had been full.
            free = table[slots] == 0
            table[slots[free]] = entries[free]
            waiting = table[slots] != entries
            entries, steps = entries[waiting], steps[waiting]
            slots = (slots[waiting] + steps) % size
    return table
