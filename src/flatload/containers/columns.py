"""Read-only sequences over an arena.

A column holds offsets, not views, so it travels to another process as the arena's handle. Its `read` function is made
on first use and takes any integer index, negative ones too. Every read decodes a fresh object.
"""

import bisect
import mmap
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.ipc.pickler import compact_dumps
from flatload.memory.arena import Arena

Reader = Callable[[int], Any]
_CHUNK_ITEMS = 16384


@dataclass(eq=False)
class Column(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    @cached_property
    def read(self) -> Reader:
        return self._reader()

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(len(self)))

    def chunks(self) -> Iterator[ColumnChunk]:
        """The items by value, in the form that a ColumnWriter takes."""
        for start in range(0, len(self), _CHUNK_ITEMS):
            yield self.take(range(start, min(start + _CHUNK_ITEMS, len(self))))

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        """These rows by value."""
        return chunks.encode(list(map(self.read, rows)), compact_dumps())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(eq=False)
class NumberColumn(Column):
    arena: Arena
    offset: int
    count: int
    kind: str

    @classmethod
    def of_indices(cls, arena: Arena, indices: npt.NDArray[Any]) -> Self:
        """Store non-negative integers, in four bytes each if they fit."""
        kind = "<u4" if indices.max(initial=0) < 1 << 32 else "<i8"
        return cls(arena, arena.append_array(indices.astype(kind, copy=False)), len(indices), kind)

    def __len__(self) -> int:
        return self.count

    def array(self) -> npt.NDArray[Any]:
        stop = self.offset + self.count * np.dtype(self.kind).itemsize
        return np.frombuffer(self.arena.view(self.offset, stop), self.kind)

    def view(self) -> memoryview:
        """Return a view whose items are Python numbers. Indexing it is three times as fast as indexing the array."""
        return self.array().data

    def _reader(self) -> Reader:
        return self.view().__getitem__

    def __iter__(self) -> Iterator[Any]:
        return iter(self.view())

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        chosen = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
        return ColumnChunk(self.kind, self.array()[chosen].tobytes())


@dataclass(eq=False)
class ConstantColumn(Column):
    """One number, string or bytes object in every row."""

    value: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def _reader(self) -> Reader:
        return np.broadcast_to(np.array(self.value, object), self.count).__getitem__


@dataclass(eq=False)
class BlobColumn(Column):
    """Strings, bytes or pickles, end to end. Item i lies between bounds i and i + 1."""

    offset: int
    bounds: NumberColumn
    kind: str

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def nbytes(self) -> int:
        return self.bounds.view()[-1]

    def views(self) -> tuple[memoryview, memoryview, memoryview]:
        bounds = self.bounds.view()
        return self.bounds.arena.view(self.offset, self.offset + bounds[-1]), bounds[:-1], bounds[1:]

    @cached_property
    def raw(self) -> Callable[[int], bytes]:
        data, starts, ends = self.views()
        return lambda i: data[starts[i] : ends[i]].tobytes()

    def _reader(self) -> Reader:
        data, starts, ends = self.views()
        if self.kind == chunks.TEXT:
            return lambda i: str(data[starts[i] : ends[i]], "utf-8", "surrogatepass")
        if self.kind == chunks.BYTES:
            return self.raw
        loads = pickle.loads
        return lambda i: loads(data[starts[i] : ends[i]])

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        return chunks.join(self.kind, map(self.raw, rows))

    def drain(self, step: int) -> Iterator[list[bytes]]:
        """Yield the items' bytes, about `step` bytes of them at a time, and free each range behind them."""
        arena, bounds, start = self.bounds.arena, self.bounds.view(), 0
        while start < len(self):
            stop = min(bisect.bisect_left(bounds, bounds[start] + step, start), len(self))
            yield list(map(self.raw, range(start, stop)))
            # Only whole pages are freed, so this reaches back over the page that the last step ended in.
            arena.discard(self.offset + max(bounds[start] - mmap.PAGESIZE, 0), self.offset + bounds[stop])
            start = stop
        arena.discard(self.bounds.offset, self.bounds.offset + bounds.nbytes)


@dataclass(eq=False)
class PickedColumn(Column):
    """Selected rows of another column, so that several containers can hold the same records without copies."""

    source: Column
    rows: NumberColumn | range

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def row(self) -> Reader:
        return self.rows.__getitem__ if isinstance(self.rows, range) else self.rows.read

    def _reader(self) -> Reader:
        if self.rows == range(len(self.source)):
            return self.source.read
        read, row = self.source.read, self.row
        return lambda i: read(row(i))

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        return self.source.take(map(self.row, rows))


@dataclass(eq=False)
class GroupColumn(Column):
    """Lists of records, such as the annotations of each image. List i has the members between bounds i and i + 1."""

    members: PickedColumn
    bounds: NumberColumn

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def span(self) -> Callable[[int], range]:
        bounds = self.bounds.view()
        starts, ends = bounds[:-1], bounds[1:]
        return lambda i: range(starts[i], ends[i])

    def _reader(self) -> Reader:
        read, span = self.members.read, self.span
        return lambda i: list(map(read, span(i)))
