"""Finding a dataset's large containers, and judging each from a small sample of its items."""

import enum
import gc
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from flatload.objects.walk import ATOMS, CODE, ObjectNode, walk
from flatload.packing import plain

PACKABLE = (list, tuple, dict, defaultdict, OrderedDict, set, frozenset)

_PAGE = 4096
# Reading an item decodes all of it. Items with more parts than this are better served by packing what is inside them,
# as long as they are few.
_HEAVY_PARTS = 1000
_MOST_ENTERED = 4096
_PARTS_SEEN = 5000


class ItemShape(enum.Enum):
    LEAVES = enum.auto()
    """Items that can't be changed, such as numbers and strings."""
    RECORDS = enum.auto()
    GROUPS = enum.auto()
    """Lists of records that other containers hold as well."""


@dataclass(eq=False)
class LargeContainer:
    """A large container, with estimates for the whole of it."""

    node: ObjectNode
    container: Any
    shape: ItemShape
    sample: list[Any]
    heap: int
    """Bytes of the objects that belong to one item alone."""
    touched: int
    """The part of those on pages that a read writes to. An array's buffer, for one, is never copied."""
    heavy: bool
    entangled: bool
    """The items mostly consist of something that they have in common, which packing would store once for each."""

    def values(self) -> Iterable[Any]:
        return values_of(self.container)


@dataclass
class FoundContainers:
    nodes: dict[int, ObjectNode]
    sources: list[LargeContainer]
    """The large containers that the walk did not enter."""


def find_containers(
    roots: Mapping[str, Any], least: int, look_inside: Callable[[LargeContainer], bool], *, through_code: bool = False
) -> FoundContainers:
    """Containers shorter than `least` are entered. So are moderate ones that are heavy or that `look_inside` picks."""
    sources: list[LargeContainer] = []

    def enter(node: ObjectNode) -> bool:
        base = next(kind for kind in (list, tuple, dict, set, frozenset) if issubclass(type(node.value), kind))
        length = base.__len__(node.value)
        if length < least:
            return True
        source = _judge(node, length)
        inside = source.heavy or type(node.value) not in PACKABLE or look_inside(source)
        if length <= _MOST_ENTERED and inside:
            return True
        sources.append(source)
        return False

    return FoundContainers(walk(roots, enter, through_code=through_code), sources)


def values_of(container: Any) -> Iterable[Any]:
    if type(container) is OrderedDict:
        return container.values()
    if issubclass(type(container), dict):
        return dict.values(container)
    base = next(kind for kind in (list, tuple, set, frozenset) if issubclass(type(container), kind))
    return base.__iter__(container)


def _judge(node: ObjectNode, length: int) -> LargeContainer:
    container = node.value
    count = min(max(length // 256, 4), 64)
    if issubclass(type(container), list | tuple):
        base: Any = list if issubclass(type(container), list) else tuple
        sample = list(base.__getitem__(container, slice(None, None, length // count))[:count])
    else:  # Skipping ahead would write to every item passed.
        sample = list(islice(values_of(container), count))
    # A set's items are keys, and are stored as such.
    shape = ItemShape.LEAVES if isinstance(container, set | frozenset) else _shape(sample)
    keys = list(islice(dict.keys(container), count)) if issubclass(type(container), dict) else []

    anatomies = [_parts(item) for item in {id(item): item for item in chain(sample, keys)}.values()]
    owners = Counter(chain.from_iterable(map(set, (map(id, parts) for parts in anatomies))))
    parts = {id(part): part for parts in anatomies for part in parts}.values()
    own = [part for part in parts if owners[id(part)] == 1 and not _is_interned(part)]
    heap = sum(map(sys.getsizeof, own))
    common = sum(sys.getsizeof(part) for part in parts if owners[id(part)] > 1)
    touched = sum(128 if type(part) is np.ndarray else min(sys.getsizeof(part), _PAGE) for part in own)
    scale = length / len(sample)
    return LargeContainer(
        node,
        container,
        shape,
        sample,
        heap=int(heap * scale),
        touched=int(touched * scale),
        heavy=sum(map(len, anatomies)) > _HEAVY_PARTS * len(sample),
        entangled=common > 16384 + 8 * heap / len(sample),
    )


def _is_interned(value: Any) -> bool:
    return value is None or (type(value) in (int, bool) and -5 <= value <= 256)


def _shape(sample: list[Any]) -> ItemShape:
    if all(plain.is_leaf(type(item)) for item in sample):
        return ItemShape.LEAVES
    if all(type(item) is list for item in sample):
        members = [member for item in sample for member in item[:8]]
        # Three references are those of its group, of `members` and of the call.
        if all(not plain.is_leaf(type(member)) for member in members) and _most_references(members) > 3:
            return ItemShape.GROUPS
    return ItemShape.RECORDS


def _most_references(items: list[Any]) -> int:
    return max(map(sys.getrefcount, items), default=0)


def _parts(item: Any) -> list[Any]:
    """An item and the objects inside it, up to a limit."""
    parts, entered = [item], set()
    for part in parts:
        kind = type(part)
        if len(parts) >= _PARTS_SEEN:
            break
        if kind not in ATOMS and id(part) not in entered:
            entered.add(id(part))
            inside = islice(values_of(part), _PARTS_SEEN) if kind in PACKABLE else gc.get_referents(part)
            parts += [child for child in inside if not issubclass(type(child), CODE)]
    return parts


def reached(items: list[Any], depth: float = math.inf, avoid: Container[int] = ()) -> dict[int, Any]:
    """These items and the changeable objects inside them, where a record could be, by id."""
    found: dict[int, Any] = {}
    while items:
        new = {id(item): item for item in items if type(item) not in ATOMS and not issubclass(type(item), CODE)}
        new = {key: item for key, item in new.items() if key not in found}
        found |= new
        depth -= 1
        items = gc.get_referents(*(item for key, item in new.items() if key not in avoid)) if depth > 0 else []
    return found
