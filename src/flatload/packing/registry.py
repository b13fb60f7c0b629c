"""Automatic sharing as one worker sees it: its proxies, and the moves between their backings."""

import copy
import dataclasses
import re
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatload.containers.columns import GroupColumn, PickedColumn
from flatload.memory import heap
from flatload.objects import walk
from flatload.packing.backings import PackedDefaultDict, container_over
from flatload.packing.live import LiveColumn, LiveRecords
from flatload.packing.pack import Pack, PackedContainer, Place
from flatload.packing.proxies import ContainerProxy, make_proxy
from flatload.packing.records import RecordCodec, StringPool
from flatload.packing.slabs import SlabReducer

# Time is counted in reads of a small record, which take a few microseconds each. A sample may spend this many on a
# container. Once the excess has cost more than decoding all of it would, the worker does that.
_READS_PER_SAMPLE = 128
_PARTS_PER_READ = 32
_SCANS_ALLOWED = 1.5  # One scan, as `worker_init_fn` may make, is no reason.
_READS_ALLOWED = 1 << 16  # The samples of a batch are counted only at its end.
_MOST_ENTERED = 4096
_OUR_CODE = ("flatload.packing.", "flatload.sharing.", "flatload.containers.")


@dataclass(frozen=True)
class ContainerInfo:
    """What a worker must know of a container that it wasn't sent."""

    kind: type
    default_factory: Any
    parts: int
    """The objects in an average item."""


class _ShownError(TypeError):
    pass


class ProxyRegistry:
    def __init__(self) -> None:
        self.root: Any = None
        """What holds the proxies."""
        self.common: list[Any] = []
        self._codec = RecordCodec(self.common, SlabReducer(moves=False))
        self._held_elsewhere: dict[Place, Any] = {}
        """The records and groups that something other than a packed container holds."""
        self._pack: Pack | None = None
        self._live: LiveRecords | None = None
        self._targets: dict[int, _ProxiedContainer] = {}
        self._switching = threading.RLock()  # The dataset may read from several threads.
        self._has_switched = self._was_shown = False
        self._count_held_at = 128

    def open(self, pack: Pack, containers: Mapping[int, ContainerInfo]) -> None:
        self._pack = pack  # It keeps the slabs open.
        if pack.records is not None:
            self._live = LiveRecords(pack.records, self._codec)
        for key, info in containers.items():
            self._targets[key] = _ProxiedContainer(self, info, pack.containers[key], self._live)

    def proxy(self, key: int) -> ContainerProxy:
        return self._targets[key].proxy

    def is_real(self, key: int) -> bool:
        return self._targets[key].is_real

    def keep(self, place: Place, sent: Any = None) -> Any:
        """Serve one object for a place from now on: the one that was `sent`, or else the packed one."""
        assert self._live is not None
        if place not in self._held_elsewhere:
            if isinstance(place, int):
                sent = self._live.keep(place, self._live.record(place) if sent is None else sent)
            else:
                groups: Any = self._targets[place[0]].packed.values
                sent = self._live.lists[groups, place[1]] = self._live.group(groups, place[1]) if sent is None else sent
            self._held_elsewhere[place] = sent
        return self._held_elsewhere[place]

    def switch(self, target: "_ProxiedContainer") -> None:
        """Make a container real, and with it all those that have any of its records."""
        with self._switching:
            if target.is_real:
                return
            self._has_switched, pool = True, StringPool(self._codec)
            if self._live is None or target.packed.family is None:
                target.become_real(list(map(pool.pooled, target.packed.values or ())), pool.pooled)
                return
            family = self._families()[target.packed.family]
            columns: list[Any] = [one.packed.values for one in family]
            taken = self._live.take(columns, [one.packed.own_rows for one in family], pool)
            for one, items in zip(family, taken, strict=True):
                one.become_real(items, pool.pooled)

    def _families(self) -> dict[int | None, list["_ProxiedContainer"]]:
        families = defaultdict(list)
        for target in self._targets.values():
            families[target.packed.family].append(target)
        return families

    def end_batch(self, samples: int) -> None:
        for target in self._targets.values():
            target.allow_reads(samples)
        if self._live is not None:
            self._live.sweep()
            if len(self._live.held) > self._count_held_at:
                self._switch_the_mostly_held(np.sort(np.fromiter(self._live.held, np.int64)))
                self._count_held_at = 128 + len(self._live.held) * 9 // 8
        if self._has_switched:
            self._replace_switched()
            heap.trim()

    def _switch_the_mostly_held(self, held: Any) -> None:
        """A record that was changed, or is still in use, takes more memory here than in a real container."""
        for family in self._families().values():
            rows = [target.packed.own_rows for target in family]
            count = sum(held.searchsorted(span.stop) - held.searchsorted(span.start) for span in rows)
            if 2 * count > sum(map(len, rows)):
                self.switch(family[0])

    def withdraw(self) -> None:
        """Put real containers in the place of all proxies."""
        for target in self._targets.values():
            self.switch(target)
        self._replace_switched()

    def _replace_switched(self) -> None:
        self._has_switched = False
        real = {id(target.proxy): target.real() for target in self._targets.values() if target.is_real}
        ours = set(map(id, real.values()))
        nodes = walk.walk({"": self.root}, lambda node: id(node.value) not in ours and len(node.value) <= _MOST_ENTERED)
        for key in real.keys() & nodes.keys():
            if walk.replaceable(nodes[key]):
                walk.replace(nodes[key], real[key])

    def note_text(self) -> None:
        self._was_shown = True

    def check(self) -> None:
        """Raise a refusal if a proxy has been turned into text, which is what code such as json's falls back on."""
        if self._was_shown:
            raise _ShownError("a ContainerProxy was turned into text, perhaps by code that needs the real container")

    def is_refusal(self, error: BaseException) -> bool:
        """Whether this may be C code, such as json's, refusing a proxy because it needs a real list or dict."""
        if not self._targets or not isinstance(error, TypeError):
            return False
        if isinstance(error, _ShownError):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames[-1].f_globals.get("__name__", "").startswith(_OUR_CODE):
            return False  # The real container would have raised it too.
        # A message names a proxy by its real type or, as json's does, by the type that it passes for.
        values = (value for frame in frames for value in frame.f_locals.values())
        names = {value.__class__.__name__ for value in values if issubclass(type(value), ContainerProxy)}
        return "ContainerProxy" in str(error) or not names.isdisjoint(re.findall(r"\w+", str(error)))


class _ProxiedContainer:
    def __init__(
        self, registry: ProxyRegistry, info: ContainerInfo, packed: PackedContainer, live: LiveRecords | None
    ) -> None:
        self.kind: Any = info.kind
        self.packed, self.is_real, self.has_records = packed, False, packed.family is not None
        self.note_text = registry.note_text
        self._registry, self._default_factory = registry, info.default_factory
        if live is not None and isinstance(packed.values, PickedColumn | GroupColumn):
            packed = dataclasses.replace(packed, values=LiveColumn(live, packed.values))
        backing = container_over(packed, self.kind)
        if info.default_factory is not None:
            backing = PackedDefaultDict(backing, info.default_factory)
        self._cost = 1 + info.parts / _PARTS_PER_READ
        self._most_reads = _SCANS_ALLOWED * len(backing) + _READS_ALLOWED / self._cost
        self.proxy = make_proxy(self, backing, self._most_reads)

    def allow_reads(self, samples: int) -> None:
        left = self.proxy._reads_left + samples * _READS_PER_SAMPLE / self._cost
        self.proxy._reads_left = min(left, self._most_reads)

    def copy(self) -> Any:
        """An ordinary container with the same items."""
        if issubclass(self.kind, set | frozenset):
            return self.real().copy()
        backing = self.proxy._reading(len(self.proxy))
        if self.is_real:
            return copy.copy(backing)
        return self._mapping((key, backing[key]) for key in backing) if self.packed.index else self.kind(backing[:])

    def _mapping(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        return defaultdict(self._default_factory, pairs) if self.kind is defaultdict else self.kind(pairs)

    def real(self) -> Any:
        if not self.is_real:
            self._registry.switch(self)
        return self.proxy._backing

    def become_real(self, values: list[Any], pooled: Callable[[Any], Any]) -> None:
        index, backing = self.packed.index, self.proxy._backing
        if index is None:
            real = values if self.kind is list else self.kind(values)
        elif self.packed.values is None:
            real = self.kind(map(pooled, index.keys))
        else:
            real = self._mapping(zip(map(pooled, index.keys), values, strict=True))
            real.update(backing.added if isinstance(backing, PackedDefaultDict) else ())
        self.proxy._backing, self.is_real = real, True
