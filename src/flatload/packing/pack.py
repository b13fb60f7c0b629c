"""Packing several containers into one arena, with each record stored once however many of them hold it."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload._signals import ordinary
from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, GroupColumn, NumberColumn, PickedColumn
from flatload.containers.index import KeyIndex
from flatload.containers.records.writer import by_column
from flatload.containers.writer import ColumnWriter, write_column
from flatload.memory.arena import Arena
from flatload.packing import plain
from flatload.packing.chunk_reader import ChunkReader
from flatload.packing.discovery import ItemShape, LargeContainer
from flatload.packing.records import RecordCodec
from flatload.packing.slabs import Slab, SlabReducer

Ids = npt.NDArray[np.int64]
Place = int | tuple[int, int]
"""A record's row, or the id of a group's container and its position there."""
_NO_IDS = np.empty(0, np.int64)
_CHANGED = "another thread changed it while it was being packed"


@dataclass
class PackedContainer:
    """One container. A list has no index, and a set no values."""

    values: Column | None
    index: KeyIndex | None
    own_rows: range = range(0)
    """The rows of the records that no earlier container has."""
    family: int | None = None
    """It is the same for containers that have records in common, and None for one that has no records."""


@dataclass
class Pack:
    """Containers are named by the id of the original."""

    arena: Arena
    containers: dict[int, PackedContainer] = field(default_factory=dict)
    left_alone: dict[int, str] = field(default_factory=dict)
    """The reason for each."""
    records: BlobColumn | None = None
    slabs: list[Slab] = field(default_factory=list)
    """They hold the records' tensors."""


class Originals:
    """Tells which objects of the training process have been packed, and where."""

    def __init__(self, ids: Ids, groups: Mapping[int, Ids]) -> None:
        """`ids` has each row's record, and `groups` the lists of each container that has groups."""
        self._keys, self._starts = list(groups), list(accumulate(map(len, [ids, *groups.values()])))
        ids = np.concatenate([ids, *groups.values()])
        self._order = ids.argsort()
        self._ids = ids[self._order].data

    def find(self, value: Any) -> Place | None:
        at = bisect.bisect_left(self._ids, key := id(value))
        if at == len(self._ids) or self._ids[at] != key:
            return None
        which = bisect.bisect_right(self._starts, number := int(self._order[at])) - 1
        return number if which < 0 else (self._keys[which], number - self._starts[which])


class _UnfitError(Exception):
    """This container can't be packed."""


class _ReshapeError(Exception):
    """This container's sample was misleading: its items must be treated as records."""


class _RetryError(Exception):
    pass


@dataclass
class _RecordIds:
    ids: Ids
    """Of the container's records, in order."""
    group_ids: Ids
    bounds: Ids | None
    """Where each group's records start."""


class Packer:
    """Packs what it can.

    With `cautious` the result reads as the originals would in a worker that is sent them. That takes sending it the
    `common` objects too, and telling it of whatever else it is sent that is among the `originals`. With
    `by_identity`, even a string that has two holders stays one object.
    """

    def __init__(self, sources: Sequence[LargeContainer], *, cautious: bool, by_identity: bool = False) -> None:
        self.common: list[Any] = []
        """The objects that records name by position."""
        self.originals = Originals(_NO_IDS, {})
        self._sources, self._cautious = dict.fromkeys(sources), cautious
        self._by_identity = by_identity
        self._dumps = chunks.dumps_plain if cautious else chunks.explaining_dumps()
        self._left_alone: dict[int, str] = {}
        self._scans: dict[LargeContainer, _RecordIds] = {}

    def pack(self) -> Pack:
        passes = (1 + (s.shape is not ItemShape.LEAVES) + isinstance(s.container, dict) for s in self._sources)
        expected = sum(len(s.container) * count for s, count in zip(self._sources, passes, strict=True))
        with ChunkReader(expected) as self._reader:
            while True:
                try:
                    return self._attempt()
                except _RetryError:
                    continue

    @contextmanager
    def _working_on(self, source: LargeContainer, *, retry: bool = True) -> Iterator[None]:
        """If the block fails, demote the container, which changes what is right for the others too."""
        try:
            yield
        except _ReshapeError:
            self._reshape(source)
            raise _RetryError from None
        except (MemoryError, OSError):
            raise
        except ordinary(Exception) as error:  # Pickling runs the user's code, which may raise anything.
            self._leave_alone(source, str(error) or type(error).__name__)
            if retry:
                raise _RetryError from None

    def _leave_alone(self, source: LargeContainer, reason: str) -> None:
        self._left_alone[id(source.container)] = reason
        del self._sources[source]
        self._scans.pop(source, None)

    def _reshape(self, source: LargeContainer) -> None:
        source.shape = ItemShape.RECORDS
        self._scans.pop(source, None)

    def _attempt(self) -> Pack:
        for source in list(self._sources):
            if source.shape is not ItemShape.LEAVES and source not in self._scans:
                with self._working_on(source, retry=False):
                    self._scans[source] = self._scan(source)
        if self._cautious and self._scans:
            self._check_nesting()

        self.common, self.originals = [], Originals(_NO_IDS, {})
        pack = Pack(Arena(), left_alone=self._left_alone)
        values = self._write_records(pack) if self._scans else {}
        for source in list(self._sources):
            with self._working_on(source, retry=source in self._scans):
                pack.containers[id(source.container)] = self._finish(source, values.get(source), pack.arena)
        return pack

    def _scan(self, source: LargeContainer) -> _RecordIds:
        grouped = source.shape is ItemShape.GROUPS

        def scan(items: list[Any], start: int) -> tuple[Ids, Ids, Ids]:
            if grouped and set(map(type, items)) != {list}:
                raise _ReshapeError
            if not grouped:
                return _ids(items), _NO_IDS, _NO_IDS
            return _ids(chain.from_iterable(items)), _ids(items), np.fromiter(map(len, items), np.int64)

        ids, group_ids, sizes = map(np.concatenate, zip(*self._reader.map(source, scan), strict=True))
        return _RecordIds(ids, group_ids, np.concatenate([[0], sizes.cumsum()]) if grouped else None)

    def _check_nesting(self) -> None:
        """An object can be only one of a container, a group and a record, and a group can have only one place."""
        containers = _ids(source.container for source in self._sources)
        lists = np.concatenate([containers, *(scan.group_ids for scan in self._scans.values())])
        clashes, before = _repeated(lists), len(self._scans)
        records = np.concatenate([scan.ids for scan in self._scans.values()])
        clashes = np.union1d(clashes, lists[np.isin(lists, records)])
        for source in list(self._sources):
            if id(source.container) in clashes:
                self._leave_alone(source, "it is an item of another large container")
            elif source in self._scans and np.isin(self._scans[source].group_ids, clashes).any():
                self._reshape(source)
        if len(self._scans) < before:
            raise _RetryError

    def _write_records(self, pack: Pack) -> Mapping[LargeContainer, PackedContainer]:
        # Flat containers go first, so that the main list of records keeps its own order and needs no row numbers.
        scans = dict(sorted(self._scans.items(), key=lambda item: item[1].bounds is not None))
        ids = np.concatenate([scan.ids for scan in scans.values()])
        first, rows = _number_rows(ids)
        ends = np.cumsum([len(scan.ids) for scan in scans.values()]).tolist()
        spans = {source: slice(end - len(scans[source].ids), end) for source, end in zip(scans, ends, strict=True)}

        tensors = SlabReducer(moves=True)
        writer, codec = ColumnWriter(pack.arena), RecordCodec(self.common, tensors)
        writer.add(ColumnChunk(chunks.PICKLED, b""))
        for source, span in spans.items():
            with self._working_on(source):
                for chunk in self._encode_records(source, first[span], codec):
                    writer.add(chunk)
        records = writer.finish()
        if self._cautious:  # A worker finds out that a record was changed by comparing it with its pickle.
            assert isinstance(records, BlobColumn)
            pack.records, pack.slabs = records, list(tensors.used.values())
            groups = {id(source.container): scan.group_ids for source, scan in scans.items() if len(scan.group_ids)}
            self.originals = Originals(ids if rows is None else ids[first], groups)
        else:
            records = by_column(records)

        packed: dict[LargeContainer, PackedContainer] = {}
        row_ends: list[int] = [0]
        for source, span in spans.items():
            picked = PickedColumn(
                records, range(len(ids))[span] if rows is None else _store_rows(rows[span], pack.arena)
            )
            bounds = scans[source].bounds
            column = picked if bounds is None else GroupColumn(picked, NumberColumn.of_indices(pack.arena, bounds))
            row_ends.append(row_ends[-1] + int(first[span].sum()))
            packed[source] = PackedContainer(column, None, range(*row_ends[-2:]), family=len(packed))
            if rows is not None:
                _join_families(list(packed.values()), np.searchsorted(row_ends[1:], rows[span], "right"))
        return packed

    def _encode_records(
        self, source: LargeContainer, first: npt.NDArray[np.bool_], codec: RecordCodec
    ) -> Iterator[ColumnChunk]:
        ids, bounds = self._scans[source].ids, self._scans[source].bounds
        # Every worker has its own copy of a common object.
        most_common = len(codec.common) + len(ids) // 4

        def encode(items: list[Any], start: int) -> ColumnChunk:
            if bounds is not None:
                items, start = list(chain.from_iterable(items)), int(bounds[start])
            if not np.array_equal(_ids(items), ids[start : start + len(items)]):
                raise _UnfitError(_CHANGED)
            new = first[start : start + len(items)]
            if not new.all():
                items = list(compress(items, new.tolist()))
            if not self._cautious:
                return chunks.join(chunks.PICKLED, map(self._dumps, items))
            blobs = codec.dump_originals(items, by_identity=self._by_identity)
            if len(codec.common) > most_common:
                raise _UnfitError("its records refer to one another, or to objects that can't be stored with them")
            return chunks.join(chunks.PICKLED, blobs)

        written = 0
        for chunk in self._reader.map(source, encode) if first.any() else ():
            written += len(chunk.sizes) // 8
            yield chunk
        if written != first.sum():
            raise _UnfitError(_CHANGED)

    def _finish(self, source: LargeContainer, packed: PackedContainer | None, arena: Arena) -> PackedContainer:
        packed = packed or PackedContainer(None, None)
        if isinstance(source.container, dict | set | frozenset):
            keys = write_column(self._reader.map(source, self._encode_keys, keys=True), arena)
            packed.index = KeyIndex.build(keys, arena)
        if packed.values is None and not isinstance(source.container, set | frozenset):
            packed.values = write_column(self._reader.map(source, self._encode_leaves), arena)
        columns = packed.values, packed.index.keys if packed.index else None
        if any(column is not None and len(column) != len(source.container) for column in columns):
            raise _UnfitError(_CHANGED)
        return packed

    def _encode_keys(self, keys: list[Any], start: int) -> ColumnChunk:
        if not set(map(type, keys)) <= {int, str}:
            if any(key != key for key in keys):
                raise _UnfitError("a key is NaN, which is found by identity")
            if self._cautious and not all(map(plain.is_value, keys)):
                raise _UnfitError("a key is an object that a copy can't stand for")
        return chunks.encode(keys, self._dumps)

    def _encode_leaves(self, items: list[Any], start: int) -> ColumnChunk:
        if not all(map(plain.is_leaf, set(map(type, items)))):
            raise _ReshapeError
        return chunks.encode(items, self._dumps)


def _ids(items: Iterable[Any]) -> Ids:
    return np.fromiter(map(id, items), np.int64)


def _join_families(containers: list[PackedContainer], related: Ids) -> None:
    """Put the last container in one family with those at these positions."""
    families = {containers[position].family for position in np.flatnonzero(np.bincount(related)).tolist()}
    for container in containers:
        if container.family in families:
            container.family = containers[-1].family


def _repeated(ids: Ids) -> Ids:
    ordered = np.sort(ids)
    return ordered[1:].compress(ordered[1:] == ordered[:-1])


def _number_rows(ids: Ids) -> tuple[npt.NDArray[np.bool_], Ids | None]:
    """For each id: whether this is its first place, and its row (None if that is its position)."""
    if not len(_repeated(ids)):
        return np.ones(len(ids), bool), None
    _, places, which = np.unique(ids, return_index=True, return_inverse=True)
    first = np.zeros(len(ids), bool)
    first[places] = True
    return first, (first.cumsum() - 1)[places][which]


def _store_rows(rows: Ids, arena: Arena) -> NumberColumn | range:
    if len(rows) and (np.diff(rows) == 1).all():
        return range(rows[0], rows[-1] + 1)
    return NumberColumn.of_indices(arena, rows)
