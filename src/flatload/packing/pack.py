"""Packing several containers into one arena, with each record stored once however many of them hold it."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, GroupColumn, NumberColumn, PickedColumn
from flatload.containers.index import KeyIndex
from flatload.containers.writer import ColumnWriter, write_column
from flatload.ipc.pickler import PROTOCOL
from flatload.memory.arena import Arena
from flatload.packing import plain
from flatload.packing.chunk_reader import ChunkReader
from flatload.packing.discovery import ItemShape, LargeContainer, reached_ids

Ids = npt.NDArray[np.int64]
_NO_IDS = np.empty(0, np.int64)


@dataclass
class PackedContainer:
    """One container. A list has no index, and a set no values."""

    values: Column | None
    index: KeyIndex | None
    linked: bool = False
    """Some of its records are in another place too."""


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
    """Packs what it can. With `cautious`, only plain data, and nothing whose records the `others` hold as well."""

    def __init__(
        self,
        sources: Sequence[LargeContainer],
        others: Sequence[LargeContainer],
        held: Iterable[int],
        *,
        cautious: bool,
    ):
        self._sources, self._others = list(sources), list(others)
        self._held = np.fromiter(held, np.int64)
        self._cautious = cautious
        self._dumps = chunks.dumps_plain if cautious else chunks.explaining_dumps()
        self._left_alone: dict[int, str] = {}
        self._scans: dict[LargeContainer, _RecordIds] = {}
        self._reaches: dict[LargeContainer, Ids] = {}

    def pack(self, *, isolated: bool = False) -> Pack:
        passes = (1 + (s.shape is not ItemShape.LEAVES) + isinstance(s.container, dict) for s in self._sources)
        expected = sum(len(s.container) * count for s, count in zip(self._sources, passes, strict=True))
        with ChunkReader(expected, isolated=isolated) as self._reader:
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
            source.shape = ItemShape.RECORDS
            self._scans.pop(source, None)
            raise _RetryError from None
        except (MemoryError, OSError):
            raise
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            self._left_alone[id(source.container)] = str(error) or type(error).__name__
            self._sources.remove(source)
            self._others.append(source)
            self._scans.pop(source, None)
            if retry:
                raise _RetryError from None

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
                chunks = self._reader.map(other, lambda items, start: np.array(reached_ids(items), np.int64))
                self._reaches[other] = np.concatenate(list(chunks))
        outside = np.concatenate([_NO_IDS, *self._reaches.values()])
        groups = np.concatenate([scan.group_ids for scan in self._scans.values()])
        if len(groups):
            elsewhere = [_repeated(groups), outside, self._held, *(scan.ids for scan in self._scans.values())]
            groups = groups[np.isin(groups, np.concatenate(elsewhere))]
        for source, scan in list(self._scans.items()):
            with self._working_on(source):
                if len(groups) and np.isin(scan.group_ids, groups).any():
                    raise _ReshapeError
                if len(outside) and np.isin(scan.ids, outside).any():
                    raise _UnfitError("its records are also in a container that can't be packed")

    def _write_records(self, pack: Pack) -> Mapping[LargeContainer, PackedContainer]:
        # Flat containers go first, so that the main list of records keeps its own order and needs no row numbers.
        scans = dict(sorted(self._scans.items(), key=lambda item: item[1].bounds is not None))
        ids = np.concatenate([scan.ids for scan in scans.values()])
        first, rows, repeated = _number_rows(ids)
        ends = np.cumsum([len(scan.ids) for scan in scans.values()]).tolist()
        spans = {source: slice(end - len(scans[source].ids), end) for source, end in zip(scans, ends, strict=True)}

        writer = ColumnWriter(pack.arena)
        writer.add(ColumnChunk(chunks.PICKLED, b""))
        for source, span in spans.items():
            with self._working_on(source):
                for chunk in self._encode_records(source, first[span]):
                    writer.add(chunk)
        records = writer.finish()
        assert isinstance(records, BlobColumn)
        pack.records = records
        for position in np.flatnonzero(np.isin(ids, self._held)).tolist():
            pack.held_rows[position if rows is None else int(rows[position])] = int(ids[position])

        packed = {}
        for source, span in spans.items():
            picked = PickedColumn(
                records, range(len(ids))[span] if rows is None else _store_rows(rows[span], pack.arena)
            )
            bounds = scans[source].bounds
            column = picked if bounds is None else GroupColumn(picked, NumberColumn.of_indices(pack.arena, bounds))
            packed[source] = PackedContainer(column, None, linked=bool(repeated[span].any()))
        return packed

    def _encode_records(self, source: LargeContainer, first: npt.NDArray[np.bool_]) -> Iterable[ColumnChunk]:
        bounds = self._scans[source].bounds

        def encode(items: list[Any], start: int) -> ColumnChunk:
            if bounds is not None:
                items, start = list(chain.from_iterable(items)), int(bounds[start])
            new = first[start : start + len(items)]
            if not new.all():
                items = list(compress(items, new.tolist()))
            self._require_plain(items)
            blobs = map(pickle.dumps, items, repeat(PROTOCOL)) if self._cautious else map(self._dumps, items)
            return chunks.join(chunks.PICKLED, blobs)

        return self._reader.map(source, encode) if first.any() else ()

    def _finish(self, source: LargeContainer, packed: PackedContainer | None, arena: Arena) -> PackedContainer:
        packed = packed or PackedContainer(None, None)
        if isinstance(source.container, dict | set | frozenset):
            keys = write_column(self._reader.map(source, self._encode_keys, keys=True), arena)
            packed.index = KeyIndex.build(keys, arena)
        if packed.values is None and not isinstance(source.container, set | frozenset):
            packed.values = write_column(self._reader.map(source, self._encode_leaves), arena)
        return packed

    def _encode_keys(self, keys: list[Any], start: int) -> ColumnChunk:
        self._require_plain(keys)
        if not set(map(type, keys)) <= {int, str} and any(key != key for key in keys):
            raise _UnfitError("a key is NaN, which is found by identity")
        return chunks.encode(keys, self._dumps)

    def _encode_leaves(self, items: list[Any], start: int) -> ColumnChunk:
        if not all(map(plain.is_leaf, set(map(type, items)))):
            raise _ReshapeError
        return chunks.encode(items, self._dumps)

    def _require_plain(self, items: list[Any]) -> None:
        if self._cautious and (obstacle := plain.obstacle(items)):
            raise _UnfitError(obstacle)


def _ids(items: Iterable[Any]) -> Ids:
    return np.fromiter(map(id, items), np.int64)


def _repeated(ids: Ids) -> Ids:
    ordered = np.sort(ids)
    return ordered[1:].compress(ordered[1:] == ordered[:-1])


def _number_rows(ids: Ids) -> tuple[npt.NDArray[np.bool_], Ids | None, npt.NDArray[np.bool_]]:
    """For each id: whether this is its first place, its row (None if that is its position), and whether it recurs."""
    if not len(_repeated(ids)):
        return np.ones(len(ids), bool), None, np.zeros(len(ids), bool)
    _, places, which, counts = np.unique(ids, return_index=True, return_inverse=True, return_counts=True)
    first = np.zeros(len(ids), bool)
    first[places] = True
    return first, (first.cumsum() - 1)[places][which], (counts > 1)[which]


def _store_rows(rows: Ids, arena: Arena) -> NumberColumn | range:
    if len(rows) and (np.diff(rows) == 1).all():
        return range(rows[0], rows[-1] + 1)
    return NumberColumn.of_indices(arena, rows)
