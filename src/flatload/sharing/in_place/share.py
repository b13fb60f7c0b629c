"""`share()`: converting a dataset's containers in place, and freeing the originals."""

import gc
import logging
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset

from flatload._errors import BadTypeError
from flatload._stable import public
from flatload.memory import heap
from flatload.objects import walk
from flatload.objects.walk import ObjectNode
from flatload.sharing.in_place import skipped
from flatload.sharing.in_place.conversion import Conversion
from flatload.sharing.in_place.selection import ROOT, parse_paths
from flatload.sharing.in_place.suitability import LEAST_ITEMS, is_table

T = TypeVar("T")
log = logging.getLogger("flatload")


@public
def share(dataset: T, *, include: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None) -> T:
    """Move the large containers that a dataset holds into shared memory, in place, and return the dataset.

    Lists, tuples, dicts, sets, object arrays and DataFrames' object columns become read-only, and each read gives a
    fresh copy of the item. It leaves alone containers of under 64 items, those that look like caches, and lists of
    datasets, transforms, RNGs or large arrays. If anything fails, the dataset is untouched.

    The "flatload" logger says, at level INFO, what was converted, what was left alone and why. A FlatloadWarning is
    given if 4 MiB or more stays unshared without your asking, or if something that `include` names can't be converted.

    Args:
        dataset: A dataset, or any other object that holds containers. It should be complete.
        include: Convert only what is at or under these attribute paths. Give one path or several, such as "records",
            "coco.anns", "splits['train']" or a DataFrame's column, with or without "dataset." in front. A container
            that is itself named is converted even if it is small or looks like a cache.
        exclude: Leave what is at or under these paths as it is, under all of its names. It outranks `include`.

    Returns:
        The same object.

    Raises:
        TypeError: If `dataset` is itself a container, an array or a DataFrame, or a path is not a string.
        ValueError: If a path matches nothing, or `exclude` names what an earlier call has converted.

    Example:
        >>> dataset = torch.utils.data.Subset([{"label": number} for number in range(1000)], list(range(100)))
        >>> flatload.share(dataset, exclude="indices").dataset
        SharedList([{'label': 0}, {'label': 1}, {'label': 2}, {'label': 3}, ... 1,000 in all])
        >>> dataset.indices.append(100)
    """
    if is_table(dataset) or (isinstance(dataset, (*walk.CONTAINERS, np.ndarray)) and not isinstance(dataset, Dataset)):
        raise BadTypeError(
            f"share() changes what an object holds, and can't change a bare {type(dataset).__name__} in place. "
            f"Use flatload.SharedList(items), SharedDict(mapping) or SharedSet(items), or pass the dataset."
        )
    included = None if include is None else parse_paths(include, "include")
    excluded = [] if exclude is None else parse_paths(exclude, "exclude")
    convert_in_place(dataset, ROOT, included, excluded)
    return dataset


def convert_in_place(root: Any, name: str, include: list[str] | None, exclude: list[str]) -> None:
    """Under any other name than ROOT, the messages are for a user who can't pass `include` or `exclude`."""
    if _convert(Conversion(root, name, include, exclude)):
        gc.collect()  # The walk's nodes refer to each other, and to the originals.
        heap.trim()


def _convert(conversion: Conversion) -> bool:
    conversion.build()
    # The warning may be raised as an error, so it comes before anything changes.
    skipped.report(conversion.skipped, has_options=conversion.has_options)
    changes = list(conversion.replacements.items())
    if not changes:
        return False
    _apply(changes)
    _renew_survivors(filter(conversion.selection.wants, conversion.nodes))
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


def _renew_survivors(nodes: Iterable[ObjectNode]) -> None:
    """Give the small containers fresh copies of their numbers and strings.

    Python returns memory in 1 MiB arenas, and one live object keeps an arena. An index of a few thousand ids, taken
    from records all over the heap, would keep nearly all of it. The copies are made before the originals are freed, so
    that they don't settle in the same arenas.
    """
    for node in nodes:
        container = node.value
        if type(container) in (list, dict, defaultdict) and len(container) < LEAST_ITEMS:
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if type(value) in (int, float, str) and value == value and sys.getsizeof(value) <= 512:
                    container[key] = pickle.loads(pickle.dumps(value))
