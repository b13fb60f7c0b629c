"""Automatic sharing: what to pack for one group of workers, and how they get it."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from flatload._stable import allow_first_path, stable
from flatload.containers import chunks
from flatload.ipc.shared_pickle import SharedPickle
from flatload.memory import heap
from flatload.objects import walk
from flatload.packing import plain
from flatload.packing.discovery import PACKABLE, FoundContainers, ItemShape, LargeContainer, find_containers
from flatload.packing.pack import Pack, Packer
from flatload.packing.registry import ContainerInfo, ProxyRegistry
from flatload.sharing import transfer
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
    """A container that workers read from shared memory, as `DataLoader.stats().shared` lists it.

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


class AutoShare:
    def __init__(self, root: Any, workers: int, *, forked: bool) -> None:
        """Choose what is worth packing, of all that `root` holds. That takes a look at a few items of each."""
        self.pack: Pack | None = None
        self._found: FoundContainers = find_containers(
            {_ROOT: root}, _LEAST_ITEMS, lambda s: plain.obstacle(s.sample) is not None
        )
        self._chosen = [source for source in self._found.sources if _worth_packing(source, workers, forked)]
        if sum(source.heap + 8 * len(source.container) for source in self._chosen) < _LEAST_TOTAL_BYTES:
            self._chosen = []

    def __bool__(self) -> bool:
        return bool(self._chosen)

    def break_even(self, dataset: Any) -> int:
        """How many samples an epoch must read for packing to save memory."""
        nodes = self._found.nodes.values()
        samples = max(map(_length, [dataset, *(n.value for n in nodes if issubclass(type(n.value), Dataset))]))
        items = sum(len(source.container) for source in self._chosen)
        return min(samples or items, items) // _SAMPLES_PER_READ

    def make_pack(self, *, isolated: bool = False) -> Pack:
        isolated = isolated or heap.is_shared(sum(source.heap for source in self._chosen) // 2 + _NEGLIGIBLE_BYTES)
        others = [source for source in self._found.sources if source not in self._chosen]
        self.pack = Packer(self._chosen, others, self._found.nodes, cautious=True).pack(isolated=isolated)
        heap.trim()
        return self.pack

    def parts(self) -> tuple[SharedPart, ...]:
        return tuple(SharedPart(s.node.path.removeprefix(f"{_ROOT}."), len(s.container)) for s in self._packed())

    def _packed(self) -> list[LargeContainer]:
        return [source for source in self._chosen if self.pack and id(source.container) in self.pack.containers]

    def _held(self, pack: Pack | None) -> dict[int, Any]:
        return {row: self._found.nodes[key].value for row, key in pack.held_rows.items()} if pack else {}

    def install(self, registry: ProxyRegistry) -> None:
        """In a forked worker: put proxies wherever the containers are."""
        sources = self._packed() if self.pack else self._chosen
        proxies = {}
        for source in sources:
            proxies[id(source.container)] = registry.proxy(_describe(source), self.pack, source.container)
        registry.keep(self._held(self.pack))
        # A global may be another name for one of them, and a write through it must reach the dataset.
        for namespace in walk.namespaces(self._found.nodes).values():
            namespace.update({name: proxies[id(v)] for name, v in list(namespace.items()) if id(v) in proxies})
        for source in sources:
            walk.replace(source.node, proxies[id(source.container)])

    def adopt(self, registry: ProxyRegistry, pack: Pack) -> None:
        """In a forked worker that began without a pack."""
        registry.adopt(pack)
        registry.keep(self._held(pack))

    def wrap(self, value: Any) -> list[SharedPickle]:
        """For spawned workers, which pass the result to `unwrap`."""
        packed = {id(source.container): _describe(source) for source in self._packed()}
        return transfer.wrap((value, self._held(self.pack)), self.pack, packed, SharedBuffers.ARRAYS)


def wrap_unshared(value: Any) -> list[SharedPickle]:
    return transfer.wrap((value, {}), None, {}, SharedBuffers.NOTHING)


def unwrap(pickles: list[SharedPickle], registry: ProxyRegistry) -> Any:
    value, held = transfer.unwrap(pickles, registry)
    registry.keep(held)
    return value


def _length(dataset: Any) -> int:
    try:
        return len(dataset) if isinstance(dataset, Sized) else 0
    except Exception:  # torch never asks an inner dataset for its length, so that may well raise.
        return 0


def _describe(source: LargeContainer) -> ContainerInfo:
    container = source.container
    default_factory = getattr(container, "default_factory", None)
    return ContainerInfo(id(container), type(container), default_factory, source.heap, source.shape is ItemShape.GROUPS)


def _worth_packing(source: LargeContainer, workers: int, forked: bool) -> bool:
    container = source.container
    if type(container) not in PACKABLE or walk.instance_dict(container) or source.entangled:
        return False
    if (forked and not walk.replaceable(source.node)) or plain.obstacle(source.sample):
        return False
    try:
        sample_bytes = len(chunks.encode(source.sample, chunks.dumps_plain).data)
    except Exception:  # Such as a dataclass that was defined inside a function.
        return False
    packed = sample_bytes * len(container) / len(source.sample)
    # A forked worker copies the pages that it touches, and a spawned one is sent everything.
    copied = source.touched if forked else source.heap + 8 * len(container)
    return copied >= _LEAST_BYTES and packed < 0.75 * workers * copied


allow_first_path(SharedPart, "flatload.sharing.automatic")
