"""Streaming items into a column, a small chunk at a time: a list of all their pickles would fragment the heap."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from flatload.containers import chunks
from flatload.containers.chunks import BLOBS, PICKLED, ColumnChunk
from flatload.containers.columns import BlobColumn, Column, NumberColumn
from flatload.memory.arena import Arena

_CHUNK_BYTES = 256 * 1024
_CHUNK_ITEMS = 8192


class ColumnWriter:
    """Builds one column at the end of an arena, which nothing else may append to until `finish()`.

    The column takes the narrowest form that fits so far, and is rewritten when a chunk doesn't fit that form.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._begin("")

    def _begin(self, kind: str) -> None:
        self._kind = kind
        self._offset = self._arena.align()
        self._sizes = bytearray(8)  # A leading zero, so that the running sum of the sizes gives the bounds.

    def add(self, chunk: ColumnChunk) -> None:
        if not self._kind:
            self._kind = chunk.kind
        elif chunk.kind != self._kind:
            kind = _common_kind(self._kind, chunk.kind)
            if kind != self._kind:
                self._rewrite(kind)
            chunk = _convert(chunk, kind)
        self._arena.append(chunk.data)
        self._sizes += chunk.sizes

    def _rewrite(self, kind: str) -> None:
        start, old = self._offset, self.finish()
        self._begin(kind)
        for chunk in old.chunks():
            self.add(chunk)
        self._arena.discard(start, self._offset)

    def finish(self) -> Column:
        if self._kind in BLOBS:
            bounds = np.frombuffer(self._sizes, "<i8")
            return BlobColumn(self._offset, NumberColumn.of_indices(self._arena, bounds.cumsum(out=bounds)), self._kind)
        kind = self._kind or "|i1"
        return NumberColumn(
            self._arena, self._offset, (self._arena.size - self._offset) // np.dtype(kind).itemsize, kind
        )


def write_column(chunks: Iterable[ColumnChunk], arena: Arena) -> Column:
    writer = ColumnWriter(arena)
    for chunk in chunks:
        writer.add(chunk)
    return writer.finish()


def stream(items: Iterable[Any]) -> Iterator[ColumnChunk]:
    """Encode any picklable items as chunks. Only numbers and strings are buffered, one chunk at a time."""
    dumps = chunks.explaining_dumps()
    source, count = iter(items), 1
    for first in source:
        run = chain([first], islice(source, count - 1))
        is_plain = type(first) in chunks.UNPICKLED_TYPES
        chunk = chunks.encode(list(run), dumps) if is_plain else chunks.join(PICKLED, map(dumps, run))
        yield chunk
        count = max(1, min(2 * count, _CHUNK_ITEMS, count * _CHUNK_BYTES // max(len(chunk.data), 1)))


def _common_kind(a: str, b: str) -> str:
    if a in BLOBS or b in BLOBS or not np.dtype(a).kind == np.dtype(b).kind == "i":
        return PICKLED
    return np.promote_types(a, b).str


def _convert(chunk: ColumnChunk, kind: str) -> ColumnChunk:
    if chunk.kind == kind:
        return chunk
    if kind == PICKLED:
        return chunks.join(PICKLED, map(chunks.dumps_plain, chunks.decode(chunk)))
    return ColumnChunk(kind, np.frombuffer(chunk.data, chunk.kind).astype(kind).tobytes())
