"""Automatic sharing for one group of workers: finding what the dataset holds, and applying each one's means."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from flatload._signals import ordinary
from flatload._stable import allow_first_path, stable
from flatload.memory import heap
from flatload.objects import walk
from flatload.objects.walk import ObjectNode
from flatload.packing import plain
from flatload.packing.discovery import ItemShape, LargeContainer, find_containers
from flatload.packing.pack import Pack, Packer
from flatload.packing.registry import ContainerInfo, ProxyRegistry
from flatload.sharing import copy_on_read, exposure, plan, transfer
from flatload.sharing.exposure import Exposure
from flatload.sharing.native import held_by_native_code
from flatload.sharing.plan import Choice, Means
from flatload.sharing.transfer import SharedBuffers

_ROOT = "loader"
_LEAST_ITEMS = 256
_LEAST_BYTES = 32 * 1024
_LEAST_TOTAL_BYTES = 1024 * 1024
_NEGLIGIBLE_BYTES = 32 * 1024 * 1024
# A read copies a few pages, each with dozens of other records on it. By the time that one sample in a hundred has
# been read, the copies take about as much memory as the pack would.
_SAMPLES_PER_READ = 100


@stable
@dataclass(frozen=True)
class SharedPart:
    """A container that workers read without copying it, as `DataLoader.stats().shared` lists it.

    Attributes:
        path: Where the loader found it, such as "dataset.records".
        items: Its length.

    Example:
        >>> records = [{"name": f"row {number}"} for number in range(10_000)]
        >>> loader = flatload.DataLoader(records, batch_size=10_000, num_workers=1)
        >>> batches = list(loader)
        >>> loader.stats().shared
        (SharedPart(path='dataset', items=10000),)
    """

    path: str
    items: int


@dataclass(eq=False)
class PlannedData:
    """A large container or table, with the means chosen for it."""

    node: ObjectNode
    items: int
    exposure: Exposure
    choice: Choice
    found: LargeContainer | None = None
    """None for a table."""

    @property
    def path(self) -> str:
        return self.node.path.removeprefix(f"{_ROOT}.")


class AutoShare:
    def __init__(self, root: Any, workers: int, *, forked: bool) -> None:
        """Choose how to share each large thing that `root` holds. That takes a look at a few items of each."""
        self.pack: Pack | None = None
        self.workers, self.forked = workers, forked
        # A worker that isn't forked imports its own globals and classes.
        self._found = find_containers({_ROOT: root}, _LEAST_ITEMS, _may_hold_more, through_code=forked)
        self.planned = [*self._plan_containers(workers), *_plan_tables(self._found.nodes)]
        if sum(one.exposure.size + 8 * one.items for one in self.planned) < _LEAST_TOTAL_BYTES:
            self.planned = []
        self._to_pack = self._with_means(Means.PACKED)

    def _plan_containers(self, workers: int) -> Iterator[PlannedData]:
        can_copy = copy_on_read.can_copy if copy_on_read.AVAILABLE and self.forked else lambda part: False
        for found in self._found.sources:
            length = len(found.container)
            exposed = exposure.estimate(found.sample, length, can_copy)
            # A forked worker copies the pages that it touches, and a spawned one is sent everything.
            if exposed.size + (0 if self.forked else 8 * length) >= _LEAST_BYTES:
                choice = plan.choose(found, exposed, workers=workers, forked=self.forked)
                yield PlannedData(found.node, length, exposed, choice, found)
        for found in self._found.sources:
            found.sample.clear()  # An item that we held couldn't be copied on read.

    @functools.cached_property
    def _native(self) -> dict[ObjectNode, str]:
        return held_by_native_code(self._found.nodes.values())

    def advice(self, data: PlannedData) -> str:
        """What to do about something that isn't shared."""
        if data.node in self._native:
            return "Keep this data in a form that consists of a few large arrays, as scipy's CSR matrix does."
        if data.path.startswith("dataset"):
            return "Call flatload.share(dataset) once it is built, or keep this data in a few large arrays."
        return "Keep this data in a flatload.SharedList or SharedDict, or in a few large arrays."

    def _with_means(self, means: Means) -> list[LargeContainer]:
        return [one.found for one in self.planned if one.found and one.choice.means is means]

    @property
    def needs_pack(self) -> bool:
        return bool(self._to_pack)

    def break_even(self, dataset: Any) -> int:
        """How many samples an epoch must read for packing to save memory."""
        nodes = self._found.nodes.values()
        samples = max(map(_length, [dataset, *(n.value for n in nodes if issubclass(type(n.value), Dataset))]))
        items = sum(len(source.container) for source in self._to_pack)
        return min(samples or items, items) // _SAMPLES_PER_READ

    def make_pack(self, *, isolated: bool = False) -> Pack:
        size = sum(source.heap for source in self._to_pack)
        isolated = self.forked and (isolated or heap.is_shared(size // 2 + _NEGLIGIBLE_BYTES))
        chosen = set(self._to_pack)
        others = [source for source in self._found.sources if source not in chosen]
        packer = Packer(self._to_pack, others, self._found.nodes, cautious=True, forked=self.forked)
        self.use_pack(pack := packer.pack(isolated=isolated))
        heap.trim()
        return pack

    def use_pack(self, pack: Pack) -> None:
        self.pack = pack
        for one in self.planned:
            if one.found and (reason := pack.left_alone.get(id(one.found.container))):
                one.choice = Choice(Means.NONE, f"it can't be packed, as {reason.rstrip('.')}")

    def parts(self) -> tuple[SharedPart, ...]:
        working = (Means.COPY_ON_READ, Means.PACKED) if self.pack else (Means.COPY_ON_READ,)
        return tuple(SharedPart(one.path, one.items) for one in self.planned if one.choice.means in working)

    def _held(self, pack: Pack | None) -> dict[int, Any]:
        """The packed records that something else holds too, by row."""
        if pack is None:
            return {}
        nodes = self._found.nodes
        return {row: nodes[key].value if key in nodes else pack.near_common[key] for row, key in pack.held_rows.items()}

    def install(self, registry: ProxyRegistry) -> bool:
        """In a forked worker: apply each container's means. Returns whether any is copied on read."""
        sources = self._with_means(Means.PACKED)
        proxies = {id(one.container): registry.proxy(_describe(one), self.pack, one.container) for one in sources}
        registry.keep(self._held(self.pack))
        if proxies:
            # A global may be another name for one of them, and a write through it must reach the dataset.
            for namespace in walk.namespaces(self._found.nodes).values():
                namespace.update({name: proxies[id(v)] for name, v in list(namespace.items()) if id(v) in proxies})
        for source in sources:
            walk.replace(source.node, proxies[id(source.container)])
        copied = self._with_means(Means.COPY_ON_READ)
        for source in copied:
            copy_on_read.start(source.container)
        return bool(copied)

    def adopt(self, registry: ProxyRegistry, pack: Pack) -> None:
        """In a forked worker that began without a pack."""
        registry.adopt(pack)
        registry.keep(self._held(pack))

    def wrap(self, value: Any) -> transfer.Parcel:
        """Pickle a value for spawned workers, which pass the result to `unwrap`."""
        packed = {id(source.container): _describe(source) for source in self._with_means(Means.PACKED)}
        pack = self.pack and dataclasses.replace(self.pack, common=[], near_common={})
        common = transfer.CommonObjects(self.pack.common) if self.pack else None
        return transfer.wrap((common, value, self._held(self.pack)), pack, packed, SharedBuffers.ARRAYS, self.workers)


def wrap_unshared(value: Any, workers: int) -> transfer.Parcel:
    return transfer.wrap((None, value, {}), None, {}, SharedBuffers.NOTHING, workers)


def unwrap(parcel: transfer.Parcel, registry: ProxyRegistry) -> Any:
    _, value, held = transfer.unwrap(parcel, registry)
    registry.keep(held)
    return value


def _may_hold_more(found: LargeContainer) -> bool:
    """Whether its items may be datasets or the like, with large containers of their own."""
    return plain.obstacle(found.sample) is not None


def _plan_tables(nodes: dict[int, ObjectNode]) -> Iterator[PlannedData]:
    """Object arrays and DataFrames. C code reads their items directly, so neither means can serve them."""
    pandas = sys.modules.get("pandas")  # If it isn't imported, no DataFrame exists.
    for node in nodes.values():
        table, kind = node.value, type(node.value)
        if kind is np.ndarray and table.dtype == object and table.size >= _LEAST_ITEMS:
            sample, cells = table.flat[:: table.size // 64].tolist(), table.size
        elif pandas and kind in (pandas.DataFrame, pandas.Series) and len(table) >= _LEAST_ITEMS:
            columns = [table] if kind is pandas.Series else [table.iloc[:, i] for i in range(min(table.shape[1], 64))]
            arrays = [np.asarray(column.array) for column in columns if _holds_objects(column.dtype)]
            sample, cells = [item for one in arrays for item in one[:: len(one) // 64]], len(table) * len(arrays)
        else:
            continue
        if sample and (exposed := exposure.estimate(sample, cells, lambda part: False)).size >= _LEAST_BYTES:
            reason = f"C code reads the Python objects in a {'numpy array' if kind is np.ndarray else kind.__name__}"
            yield PlannedData(node, len(table), exposed, Choice(Means.NONE, reason))


def _holds_objects(dtype: Any) -> bool:
    return bool(dtype == np.dtype(object) or getattr(dtype, "storage", None) == "python")


def _length(dataset: Any) -> int:
    try:
        return len(dataset) if isinstance(dataset, Sized) else 0
    except ordinary(Exception):  # torch never asks an inner dataset for its length, so that may well raise.
        return 0


def _describe(source: LargeContainer) -> ContainerInfo:
    container = source.container
    default_factory = getattr(container, "default_factory", None)
    return ContainerInfo(id(container), type(container), default_factory, source.heap, source.shape is ItemShape.GROUPS)


allow_first_path(SharedPart, "flatload.sharing.automatic")
