"""A hash that follows Python's equality and is the same in every process, whatever its hash seed."""

import enum
import pickle
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from zlib import crc32

import numpy as np
import numpy.typing as npt

from flatload._errors import BadTypeError

# Python hashes these by value, alike across types and without a seed.
_NUMBERS = (int, float, complex, Fraction, Decimal, np.number, np.bool_)


def stable_hash(key: Any, foreign: list[Any] | None = None) -> int:
    """Hash a key. Any part of an unknown type gets Python's own hash, and is appended to `foreign`."""
    if isinstance(key, str):
        return crc32(str.encode(key, "utf-8", "surrogatepass"))
    if isinstance(key, _NUMBERS):
        return hash(key)
    if isinstance(key, tuple):
        return hash(tuple([stable_hash(part, foreign) for part in key]))
    if isinstance(key, bytes):
        return crc32(key)
    if key is None:
        return 0
    if isinstance(key, PurePath):
        return stable_hash(str(key).lower())  # Windows paths are equal whatever their case.
    if isinstance(key, frozenset):
        return hash(frozenset([stable_hash(part, foreign) for part in key]))
    if isinstance(key, enum.Enum):
        return stable_hash(key.name)
    if foreign is not None:
        foreign.append(key)
    return hash(key)


def hash_keys(keys: Sequence[Any]) -> tuple[npt.NDArray[np.int64], bool]:
    """Return the keys' hashes, and whether those are the same in other processes."""
    if set(map(type, keys)) <= {int, float, bool}:
        return np.fromiter(map(hash, keys), np.int64, len(keys)), True
    foreign: list[Any] = []
    hashes = np.array([stable_hash(key, foreign) for key in keys], np.int64)
    for part in foreign:
        if pickle.loads(pickle.dumps(part)) != part:
            raise BadTypeError(
                f"A {type(part).__name__} can't be a shared key: its copy doesn't equal it, so it would never be "
                f"found. Use a number, string, path or tuple that identifies it."
            )
    return hashes, not foreign
