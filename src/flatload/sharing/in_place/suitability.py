"""Whether `share()` should convert a container, and if not, why."""

import operator
import re
import types
from collections.abc import Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from flatload.containers.base import SharedContainer
from flatload.objects import walk
from flatload.objects.rngs import is_rng
from flatload.objects.walk import ObjectNode
from flatload.packing.discovery import PACKABLE
from flatload.sharing.in_place.selection import is_frame

LEAST_ITEMS = 64
"""Shorter containers are options and class names, which code tests with isinstance."""
FIXED = "something that can't be changed refers to it, such as a bound method or a partial"
CACHE = "it looks like a cache that the dataset fills as it reads"
CALLABLES = "its items are callable, like transforms, which would lose their state with each read"

_LARGE_ITEM_BYTES = 1024 * 1024
_MOST_TRANSFORMS = 256  # A longer list of callable objects is data, since no pipeline has so many steps.
_FUNCTIONS = (type, partial, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module)
_CACHE_NAME = re.compile(r"(?<![a-z])(caches?|memo)('\])?$", re.IGNORECASE)


def is_table(item: Any) -> bool:
    """Whether an item is so large that nobody would want a copy of it for each read."""
    if isinstance(item, np.ndarray | torch.Tensor):
        return bool(item.nbytes >= _LARGE_ITEM_BYTES)
    return is_frame(item)


def holds_machinery(sample: Sequence[Any], length: int) -> bool:
    """Whether to look for containers inside these items, instead of converting the items themselves."""
    if any(isinstance(item, Dataset | SharedContainer) or _has_rng(item) for item in sample):
        return True
    return holds_transforms(sample, length) or all(map(is_table, sample))


def holds_transforms(sample: Sequence[Any], length: int) -> bool:
    """Tell transforms from records that merely define `__call__`."""
    return any(isinstance(item, _FUNCTIONS) or (callable(item) and length < _MOST_TRANSFORMS) for item in sample)


def _has_rng(item: Any) -> bool:
    parts = walk.instance_dict(item).values() if callable(item) else ()
    return any(map(is_rng, (item, *parts)))


def obstacle(node: ObjectNode, sample: Sequence[Any]) -> str | None:
    """Why a container can't be converted, even if `include` names it."""
    container = node.value
    if type(container) not in PACKABLE or walk.instance_dict(container):
        return f"a {type(container).__name__} may behave differently from the builtin container"
    if not walk.replaceable(node):
        return FIXED
    if any(isinstance(item, Dataset | SharedContainer | np.memmap) or is_table(item) for item in sample):
        return "its items are datasets or large arrays, and each read would copy a whole one"
    return restarts_rngs(sample)


def restarts_rngs(sample: Sequence[Any]) -> str | None:
    return "its items are or hold RNGs, which would start again with each read" if any(map(_has_rng, sample)) else None


def looks_like_cache(node: ObjectNode) -> bool:
    """Whether a list, dict or object array has slots that are plainly waiting to be filled."""
    container = node.value
    if not isinstance(container, list | dict | np.ndarray):
        return False
    length, items = walk.length_of(container), partial(walk.values_of, container)
    last = next(islice(items(), length - 1, None))
    marker = last if type(last) is object else None
    empty = sum(map(operator.is_, items(), repeat(marker)))
    if _CACHE_NAME.search(node.path) and (empty or isinstance(container, dict)):
        return True
    if 2 * empty >= length + isinstance(container, np.ndarray):  # One of an array's two columns may be unused.
        return True
    # One that is being filled in order has all its empty slots at the end. Optional values lie scattered.
    if empty >= max(8, length // 100) and all(item is marker for item in islice(items(), length - empty, None)):
        return True
    return _is_blank(last) and all(_same(item, last) for item in items())


def _is_blank(item: Any) -> bool:
    """Whether an item is one of the values that a table of flags, counts or results starts with."""
    if type(item) in (bool, int, float):
        return bool(item in (0, -1) or item != item)
    return type(item) in (str, bytes, list, dict, set) and not item


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and bool(a == b or (a != a and b != b))
