"""Which objects are values: they can't be changed, and a copy serves as well as the original."""

import enum
import pathlib
from typing import Any

import numpy as np

from flatload._atoms import ATOMS
from flatload.objects.code import package_of


def is_leaf(kind: type) -> bool:
    """Whether objects of a type can't be changed, and have no parts to look at."""
    if issubclass(kind, np.generic):
        return kind.__module__ == "numpy" and not issubclass(kind, np.void)
    if issubclass(kind, pathlib.PurePath):
        return package_of(kind.__module__) == "pathlib"
    return kind in ATOMS or issubclass(kind, enum.Enum | type)


def is_value(item: Any) -> bool:
    """Whether an object is a leaf, or a tuple or named tuple of values. NaN isn't, since it is found by identity."""
    kind = type(item)
    if kind is tuple or (kind.__bases__ == (tuple,) and "_fields" in vars(kind) and not kind.__dictoffset__):
        return all(map(is_value, item))
    return is_leaf(kind) and bool(item == item)
