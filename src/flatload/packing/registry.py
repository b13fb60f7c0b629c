"""Automatic sharing as one worker sees it: its proxies, and the moves between their backings."""

import dataclasses
import re
import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flatload.containers.columns import GroupColumn, PickedColumn
from flatload.objects import walk
from flatload.packing.backings import PackedDefaultDict, TrackedContainer, container_over
from flatload.packing.live import LiveColumn, LiveRecords
from flatload.packing.pack import Pack, PackedContainer
from flatload.packing.proxies import ContainerProxy, make_proxy
from flatload.packing.records import RecordCodec

# A small table that is read thousands of times a batch, such as a vocabulary, costs less as a copy than as a delay.
_SMALL_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class ContainerInfo:
    """What a worker must know of a container that it may not have."""

    key: int
    kind: type
    default_factory: Any
    heap: int
    grouped: bool


class ProxyRegistry:
    def __init__(self) -> None:
        self.batches = 0
        self.live: LiveRecords | None = None
        self._targets: dict[int, _ProxiedContainer] = {}

    def proxy(self, info: ContainerInfo, pack: Pack | None, original: Any = None) -> ContainerProxy:
        """A forked worker has the `original`. Without a `pack` it reads that, until `adopt` brings one."""
        if info.key not in self._targets:
            target = self._targets[info.key] = _ProxiedContainer(self, info, original)
            if pack is not None:
                self._open(pack)
                target.use(pack.containers[info.key])
                if original is not None and len(original) != len(target.proxy):
                    target.use_original()  # Another thread changed it between the packing and the fork.
        return self._targets[info.key].proxy

    def _open(self, pack: Pack) -> None:
        if self.live is None and pack.records is not None:
            self.live = LiveRecords(pack.records, RecordCodec(pack.common, forked=pack.forked))

    def keep(self, originals: Mapping[int, Any]) -> None:
        """Serve these rows from the objects that the dataset also holds elsewhere."""
        if self.live is not None:
            for row, original in originals.items():
                self.live.keep(row, original)

    def adopt(self, pack: Pack) -> None:
        """Move from the originals to a pack of them that was made after this worker began."""
        self._open(pack)
        targets = [(target, pack.containers.get(key)) for key, target in self._targets.items()]
        # Nobody noted what a real container handed out, so any record that it holds may have been changed.
        spoiled = any(target.is_real and packed is not None and packed.linked for target, packed in targets)
        for target, packed in targets:
            if packed is None or (spoiled and packed.linked):
                target.real()
            elif not target.is_real:
                target.use(packed)

    def end_batch(self) -> None:
        self.batches += 1
        if self.live is not None:
            self.live.sweep()

    def is_refusal(self, error: BaseException) -> bool:
        """Whether this may be C code, such as json's, refusing a proxy because it needs a real list or dict."""
        if not self._targets or not isinstance(error, TypeError):
            return False
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if (
            frames[-1]
            .f_globals.get("__name__", "")
            .startswith(("flatload.packing.", "flatload.sharing.", "flatload.containers."))
        ):
            return False  # The real container would have raised it too.
        # A message names a proxy by its real type or, as json's does, by the type that it passes for.
        values = (value for frame in frames for value in frame.f_locals.values())
        names = {value.__class__.__name__ for value in values if issubclass(type(value), ContainerProxy)}
        return "ContainerProxy" in str(error) or not names.isdisjoint(re.findall(r"\w+", str(error)))

    def withdraw(self, root: Any) -> None:
        """Put real containers wherever `root` holds a proxy."""
        proxies = {id(target.proxy): target for target in self._targets.values()}
        for key, node in walk.walk({"root": root}, lambda node: True).items():
            if key in proxies and walk.replaceable(node):
                walk.replace(node, proxies[key].real())


class _ProxiedContainer:
    def __init__(self, registry: ProxyRegistry, info: ContainerInfo, original: Any) -> None:
        self.kind: Any = info.kind
        self.is_real = False
        self._registry = registry
        self._info = info
        self._original = original  # Never released: freeing it would write to every one of its pages.
        self._packed: PackedContainer | None = None
        self._last_look = -1
        self.proxy = make_proxy(self, TrackedContainer(original, grouped=info.grouped))

    def use(self, packed: PackedContainer) -> None:
        watched, live, default_factory = self.proxy._backing, self._registry.live, self._info.default_factory
        if live is not None and isinstance(packed.values, PickedColumn | GroupColumn):
            packed = dataclasses.replace(packed, values=LiveColumn(live, packed.values))
        backing = container_over(packed, self.kind)
        if default_factory is not None:
            backing = PackedDefaultDict(backing, default_factory)
        for key, members in watched.handed_out.items():
            position = key if packed.index is None else packed.index.find(key)
            if position < 0:
                backing.added[key] = self._original[key]
            elif isinstance(packed.values, LiveColumn):
                packed.values.keep(position, self._original[key], members)
        self._packed, self.proxy._backing = packed, backing

    def use_original(self) -> None:
        self.proxy._backing, self.is_real = self._original, True

    def copy(self) -> Any:
        """An ordinary container with the same items."""
        backing = self.proxy._backing
        if issubclass(self.kind, set | frozenset):
            return self.real().copy()
        if not issubclass(self.kind, dict):
            return self.kind(backing[:])
        items = ((key, backing[key]) for key in backing)
        return defaultdict(self._info.default_factory, items) if self.kind is defaultdict else self.kind(items)

    def real(self) -> Any:
        if not self.is_real:
            self.proxy._backing = self._make_real()
            self.is_real = True
        return self.proxy._backing

    def _make_real(self) -> Any:
        packed, original, backing = self._packed, self._original, self.proxy._backing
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
        if isinstance(backing, PackedDefaultDict):
            original.update(backing.added)
        return original

    def _can_patch(self, values: LiveColumn) -> bool:
        return self.kind is not tuple and isinstance(values.stored, PickedColumn)

    def note_reads(self) -> None:
        if self._last_look == self._registry.batches > 0 and self._info.heap <= _SMALL_BYTES:
            self.real()
        self._last_look = self._registry.batches
