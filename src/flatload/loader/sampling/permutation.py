"""A random permutation that is computed, not stored. Saved states rely on its exact values."""

import hashlib
import math

import numpy as np
import numpy.typing as npt

LONGEST = 1 << 62
# A Feistel network mixes poorly when its halves have only a few bits, and a table this short costs nothing.
_TABLE_LENGTH = 1 << 14
_ROUNDS = 6

Indices = npt.NDArray[np.int64]


class Permutation:
    """A Feistel network over rows x columns, a rectangle that only just covers the length.

    A result beyond the length is enciphered again (cycle walking). Few are, so unlike a network over a power of two it
    is equally fast at any length.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        stream = hashlib.shake_128(f"flatload shuffle {length} {seed} {epoch}".encode())
        if length <= _TABLE_LENGTH:
            self._table = np.argsort(np.frombuffer(stream.digest(8 * length), "<u8"), kind="stable")
            return
        self._keys = np.frombuffer(stream.digest(4 * _ROUNDS), "<u4")
        self._columns = math.isqrt(length - 1) + 1
        self._rows = -(-length // self._columns)

    def __call__(self, places: Indices) -> Indices:
        if self._length <= _TABLE_LENGTH:
            return self._table[places]
        result = self._encipher(places)
        while len(spare := np.flatnonzero(result >= self._length)):
            result[spare] = self._encipher(result[spare])
        return result

    def _encipher(self, places: Indices) -> Indices:
        rows = places // self._columns
        a, b = rows.astype(np.uint32), (places - rows * self._columns).astype(np.uint32)
        size_a, size_b = np.uint32(self._rows), np.uint32(self._columns)
        for key in self._keys:
            mixed = (b ^ key) * np.uint32(0x9E3779B1)
            mixed ^= mixed >> 15
            mixed *= np.uint32(0x85EBCA77)
            mixed ^= mixed >> 13
            # The remainder, by way of a division that numpy vectorises.
            mixed -= mixed // size_a * size_a
            a += mixed
            np.minimum(a, a - size_a, out=a)  # Wraps around: the difference is huge unless a has reached size_a.
            a, b, size_a, size_b = b, a, size_b, size_a
        return a.astype(np.int64) * self._columns + b
