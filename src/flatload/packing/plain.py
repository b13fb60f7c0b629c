"""Which objects are known to come back the same from a pickle. Automatic sharing packs nothing else."""

import dataclasses
import enum
import gc
import pathlib
from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np

from flatload.objects.code import package_of
from flatload.objects.walk import ATOMS

_TREES = frozenset({list, tuple, dict})
_BUILTIN = ATOMS | _TREES
_LARGEST_ARRAY = 1024
# A record that points back at its parent would otherwise never end.
_DEEPEST = 32
_WIDEST = 1 << 23
PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__del__")


def is_leaf(kind: type) -> bool:
    """Whether objects of a type can't be changed, and have no parts to look at."""
    if issubclass(kind, np.generic):
        return kind.__module__ == "numpy" and not issubclass(kind, np.void)
    if issubclass(kind, pathlib.PurePath):
        return package_of(kind.__module__) == "pathlib"
    return kind in ATOMS or issubclass(kind, enum.Enum | type)


def _is_tree(kind: Any) -> bool:
    if kind in _TREES:
        return True
    if issubclass(kind, tuple):
        base = next((base for base in kind.__mro__ if "_fields" in vars(base)), None)
        plain = base is not None and getattr(kind, "__new__", None) is base.__new__
    else:
        # Without `eq` an instance is its identity, which a copy doesn't have.
        plain = dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__
    hooks = (vars(base).get(name) for base in kind.__mro__[:-1] for name in PICKLE_HOOKS)
    return plain and all(hook is None or getattr(hook, "__module__", "") == "dataclasses" for hook in hooks)


def _is_small(array: Any) -> bool:
    owner = array
    while type(owner) is np.ndarray:
        owner = owner.base
    # Any other owner may be shared memory or a file, which can change under a worker.
    private = owner is None or type(owner) is bytes
    return bool(private and array.nbytes <= _LARGEST_ARRAY and array.flags.forc and array.dtype.kind in "biufcSU")


def obstacle(items: Sequence[Any]) -> str | None:
    """What keeps these items from being plain, if anything. It takes a whole level at a time, at C speed."""
    level = items
    for _ in range(_DEEPEST):
        kinds = set(map(type, level))
        if not kinds <= _BUILTIN:
            for kind in kinds - _BUILTIN - {np.ndarray}:
                if not is_leaf(kind) and not _is_tree(kind):
                    return f"it holds {kind.__name__} objects"
            if np.ndarray in kinds and not all(_is_small(item) for item in level if type(item) is np.ndarray):
                return "it holds arrays that are large, strided, of objects or over shared memory"
            kinds = {kind for kind in kinds if kind is not np.ndarray and not is_leaf(kind)}
            level = [item for item in level if type(item) in kinds]
        if kinds <= ATOMS:
            return None
        if level is not items and kinds & _TREES and _width(level, kinds) > _WIDEST:
            break
        level = gc.get_referents(*level)
    return "its items are too large, or refer back to what holds them"


def _width(level: Sequence[Any], kinds: set[type]) -> int:
    if kinds <= _BUILTIN and kinds.isdisjoint((str, bytes)):
        return sum(map(length_hint, level))
    return sum([len(item) for item in level if type(item) in _TREES])
