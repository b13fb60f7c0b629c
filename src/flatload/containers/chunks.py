"""Encoding a chunk of items as bytes, so that each is decoded with its exact type.

Saved containers hold these chunks, so a change to them needs a new format version.
"""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatload._errors import BadTypeError
from flatload._signals import ordinary
from flatload.ipc.pickler import PROTOCOL, Dumps, compact_dumps

PICKLED = "pickle"
TEXT = "str"
BYTES = "bytes"  # Only in the columns of records, so never saved.
BLOBS = (PICKLED, TEXT, BYTES)
UNPICKLED_TYPES = frozenset({bool, int, float, str})
"""Those that `encode` has a plain array for."""


class ColumnChunk(NamedTuple):
    kind: str
    """One of BLOBS, or the numpy dtype string of uniform numbers."""
    data: bytes
    sizes: bytes = b""
    """Each item's length in `data`, as little-endian int64. Numbers need none."""


def encode(items: Sequence[Any], dumps: Dumps) -> ColumnChunk:
    """Uniform numbers and strings get plain arrays. Anything else is pickled item by item."""
    types = set(map(type, items))
    if types == {str}:
        return join(TEXT, [item.encode("utf-8", "surrogatepass") for item in items])
    if types == {float} or types == {bool}:
        array = np.array(items)
        return ColumnChunk(array.dtype.str, array.tobytes())
    if types == {int}:
        low, high = min(items), max(items)
        for bits in (8, 16, 32, 64):
            if -(1 << bits - 1) <= low and high < 1 << bits - 1:
                kind = np.dtype(f"<i{bits // 8}").str
                return ColumnChunk(kind, np.array(items, kind).tobytes())
    return join(PICKLED, map(dumps, items))


def join(kind: str, blobs: Iterable[bytes]) -> ColumnChunk:
    blobs = list(blobs)
    return ColumnChunk(kind, b"".join(blobs), np.fromiter(map(len, blobs), "<i8", len(blobs)).tobytes())


def decode(chunk: ColumnChunk) -> list[Any]:
    if chunk.kind not in BLOBS:
        return list(np.frombuffer(chunk.data, chunk.kind).tolist())
    ends = np.frombuffer(chunk.sizes, "<i8").cumsum().tolist()
    blobs = (chunk.data[start:end] for start, end in zip([0, *ends], ends, strict=False))
    if chunk.kind == TEXT:
        return [blob.decode("utf-8", "surrogatepass") for blob in blobs]
    return list(map(pickle.loads, blobs) if chunk.kind == PICKLED else blobs)


def dumps_plain(item: Any) -> bytes:
    return pickle.dumps(item, PROTOCOL)


def explaining_dumps() -> Dumps:
    """Return a compact `dumps` that reports an unpicklable item with a remedy."""
    compact = compact_dumps()

    def dumps(item: Any) -> bytes:
        try:
            return compact(item)
        except MemoryError:
            raise
        except ordinary(Exception) as error:
            raise BadTypeError(
                f"A {type(item).__name__} can't be shared, because it can't be pickled: {error}. "
                f"Store plain data, and make such objects when an item is read."
            ) from error

    return dumps
