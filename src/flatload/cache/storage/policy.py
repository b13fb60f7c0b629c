"""The cache's eviction policy, and its automatic limit.

An epoch asks for every key once. The least recently used value is then the one that will be wanted soonest, so LRU
evicts exactly the wrong one, and it is best to keep whatever came first. But that fails when the working set moves. So
values are *settled* while there is room, and later ones are *on trial* in a small LRU window, which serves bursts of
reads and the workers that waited for a value.

A settled value is evicted only on proof that it is stale: some other key has missed three times since its last use.
Three misses span a whole epoch, so shuffled or repeated epochs never give that proof, and a moving working set gives it
at once.
"""

import numpy as np

from flatload.cache.storage.table import KEY, KIND, LAST_USE, Key, Rows
from flatload.memory.limits import Headroom

WINDOW = 0.04
"""The share of a pool that is kept for values on trial."""

LEAST_AUTO = 1 << 20
# The share of memory left free. Half of it is more than the loader's "auto" budget leaves, so caches shrink first.
_RESERVE = 0.25

# How many stale values one proof may evict. With no such bound, one repeated index would make a whole epoch LRU.
_EVICTIONS_PER_PROOF = 16
_HORIZON, _CREDIT, _PROVED_BY, _PROVED_AT, _GHOSTS = range(5)
_GHOST_WORDS = 3


def auto_limit(used: int, room: Headroom) -> int:
    """Return the limit for "auto": grow until only the reserve is free, and shrink in steps if under half of it is."""
    reserve = int(room.limit * _RESERVE)
    if room.available >= reserve // 2:
        return max(used + max(room.available - reserve, 0), LEAST_AUTO)
    return max(used - min(reserve // 2 - room.available, used // 16), LEAST_AUTO)


class MissHistory:
    """Recent misses, stored in int64s that the caller provides. A partly written update does no harm."""

    def __init__(self, words: memoryview) -> None:
        self._words = words
        self._ghosts = (len(words) - _GHOSTS) // _GHOST_WORDS

    @staticmethod
    def words_for(limit: int) -> int:
        return _GHOSTS + _GHOST_WORDS * min(max(limit >> 13, 64), 1 << 14)

    @property
    def horizon(self) -> int:
        """A value that was last used before this time is stale."""
        return self._words[_HORIZON] if self._words[_CREDIT] > 0 else 0

    def spend(self) -> None:
        self._words[_CREDIT] -= 1

    def note_miss(self, key: Key, now: int, entries: int) -> None:
        # In a large cache, track only a sample of keys. Otherwise each would be overwritten before its third miss.
        stride = 1 << (4 * entries // self._ghosts).bit_length()
        if (key[0] >> 32) % stride:
            return
        words, at = self._words, _GHOSTS + (key[0] >> 1) % self._ghosts * _GHOST_WORDS
        before_last, last = words[at + 1 : at + 3] if words[at] == key[0] else (0, 0)
        words[at], words[at + 1], words[at + 2] = key[0], last, now
        if before_last:
            # Each proof replaces the last, so that the many old proofs of an epoch don't add to a recent one's credit.
            words[_HORIZON] = before_last
            # A sampled key also counts for the unsampled ones, but only if another key gave proof at about this time.
            weight = stride if words[_PROVED_BY] != key[0] and words[_PROVED_AT] > before_last else 1
            words[_CREDIT] = _EVICTIONS_PER_PROOF * weight
            words[_PROVED_BY], words[_PROVED_AT] = key[0], now


def least_recent(rows: Rows, kind: int, before: int) -> int | None:
    """Return the row of the least recently used value of a kind, or None if none was last used before `before`."""
    eligible = np.flatnonzero((rows[:, KIND] == kind) & (rows[:, KEY] != 0) & (rows[:, LAST_USE] < before))
    return int(eligible[rows[eligible, LAST_USE].argmin()]) if len(eligible) else None
