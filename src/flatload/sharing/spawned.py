"""Automatic sharing under spawn and forkserver, where a worker is sent its dataset, with its containers packed."""

import functools
from bisect import bisect_left
from typing import Any

from flatload.memory import heap
from flatload.memory.segment import Segment
from flatload.objects import walk
from flatload.objects.sizes import Exposure
from flatload.packing.discovery import PACKABLE, ItemShape, LargeContainer
from flatload.packing.pack import Packer
from flatload.packing.registry import ContainerInfo, ProxyRegistry
from flatload.packing.uses import ContainerUses
from flatload.sharing import transfer
from flatload.sharing.automatic import AutoShare
from flatload.sharing.copy_watch import Switches
from flatload.sharing.plan import Choice, Means
from flatload.sharing.transfer import Packed, Parcel, SharedBuffers


class PackingShare(AutoShare):
    forked = False

    def _choose(self, found: LargeContainer, exposed: Exposure) -> Choice:
        container = found.container
        if type(container) not in PACKABLE or walk.instance_dict(container):
            return Choice(Means.NONE, f"a {type(container).__name__} may behave differently from the builtin container")
        factory: Any = getattr(container, "default_factory", None)
        if factory is not None and not (type(factory) is type and factory.__module__ == "builtins"):
            return Choice(Means.NONE, "its default_factory may depend on the container itself")
        if found.shape is ItemShape.LEAVES and self._uses.tests_identity:
            return Choice(Means.NONE, "the code compares objects by identity, which packed numbers and strings lose")
        obstacle = self._uses.obstacle(found.node)
        return Choice(Means.NONE, obstacle) if obstacle else Choice(Means.PACKED)

    @functools.cached_property
    def _uses(self) -> ContainerUses:
        return ContainerUses(self._found.nodes.values())

    def wrap(self, value: Any) -> Parcel:
        """Pack the containers, and pickle the rest of a value that holds them. Workers pass the result to `unwrap`."""
        while True:
            packed = self._pack()
            parcel = transfer.wrap(value, SharedBuffers.ARRAYS, self.workers, packed)
            if not (packed and self._leave_alone(_unfit(self._with_means(Means.PACKED), packed))):
                break
        self.packed_bytes = packed.pack.arena.size if packed else 0
        del packed
        heap.trim()
        return parcel

    def switches(self) -> Switches:
        return Switches([id(one.container) for one in self._with_means(Means.PACKED)], Segment.create("switches"))

    def _pack(self) -> Packed | None:
        sources = self._with_means(Means.PACKED)
        packer = Packer(sources, cautious=True, by_identity=bool(sources) and self._uses.tests_identity)
        pack = packer.pack()
        self._leave_alone(pack.left_alone)
        containers = {id(source.container): _describe(source) for source in self._with_means(Means.PACKED)}
        return Packed(pack, containers, packer.common, packer.originals) if containers else None

    def _leave_alone(self, reasons: dict[int, str]) -> bool:
        for one in self.planned:
            if one.found and (reason := reasons.get(id(one.found.container))):
                one.choice = Choice(Means.NONE, f"it can't be packed, as {reason.rstrip('.')}")
        return bool(reasons)


def _unfit(sources: list[LargeContainer], packed: Packed) -> dict[int, str]:
    """What pickling the dataset has shown to be better sent as it is, with the reasons."""
    reasons, held = {}, sorted(place for place in packed.held if isinstance(place, int))
    for source in sources:
        rows = packed.pack.containers[key := id(source.container)].own_rows
        if packed.references[key] > len(source.node.references):
            reasons[key] = "a record, an iterator or the like holds it too, and may pass it anywhere"
        elif 2 * (bisect_left(held, rows.stop) - bisect_left(held, rows.start)) > len(rows):
            reasons[key] = "something that can't be packed holds most of its records too"
    return reasons


def wrap_unshared(value: Any, workers: int) -> Parcel:
    return transfer.wrap(value, SharedBuffers.NOTHING, workers)


def unwrap(parcel: Parcel, *, may_share: bool) -> tuple[Any, ProxyRegistry | None]:
    """In a worker: the value, and the registry of its proxies. Without `may_share` it has ordinary containers only."""
    registry = ProxyRegistry()
    registry.root = transfer.unwrap(parcel, registry)
    if not may_share:
        registry.withdraw()
    return registry.root, registry if may_share else None


def _describe(source: LargeContainer) -> ContainerInfo:
    container = source.container
    return ContainerInfo(type(container), getattr(container, "default_factory", None), source.parts)
