"""Pickles of small plain data. They name only builtin containers, so opening one runs no code of its writer's."""

import io
import itertools
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch

from flatload._atoms import ATOMS
from flatload._lifetime import WeakKeys
from flatload.ipc.pickler import rebuild_tensor, reduce_bare_tensor
from flatload.objects.fingerprints import PLAIN_CONTAINERS, SHORT, first_items, is_private
from flatload.objects.state import array_from, array_parts, is_plain_array

_TYPES = frozenset({*PLAIN_CONTAINERS, int, float, complex, bytearray, range})
_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _TYPES}
# A long container is too large if this many of its items take this many times their share of the room.
_TRIED, _MARGIN = 16, 4


class TooLargeError(Exception):
    pass


def dumps(value: Any, most_bytes: int, names: WeakKeys[str]) -> bytes:
    """Raise TypeError unless it is all plain data, or objects that have `names`."""
    for part in (value, *(first_items(value, SHORT) if _length(value) <= SHORT else ())):
        # Pickling reads on until it runs out of room, which in a forked worker copies megabytes of pages.
        if (length := _length(part)) > SHORT:
            _Pickler(_Parts(_MARGIN * most_bytes * _TRIED // length + 128), names).dump(first_items(part, _TRIED))
    (pickler := _Pickler(_Parts(most_bytes), names)).dump(value)
    return b"".join(pickler.file)


def _length(value: Any) -> int:
    return len(value) if type(value) in PLAIN_CONTAINERS else 0


def loads(data: bytes, named: Mapping[str, Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.named = named
    return unpickler.load()


class _Parts(list[bytes]):
    def __init__(self, most_bytes: int) -> None:
        self._left = most_bytes

    def require_room(self, size: int) -> None:
        if size > self._left:
            raise TooLargeError

    def write(self, data: Any) -> None:
        self.require_room(size := memoryview(data).nbytes)
        self._left -= size
        self.append(bytes(data))


class _Pickler(pickle.Pickler):
    def __init__(self, file: _Parts, names: WeakKeys[str]) -> None:
        super().__init__(file, 5)
        self.file, self._names = file, names

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or (value if kind is type else kind) in _TYPES or value is _made:
            return NotImplemented
        if value in self._names:
            return _made, ("named", self._names.get(value))
        if kind is itertools.count and (numbers := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value))):
            return _made, ("count", int(numbers[1]), int(numbers[2] or 1))
        if kind is torch.Tensor and not value.requires_grad and is_private(value):
            self.file.require_room(value.nbytes)
            dtype, shape, data = reduce_bare_tensor(value)[1]
            return _made, ("tensor", str(dtype).removeprefix("torch."), shape, data)
        if is_plain_array(value) and is_private(value):
            self.file.require_room(value.nbytes)
            return _made, ("array", *array_parts(value))
        raise TypeError(f"a {kind.__name__} isn't plain data")


def _made(*parts: Any) -> Any:
    """Stands in a pickle for `_Unpickler.make`, which is found by this name in whichever module."""


class _Unpickler(pickle.Unpickler):
    named: Mapping[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.make if name == _made.__name__ else _BY_NAME[module, name]

    def make(self, kind: str, *parts: Any) -> Any:
        if kind in ("named", "count"):
            return self.named[parts[0]] if kind == "named" else itertools.count(*parts)
        return rebuild_tensor(vars(torch)[parts[0]], *parts[1:]) if kind == "tensor" else array_from(*parts)
