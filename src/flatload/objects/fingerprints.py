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
from flatload._signals import suppress

MOST_BYTES = 256 << 10
"""The largest value that counts as small. The training process keeps several copies of each, for each worker."""
SHORT = 64
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
PLAIN_CONTAINERS = (*CONTAINERS, collections.OrderedDict, collections.defaultdict, collections.Counter)

_LONG, _LONGEST_UNIFORM = 4096, 1 << 17
_MEMOISED: Any = type(functools.cache(len))
_SAMPLED, _MOST_VISITS = 8, 512


def own_memory(value: Any) -> Any:
    """Return the memory of an array or tensor that only this process can write to, or None."""
    if issubclass(type(value), torch.Tensor):
        is_own = value.is_cpu and value.layout == torch.strided and not value.is_nested and not value.is_shared()
        # numpy() would stop the user from resizing it.
        is_dense = is_own and value.is_contiguous() and value.data_ptr()
        return np.frombuffer((ctypes.c_char * value.nbytes).from_address(value.data_ptr()), "B") if is_dense else None
    base = value
    while type(base) is np.ndarray and base.base is not None:
        base = base.base
    return value if type(base) is np.ndarray and value.flags.writeable and not value.dtype.hasobject else None


def checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def fingerprint(value: Any) -> Any:
    return _fingerprint(value, itertools.count())


def _fingerprint(value: Any, visits: Iterator[int]) -> Any:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, np.number | np.bool_):
        return kind, value if value == value else None
    if kind is np.ndarray or kind is torch.Tensor:
        array = own_memory(value) if value.nbytes <= MOST_BYTES else None
        return (id(value), None) if array is None else (tuple(value.shape), checksum(array))
    if kind is itertools.count:
        return repr(value)
    if kind is _MEMOISED:
        return id(value), value.cache_info().misses
    if kind is bytearray:
        return len(value), zlib.crc32(value) if len(value) <= MOST_BYTES else None
    if (base := next((base for base in CONTAINERS if issubclass(kind, base)), None)) is None:
        return id(value)
    length, items = base.__len__(value), dict.values(value) if base is dict else value
    # Reading a long container would copy its records' pages, unless it has but one, as a list of counts has at first.
    is_uniform = kind is list and length <= _LONGEST_UNIFORM and length and value[0] is value[length // 2] is value[-1]
    if kind not in PLAIN_CONTAINERS or (length > _LONG and not is_uniform) or not length or next(visits) > _MOST_VISITS:
        return length, None
    sample = list(itertools.islice(items, length if length <= SHORT else _SAMPLED))
    if length > SHORT and set(map(type, sample)) <= ATOMS:
        with suppress(TypeError):  # A later one may not be hashable.
            return length, hash(tuple(items))
    keys = [key if type(key) in ATOMS else id(key) for key in itertools.islice(value, SHORT)] if base is dict else None
    return length, keys, [_fingerprint(item, visits) for item in sample]
