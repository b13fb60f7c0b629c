"""The shared form of a numpy object array, which `share()` creates."""

import math
import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload._stable import stable
from flatload.containers.base import refuse
from flatload.containers.shared_list import SharedList

Objects = npt.NDArray[np.object_]


def objects_at(items: SharedList[Any], positions: npt.NDArray[np.intp]) -> Objects:
    """Return the items at `positions` as an ordinary object array of the same shape."""
    chosen = map(items.__getitem__, positions.ravel().tolist())
    return np.fromiter(chosen, object, positions.size).reshape(positions.shape)


@stable
class SharedObjectArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only object array. Indexing gives items or ordinary arrays, and other operations work on a copy."""

    dtype = np.dtype(object)

    def __init__(self, items: SharedList[Any], shape: tuple[int, ...]) -> None:
        self._items = items
        self.shape = shape

    @property
    def _shared_as(self) -> str | None:
        return self._items._shared_as

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        if self.ndim == 1 and (type(key) is int or isinstance(key, np.integer)):
            return self._items[operator.index(key)]
        steps = [math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim)]
        positions = sum(grid[key].astype(np.intp) * step for grid, step in zip(self._coordinates, steps, strict=True))
        return objects_at(self._items, positions) if isinstance(positions, np.ndarray) else self._items[positions]

    @cached_property
    def _coordinates(self) -> list[npt.NDArray[Any]]:
        """Each element's index along each axis, as broadcast arrays. Indexing these applies numpy's own rules."""
        return [np.broadcast_to(axis, self.shape) for axis in np.indices(self.shape, np.uint32, sparse=True)]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.fromiter(self._items, object, self.size).reshape(self.shape).astype(dtype or object, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for written in inputs[:1] if method == "at" else options.get("out", ()):
            if isinstance(written, SharedObjectArray):
                written.__setitem__()
        arrays = (np.asarray(value) if isinstance(value, SharedObjectArray) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'SharedObjectArray' object has no attribute {name!r}")
        array = np.asarray(self)
        array.flags.writeable = False
        return getattr(array, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._items, self.shape)

    def __repr__(self) -> str:
        return f"SharedObjectArray(shape={self.shape})"

    __setitem__ = refuse("item assignment", "numpy.array")
    fill = refuse("fill()", "numpy.array")
    partition = refuse("partition()", "numpy.array")
    put = refuse("put()", "numpy.array")
    resize = refuse("resize()", "numpy.array")
    sort = refuse("sort()", "numpy.array")
