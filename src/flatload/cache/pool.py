"""A cache pool: shared memory under one limit, as one process sees it. Several caches may use one pool.

A miss takes the key's lock, looks again, and computes the value while it holds no other lock, so only callers that want
that key wait. The table's lock is held just to copy bytes. No user code is called under it, though a signal handler or
a finalizer may interrupt its holder.
"""

import os
import time
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol, TypeVar

from flatload._errors import FlatloadError
from flatload._lifetime import WeakValues
from flatload._stable import stable
from flatload.cache.storage import policy
from flatload.cache.storage.locks import LOCK_WORDS, PoolLocks, is_any_busy, is_busy
from flatload.cache.storage.space import Bytes, Copy, LocalSparseMemory, SharedSparseMemory, SparseMemory
from flatload.cache.storage.store import CacheStore, Request, Spans, StoreNotReadyError
from flatload.cache.storage.table import COUNTER, HITS, KIND, MISSES, SIZE, Key
from flatload.memory import limits, segment
from flatload.memory.segment import Segment

T = TypeVar("T")

_CLEARINGS, _AUTO_LIMIT, _LOOK_AT_TIME, _LOOK_AT_SIZE, _FOR_LOCKS = range(5)
# Other pools and ranks grow at the same time, so free memory is read again after this long, or this much growth.
_LOOK_NANOSECONDS = 100_000_000
_LOOK_BYTES = 32 << 20
_LARGEST_AUTO = 1 << 40
_SWEEP_OVERHEAD = 0.05
_SWEEPS_IN_A_ROW = 8

_pools: "WeakValues[int, CachePool]" = WeakValues()


@stable
class CacheInfo(NamedTuple):
    """A cache's statistics, summed over all processes. `cache_info()` returns it.

    Attributes:
        hits: Reads that found their value, including those that waited for another process to compute it.
        misses: Reads that had to compute their value.
        maxsize: The limit in bytes. For "auto" it follows the free memory, and other caches share it.
        currsize: The number of values held.
        nbytes: The size of those values, without the cache's index.

    Example:
        >>> flatload.CachedDataset(["cat"], max_bytes="1MiB").cache_info()
        CacheInfo(hits=0, misses=0, maxsize=1048576, currsize=0, nbytes=0)
    """

    hits: int
    misses: int
    maxsize: int
    currsize: int
    nbytes: int


class ComputedValue(Protocol):
    """A value that has just been computed."""

    @property
    def size(self) -> int: ...

    def data(self) -> Bytes: ...


F = TypeVar("F", bound=ComputedValue)


def new_name() -> int:
    """Return a unique id for a pool, cache or instance, without using the program's RNGs."""
    return int.from_bytes(os.urandom(8)) >> 1


def explicit_limits() -> int:
    """Return the sum of the limits of this process's pools, apart from those that follow the free memory."""
    return sum(pool.max_bytes or 0 for _, pool in _pools.items())


class CachePool:
    def __init__(self, max_bytes: int | None, name: int | None = None, space: SparseMemory | None = None) -> None:
        """A `max_bytes` of None means "auto"."""
        self.max_bytes = max_bytes
        self._name = name or new_name()
        self._space = space or (SharedSparseMemory.create() if segment.SUPPORTED else LocalSparseMemory())
        self._store = CacheStore(self._space, max_bytes or _LARGEST_AUTO, _FOR_LOCKS + LOCK_WORDS)
        self._state = self._store.spare
        self._locks = PoolLocks(
            self._space.segment if isinstance(self._space, SharedSparseMemory) else None, self._state[_FOR_LOCKS:]
        )
        self._abandoned: list[int] = []
        self._sweep_after, self._sweeps = 0.0, 0
        _pools[self._name] = self

    @property
    def is_shared(self) -> bool:
        return isinstance(self._space, SharedSparseMemory)

    def __reduce__(self) -> tuple[Any, ...]:
        assert isinstance(self._space, SharedSparseMemory)
        # Send the descriptor itself, since joblib starts processes with a pickler that has no reducer for segments.
        return _attach, (self.max_bytes, self._name, reduction.DupFd(self._space.segment.fd))

    def read(self, owner: int, key: Key, spans: Spans | None = None, final: bool = False) -> Copy | None:
        """A copy of a value or of parts of it, if the pool has it."""
        locks, request = self._locks.for_thread(), (owner, key, spans, final)
        try:
            return locks.reading(self._store.read, request)
        except StoreNotReadyError:
            pass
        return locks.writing(self._add_counter_and_read, owner, locks.thread_number, request)

    def _add_counter_and_read(self, owner: int, thread_number: int, request: Request) -> Copy | None:
        self._store.change(lambda: self._store.add_counter(owner, thread_number, self._limit()))
        return self._store.read(thread_number, request, ready=True)

    def fill(self, owner: int, key: Key, compute: Callable[[], F], spans: Spans | None = None) -> Copy | F:
        """Handle a miss. Return the cached bytes if another caller has stored them since, or else the new value."""
        if is_busy():
            return compute()
        return self._locks.for_thread().alone(key[0], self._fill, owner, key, compute, spans)

    def _fill(self, owner: int, key: Key, compute: Callable[[], F], spans: Spans | None) -> Copy | F:
        if (found := self.read(owner, key, spans, final=True)) is not None:
            return found
        clearings, fresh = self._state[_CLEARINGS], compute()
        # `data()` copies the value, so don't call it if the value can't fit.
        if fresh.size < (self.max_bytes or self._state[_AUTO_LIMIT]) or fresh.size < self._change(self._limit):
            self._change(self._put, owner, key, fresh.data().data, clearings)
        return fresh

    def _put(self, owner: int, key: Key, value: memoryview, clearings: int) -> None:
        self._sweep()
        # If a cache was cleared during the computation, this value may be out of date.
        if clearings == self._state[_CLEARINGS]:
            self._store.put(owner, key, value, self._limit(len(value)))

    def _change(self, function: Callable[..., T], *args: Any) -> T:
        if is_busy():
            raise FlatloadError(
                "A cache can't be cleared or counted by a signal handler or finalizer that interrupted one. "
                "Set a flag there, and make the call from the main program."
            )
        return self._locks.for_thread().writing(lambda: self._store.change(function, *args))

    def _limit(self, adding: int = 0) -> int:
        if self.max_bytes is not None:
            return self.max_bytes
        state, used, now = self._state, self._store.used, time.monotonic_ns()
        if now >= state[_LOOK_AT_TIME] or used + adding > state[_LOOK_AT_SIZE]:
            state[_AUTO_LIMIT] = policy.auto_limit(used, limits.headroom())
            state[_LOOK_AT_TIME], state[_LOOK_AT_SIZE] = now + _LOOK_NANOSECONDS, used + _LOOK_BYTES
        return state[_AUTO_LIMIT]

    def first_to_ask(self, owner: int) -> bool:
        """Return True for the first call in any process, and then False until the cache is cleared."""
        return not is_busy() and self._change(lambda: self._store.add_counter(owner, -1, self._limit()))

    def info(self, owner: int) -> CacheInfo:
        def add_up() -> CacheInfo:
            rows, its = self._store.rows_of([owner])
            is_counter = rows[:, KIND] == COUNTER
            counters, sizes = rows[its & is_counter], rows[its & ~is_counter, SIZE]
            hits, misses = int(counters[:, HITS].sum()), int(counters[:, MISSES].sum())
            return CacheInfo(hits, misses, self._limit(), len(sizes), int(sizes.sum()))

        return self._change(add_up)

    def clear(self, owner: int) -> None:
        def drop() -> None:
            self._state[_CLEARINGS] += 1
            self._store.drop([owner])

        self._change(drop)

    def abandon(self, owner: int) -> None:
        """Clean up after a cache that this process created. Its values are dropped now, or during a later write."""
        self._abandoned.append(owner)
        # The thread that dropped the cache is waiting for this, and may hold the table's lock.
        if not is_any_busy() and self._may_sweep():
            self._change(self._sweep)

    def _may_sweep(self) -> bool:
        """A sweep reads the whole table, so when many caches die in quick succession they are swept together."""
        return self._sweeps < _SWEEPS_IN_A_ROW or time.monotonic() >= self._sweep_after

    def _sweep(self) -> None:
        if self._abandoned and self._may_sweep():
            owners, started = list(self._abandoned), time.monotonic()
            self._store.drop(owners)
            del self._abandoned[: len(owners)]
            self._sweeps = 1 if started >= self._sweep_after else self._sweeps + 1
            self._sweep_after = started + (time.monotonic() - started) / _SWEEP_OVERHEAD


def _attach(max_bytes: int | None, name: int, handle: Any) -> CachePool:
    file = segment.attach(Segment, handle)
    return _pools.get(name) or CachePool(max_bytes, name, SharedSparseMemory(file))
