"""Packing several containers into one arena, with each record stored once however many of them hold it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload._signals import ordinary
from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, GroupColumn, NumberColumn, PickedColumn
from flatload.containers.index import KeyIndex
from flatload.containers.record_writer import by_column
from flatload.containers.writer import ColumnWriter, write_column
from flatload.memory.arena import Arena
from flatload.packing import plain
from flatload.packing.chunk_reader import ChunkReader
from flatload.packing.discovery import ItemShape, LargeContainer, reached
from flatload.packing.records import RecordCodec

Ids = npt.NDArray[np.int64]
_NO_IDS = np.empty(0, np.int64)
_FEW = 16
_CHANGED = "another thread changed it while it was being packed"


@dataclass
class PackedContainer:
    """One container. A list has no index, and a set no values."""

    values: Column | None
    index: KeyIndex | None


@dataclass
class Pack:
    """Containers are named by the id of the original."""

    arena: Arena
    containers: dict[int, PackedContainer] = field(default_factory=dict)
    left_alone: dict[int, str] = field(default_factory=dict)
    """The reason for each."""
    records: BlobColumn | None = None
    held_rows: dict[int, int] = field(default_factory=dict)
    """The records that are also held outside the packed containers: each one's row, and the original's id."""
    common: list[Any] = field(default_factory=list)
    """The objects that records name by position."""
    near_common: dict[int, Any] = field(default_factory=dict)
    """The records that a common object is or holds, by id."""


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

    With `cautious` the result reads as the originals would in a worker. That leaves out any container whose
    records the `others` hold as well. `held` has the ids of the objects that anything else holds.
    """

    def __init__(
        self,
        sources: Sequence[LargeContainer],
        others: Sequence[LargeContainer],
        held: Iterable[int],
        *,
        cautious: bool,
    ):
        self._sources, self._others = dict.fromkeys(sources), list(others)
        self._held = np.fromiter(held, np.int64)
        self._cautious = cautious
        self._dumps = chunks.dumps_plain if cautious else chunks.explaining_dumps()
        self._left_alone: dict[int, str] = {}
        self._scans: dict[LargeContainer, _RecordIds] = {}
        self._reaches: dict[LargeContainer, Ids] = {}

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
        self._others.append(source)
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
            self._check_aliases()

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

    def _check_aliases(self) -> None:
        """A write to a record must show wherever that record is held, so all its holders must be known."""
        for other in self._others:
            if other not in self._reaches and other.shape is not ItemShape.LEAVES:
                chunks = self._reader.map(other, lambda items, start: np.fromiter(reached(items, 3), np.int64))
                self._reaches[other] = np.concatenate([_NO_IDS, *chunks])
        outside = np.concatenate([_NO_IDS, *self._reaches.values()])
        groups = np.concatenate([scan.group_ids for scan in self._scans.values()])
        if len(groups):
            elsewhere = [_repeated(groups), outside, self._held, *(scan.ids for scan in self._scans.values())]
            groups = groups[np.isin(groups, np.concatenate(elsewhere))]
        groups, outside, before = np.sort(groups), np.sort(outside), len(self._scans)
        for source, scan in list(self._scans.items()):
            if _overlap(scan.group_ids, groups):
                self._reshape(source)
            elif _overlap(scan.ids, outside):
                self._leave_alone(source, "its records are also in a container that can't be packed")
        if len(self._scans) < before:
            raise _RetryError

    def _write_records(self, pack: Pack) -> Mapping[LargeContainer, PackedContainer]:
        # Flat containers go first, so that the main list of records keeps its own order and needs no row numbers.
        scans = dict(sorted(self._scans.items(), key=lambda item: item[1].bounds is not None))
        ids = np.concatenate([scan.ids for scan in scans.values()])
        first, rows = _number_rows(ids)
        ends = np.cumsum([len(scan.ids) for scan in scans.values()]).tolist()
        spans = {source: slice(end - len(scans[source].ids), end) for source, end in zip(scans, ends, strict=True)}

        writer, codec = ColumnWriter(pack.arena), RecordCodec(pack.common)
        writer.add(ColumnChunk(chunks.PICKLED, b""))
        for source, span in spans.items():
            with self._working_on(source):
                for chunk in self._encode_records(source, first[span], codec):
                    writer.add(chunk)
        records = writer.finish()
        if self._cautious:  # A worker finds out that a record was changed by comparing it with its pickle.
            assert isinstance(records, BlobColumn)
            pack.records = records
        else:
            records = by_column(records)
        near = reached(pack.common, avoid={id(source.container) for source in (*self._sources, *self._others)})
        for position in np.flatnonzero(np.isin(ids, np.concatenate([self._held, _ids(near.values())]))).tolist():
            key = pack.held_rows[position if rows is None else int(rows[position])] = int(ids[position])
            if key in near:
                pack.near_common[key] = near[key]

        packed = {}
        for source, span in spans.items():
            picked = PickedColumn(
                records, range(len(ids))[span] if rows is None else _store_rows(rows[span], pack.arena)
            )
            bounds = scans[source].bounds
            column = picked if bounds is None else GroupColumn(picked, NumberColumn.of_indices(pack.arena, bounds))
            packed[source] = PackedContainer(column, None)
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
            known = len(codec.common)
            blobs = codec.dump_originals(items)
            if np.isin(_ids(codec.common[known:]), _ids(items)).sum() > len(items) // 2 + _FEW:
                raise _UnfitError("its records refer to one another")
            if len(codec.common) > most_common:
                raise _UnfitError("its records refer to objects that can't be stored with them")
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
        columns = [
            column for column in (packed.values, packed.index.keys if packed.index else None) if column is not None
        ]
        if any(len(column) != len(source.container) for column in columns):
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


def _overlap(ids: Ids, ordered: Ids) -> bool:
    """Whether any of `ids` is in `ordered`. Unlike `np.isin`, it takes no time for all the rest of that."""
    return bool(len(ordered)) and bool((ordered.take(ordered.searchsorted(ids), mode="clip") == ids).any())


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
