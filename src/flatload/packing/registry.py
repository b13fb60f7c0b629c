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
from flatload.packing.backings import PackedDefaultDict, container_over
from flatload.packing.live import LiveColumn, LiveRecords
from flatload.packing.pack import Pack, PackedContainer
from flatload.packing.proxies import ContainerProxy, make_proxy
from flatload.packing.records import RecordCodec

# A small table that is read thousands of times a batch, such as a vocabulary, costs less as a copy than as a delay.
_SMALL_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class ContainerInfo:
    """What a worker must know of a container that it wasn't sent."""

    key: int
    kind: type
    default_factory: Any
    heap: int


class ProxyRegistry:
    def __init__(self) -> None:
        self.batches = 0
        self.live: LiveRecords | None = None
        self._targets: dict[int, _ProxiedContainer] = {}

    def proxy(self, info: ContainerInfo, pack: Pack) -> ContainerProxy:
        if self.live is None and pack.records is not None:
            self.live = LiveRecords(pack.records, RecordCodec(pack.common))
        if info.key not in self._targets:
            self._targets[info.key] = _ProxiedContainer(self, info, pack.containers[info.key])
        return self._targets[info.key].proxy

    def keep(self, originals: Mapping[int, Any]) -> None:
        """Serve these rows from the objects that the dataset also holds elsewhere."""
        if self.live is not None:
            for row, original in originals.items():
                self.live.keep(row, original)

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
    def __init__(self, registry: ProxyRegistry, info: ContainerInfo, packed: PackedContainer) -> None:
        self.kind: Any = info.kind
        self.is_real = False
        self._registry = registry
        self._info = info
        self._last_look = -1
        if registry.live is not None and isinstance(packed.values, PickedColumn | GroupColumn):
            packed = dataclasses.replace(packed, values=LiveColumn(registry.live, packed.values))
        backing = container_over(packed, self.kind)
        if info.default_factory is not None:
            backing = PackedDefaultDict(backing, info.default_factory)
        self.proxy = make_proxy(self, backing)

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
            backing = self.proxy._backing
            self.proxy._backing = self.kind(backing) if issubclass(self.kind, set | frozenset) else self.copy()
            self.is_real = True
        return self.proxy._backing

    def note_reads(self) -> None:
        if self._last_look == self._registry.batches > 0 and self._info.heap <= _SMALL_BYTES:
            self.real()
        self._last_look = self._registry.batches
