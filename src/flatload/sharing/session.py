"""Automatic sharing as one worker sees it: its stand-ins, and the moves between their backings."""

import dataclasses
import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flatload.containers.columns import Groups, Picked
from flatload.objects import walk
from flatload.sharing.backings import Defaulting, Watched, container_over
from flatload.sharing.live import LiveColumn, LiveRecords
from flatload.sharing.pack import Pack, Packed
from flatload.sharing.stand_ins import StandIn, make_stand_in

# A small table that is read thousands of times a batch, such as a vocabulary, costs less as a copy than as a delay.
_SMALL_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class Description:
    """What a worker must know of a container that it may not have."""

    key: int
    kind: type
    default_factory: Any
    heap: int
    grouped: bool


class Session:
    def __init__(self) -> None:
        self.batches = 0
        self.live: LiveRecords | None = None
        self._keepers: dict[int, _Keeper] = {}

    def stand_in(self, description: Description, pack: Pack | None, original: Any = None) -> StandIn:
        """A forked worker has the `original`. Without a `pack` it reads that, until `adopt` brings one."""
        if description.key not in self._keepers:
            keeper = self._keepers[description.key] = _Keeper(self, description, original)
            if pack is not None:
                self._open(pack)
                keeper.use(pack.containers[description.key])
        return self._keepers[description.key].stand_in

    def _open(self, pack: Pack) -> None:
        if self.live is None and pack.records is not None:
            self.live = LiveRecords(pack.records)

    def keep(self, originals: Mapping[int, Any]) -> None:
        """Serve these rows from the objects that the dataset also holds elsewhere."""
        if self.live is not None:
            for row, original in originals.items():
                self.live.keep(row, original)

    def adopt(self, pack: Pack) -> None:
        """Move from the originals to a pack of them that was made after this worker began."""
        self._open(pack)
        keepers = [(keeper, pack.containers.get(key)) for key, keeper in self._keepers.items()]
        # Nobody noted what a real container handed out, so any record that it holds may have been changed.
        spoiled = any(keeper.is_real and packed is not None and packed.linked for keeper, packed in keepers)
        for keeper, packed in keepers:
            if packed is None or (spoiled and packed.linked):
                keeper.real()
            elif not keeper.is_real:
                keeper.use(packed)

    def end_batch(self) -> None:
        self.batches += 1
        if self.live is not None:
            self.live.sweep()

    def is_refusal(self, error: BaseException) -> bool:
        """Whether this may be C code, such as json's, refusing a stand-in because it needs a real list or dict."""
        if not self._keepers or not isinstance(error, TypeError):
            return False
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames[-1].f_globals.get("__name__", "").startswith(("flatload.sharing.", "flatload.containers.")):
            return False  # The real container would have raised it too.
        values = (value for frame in frames for value in frame.f_locals.values())
        return "StandIn" in str(error) or any(issubclass(type(value), StandIn) for value in values)

    def withdraw(self, root: Any) -> None:
        """Put real containers wherever `root` holds a stand-in."""
        stand_ins = {id(keeper.stand_in): keeper for keeper in self._keepers.values()}
        for key, node in walk.walk({"root": root}, lambda node: True).items():
            if key in stand_ins and walk.replaceable(node):
                walk.replace(node, stand_ins[key].real())


class _Keeper:
    def __init__(self, session: Session, description: Description, original: Any) -> None:
        self.kind: Any = description.kind
        self.is_real = False
        self._session = session
        self._description = description
        self._original = original  # Never released: freeing it would write to every one of its pages.
        self._packed: Packed | None = None
        self._last_look = -1
        self.stand_in = make_stand_in(self, Watched(original, grouped=description.grouped))

    def use(self, packed: Packed) -> None:
        watched, live, default_factory = self.stand_in._backing, self._session.live, self._description.default_factory
        if live is not None and isinstance(packed.values, Picked | Groups):
            packed = dataclasses.replace(packed, values=LiveColumn(live, packed.values))
        backing = container_over(packed, self.kind)
        if default_factory is not None:
            backing = Defaulting(backing, default_factory)
        for key, members in watched.handed_out.items():
            position = key if packed.index is None else packed.index.find(key)
            if position < 0:
                backing.added[key] = self._original[key]
            elif isinstance(packed.values, LiveColumn):
                packed.values.keep(position, self._original[key], members)
        self._packed, self.stand_in._backing = packed, backing

    def copy(self) -> Any:
        """An ordinary container with the same items."""
        backing = self.stand_in._backing
        if issubclass(self.kind, set | frozenset):
            return self.real().copy()
        if not issubclass(self.kind, dict):
            return self.kind(backing[:])
        items = ((key, backing[key]) for key in backing)
        return defaultdict(self._description.default_factory, items) if self.kind is defaultdict else self.kind(items)

    def real(self) -> Any:
        if not self.is_real:
            self.stand_in._backing = self._make_real()
            self.is_real = True
        return self.stand_in._backing

    def _make_real(self) -> Any:
        packed, original, backing = self._packed, self._original, self.stand_in._backing
        if packed is None:
            return original
        if packed.values is None:
            return self.kind(backing) if original is None else original
        values = packed.values
        if original is None or (isinstance(values, LiveColumn) and (packed.linked or not self._can_patch(values))):
            return self.copy()
        # The original is free until it is read. It lacks only what has happened in this worker.
        if isinstance(values, LiveColumn):
            for position in values.held_positions():
                original[position if packed.index is None else packed.index.keys.read(position)] = values.read(position)
        if isinstance(backing, Defaulting):
            original.update(backing.added)
        return original

    def _can_patch(self, values: LiveColumn) -> bool:
        return self.kind is not tuple and isinstance(values.stored, Picked)

    def note_reads(self) -> None:
        if self._last_look == self._session.batches > 0 and self._description.heap <= _SMALL_BYTES:
            self.real()
        self._last_look = self._session.batches
