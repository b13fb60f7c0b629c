"""Encoding arguments as cache keys, by type and value, so that the bytes are the same in every process."""

import enum
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from flatload._atoms import ATOMS
from flatload._errors import BadTypeError
from flatload._signals import ordinary
from flatload.cache import instances
from flatload.ipc.pickler import PROTOCOL, CompactPickler

_BY_NAME = (type, types.FunctionType, enum.Enum)
_MARSHAL_VERSION = 2  # Later ones depend on reference counts and on which strings are interned.


class _KeyPickler(CompactPickler):
    def __init__(self, file: io.BytesIO, goes_by_name: Callable[[Any], bool]) -> None:
        super().__init__(file, PROTOCOL)
        self.fast = True  # Turns off the memo, which would make equal keys differ by object identity.
        self._goes_by_name = goes_by_name

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or kind is tuple:
            return None
        if kind in (set, frozenset):  # Their order depends on the process's hash seed.
            return kind.__name__, *sorted(map(_pickled, value))
        if isinstance(value, _BY_NAME) and value.__module__ in ("__main__", "__mp_main__"):
            pickle.dumps(value)  # Raises unless its name leads to this very object.
            return "main", *_definition(value)
        return instances.known_name(value) if self._goes_by_name(value) else None

    def reducer_override(self, value: Any) -> Any:
        if _is_compared_by_identity(value):
            raise TypeError(f"{type(value).__name__} objects are compared by identity, which no other process can see")
        return super().reducer_override(value)


def _definition(value: Any) -> tuple[Any, ...]:
    if isinstance(value, enum.Enum):
        return type(value), value.value if isinstance(value, enum.Flag) else value.name
    if isinstance(value, type):
        return (value.__qualname__,)
    # A notebook may redefine a function under one name, so use its code.
    code, defaults = value.__code__, [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    plain = tuple(default for default in defaults if type(default) in ATOMS)
    return value.__qualname__, marshal.dumps((code.co_code, code.co_names, code.co_consts, plain), _MARSHAL_VERSION)


def _is_compared_by_identity(value: Any) -> bool:
    kind = type(value)
    if kind.__eq__ is not object.__eq__ or isinstance(value, _BY_NAME):  # type: ignore[comparison-overlap]
        return False
    torch = sys.modules.get("torch")
    return not (value is Ellipsis or isinstance(value, np.ufunc) or (torch and isinstance(value, torch.dtype)))


def _are_plain(values: tuple[Any, ...], depth: int = 4) -> bool:
    """Whether a tuple holds only numbers, strings and such tuples. Subclasses don't count."""
    for value in values:
        if type(value) not in ATOMS and not (type(value) is tuple and depth and _are_plain(value, depth - 1)):
            return False
    return True


def encode(arguments: tuple[Any, ...], instance: Any = None) -> bytes:
    """Encode a call's arguments, of which a method's `instance` is the first."""
    name = None if instance is None else instances.known_name(instance)
    rest = arguments if name is None else arguments[1:]
    if _are_plain(rest):
        return marshal.dumps((name, rest), _MARSHAL_VERSION)  # It starts with "(", which no pickle does.
    return _pickled(arguments, instance)


def _pickled(key: Any, instance: Any = None) -> bytes:
    """Encode anything. The `instance`, and any named object without a usable value, is encoded by its name."""
    for goes_by_name in (lambda value: value is instance or _is_compared_by_identity(value), lambda value: True):
        file = io.BytesIO()
        try:
            _KeyPickler(file, goes_by_name).dump(key)
            return file.getvalue()
        except (pickle.PicklingError, TypeError, AttributeError, ordinary(ValueError), RecursionError) as error:
            reason = str(error)
    raise BadTypeError(
        f"This call can't be cached, because an argument can't be part of a key: {reason}. Pass a number, string, "
        f"path, tuple or dataclass that identifies it. If it is `self`, put @shared_cache above the method's "
        f"other decorators."
    )
