"""Turning a column of pickles into records by column, where that makes them smaller.

It works from the pickles and not from the user's objects, so new, converted and saved containers all take this one way.
"""

import contextlib
import gc
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, ConstantColumn, NumberColumn
from flatload.containers.records import shapes
from flatload.containers.records.column import MixedColumn, ShapedColumn
from flatload.containers.records.pickle_tree import NO_TREE, TreeLoader
from flatload.containers.records.shapes import LENGTHS, MisfitError, Shape
from flatload.containers.writer import write_column
from flatload.memory.arena import Arena

_LEAST_BYTES = 256 * 1024
_LARGEST_PICKLE = 64 * 1024  # A larger record would save next to nothing.
_CHUNK_BYTES = 256 * 1024
_SAMPLE_BYTES = 2 * 1024 * 1024
_MOST_SAMPLED = 1024
_MOST_SHAPES = 8
_MOST_COLUMNS = 300  # Each costs every process that reads it a few objects.
# An array of over 1,000 bytes is unpickled onto the very bytes that it is given, so each read needs its own.
_LONGEST_CONSTANT = 256


def by_column(column: Column) -> Column:
    """Return a column with the same items. If it is a new one, the old one has been freed and can't be read."""
    if not isinstance(column, BlobColumn) or column.kind != chunks.PICKLED or column.nbytes < _LEAST_BYTES:
        return column
    with _no_collections():
        loader = TreeLoader()
        found = _choose_shapes(column, loader)
        return _rewrite(column, found, loader) if found else column


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Millions of short-lived records would set off full collections, which copy a heap that workers share."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _trees(pickles: list[bytes], loader: TreeLoader) -> dict[int, Any]:
    """The records that can be taken apart, by position."""
    positions = [position for position, data in enumerate(pickles) if len(data) <= _LARGEST_PICKLE]
    trees = loader.load([pickles[position] for position in positions])
    return {position: tree for position, tree in zip(positions, trees, strict=True) if tree is not NO_TREE}


def _take_fitting(shape: Shape, trees: dict[int, Any]) -> tuple[list[int], list[ColumnChunk]]:
    """Remove the records that have this shape, and return their positions and their columns."""
    positions = list(trees)
    while True:
        columns: list[ColumnChunk] = []
        try:
            shape.split(list(map(trees.__getitem__, positions)), columns)
            break
        except MisfitError as misfit:
            positions = [position for place, position in enumerate(positions) if place not in misfit.positions]
    for position in positions:
        del trees[position]
    return positions, columns


def _choose_shapes(column: BlobColumn, loader: TreeLoader) -> list[Shape]:
    """The shapes that save room on a sample of the records, or none if they save under a twentieth together."""
    count = min(len(column), _MOST_SAMPLED, len(column) * _SAMPLE_BYTES // column.nbytes)
    pickles = list(map(column.raw, random.Random(0).sample(range(len(column)), count)))
    trees, found, saved = _trees(pickles, loader), [], 0
    for _ in range(_MOST_SHAPES):
        if len(trees) <= count // 64 + 2:
            break
        shape = shapes.infer(list(trees.values()))
        positions, columns = _take_fitting(shape, trees)
        before = sum(len(pickles[position]) + 4 for position in positions)
        after = sum(_size_of(chunk) for chunk in columns if _sole_item(chunk) is None)
        if after < before and len(positions) > 2 and len(columns) <= _MOST_COLUMNS:
            found.append(shape)
            saved += before - after
    return found if 20 * saved > sum(map(len, pickles)) else []


def _size_of(chunk: ColumnChunk) -> int:
    """Lengths are eight bytes each in a chunk, and four as a column's bounds."""
    return len(chunk.data) // 2 if chunk.kind == LENGTHS else len(chunk.data) + len(chunk.sizes) // 2


def _sole_item(chunk: ColumnChunk) -> ColumnChunk | None:
    """A chunk of just the first item, if all are the same and one object can stand for them all."""
    if chunk.kind == chunks.PICKLED:
        return None
    if chunk.sizes:
        width, count = int.from_bytes(chunk.sizes[:8], "little"), len(chunk.sizes) // 8
    else:
        width = 8 if chunk.kind == LENGTHS else np.dtype(chunk.kind).itemsize if chunk.data else 0
        count = len(chunk.data) // max(width, 1)
    data, sizes = chunk.data[:width], chunk.sizes[:8]
    same = count and width <= _LONGEST_CONSTANT and (data * count, sizes * count) == chunk[1:]
    return ColumnChunk(chunk.kind, data, sizes) if same else None


class _Spool:
    """One column's chunks. All columns grow at once, so each waits in a scratch arena until it is whole."""

    def __init__(self, scratch: Arena) -> None:
        self._scratch = scratch
        self._pieces: list[tuple[str, int, int, int]] = []
        self._sole_items: set[ColumnChunk | None] = set()

    def add(self, chunk: ColumnChunk) -> None:
        if chunk.data or chunk.sizes:
            start = self._scratch.size
            self._scratch.append(chunk.data + chunk.sizes)
            self._pieces.append((chunk.kind, start, start + len(chunk.data), self._scratch.size))
            if len(self._sole_items) < 2:
                self._sole_items.add(_sole_item(chunk))

    def drain(self) -> Iterator[ColumnChunk]:
        for kind, start, middle, stop in self._pieces:
            yield ColumnChunk(kind, bytes(self._scratch.view(start, middle)), bytes(self._scratch.view(middle, stop)))
            self._scratch.discard(start, stop)

    def finish(self, arena: Arena) -> Column:
        if len(self._sole_items) == 1 and (sole := self._sole_items.pop()):
            (value,) = chunks.decode(sole._replace(kind="<i8") if sole.kind == LENGTHS else sole)
            if value == value:  # NaN is found by identity.
                return ConstantColumn(value, sum(_count_of(chunk, sole) for chunk in self.drain()))
        if self._pieces and self._pieces[0][0] == LENGTHS:
            lengths = np.frombuffer(bytearray().join([bytes(8), *(chunk.data for chunk in self.drain())]), "<i8")
            return NumberColumn.of_indices(arena, lengths.cumsum(out=lengths))
        return write_column(self.drain(), arena)


def _count_of(chunk: ColumnChunk, item: ColumnChunk) -> int:
    return len(chunk.sizes) // 8 if chunk.sizes else len(chunk.data) // len(item.data)


@dataclass
class _ShapeWriter:
    shape: Shape
    scratch: Arena
    spools: list[_Spool] = field(default_factory=list)
    count: int = 0

    def take_from(self, trees: dict[int, Any]) -> list[int]:
        """Store and remove the records that have this shape, and return their positions."""
        positions, columns = _take_fitting(self.shape, trees)
        self.spools = self.spools or [_Spool(self.scratch) for _ in columns]
        for spool, chunk in zip(self.spools, columns, strict=True):
            spool.add(chunk)
        self.count += len(positions)
        return positions

    def finish(self, arena: Arena) -> ShapedColumn:
        return ShapedColumn(self.shape, [spool.finish(arena) for spool in self.spools], self.count)


def _rewrite(column: BlobColumn, found: list[Shape], loader: TreeLoader) -> Column:
    scratch, arena = Arena(), Arena()
    writers, odd = [_ShapeWriter(shape, scratch) for shape in found], _Spool(scratch)
    tags, done, rejected = np.full(len(column), len(writers), np.uint8), 0, 0
    for pickles in column.drain(_CHUNK_BYTES):
        trees, own_tags = _trees(pickles, loader), tags[done : done + len(pickles)]
        rejected += sum(map(len, pickles)) - sum(map(len, map(pickles.__getitem__, trees)))
        for tag, writer in enumerate(writers):
            own_tags[writer.take_from(trees)] = tag
        odd.add(chunks.join(chunks.PICKLED, map(pickles.__getitem__, np.flatnonzero(own_tags == len(writers)))))
        done += len(pickles)
        if rejected > 4 * _CHUNK_BYTES:  # Those may be cycles. With the GIL, this looks only at the newest objects.
            rejected = 0
            gc.collect(0)

    parts: list[Any] = [writer.finish(arena) for writer in writers]
    if not tags.any():
        return parts[0]  # type: ignore[no-any-return]
    if tags.max() == len(writers):
        parts.append(odd.finish(arena))
    rows = np.empty(len(tags), np.min_scalar_type(len(tags)))
    for tag, part in enumerate(parts):
        rows[tags == tag] = np.arange(len(part), dtype=rows.dtype)
    stored_tags = NumberColumn(arena, arena.append_array(tags), len(tags), "|u1")
    return MixedColumn(parts, stored_tags, NumberColumn.of_indices(arena, rows))
