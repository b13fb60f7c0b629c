"""One cache: its entries in a pool, and how it is pickled.

Multiprocessing sends it as a handle to the same values. Plain pickle and deepcopy give a new, empty cache.
"""

import hashlib
import os
import struct
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, Self

from flatload._errors import BadValueError, warn
from flatload._stable import stable
from flatload.cache import values
from flatload.cache.pool import CachePool, new_name
from flatload.cache.table import Key
from flatload.memory import limits
from flatload.memory.sizes import format_size, parse_size

MaxBytes = int | float | str

_LEAST_BYTES = 64 << 10
_GOLDEN, _LOW_62_BITS = 0x9E3779B97F4A7C15, (1 << 62) - 1
_DIGEST = struct.Struct("qq")

# One pool per pid. A cache that a worker creates is private, and must not outlive the worker in its parent's pool.
_auto_pools: "weakref.WeakValueDictionary[int, CachePool]" = weakref.WeakValueDictionary()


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
        self._salt = owner.to_bytes(8)

    @classmethod
    def create(cls, limit: int | None) -> Self:
        if limit is not None:
            return cls(CachePool(limit), new_name())
        pid = os.getpid()
        cache = cls(_auto_pools.get(pid) or _auto_pools.setdefault(pid, CachePool(None)), new_name())
        weakref.finalize(cache, cache.pool.abandon, cache.owner, pid).atexit = False
        return cache

    @classmethod
    def for_user(cls, max_bytes: MaxBytes) -> Self:
        limit = parse_limit(max_bytes)
        warn_if_short(limit)
        return cls.create(limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache.create, (self.pool.max_bytes,)

    def key(self, name: bytes) -> Key:
        first, second = _DIGEST.unpack(hashlib.blake2b(self._salt + name, digest_size=_DIGEST.size).digest())
        return first | 1, second

    def numbered_key(self, number: int) -> Key:
        """Make a key faster than hashing. The odd multiplier gives each number below 2**62 a distinct first half."""
        if number > _LOW_62_BITS:
            return self.key(b"%x" % number)
        mixed = (self.owner + number) * _GOLDEN & _LOW_62_BITS
        mixed ^= mixed >> 31
        return mixed << 1 | 1, self.owner ^ mixed

    def fetch(self, name: bytes, compute: Callable[[], Any], *, always_copy: bool = False) -> Any:
        """Return a copy of a value, computing it on a miss. One too large to cache is copied only on request."""
        key = self.key(name)
        found = self.pool.read(self.owner, key)
        if found is None:
            filled = self.pool.fill(self.owner, key, lambda: values.PickledValue(compute()))
            if not isinstance(filled, values.PickledValue):
                found = filled
            elif filled.is_packed or always_copy:
                found = filled.data()  # A copy, so writes to it can't reach the value's source.
            else:
                return filled.value
        return values.unpack(found)


def _as_handle(cache: Cache) -> tuple[Any, ...]:
    return (Cache, (cache.pool, cache.owner)) if cache.pool.is_shared else cache.__reduce__()


reduction.register(Cache, _as_handle)
