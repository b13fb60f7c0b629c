"""What to keep, and how much.

An epoch asks for every key once. The value used longest ago is then the one most certain to be wanted soon, so LRU
evicts exactly the wrong one, and nothing beats keeping whatever came first. But keeping that for ever fails when the
working set moves. So values are *settled* while there is room, and later ones are *on trial* in a small LRU window,
which serves bursts and the workers that waited for them.

A settled value goes only on proof that it is stale: some other key has missed three times since it was last used.
Three misses enclose a whole epoch, so shuffled or repeated epochs never give that proof, and a moving working set
gives it at once.
"""

import numpy as np

from flatload.cache.table import KEY, KIND, LAST_USE, Key, Rows
from flatload.memory.limits import Headroom

WINDOW = 0.04
"""The share of a pool that is kept for values on trial."""

LEAST_AUTO = 1 << 20
# Half of this is still more than the loader's "auto" budget keeps free, so the cache yields before workers must.
_RESERVE = 0.25

# How many stale values one proof may evict. With no such bound, one repeated index would make a whole epoch LRU.
_EVICTIONS_PER_PROOF = 16
_HORIZON, _CREDIT, _PROVED_BY, _PROVED_AT, _GHOSTS = range(5)
_GHOST_WORDS = 3


def auto_limit(used: int, room: Headroom) -> int:
    """Grow until only the reserve is left, and give memory back a step at a time if others take half of that."""
    reserve = int(room.limit * _RESERVE)
    if room.available >= reserve // 2:
        return max(used + max(room.available - reserve, 0), LEAST_AUTO)
    return max(used - min(reserve // 2 - room.available, used // 16), LEAST_AUTO)


class MissHistory:
    """Remembers recent misses, in int64s that the caller provides. Any contents are safe, however torn."""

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
        # With many entries only a sample of keys is followed, or each would be forgotten before its third miss.
        stride = 1 << (4 * entries // self._ghosts).bit_length()
        if key[1] % stride:
            return
        words, at = self._words, _GHOSTS + (key[0] >> 1) % self._ghosts * _GHOST_WORDS
        before_last, last = words[at + 1 : at + 3] if words[at] == key[0] else (0, 0)
        words[at], words[at + 1], words[at + 2] = key[0], last, now
        if before_last:
            # Each proof replaces the last. An epoch's many harmless ones must not add up to credit for a recent one.
            words[_HORIZON] = before_last
            # A followed key speaks for those that aren't, but only if another has given proof at about the same time.
            voices = stride if words[_PROVED_BY] != key[0] and words[_PROVED_AT] > before_last else 1
            words[_CREDIT] = _EVICTIONS_PER_PROOF * voices
            words[_PROVED_BY], words[_PROVED_AT] = key[0], now


def least_recent(rows: Rows, kind: int, before: int) -> int | None:
    """Which of these slots has the value of this kind that was used longest ago, if that was before a time."""
    eligible = np.flatnonzero((rows[:, KIND] == kind) & (rows[:, KEY] != 0) & (rows[:, LAST_USE] < before))
    return int(eligible[rows[eligible, LAST_USE].argmin()]) if len(eligible) else None
