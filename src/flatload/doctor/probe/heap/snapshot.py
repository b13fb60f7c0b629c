"""A heap snapshot: the variables and attributes that hold a notable amount, each with its estimated size."""

import bisect
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from flatload import _torch
from flatload.doctor.probe.heap.buffers import BatchTracker
from flatload.doctor.probe.heap.handles import traits
from flatload.doctor.probe.heap.roots import CACHED_FUNCTION, MODULES, Roots, class_attributes, length
from flatload.doctor.probe.heap.sizes import SizeEstimate, SizeEstimator
from flatload.objects import walk
from flatload.objects.code import is_foundation, is_the_programs, package_of
from flatload.objects.sizes import spread
from flatload.packing.proxies import ContainerProxy

_SMALL = 32
"""The items of a container up to this long are listed separately. A longer one is measured as a whole."""
_MOST_ENTERED = 5000
_NOTABLE = 128 << 10
_MOST_HOLDINGS = 120
_MOST_GRAPH_NODES = 20_000
_ADDRESSES = 96
_MOST_ADDRESSED = 32
_WORTH_ADDRESSES = 1 << 20
_SUMMED: tuple[str, ...] = ("reserved", "batches", "loaders", "backing", "viewed", "descriptors", "tensor_descriptors")
_SUMMED += ("natives", "readers")
_TOTALS = ("total", "graph_nodes", *_SUMMED)
_summed = operator.attrgetter(*_SUMMED)


@dataclass(eq=False)
class _HolderNode:
    node: walk.ObjectNode
    parent: "_HolderNode | None"
    alias: str = ""
    estimate: SizeEstimate = field(default_factory=SizeEstimate)
    totals: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TOTALS, 0.0))

    def importance(self) -> float:
        totals = self.totals
        counted = (totals["graph_nodes"] + totals["descriptors"] + totals["natives"] * 4) / 16
        counted += totals["loaders"] + totals["readers"]
        return max(totals["total"], totals["viewed"]) + counted * _NOTABLE


class HeapSnapshotBuilder:
    """Collects the objects reachable from some roots. An object keeps the name from the first `add` to reach it."""

    def __init__(self) -> None:
        self._places: dict[int, _HolderNode] = {}
        self._entered = 0

    def add(self, roots: Roots) -> None:
        nodes = walk.walk({f"{scope}\0{name}": value for (scope, name), value in roots.items()}, self._enter)
        named = {id(value) for value in roots.values()}
        for key, node in nodes.items():
            if known := self._places.get(key):
                if key in named and node.path.startswith("module "):
                    known.alias = known.alias or node.path.partition("\0")[2]
            else:
                parent = None if key in named else self._places[id(node.references[0].holder.value)]
                self._places[key] = _HolderNode(node, parent)
        for node in nodes.values():
            node.references.clear()  # They form cycles, which would keep the program's objects after we are done.

    def add_globals(self) -> None:
        kinds = dict.fromkeys(type(place.node.value) for place in self._places.values())
        self.add(MODULES.own_globals() | class_attributes(kinds))
        self.add(MODULES.library_stores())

    def _enter(self, node: walk.ObjectNode) -> bool:
        if id(node.value) in self._places or not 0 < (length(node.value) or 0) <= _SMALL:
            return False
        self._entered += 1
        return self._entered <= _MOST_ENTERED and not traits(type(_newest(node.value))).native

    def _estimator(self, **settings: Any) -> SizeEstimator:
        large = sum((length(place.node.value) or 0) > _SMALL for place in self._places.values())
        # A traceback or a generator may lead to a module's globals, and from there to everything.
        samples = min(max(2048 // (large or 1), 8), 128)
        return SizeEstimator(self._places, samples, counted=MODULES.namespace_ids(), **settings)

    def holdings(self, tracker: BatchTracker | None = None) -> list[dict[str, Any]]:
        """Return the fields of each `MemoryHolder`, with parents before their children."""
        estimator, places = self._estimator(tracker=tracker), list(self._places.values())
        with _torch.plain_tensors():
            for place in places:
                if length(place.node.value) != 0:
                    place.estimate = own = estimator.estimate(place.node.value)
                    place.totals["total"] = own.size
                    place.totals.update(zip(_SUMMED, _summed(own), strict=True))
        _count_graphs(places)
        for place in reversed(places):
            if place.parent and place.importance():
                for name, amount in place.totals.items():
                    place.parent.totals[name] += amount
                if place.totals["readers"] or not place.parent.estimate.native:
                    place.parent.estimate.native = place.estimate.native
        # The sort is stable and a parent is at least as important as its children, so it stays ahead of them.
        notable = sorted((p for p in places if p.importance() >= _NOTABLE), key=_HolderNode.importance, reverse=True)
        positions: dict[_HolderNode | None, int | None] = {None: None}
        holdings: list[dict[str, Any]] = []
        for place in notable[:_MOST_HOLDINGS]:
            if place.parent in positions:
                positions[place] = len(holdings)
                holdings.append(_describe(place, positions[place.parent]))
        return holdings

    def add_addresses(self, holdings: Sequence[dict[str, Any]]) -> None:
        """Give the largest holders a fingerprint, and addresses that each represent an equal part of `exposed` bytes.

        It samples other items than a heap snapshot does, or the probe's own reads would look like the workers' copying.
        """
        estimator = self._estimator(offset=0.5, detailed=True)
        for holding in sorted(holdings, key=lambda holding: -holding["size"])[:_MOST_ADDRESSED]:
            if holding["size"] >= _WORTH_ADDRESSES:
                with _torch.plain_tensors():
                    estimate = estimator.estimate(self._places[holding["identity"]].node.value)
                ends = list(itertools.accumulate(size for _, size in estimate.addresses))
                exposed = int(ends[-1]) if ends else 0
                chosen = [estimate.addresses[bisect.bisect(ends, point)][0] for point in spread(exposed, _ADDRESSES)]
                holding.update(fingerprint=estimate.fingerprint, addresses=chosen, exposed=exposed)


def _describe(place: _HolderNode, parent: int | None) -> dict[str, Any]:
    value, estimate = place.node.value, place.estimate
    scope, _, path = place.node.path.partition("\0")
    is_proxy, is_cached = issubclass(type(value), ContainerProxy), type(value) is CACHED_FUNCTION
    holder = place.parent.node.value if place.parent else None
    return {
        "path": path[:200],
        "scope": scope[:200],
        "parent": parent,
        "identity": id(value),
        "kind": kind_name(value.__class__ if is_proxy else type(value)),
        "owner": "" if holder is None or type(holder) in walk.CONTAINERS else type(holder).__name__,
        "alias": place.alias,
        "length": len(value) if is_proxy else length(value),
        "capacity": value.maxlen if type(value) is deque else value.cache_info().maxsize if is_cached else None,
        "item": kind_name(type(_newest(value))),
        "library": _library(place),
        "native": estimate.native,
        "size": int(estimate.size),
        "shared": int(estimate.shared),
        "buffers": int(estimate.buffers),
        **{name: round(amount) for name, amount in place.totals.items()},
    }


def _newest(container: Any) -> Any:
    """Return the last item of a dict, list or deque. Anything else is returned as it is."""
    kind = type(container)
    if not issubclass(kind, dict | list | deque) or not length(container):
        return container
    if issubclass(kind, dict):
        return next(reversed(dict.values(container)))
    return list.__getitem__(container, -1) if issubclass(kind, list) else deque.__getitem__(container, -1)


def _library(place: _HolderNode) -> str:
    """Return the installed package whose object or variable holds this, or "" if it is the program's."""
    while place.parent:
        place = place.parent
        if not is_foundation(module := type(place.node.value).__module__):
            return "" if is_the_programs(module) else package_of(module)
    scope = place.node.path.partition("\0")[0]
    if scope.startswith("module "):
        return "" if is_the_programs(module := scope.removeprefix("module ")) else package_of(module)
    return scope.rpartition(" ")[2].rpartition("/")[0]


def kind_name(kind: type) -> str:
    if kind is CACHED_FUNCTION:
        return "cached function"
    module = package_of(kind.__module__)
    return kind.__name__ if module in ("builtins", "__main__", "__mp_main__") else f"{module}.{kind.__name__}"


def _count_graphs(places: Sequence[_HolderNode]) -> None:
    """Credit each autograd node to the oldest tensor that reaches it, such as a running sum and not its mean."""
    tensors = [(node, count, place) for place in places for node, count in place.estimate.graphs]
    seen: set[Any] = set()
    for first, count, place in sorted(tensors, key=lambda tensor: _torch.graph_order(tensor[0])):
        place.totals["graph_nodes"] += count * sum(_new_nodes(first, seen))
        place.estimate.graphs.clear()


def _new_nodes(first: Any, seen: set[Any]) -> Iterator[int]:
    stack = [first]
    while stack and len(seen) < _MOST_GRAPH_NODES:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            yield 1
