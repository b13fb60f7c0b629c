"""Arguments as bytes that are the same in every process: keys go by type and value."""

import enum
import io
import pickle
import sys
import types
from typing import Any

import numpy as np

from flatload._errors import BadTypeError
from flatload.cache import instances
from flatload.containers import codec

_BY_NAME = (type, types.FunctionType, enum.Enum)


class _Pickler(codec.CompactPickler):
    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in codec.SCALAR_TYPES or kind is tuple or value is None:
            return None
        if kind in (set, frozenset):  # Their order depends on the process's hash seed.
            return kind.__name__, *sorted(map(encode, value))
        if isinstance(value, _BY_NAME) and value.__module__ in ("__main__", "__mp_main__"):
            pickle.dumps(value)  # It must be the one object with its name.
            return ("main", type(value), value.name) if isinstance(value, enum.Enum) else ("main", value.__qualname__)
        return instances.known_name(value)

    def reducer_override(self, value: Any) -> Any:
        if _is_compared_by_identity(value):
            raise TypeError(f"{type(value).__name__} objects are compared by identity, which no other process can see")
        return super().reducer_override(value)


def _is_compared_by_identity(value: Any) -> bool:
    kind = type(value)
    if kind.__eq__ is not object.__eq__ or isinstance(value, _BY_NAME):  # type: ignore[comparison-overlap]
        return False
    torch = sys.modules.get("torch")
    return not (value is Ellipsis or isinstance(value, np.ufunc) or (torch and isinstance(value, torch.dtype)))


def encode(key: Any) -> bytes:
    if type(key) is int:
        return b"%x" % key
    file = io.BytesIO()
    pickler = _Pickler(file, codec.PROTOCOL)
    pickler.fast = True  # With its memo, equal keys would differ by which of their parts are the same object.
    try:
        pickler.dump(key)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise BadTypeError(
            f"This call can't be cached, because an argument can't be part of a key: {error}. Pass a number, string, "
            f"path, tuple or dataclass that identifies it. If it is `self`, put @shared_cache above the method's "
            f"other decorators."
        ) from error
    return file.getvalue()
