"""The decoded records that a worker is using.

Under torch a worker reads the same object each time, and what it writes there stays. So a decoded record is held for
as long as anything refers to it or to a part of it, and for good if it was changed. Only an idle, unchanged record
is dropped, and nobody can tell that from its having stayed.
"""

import ctypes
import gc
import operator
import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

from flatload._atoms import ATOMS
from flatload._signals import ordinary
from flatload.containers.columns import BlobColumn, Column, GroupColumn, PickedColumn, Reader
from flatload.packing.records import DEEPEST, RecordCodec, StringPool, can_change, changeable

# A scan of the whole container inside one batch must not decode all of it at once.
_MOST_UNCHECKED = 4096
_MOST_PARTS = 16 * _MOST_UNCHECKED
_IDS_FORGOTTEN = re.compile(r"copy$|flatload\.")
_MISSING = object()


class LiveRecords:
    def __init__(self, stored: BlobColumn, codec: RecordCodec) -> None:
        self.held: dict[int, Any] = {}
        self.lists: dict[tuple[GroupColumn, int], list[Any]] = {}
        self._raw = stored.raw
        self._new_rows: dict[int, bytes] = {}
        """With what each was decoded from."""
        self._new_lists: list[tuple[GroupColumn, int]] = []
        self._busy_rows: list[int] = []
        self._busy_lists: list[tuple[GroupColumn, int]] = []
        self._recheck_at = 256
        self._permanent: set[int] = set()
        self._codec = codec
        self._pooled = StringPool(codec).pooled
        self._identified: set[int] = set()
        sys.addaudithook(self._note_id)

    def record(self, row: int) -> Any:
        item = self.held.get(row, _MISSING)
        if item is _MISSING:
            stored = self._raw(row)
            fresh = self._codec.load(stored)
            if type(fresh) in ATOMS:
                return fresh
            item = self.held.setdefault(row, fresh)  # The dataset may read from several threads.
            if item is fresh:
                self._new_rows[row] = stored
                if len(self._new_rows) > _MOST_UNCHECKED:
                    self.sweep()
        return item

    def group(self, groups: GroupColumn, position: int) -> list[Any]:
        key = groups, range(len(groups))[position]
        members = self.lists.get(key)
        if members is None:
            fresh = list(map(self.record, member_rows(*key)))
            members = self.lists.setdefault(key, fresh)
            if members is fresh:
                self._new_lists.append(key)
        return members

    def keep(self, row: int, sent: Any) -> Any:
        """Serve this object for a row from now on."""
        self.held[row] = sent
        self._permanent.add(row)
        return sent

    def take(self, columns: list[PickedColumn | GroupColumn], rows: list[range], pool: StringPool) -> list[list[Any]]:
        """Give each column's items up for good. Between them they have these rows, which no other column has."""
        start = min(span.start for span in rows)
        table = [None] * (max(span.stop for span in rows) - start)
        held, pooled, load, raw = self.held, pool.pooled, self._codec.load, self._raw
        for row in chain(*rows):
            table[row - start] = held.pop(row) if row in held else pooled(load(raw(row)))

        def items_of(column: PickedColumn | GroupColumn) -> list[Any]:
            if isinstance(column, PickedColumn):
                return [table[row - start] for row in column.rows]
            members, kept = items_of(column.members), self.lists.pop
            spans = enumerate(map(column.span, range(len(column))))
            return [kept((column, position), members[span.start : span.stop]) for position, span in spans]

        taken = list(map(items_of, columns))
        self.held = dict(held.items())  # A dict never shrinks.
        self._new_rows = {row: stored for row, stored in self._new_rows.items() if row in held}
        self._busy_rows = [row for row in self._busy_rows if row in held]
        self._permanent = self._permanent & held.keys()
        self._new_lists = [key for key in self._new_lists if key in self.lists]
        self._busy_lists = [key for key in self._busy_lists if key in self.lists]
        return taken

    def sweep(self) -> None:
        """Drop what is idle and unchanged."""
        rows, self._new_rows = self._new_rows, {}
        lists, self._new_lists = self._new_lists, []
        # A dataset may hold on to everything, so what was busy is looked at again only once there is twice as much.
        recheck = len(self._busy_rows) + len(self._busy_lists) > self._recheck_at
        if recheck:
            rows.update((row, self._raw(row)) for row in self._busy_rows)
            self._busy_rows = []
            lists, self._busy_lists = lists + self._busy_lists, []
        if lists:
            self._sweep_lists(lists)
        for row in rows.keys() & self._permanent:
            del rows[row]
        if rows:
            self._sweep_rows(rows)
        if recheck or not self._busy_rows:
            self._identified.clear()
        if recheck:
            self._recheck_at = 256 + 2 * (len(self._busy_rows) + len(self._busy_lists))

    def _sweep_lists(self, keys: list[tuple[GroupColumn, int]]) -> None:
        for key, busy in zip(keys, _referenced(self.lists, keys), strict=True):
            if busy:
                self._busy_lists.append(key)
                continue
            members, rows = self.lists[key], member_rows(*key)
            if len(members) == len(rows) and all(map(operator.is_, members, map(self.held.get, rows))):
                del self.lists[key]

    def _sweep_rows(self, rows: dict[int, bytes]) -> None:
        held = self.held
        busy = _referenced(held, rows)
        items = list(map(held.__getitem__, rows))
        parts_in_use = self._any_part_referenced(list(compress(items, map(operator.not_, busy))))
        if not (parts_in_use or any(busy) or self._identified) and self._pickles(items) == list(rows.values()):
            for row in rows:
                del held[row]
            return
        for (row, stored), taken in zip(rows.items(), busy, strict=True):
            item = held[row]
            if self._identified and not self._identified.isdisjoint([id(item), *self._parts(item)[0]]):
                self._permanent.add(row)
            elif (taken and can_change(item)) or (parts_in_use and self._part_referenced(item)):
                self._busy_rows.append(row)
            elif self._unchanged(item, stored):
                del held[row]
            elif not taken:
                held[row] = self._pooled(item)

    def _note_id(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook. The next record may get a dropped one's address, so one whose `id()` was taken must stay."""
        if event != "builtins.id" or not self.held:
            return
        # deepcopy forgets the ids that it takes.
        if not _IDS_FORGOTTEN.match(str(sys._getframe(1).f_globals.get("__name__"))):
            self._identified.add(arguments[0])

    def _inner(self, level: list[Any]) -> list[Any]:
        parts, common = changeable(gc.get_referents(*level)), self._codec.positions
        return [part for part in parts if id(part) not in common] if common else parts

    def _any_part_referenced(self, level: list[Any]) -> bool:
        """A quick test over many records, which may give a false alarm."""
        for _ in range(DEEPEST):
            if _any_has_unseen_state(level):
                return True
            if not (level := self._inner(level)):
                return False
            if max(map(sys.getrefcount, level)) > 3:  # Its parent's, the level's and the call's.
                return True
        return True

    def _parts(self, item: Any) -> tuple[dict[int, Any], Counter[int]]:
        """A record's changeable parts, up to a limit, and how many references to each come from the record itself."""
        parts: dict[int, Any] = {}
        inside: Counter[int] = Counter()
        level = [item] if can_change(item) else []
        while len(parts) <= _MOST_PARTS and (level := self._inner(level)):
            inside.update(map(id, level))
            level = list({id(part): part for part in level if id(part) not in parts}.values())
            parts.update(zip(map(id, level), level, strict=True))
        return parts, inside

    def _part_referenced(self, item: Any) -> bool:
        """Whether anything outside a record refers to one of its parts, which may refer to each other."""
        parts, inside = self._parts(item)
        if len(parts) > _MOST_PARTS or _any_has_unseen_state([item, *parts.values()]):
            return True
        counts = map(sys.getrefcount, parts.values())
        return any(count > 2 + inside[key] for key, count in zip(parts, counts, strict=True))

    def _pickles(self, items: list[Any]) -> list[bytes] | None:
        try:
            return self._codec.dump_each(items)
        except ordinary(Exception):  # One has been given something that can't be pickled.
            return None

    def _unchanged(self, item: Any, stored: bytes) -> bool:
        """`==` would miss 1 becoming 1.0. Equal objects can pickle differently, so a fresh copy has the last word."""
        now = self._pickles([item])
        return now == [stored] or now == self._pickles([self._codec.load(stored)])


def _any_has_unseen_state(parts: list[Any]) -> bool:
    """Whether one of these is weakly held, or is a set whose future order depends on what was taken out of it."""
    if set(map(type, parts)) <= {list, tuple, dict}:
        return False
    return any(map(weakref.getweakrefcount, parts)) or any(_has_lost_members(one) for one in parts if type(one) is set)


def _has_lost_members(members: set[Any]) -> bool:
    """No pickle shows the marks that removed members leave, or where `pop` goes on from."""
    filled, used, _, _, _, finger = (ctypes.c_ssize_t * 6).from_address(id(members) + object.__basicsize__)
    return bool(filled != used or finger)


def member_rows(groups: GroupColumn, position: int) -> list[int]:
    return list(map(groups.members.row, groups.span(position)))


def _referenced(table: dict[Any, Any], keys: Iterable[Any]) -> list[bool]:
    # Two references are the table's and the call's. C makes the call, so that holds in every Python version.
    return [count > 2 for count in map(sys.getrefcount, map(table.__getitem__, keys))]


@dataclass(eq=False)
class LiveColumn(Column):
    """A column of records or groups whose reads go through the worker's live records."""

    live: LiveRecords
    stored: PickedColumn | GroupColumn

    def __len__(self) -> int:
        return len(self.stored)

    def _reader(self) -> Reader:
        stored, live = self.stored, self.live
        if isinstance(stored, GroupColumn):
            return lambda i: live.group(stored, i)
        record, row = live.record, stored.row
        return lambda i: record(row(i))
