"""Arguments as bytes that are the same in every process: keys go by type and value."""

import enum
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from flatload._errors import BadTypeError
from flatload.cache import instances
from flatload.containers import chunks
from flatload.ipc.pickler import PROTOCOL, CompactPickler

_BY_NAME = (type, types.FunctionType, enum.Enum)


class _KeyPickler(CompactPickler):
    def __init__(self, file: io.BytesIO, goes_by_name: Callable[[Any], bool]) -> None:
        super().__init__(file, PROTOCOL)
        self.fast = True  # With its memo, equal keys would differ by which of their parts are the same object.
        self._goes_by_name = goes_by_name

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in chunks.SCALAR_TYPES or kind is tuple or value is None:
            return None
        if kind in (set, frozenset):  # Their order depends on the process's hash seed.
            return kind.__name__, *sorted(map(encode, value))
        if isinstance(value, _BY_NAME) and value.__module__ in ("__main__", "__mp_main__"):
            pickle.dumps(value)  # It must be the one object with its name.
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
    # A notebook defines a function again under the same name. Version 2 doesn't depend on reference counts.
    code, defaults = value.__code__, [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    plain = tuple(default for default in defaults if type(default) in chunks.SCALAR_TYPES)
    return value.__qualname__, marshal.dumps((code.co_code, code.co_names, code.co_consts, plain), 2)


def _is_compared_by_identity(value: Any) -> bool:
    kind = type(value)
    if kind.__eq__ is not object.__eq__ or isinstance(value, _BY_NAME):  # type: ignore[comparison-overlap]
        return False
    torch = sys.modules.get("torch")
    return not (value is Ellipsis or isinstance(value, np.ufunc) or (torch and isinstance(value, torch.dtype)))


def encode(key: Any, instance: Any = None) -> bytes:
    """`instance` is a method's own, which goes by its name. So does any other that has one and no value to go by."""
    if type(key) is int:
        return b"%x" % key
    for goes_by_name in (lambda value: value is instance or _is_compared_by_identity(value), lambda value: True):
        file = io.BytesIO()
        try:
            _KeyPickler(file, goes_by_name).dump(key)
            return file.getvalue()
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            reason = str(error)
    raise BadTypeError(
        f"This call can't be cached, because an argument can't be part of a key: {reason}. Pass a number, string, "
        f"path, tuple or dataclass that identifies it. If it is `self`, put @shared_cache above the method's "
        f"other decorators."
    )
