"""One cache: its entries in a pool, and how it is pickled.

Multiprocessing sends it as a handle to the same values. Plain pickle and deepcopy give a new, empty cache.
"""

import functools
import hashlib
import os
import struct
import sys
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, Self

from flatload._errors import BadValueError, warn
from flatload._lifetime import WeakValues, clean_up_after
from flatload._stable import stable
from flatload.cache import keys, values
from flatload.cache.pool import CachePool, new_name
from flatload.cache.storage.table import Key
from flatload.memory import limits
from flatload.memory.sizes import format_size, parse_size

MaxBytes = int | float | str

_LEAST_BYTES = 64 << 10
_DISTINCT_HASHES = sys.hash_info.modulus  # Each natural number below this is its own hash.
_DIGEST = struct.Struct("qq")

# One pool per pid. A cache that a worker creates is private, and must not outlive the worker in its parent's pool.
_auto_pools = WeakValues[int, CachePool]()


def parse_limit(max_bytes: MaxBytes) -> int | None:
    """Return the limit in bytes, or None for "auto"."""
    if isinstance(max_bytes, str) and max_bytes == "auto":
        return None
    limit = parse_size(max_bytes, "max_bytes")
    if limit < _LEAST_BYTES:
        raise BadValueError(
            f"max_bytes={max_bytes!r} is too small: it counts bytes, not values, and a cache needs at least "
            f'{format_size(_LEAST_BYTES)}. Give a size such as "512MiB", or "auto".'
        )
    return limit


def warn_if_short(limit: int | None) -> None:
    if limit is not None and limit > (free := limits.headroom().available):
        warn(
            f"max_bytes is {format_size(limit)}, but only {format_size(free)} of memory is free, so the job may be "
            f'killed as the cache fills. Lower max_bytes, or leave it at "auto".'
        )


@stable
class Cache:
    def __init__(self, pool: CachePool, owner: int) -> None:
        self.pool, self.owner = pool, owner
        self.local: dict[str, Any] = {}
        """Per-process data of the object that uses this cache. It is neither sent nor copied."""
        self._hasher = hashlib.blake2b(owner.to_bytes(8), digest_size=_DIGEST.size)

    @classmethod
    def create(cls, limit: int | None) -> Self:
        if limit is not None:
            return cls(CachePool(limit), new_name())
        pid = os.getpid()
        cache = cls(_auto_pools.get(pid) or _auto_pools.setdefault(pid, CachePool(None)), new_name())
        clean_up_after(cache, functools.partial(cache.pool.abandon, cache.owner))
        return cache

    @classmethod
    def for_user(cls, max_bytes: MaxBytes) -> Self:
        limit = parse_limit(max_bytes)
        warn_if_short(limit)
        return cls.create(limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache.create, (self.pool.max_bytes,)

    def key(self, arguments: tuple[Any, ...], instance: Any = None) -> Key:
        """Make the key of a call's arguments. An index, the usual argument, needs no digest."""
        if len(arguments) == 1 and type(number := arguments[0]) is int and 0 <= number < _DISTINCT_HASHES:
            # The hash of integers is the same in every process. The second half alone tells a cache's numbers apart.
            return hash((self.owner, number)) | 1, self.owner ^ number
        return self.digest(keys.encode(arguments, instance))

    def digest(self, encoded: bytes) -> Key:
        hasher = self._hasher.copy()
        hasher.update(encoded)
        first, second = _DIGEST.unpack(hasher.digest())
        return first | 1, second

    def fetch(self, key: Key, compute: Callable[[], Any], *, always_copy: bool = False) -> Any:
        """Return a copy of a value, computing it on a miss."""
        found = self.pool.read(self.owner, key)
        return self.fill(key, compute, always_copy=always_copy) if found is None else values.unpack(found)

    def fill(self, key: Key, compute: Callable[[], Any], *, always_copy: bool = False) -> Any:
        """Handle a miss, and return a copy of the value. One too large to cache is copied only on request."""
        filled = self.pool.fill(self.owner, key, lambda: values.PickledValue(compute()))
        if not isinstance(filled, values.PickledValue):
            return values.unpack(filled)
        if filled.is_packed or always_copy:
            return values.unpack(filled.data())  # A copy, so writes to it can't reach the value's source.
        return filled.value


def _as_handle(cache: Cache) -> tuple[Any, ...]:
    return (Cache, (cache.pool, cache.owner)) if cache.pool.is_shared else cache.__reduce__()


reduction.register(Cache, _as_handle)
