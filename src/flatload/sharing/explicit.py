"""`share()`: converting a dataset's containers in place, and freeing the originals."""

import gc
import logging
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from flatload._errors import BadTypeError
from flatload._stable import public
from flatload.containers.base import SharedContainer
from flatload.containers.object_array import SharedObjectArray
from flatload.memory import heap
from flatload.objects import walk
from flatload.objects.walk import ObjectNode
from flatload.packing.backings import container_over
from flatload.packing.discovery import PACKABLE, FoundContainers, LargeContainer, find_containers
from flatload.packing.pack import Packer

T = TypeVar("T")
log = logging.getLogger("flatload")

# Shorter ones are options and class names, which code tests with isinstance.
_LEAST_ITEMS = 64
_LARGE_ITEM_BYTES = 1024 * 1024
_FIXED = "something that can't be changed refers to it, such as a bound method or a partial"


@public
def share(dataset: T) -> T:
    """Move the large containers that a dataset holds into shared memory, in place, and return the dataset.

    Lists, tuples, dicts, sets, object arrays and DataFrames' object columns become read-only, and each read gives a
    fresh copy of the item. If anything fails, the dataset is untouched. The "flatload" logger says, at level INFO,
    what was converted and what was left alone.

    Args:
        dataset: A dataset, or any other object that holds containers. It should be complete.

    Returns:
        The same object.

    Raises:
        TypeError: If `dataset` is itself a container, an array or a DataFrame.

    Example:
        >>> dataset = torch.utils.data.Subset([{"label": number} for number in range(1000)], [3, 4])
        >>> flatload.share(dataset).dataset
        SharedList([{'label': 0}, {'label': 1}, {'label': 2}, {'label': 3}, ... 1,000 in all])
    """
    if _is_table(dataset) or (isinstance(dataset, (*walk.CONTAINERS, np.ndarray)) and not isinstance(dataset, Dataset)):
        raise BadTypeError(
            f"share() changes what an object holds, and can't change a bare {type(dataset).__name__} in place. "
            f"Use flatload.SharedList(items), SharedDict(mapping) or SharedSet(items), or pass the dataset."
        )
    convert_in_place(dataset, "dataset")
    return dataset


def convert_in_place(root: Any, name: str) -> None:
    if _convert(root, name):
        # The walk's nodes refer to each other, and to the originals.
        gc.collect()
        heap.trim()


def _convert(root: Any, name: str) -> bool:
    found = find_containers({name: root}, _LEAST_ITEMS, _holds_machinery)
    sources = []
    for source in found.sources:
        if reason := _obstacle(source):
            _left_alone(source.node, reason)
        else:
            sources.append(source)
    pack = Packer(sources, (), (), cautious=False).pack(isolated=heap.is_shared(64 << 20))

    changes: list[tuple[ObjectNode, Any]] = []
    for source in sources:
        original = source.container
        if packed := pack.containers.get(id(original)):
            default = original.default_factory if type(original) is defaultdict else None
            changes.append((source.node, container_over(packed, type(original), default)))
        else:
            _left_alone(source.node, pack.left_alone[id(original)])
    changes += _convert_arrays(found)
    if not changes:
        return False

    _apply(changes)
    _renew_survivors(found)
    for node, value in changes:
        log.info("Shared %s: %s items.", node.path, f"{len(value):,}")
    return True


def _apply(changes: list[tuple[ObjectNode, Any]]) -> None:
    originals = [(node, node.value) for node, _ in changes]
    try:
        for node, value in changes:
            walk.replace(node, value)
    except BaseException:
        for node, original in originals:
            walk.replace(node, original)
        raise


def _convert_arrays(found: FoundContainers) -> Iterator[tuple[ObjectNode, Any]]:
    """Object arrays, DataFrames and Series."""
    pandas = sys.modules.get("pandas")  # If it isn't imported, no DataFrame exists.
    for node in found.nodes.values():
        value = node.value
        is_array = type(value) is np.ndarray and value.dtype == object
        is_frame = pandas is not None and issubclass(type(value), pandas.DataFrame | pandas.Series)
        if not (is_array or is_frame) or value.size < _LEAST_ITEMS:
            continue
        if not walk.replaceable(node):
            _left_alone(node, _FIXED)
        elif is_frame:
            from flatload.sharing.frames import with_shared_columns

            if (frame := with_shared_columns(value, partial(_left_alone, node))) is not None:
                yield node, frame
        else:
            try:
                yield node, SharedObjectArray.of(value)
            except BadTypeError as error:
                _left_alone(node, str(error))


def _holds_machinery(source: LargeContainer) -> bool:
    """Datasets, transforms and RNGs have state of their own, which a fresh copy for each read would lose."""
    stateful = (Dataset, SharedContainer, np.random.Generator, np.random.RandomState, torch.Generator)
    if any(callable(item) or isinstance(item, stateful) for item in source.sample):
        return True
    # Reading one row of a table would copy all of it.
    return all(_is_table(item) for item in source.sample)


def _is_table(item: Any) -> bool:
    if isinstance(item, np.ndarray | torch.Tensor):
        return bool(item.nbytes >= _LARGE_ITEM_BYTES)
    return type(item).__module__.startswith("pandas") and hasattr(item, "iloc")


def _obstacle(source: LargeContainer) -> str | None:
    container = source.container
    if type(container) not in PACKABLE or walk.instance_dict(container):
        return f"a {type(container).__name__} may behave differently from the builtin container"
    if not walk.replaceable(source.node):
        return _FIXED
    if source.entangled:
        return "its items refer to one large object, which would be stored again with each"
    if any(isinstance(item, Dataset | np.memmap) or _is_table(item) for item in source.sample):
        return "its items are datasets or large arrays, and each read would copy a whole one"
    return None


def _left_alone(node: ObjectNode, reason: str) -> None:
    log.info("Left %s alone: %s.", node.path, reason.rstrip("."))


def _renew_survivors(found: FoundContainers) -> None:
    """Give the small containers fresh copies of their numbers and strings.

    Python returns memory in 1 MiB arenas, and one live object keeps an arena. An index of a few thousand ids, taken
    from records all over the heap, would keep nearly all of it. The copies are made before the originals are freed, so
    that they don't settle in the same arenas.
    """
    for node in found.nodes.values():
        container = node.value
        if type(container) in (list, dict, defaultdict) and len(container) < _LEAST_ITEMS:
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if type(value) in (int, float, str) and value == value and sys.getsizeof(value) <= 512:
                    container[key] = pickle.loads(pickle.dumps(value))
