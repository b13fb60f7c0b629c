"""Telling, within one process, whether a value has changed. Of a large value only the length or identity counts."""

import collections
import ctypes
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload._signals import ordinary, suppress
from flatload.ipc.pickler import is_dense
from flatload.objects.walk import BASES, base_of

MOST_BYTES = 256 << 10
"""The largest value that counts as small. The training process keeps several copies of each, for each worker."""
SHORT = 64
PLAIN_CONTAINERS = (*BASES, collections.OrderedDict, collections.defaultdict, collections.Counter)

_LONG, _MOST_NUMBERS, _LONGEST_UNIFORM = 4096, 1 << 15, 1 << 17
_ROWS, _MOST_ROWS, _WIDEST_ROW = {list, dict}, 1024, 16
_MEMOISED: Any = type(functools.cache(len))
_SAMPLED, _MOST_VISITS, _DEEPEST = 8, 512, 6


def is_private(value: Any) -> bool:
    """Whether an array or tensor is known to lie in ordinary memory, to which no other process can write."""
    if issubclass(type(value), torch.Tensor):
        # A storage that torch didn't allocate, as one over a shared array, can't be resized.
        return bool(is_dense(value) and not value.is_shared() and value.untyped_storage().resizable())
    while type(value) is np.ndarray and value.base is not None:
        value = value.base
    return type(value) in (np.ndarray, bytes, bytearray) or issubclass(type(value), np.generic)


def own_memory(value: Any) -> Any:
    """Return the memory of a private array or tensor that may be written to, or None."""
    if type(value) is np.ndarray:
        return value if is_private(value) and value.flags.writeable and not value.dtype.hasobject else None
    if type(value) is not torch.Tensor or not is_private(value) or not value.is_contiguous() or not value.data_ptr():
        return None
    # numpy() would stop the user from resizing it.
    return np.ctypeslib.as_array((ctypes.c_uint8 * value.nbytes).from_address(value.data_ptr()))


def first_items(value: Any, count: int) -> list[Any]:
    """Return a container's first items or values. It goes by the builtin's methods, which don't copy on read."""
    if (base := base_of(value)) is None:
        return []
    return list(itertools.islice(dict.values(value) if base is dict else base.__iter__(value), count))


def checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def fingerprint(value: Any) -> Any:
    try:
        return _fingerprint(value, itertools.count(), _DEEPEST)
    except ordinary(Exception):  # torch's loader never looks, so nothing that is found here may end a run.
        return id(value)


def _if_cheap(container: Any, length: int) -> tuple[Any, ...] | None:
    """Return all that a long container holds, unless reading it would copy many pages in a forked worker."""
    sample = first_items(container, _SAMPLED if length <= _LONGEST_UNIFORM else 0)
    kinds = set(map(type, sample))
    if kinds and kinds <= ATOMS:
        # A list of counts has but one item at first.
        is_uniform = type(container) is list and container[0] is container[length // 2] is container[-1]
        most = _LONGEST_UNIFORM if is_uniform else _MOST_NUMBERS if kinds <= {int, float, bool} else _LONG
        return tuple(first_items(container, length)) if length <= most else None
    if length <= _MOST_ROWS and kinds <= _ROWS:
        rows = first_items(container, length)
        if set(map(type, rows)) <= _ROWS and max(map(len, rows)) <= _WIDEST_ROW:
            return tuple(tuple(row.values() if type(row) is dict else row) for row in rows)
    return None


def _fingerprint(value: Any, visits: Iterator[int], depth: int) -> Any:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, np.number | np.bool_):
        return kind, value if value == value else None
    if kind is np.ndarray or kind is torch.Tensor:
        if (array := own_memory(value)) is None or array.nbytes > MOST_BYTES:
            return id(value), None
        return tuple(value.shape), checksum(array)
    if kind is itertools.count:
        return repr(value)
    if kind is _MEMOISED:
        return id(value), value.cache_info().misses
    if kind is bytearray:
        return len(value), zlib.crc32(value) if len(value) <= MOST_BYTES else None
    if (base := base_of(value)) is None:
        return id(value)
    length = base.__len__(value)
    if not length or not depth or next(visits) > _MOST_VISITS:
        return length, None
    if length > SHORT:
        with suppress(TypeError):  # A later item may not be hashable.
            if (items := _if_cheap(value, length)) is not None:
                return length, hash(items)
    sample = first_items(value, length if length <= SHORT else _SAMPLED * (length <= _LONG))
    keys = list(itertools.islice(value, SHORT)) if base is dict else ()
    keys = [key if type(key) in ATOMS else id(key) for key in keys]
    return length, keys, [_fingerprint(item, visits, depth - 1) for item in sample]
