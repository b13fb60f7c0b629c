"""Automatic sharing under spawn and forkserver, where a worker is sent its dataset, with its containers packed."""

import dataclasses
from typing import Any

from flatload.memory import heap
from flatload.objects import walk
from flatload.packing.discovery import PACKABLE, LargeContainer
from flatload.packing.pack import Pack, Packer
from flatload.packing.registry import ContainerInfo, ProxyRegistry
from flatload.sharing import transfer
from flatload.sharing.automatic import AutoShare
from flatload.sharing.exposure import Exposure
from flatload.sharing.plan import Choice, Means
from flatload.sharing.transfer import Parcel, SharedBuffers


class PackingShare(AutoShare):
    forked = False

    def _choose(self, found: LargeContainer, exposed: Exposure) -> Choice:
        container = found.container
        if type(container) not in PACKABLE or walk.instance_dict(container):
            return Choice(Means.NONE, f"a {type(container).__name__} may behave differently from the builtin container")
        factory: Any = getattr(container, "default_factory", None)
        if factory is not None and not (type(factory) is type and factory.__module__ == "builtins"):
            return Choice(Means.NONE, "its default_factory may depend on the container itself")
        return Choice(Means.PACKED)

    def wrap(self, value: Any) -> Parcel:
        """Pack the containers, and pickle the rest of a value that holds them. Workers pass the result to `unwrap`."""
        if not self._with_means(Means.PACKED):
            return transfer.wrap((None, value, {}), None, {}, SharedBuffers.ARRAYS, self.workers)
        pack, nodes = self._pack(), self._found.nodes
        packed = {id(source.container): _describe(source) for source in self._with_means(Means.PACKED)}
        held = {row: nodes[key].value if key in nodes else pack.near_common[key] for row, key in pack.held_rows.items()}
        sent = dataclasses.replace(pack, common=[], near_common={})
        common = transfer.CommonObjects(pack.common)
        return transfer.wrap((common, value, held), sent, packed, SharedBuffers.ARRAYS, self.workers)

    def _pack(self) -> Pack:
        chosen = self._with_means(Means.PACKED)
        others = set(self._found.sources).difference(chosen)
        pack = Packer(chosen, list(others), self._found.nodes, cautious=True).pack()
        for one in self.planned:
            if one.found and (reason := pack.left_alone.get(id(one.found.container))):
                one.choice = Choice(Means.NONE, f"it can't be packed, as {reason.rstrip('.')}")
        self.packed_bytes = pack.arena.size
        heap.trim()
        return pack


def wrap_unshared(value: Any, workers: int) -> Parcel:
    return transfer.wrap((None, value, {}), None, {}, SharedBuffers.NOTHING, workers)


def unwrap(parcel: Parcel, *, may_share: bool) -> tuple[Any, ProxyRegistry | None]:
    """In a worker: the value, and the registry of its proxies. Without `may_share` it has ordinary containers only."""
    registry = ProxyRegistry()
    _, value, held = transfer.unwrap(parcel, registry)
    registry.keep(held)
    if not may_share:
        registry.withdraw(value)
    return value, registry if may_share else None


def _describe(source: LargeContainer) -> ContainerInfo:
    container = source.container
    return ContainerInfo(id(container), type(container), getattr(container, "default_factory", None), source.heap)
