"""Finding a dataset's large containers, and judging each from a small sample of its items."""

import enum
import gc
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from flatload._atoms import ATOMS
from flatload._signals import ordinary
from flatload.objects.code import package_of
from flatload.objects.walk import CODE, CONTAINERS, ObjectNode, base_of, length_of, values_of, walk
from flatload.packing import plain

try:
    from flatload.objects import _peek

    _CAN_PEEK = True
except ImportError:  # It wasn't built.
    _CAN_PEEK = False

PACKABLE = (list, tuple, dict, defaultdict, OrderedDict, set, frozenset)

# Reading an item decodes all of it. Items with more parts than this are better served by packing what is inside them,
# as long as they are few.
_HEAVY_PARTS = 1000
_MOST_ENTERED = 4096
_PARTS_SEEN = 5000
_MOST_NAMES = 16
_MOST_HELPERS = 4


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
    heavy: bool
    parts: int
    """The objects in an average item."""
    entangled: bool
    """The items mostly consist of something that they have in common, which packing would store once for each."""


@dataclass
class FoundContainers:
    nodes: dict[int, ObjectNode]
    sources: list[LargeContainer]
    """The large containers that the walk did not enter."""


def find_containers(
    roots: Mapping[str, Any], least: int, look_inside: Callable[[LargeContainer], bool]
) -> FoundContainers:
    """Containers shorter than `least` are entered. So are moderate ones that are heavy or that `look_inside` picks."""
    sources: list[LargeContainer] = []

    def enter(node: ObjectNode) -> bool:
        if (length := length_of(node.value)) < least:
            return True
        source = _judge(node, length)
        inside = source.heavy or type(node.value) not in PACKABLE or look_inside(source)
        if length <= _MOST_ENTERED and inside:
            return True
        sources.append(source)
        return False

    return FoundContainers(walk(roots, enter), sources)


def find_outside_records(name: str, root: Any, least: int, *, through_code: bool) -> FoundContainers:
    """Find the containers that have `least` items, or hold records. What is inside a record is never one of them.

    A collection is taken to hold records unless one of these holds:

    - It has datasets in it, or is a pipeline of callables.
    - It has columns, each as long as a dataset, or long partitions whose lengths add up to about a dataset's.
    - It is a namespace: it has a few names or helper objects, or is short and has no kind of item in the majority.

    Only the first can be true of a collection that is itself as long as a dataset.
    """
    sources: list[LargeContainer] = []
    lengths = _DatasetLengths(root)

    def enter(node: ObjectNode) -> bool:
        if (length := length_of(node.value)) <= _MOST_ENTERED and not _holds_records(node, least, lengths):
            return True
        sources.append(_judge(node, length))
        return False

    nodes = walk({name: root}, enter, through_code=through_code)
    # The walk does reach a record, or a list in one, that an attribute holds too.
    ways = {one: _way_to(one.node) for one in sources}
    inside: set[int] = set()
    for one in (one for one in sources if one.parts >= least):
        if wanted := {key: value for way in ways.values() for key, value in way.items() if key not in ways[one]}:
            inside.update(_ids_inside(one, wanted))
    return FoundContainers(nodes, [one for one in sources if inside.isdisjoint(ways[one])])


def _ids_inside(source: LargeContainer, wanted: dict[int, Any]) -> Iterator[int]:
    """Which of these objects are its records, or builtin containers that those hold directly."""
    if _CAN_PEEK and not _peek.holds_any(source.container, list(wanted.values())):
        return
    held = wanted.keys() & map(id, values_of(source.container))
    yield from (key for key in held if not issubclass(type(wanted[key]), Dataset))
    records = (one for one in values_of(source.container) if type(one) not in CONTAINERS or len(one) <= _MOST_NAMES)
    fields = gc.get_referents(*(one for one in records if not issubclass(type(one), Dataset)))
    yield from (key for key in wanted.keys() & map(id, fields) if type(wanted[key]) in CONTAINERS)


def _holds_records(node: ObjectNode, least: int, lengths: "_DatasetLengths") -> bool:
    collection = node.value
    length, step = length_of(collection), length_of(collection) // least + 1
    items = [item for item in islice(values_of(collection), 0, None, step) if item is not None]
    kinds = Counter(map(type, items))
    if all(map(plain.is_leaf, kinds)):
        return length >= least
    pairs = [item for item in items[:_MOST_HELPERS] if type(item) in (tuple, dict) and len(item) <= _MOST_NAMES]
    datasets = {id(item) for item in chain(items, *map(values_of, pairs)) if issubclass(type(item), Dataset)}
    if datasets and not datasets <= _way_to(node).keys():  # A record may refer back to its own.
        return False
    (kind, count), known = kinds.most_common(1)[0], lengths.above(node)
    if length < least and (issubclass(kind, np.ndarray) or package_of(kind.__module__) == "pandas"):
        return False  # The walk enters neither, and needs only to know of them.
    if length in known:
        return True
    sizes = [length_of(item) for item in items if issubclass(type(item), CONTAINERS)]
    if 2 * sum(size in known and size >= least for size in sizes) >= len(items):
        return False
    if sum(sizes) >= least * len(items) and any(math.isclose(sum(sizes) * step, n, rel_tol=0.1) for n in known):
        return False
    if length >= least:
        return True
    if 2 * count <= len(items) or plain.is_leaf(kind) or all(map(callable, items)):
        return False
    if issubclass(type(collection), dict) and all(type(key) is str for key in dict.keys(collection)):
        return length > _MOST_NAMES
    return length > _MOST_HELPERS or (issubclass(type(collection), list) and kind in CONTAINERS)


class _DatasetLengths:
    """Asks each dataset for its length once, and only if that is needed."""

    def __init__(self, root: Any) -> None:
        self._loaded = getattr(root, "dataset", None)
        self._known: dict[int, int] = {}

    def above(self, node: ObjectNode) -> set[int]:
        """The lengths of the loader's dataset, and of those on the way to a node."""
        datasets = [self._loaded, *(one for one in _way_to(node).values() if issubclass(type(one), Dataset))]
        return set(map(self._of, datasets))

    def _of(self, dataset: Any) -> int:
        if id(dataset) not in self._known:
            try:
                self._known[id(dataset)] = len(dataset) if isinstance(dataset, Sized) else 0
            except ordinary(Exception):  # torch never asks an inner dataset for its length, so that may well raise.
                self._known[id(dataset)] = 0
        return self._known[id(dataset)]


def _way_to(node: ObjectNode) -> dict[int, Any]:
    """The objects on the shortest way from the root to a node, by id."""
    way = {id(node.value): node.value}
    while node.references and id((node := node.references[0].holder).value) not in way:
        way[id(node.value)] = node.value
    return way


def _judge(node: ObjectNode, length: int) -> LargeContainer:
    container = node.value
    count = min(max(length // 256, 4), 64, length)
    if (base := base_of(container)) in (list, tuple):
        sample = list(base.__getitem__(container, slice(None, None, length // count))[:count])
    else:  # Skipping ahead would write to every item passed.
        sample = list(islice(values_of(container), count))
    # A set's items are keys, and are stored as such.
    shape = ItemShape.LEAVES if base in (set, frozenset) else _shape(sample)
    keys = list(islice(dict.keys(container), count)) if base is dict else []

    # Of large items, fewer are studied.
    step = max(min(len(_parts(sample[-1])) * len(sample) // _PARTS_SEEN, len(sample) // 8), 1)
    studied = sample[::step]
    anatomies = [_parts(item) for item in {id(item): item for item in chain(studied, keys[::step])}.values()]
    owners = Counter(chain.from_iterable(map(set, (map(id, parts) for parts in anatomies))))
    parts = {id(part): part for parts in anatomies for part in parts}.values()
    own = [part for part in parts if owners[id(part)] == 1 and not _is_interned(part)]
    heap = sum(map(sys.getsizeof, own))
    common = sum(sys.getsizeof(part) for part in parts if owners[id(part)] > 1)
    unseen = sum(max(len(part) - _PARTS_SEEN, 0) for part in own if type(part) in PACKABLE)
    scale = length / len(studied)
    return LargeContainer(
        node,
        container,
        shape,
        sample,
        heap=int(heap * scale),
        heavy=sum(map(len, anatomies)) > _HEAVY_PARTS * len(studied),
        parts=(sum(map(len, anatomies)) + unseen) // len(studied),
        entangled=common > 16384 + 8 * heap / len(studied),
    )


def _is_interned(value: Any) -> bool:
    return value is None or (type(value) in (int, bool) and -5 <= value <= 256)


def _shape(sample: list[Any]) -> ItemShape:
    if all(plain.is_leaf(type(item)) for item in sample):
        return ItemShape.LEAVES
    if all(type(item) is list for item in sample):
        members = [member for item in sample for member in item[:8]]
        # Three references are those of its group, of `members` and of the call.
        if not any(map(plain.is_leaf, map(type, members))) and max(map(sys.getrefcount, members), default=0) > 3:
            return ItemShape.GROUPS
    return ItemShape.RECORDS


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
