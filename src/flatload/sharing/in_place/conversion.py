"""Building the shared form of each thing that `share()` takes, without changing the dataset."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from flatload._errors import BadTypeError, BadValueError
from flatload.containers.base import SharedContainer
from flatload.containers.object_array import SharedObjectArray
from flatload.containers.shared_dict import SharedDict
from flatload.containers.shared_list import SharedList, SharedTuple
from flatload.containers.shared_set import SharedSet
from flatload.objects import walk
from flatload.objects.sizes import Exposure
from flatload.objects.walk import ObjectNode
from flatload.packing.backings import container_over
from flatload.packing.discovery import LargeContainer, find_containers
from flatload.packing.pack import Packer
from flatload.sharing.in_place import suitability
from flatload.sharing.in_place.selection import INDEX, ROOT, Selection, Target, column_labels, is_frame, relative
from flatload.sharing.in_place.skipped import Skipped
from flatload.sharing.in_place.suitability import CACHE, CALLABLES, FIXED, LEAST_ITEMS
from flatload.sharing.native import held_by_native_code

_SAMPLED = 64
_HEAVY = "each of its items has very many parts, and each read would decode them all"
_OPTIONAL = (CACHE, CALLABLES, _HEAVY)


class Conversion:
    """`build()` fills `replacements` with what to put in each object's place, and `skipped` with the rest."""

    def __init__(self, root: Any, name: str, include: list[str] | None, exclude: list[str]) -> None:
        found = find_containers(
            {name: root}, LEAST_ITEMS, lambda source: suitability.holds_machinery(source.sample, len(source.container))
        )
        self.has_options = name == ROOT
        self.nodes = list(found.nodes.values())
        self.selection = Selection(found.nodes, include, exclude)
        self.replacements: dict[ObjectNode, Any] = {}
        self.skipped: list[Skipped] = []
        self._ids = found.nodes.keys()
        self._sources = {source.node: source for source in found.sources}
        self._native = held_by_native_code(self.nodes)
        self._settled: set[Target] = set()
        """What has been converted or reported."""
        for node, column in self.selection.named_by_exclude:
            if any(getattr(part, "_shared_as", None) for part in _shared_parts(node.value, column)):
                raise BadValueError(
                    f"exclude names {node.path}, which an earlier call of share() has converted. Build the dataset "
                    f"again, and pass exclude to the first call."
                )

    def build(self) -> None:
        self._pack([source for source in self._sources.values() if self._is_fit(source)])
        for node in self.nodes:
            if type(node.value) is np.ndarray and node.value.dtype == object:
                self._convert_array(node)
            elif is_frame(node.value):
                self._convert_frame(node)
        # Inner ones go first, since a container stays if something inside it has been converted.
        for node in reversed(self.nodes):
            if issubclass(type(node.value), walk.CONTAINERS) and node not in self._sources:
                self._convert_entered(node)
        self._check_include()

    def _skip(self, node: ObjectNode, reason: str, size: int, column: int | None = None) -> None:
        path, asked_for = _path(node, column), (node, column) in self.selection.named
        self.skipped.append(Skipped(path, reason, size, optional=reason in _OPTIONAL, asked_for=asked_for))
        self._settled.update([(node, column), (node, None)])

    def _replace(self, node: ObjectNode, shared: Any) -> None:
        self.replacements[node] = shared
        self._settled.add((node, None))

    def _labelled(self, shared: Any, path: str) -> Any:
        """Note where a container belongs, so that it can name its attribute when it refuses a write."""
        if self.has_options:
            shared._shared_as = relative(path)
        return shared

    def _is_wanted(self, node: ObjectNode, column: int | None = None) -> bool:
        if self.selection.wants(node, column):
            return True
        reason = "exclude covers it" if self.selection.excludes(node, column) else "include doesn't cover it"
        self.skipped.append(Skipped(_path(node, column), reason))
        return False

    def _read_natively(self, node: ObjectNode, column: int | None = None) -> str | None:
        return None if self.selection.names(node, column) else self._native.get(node)

    def _copies_excluded(self, items: Iterable[Any]) -> str | None:
        kept = self.selection.excluded_among(items, LEAST_ITEMS)
        return f"it holds {kept.path}, which is excluded and must stay the same object" if kept else None

    def _is_fit(self, source: LargeContainer) -> bool:
        node = source.node
        if not self._is_wanted(node):
            return False
        reason = suitability.obstacle(node, source.sample) or self._read_natively(node)
        if not reason and source.entangled:
            reason = "its items refer to one large object, which would be stored again with each"
        if not reason and not self.selection.names(node) and suitability.looks_like_cache(node):
            reason = CACHE
        if reason := reason or self._copies_excluded(walk.values_of(node.value)):
            self._skip(node, reason, _size_of_source(source))
        return not reason

    def _pack(self, sources: list[LargeContainer]) -> None:
        pack = Packer(sources, cautious=False).pack()
        for source in sources:
            original = source.container
            if packed := pack.containers.get(id(original)):
                default = original.default_factory if type(original) is defaultdict else None
                shared = container_over(packed, type(original), default)
                self._replace(source.node, self._labelled(shared, source.node.path))
            else:
                self._skip(source.node, pack.left_alone[id(original)], _size_of_source(source))

    def _shared_items(self, node: ObjectNode, column: int | None, array: Any, *, is_cache: bool) -> Any:
        """Return the items of an object array or a column as a SharedList, or else report why they stay."""
        reason = self._read_natively(node, column) if walk.replaceable(node) else FIXED
        reason = reason or suitability.restarts_rngs(_sample_of(array))
        if not (reason := reason or (CACHE if is_cache else self._copies_excluded(array.flat))):
            try:
                items = SharedList(array.flat)
                self._settled.add((node, column))
                return self._labelled(items, _path(node, column))
            except BadTypeError as error:
                reason = str(error)
        self._skip(node, reason, _size_of_array(array), column)
        return None

    def _convert_array(self, node: ObjectNode) -> None:
        array, named = node.value, self.selection.names(node)
        if array.ndim and (array.size >= LEAST_ITEMS or named) and self._is_wanted(node):
            is_cache = not named and suitability.looks_like_cache(node)
            if (items := self._shared_items(node, None, array, is_cache=is_cache)) is not None:
                self._replace(node, SharedObjectArray(items, array.shape))

    def _convert_frame(self, node: ObjectNode) -> None:
        from flatload.sharing.in_place import tables

        table, labels, columns = node.value, column_labels(node.value), {}
        for position, values in tables.object_columns(table):
            column = position if labels else None
            named = self.selection.names(node, column)
            if (table.size >= LEAST_ITEMS or named) and self._is_wanted(node, column):
                # Columns with many missing values are common, so only an empty one is taken for a cache.
                is_cache = not named and all(item is None for item in values)
                if (items := self._shared_items(node, column, values, is_cache=is_cache)) is not None:
                    columns[position] = items
        if columns:
            self._replace(node, tables.with_shared_columns(table, columns))
        if len(table) >= LEAST_ITEMS and self.selection.wants(node, INDEX) and tables.holds_objects(table.index.dtype):
            # A MultiIndex keeps its labels in its levels.
            size = sum(
                _size_of_array(np.asarray(level))
                for level in getattr(table.index, "levels", [table.index])
                if tables.holds_objects(level.dtype)
            )
            reason = "pandas keeps an index's labels as ordinary objects, unless reset_index() makes them a column"
            self.skipped.append(Skipped(f"{node.path}.index", reason, size))

    def _convert_entered(self, node: ObjectNode) -> None:
        """Handle a container that the walk has looked inside: a small one, or one of datasets and the like."""
        container, named = node.value, self.selection.names(node)
        sample = list(islice(walk.values_of(container), _SAMPLED))
        if (len(sample) < LEAST_ITEMS and not named) or not self._is_wanted(node):
            return
        inside = self.selection.under(node)
        holds_shared = any(part in self.replacements for part in inside)
        reason = suitability.obstacle(node, sample) or self._read_natively(node)
        if not reason and (holds_shared or any(part in self._sources for part in inside)):
            reason = "it holds large containers, which are judged one by one"
        if not reason and not named:
            reason = CALLABLES if any(map(callable, sample)) else _HEAVY
        if not (reason := reason or self._copies_excluded(walk.values_of(container))):
            try:
                self._replace(node, self._labelled(_shared_copy(container), node.path))
                return
            except (BadTypeError, BadValueError) as error:
                reason = str(error)
        # What has been converted or reported already doesn't count again.
        left = [part.value for part in inside if (part, None) not in self._settled and self.selection.wants(part)]
        size = Exposure.of_objects([value for value in left if not is_frame(value)], stops=self._ids).size
        if holds_shared:
            self.skipped.append(Skipped(node.path, reason, size))
        else:
            self._skip(node, reason, size)
        self._settled.update((part, None) for part in inside)

    def _check_include(self) -> None:
        """A path that was asked for and had no effect is probably a mistake."""
        for path, covered in self.selection.covered_by.items():
            if covered & self._settled or any(self.selection.excludes(*target) for target in covered):
                continue
            if not any(_shared_parts(node.value, column) for node, column in covered):
                reason = f"it is no container of Python objects, and holds none of {LEAST_ITEMS} items or more"
                self.skipped.append(Skipped(path, reason, asked_for=True))


def _path(node: ObjectNode, column: int | None) -> str:
    return node.path if column is None else node.path + column_labels(node.value)[column]


def _shared_copy(container: Any) -> Any:
    if isinstance(container, dict):
        return SharedDict(container)
    if isinstance(container, set | frozenset):
        return SharedSet(container)
    return SharedTuple(container) if type(container) is tuple else SharedList(container)


def _shared_parts(value: Any, column: int | None) -> list[Any]:
    """The value if it is shared already, or those of its columns that are."""
    if is_frame(value):
        from flatload.sharing.in_place import tables

        return [array for position, array in tables.shared_columns(value) if column in (None, position)]
    return [value] if isinstance(value, SharedContainer | SharedObjectArray) else []


def _size_of_source(source: LargeContainer) -> int:
    container = source.container
    keys = list(islice(dict.keys(container), _SAMPLED)) if isinstance(container, dict) else []
    return sum(Exposure.of_items(sample, len(container)).size for sample in (source.sample, keys))


def _sample_of(array: Any) -> Any:
    return array.flat[:: max(array.size // _SAMPLED, 1)].tolist()


def _size_of_array(array: Any) -> int:
    return Exposure.of_items(_sample_of(array), array.size).size
