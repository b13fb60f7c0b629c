"""Pickling records one at a time, while an object that several of them refer to stays one object.

Such a *common* object isn't pickled with a record. The record names it by its position in a list, which a worker is
sent with the dataset.
"""

import copyreg
import gc
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import compress, repeat
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload.ipc.pickler import PROTOCOL, Dumps, reusing_dumps
from flatload.objects.walk import CODE, instance_dict
from flatload.packing import plain, slabs

DEEPEST = 32
_LONG_STRING = 256
_LARGE_BUFFER = 8192
_MANY_HOLDERS = 16
_POOLED_DEPTH = 6
_MOST_POOLED = 1 << 15
_NUMBER_DTYPES = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
_TREES = {list, tuple, dict}
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__del__")


def can_change(part: Any) -> bool:
    kind = type(part)
    if kind is types.BuiltinMethodType:  # Pickle saves the object that it is bound to.
        return part.__self__ is not None and not issubclass(type(part.__self__), CODE)
    return not (plain.is_leaf(kind) or issubclass(kind, CODE)) and (kind is not tuple or len(part) > 0)


def changeable(parts: list[Any]) -> list[Any]:
    kinds = set(map(type, parts)) - ATOMS
    parts = list(compress(parts, map(kinds.__contains__, map(type, parts)))) if kinds else []
    return parts if kinds <= {list, dict} else list(filter(can_change, parts))


def _common_parts(records: list[Any], *, by_identity: bool) -> Iterator[Any]:
    """The objects in these records that must not be pickled with them. It takes a level at a time, at C speed."""
    level, held_twice = changeable(records), dict[int, Any]()
    for _ in range(DEEPEST):
        found = {key: part for key, part in held_twice.items() if by_identity or _has_identity(part)}
        if not set(map(type, level)) <= _TREES:
            found |= {id(part): part for part in level if _is_unpackable(part)}
        yield from found.values()
        parts = gc.get_referents(*([part for part in level if id(part) not in found] if found else level))
        if not parts:
            return
        # Three references are those of its holder, of `parts` and of the call.
        flagged = list(compress(parts, list(map((3).__lt__, map(sys.getrefcount, parts)))))
        level, held_twice = changeable(parts), dict(zip(map(id, flagged), flagged, strict=True))
    yield from level


def _has_identity(part: Any) -> bool:
    """Whether copies of an object could be told from it, or would waste memory."""
    kind = type(part)
    if kind in ATOMS:
        return kind in (str, bytes) and len(part) >= _LONG_STRING
    if sys.getrefcount(part) > _MANY_HOLDERS:
        return not issubclass(kind, CODE) and (kind is not tuple or len(part) > 0)
    if kind is tuple:
        return any(_has_identity(item) for item in part)
    return can_change(part)


def _is_unpackable(part: Any) -> bool:
    """Whether decoding an object afresh for each read would differ from having it, or be slow."""
    kind: Any = type(part)
    if issubclass(kind, np.ndarray):
        return bool(kind is not np.ndarray or part.dtype.hasobject or part.nbytes >= _LARGE_BUFFER)
    if issubclass(kind, torch.Tensor):
        return not slabs.fits(part)
    registered = kind in ForkingPickler._extra_reducers or kind in copyreg.dispatch_table  # type: ignore[attr-defined]
    return registered or _has_own_hooks(kind)


@cache
def _has_own_hooks(kind: Any) -> bool:
    """Its pickle may leave out a counter or a cache that the dataset changes, and loading it may have effects."""
    hooks = (getattr(kind, name, None) for name in _PICKLE_HOOKS)
    modules = (hook.__module__.partition(".")[0] for hook in hooks if type(hook) is types.FunctionType)
    return hasattr(kind, "__del__") or not sys.stdlib_module_names.issuperset(modules)


def _reduce_dtype(dtype: np.dtype[Any]) -> Any:
    """numpy's own way would give each array a dtype object to itself."""
    return (np.dtype, (dtype.char,)) if dtype.isnative and not dtype.metadata else dtype.__reduce__()


class RecordCodec:
    """Pickles and unpickles the records of one pack."""

    def __init__(self, common: list[Any], tensors: slabs.SlabReducer) -> None:
        self.common = common
        self._tensors = tensors
        self._positions: dict[int, int] = {}
        self._candidates: set[int] = set()

    @property
    def positions(self) -> dict[int, int]:
        """Those of the common objects, by id. A spawned worker's list fills as its dataset is unpickled."""
        if (known := len(self._positions)) < len(self.common):
            self._positions.update({id(part): position for position, part in enumerate(self.common[known:], known)})
        return self._positions

    def dump_originals(self, records: list[Any], *, by_identity: bool) -> list[bytes]:
        """Pickle records, adding their common objects, unless `__getstate__` omits them.

        With `by_identity`, a string, number or tuple that has a second holder counts as one too.
        """
        self._candidates = set(map(id, _common_parts(records, by_identity=by_identity)))
        return self.dump_each(records)

    def dump_each(self, records: Iterable[Any]) -> list[bytes]:
        if self.positions or self._candidates:
            return list(map(self._dumps_with_common, records))
        return list(map(self._dumps, records))

    def load(self, stored: bytes) -> Any:
        return _CommonUnpickler(stored, self.common).load() if self.common else pickle.loads(stored)

    @cached_property
    def _dumps(self) -> Dumps:
        return self._dumps_by(pickle.Pickler)

    @cached_property
    def _dumps_with_common(self) -> Dumps:
        return self._dumps_by(lambda file: _CommonPickler(file, self._position_of))

    def _dumps_by(self, kind: Callable[[io.BytesIO], pickle.Pickler]) -> Dumps:
        def make(file: io.BytesIO) -> pickle.Pickler:
            pickler = kind(file)  # torch sends a dataset with the default protocol too.
            own = dict.fromkeys(_NUMBER_DTYPES, _reduce_dtype) | {torch.Tensor: self._reduce_tensor}
            pickler.dispatch_table = {**copyreg.dispatch_table, **own}
            return pickler

        return reusing_dumps(make)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        return self._tensors.reduce_tensor(tensor) or tensor.__reduce_ex__(PROTOCOL)

    def _position_of(self, part: Any) -> int | None:
        key = id(part)
        if key in self._candidates and key not in self._positions:
            self._positions[key] = len(self.common)
            self.common.append(part)
        return self._positions.get(key)


class _CommonPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, position_of: Callable[[Any], int | None]) -> None:
        self._position_of = position_of
        super().__init__(file)

    def persistent_id(self, value: Any) -> int | None:
        return self._position_of(value)


class _CommonUnpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, common: list[Any]) -> None:
        super().__init__(io.BytesIO(stored))
        self._common = common

    def persistent_load(self, position: int) -> Any:
        return self._common[position]


class StringPool:
    """Makes equal strings one object, as one pickle of all the records would have left them. Each was pickled alone."""

    def __init__(self, codec: RecordCodec) -> None:
        self._codec = codec
        self._strings: dict[str, str] = {}

    def pooled(self, item: Any, depth: int = _POOLED_DEPTH) -> Any:
        """Return an equal string or tuple, or change an object in place. Nothing else may be using it."""
        kind = type(item)
        if kind is str:
            if len(self._strings) > _MOST_POOLED:
                self._strings.clear()
            return self._strings.setdefault(item, item)
        if kind in ATOMS or not depth or (self._codec.common and id(item) in self._codec.positions):
            return item
        pooled, below = self.pooled, repeat(depth - 1)
        if type(item) is dict:
            pairs = list(zip(map(pooled, item, repeat(0)), map(pooled, item.values(), below), strict=True))
            item.clear()
            item.update(pairs)
        elif kind is list or kind is tuple:
            if not set(map(type, item)) <= {int, float}:
                if kind is tuple:
                    return tuple(map(pooled, item, below))
                for position, part in enumerate(map(pooled, item, below)):
                    item[position] = part
        elif kind.__dictoffset__ and can_change(item):
            attributes = instance_dict(item)
            attributes.update(zip(list(attributes), list(map(pooled, attributes.values(), below)), strict=True))
        return item
