"""A read-only list in shared memory."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Self, SupportsIndex, TypeVar, overload

from flatload._stable import public, stable
from flatload.containers.base import SharedContainer, brief, preview, refuse
from flatload.containers.columns import Column
from flatload.containers.records.writer import by_column
from flatload.containers.writer import stream, write_column
from flatload.memory.arena import Arena

T = TypeVar("T")


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[["SharedList[Any]", Any], Any]:
    def method(self: "SharedList[Any]", other: Any) -> Any:
        if not self._is_alike(other):
            return NotImplemented
        for mine, theirs in zip(self, other, strict=False):
            if mine != theirs:
                return compare(mine, theirs)
        return compare(len(self), len(other))

    return method


@public
class SharedList(SharedContainer, Sequence[T]):
    """A read-only list in shared memory, so that all workers read one copy.

    Each read returns a fresh copy of the item, so changing that copy doesn't change the list. Slices, `+`, `*` and
    `copy()` return ordinary lists.

    Args:
        iterable: Any picklable items. They are stored as they come, so a generator needs no temporary list.

    Raises:
        TypeError: If an item can't be pickled. Any write raises it too.

    Example:
        >>> records = flatload.SharedList({"path": f"{i}.jpg", "label": i % 2} for i in range(100))
        >>> records[3]
        {'path': '3.jpg', 'label': 1}
    """

    _builtin: Any = list
    """What it stands for, and so what its slices, sums and products are."""

    def __init__(self, iterable: Iterable[T] = (), /) -> None:
        self._attach(by_column(write_column(stream(iterable), Arena())))

    def _attach(self, *parts: Any) -> None:
        self._parts = parts
        self._column: Column = parts[0]
        self._read: Callable[[Any], T] = self._column.read

    def _saved(self) -> tuple[list[Column], tuple[Any, ...]]:
        return [self._column], ()

    @classmethod
    def _restored(cls, *columns: Any) -> Self:
        return cls._over(by_column(columns[0]))

    def __len__(self) -> int:
        return len(self._column)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: Any) -> T | list[T]:
        if type(index) is not int:
            if type(index) is slice:
                return self._builtin(map(self._read, range(len(self))[index]))  # type: ignore[no-any-return]
            if not hasattr(index, "__index__"):
                raise TypeError(f"list indices must be integers or slices, not {type(index).__name__}")
            index = operator.index(index)
        try:
            return self._read(index)
        except IndexError:
            if -len(self) <= index < len(self):
                raise
            raise IndexError("list index out of range") from None

    def __iter__(self) -> Iterator[T]:
        return iter(self._column)

    def __reversed__(self) -> Iterator[T]:
        return map(self._read, reversed(range(len(self))))

    def index(self, value: Any, start: SupportsIndex = 0, stop: SupportsIndex = sys.maxsize) -> int:
        for position in range(len(self))[start:stop]:
            if self._read(position) == value:
                return position
        raise ValueError(f"{value!r} is not in list")

    def copy(self) -> list[T]:
        return list(self)

    def _is_alike(self, other: object) -> bool:
        return isinstance(other, self._builtin) or (isinstance(other, SharedList) and other._builtin is self._builtin)

    def __eq__(self, other: Any) -> bool:
        if not self._is_alike(other):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    __lt__ = _ordering(operator.lt)
    __le__ = _ordering(operator.le)
    __gt__ = _ordering(operator.gt)
    __ge__ = _ordering(operator.ge)

    def __add__(self, other: "list[T] | SharedList[T]") -> list[T]:
        return self._builtin(chain(self, other)) if self._is_alike(other) else NotImplemented

    def __radd__(self, other: list[T]) -> list[T]:
        return self._builtin(chain(other, self)) if self._is_alike(other) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> list[T]:
        return self._builtin(self) * times  # type: ignore[no-any-return]

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return preview(self, map(brief, self), "[]")

    __setitem__ = refuse("item assignment", "list")
    __delitem__ = refuse("item deletion", "list")
    __iadd__ = refuse("+=", "list")
    __imul__ = refuse("*=", "list")
    append = refuse("append()", "list")
    clear = refuse("clear()", "list")
    extend = refuse("extend()", "list")
    insert = refuse("insert()", "list")
    pop = refuse("pop()", "list")
    remove = refuse("remove()", "list")
    reverse = refuse("reverse()", "list")
    sort = refuse("sort()", "list")


@stable
class SharedTuple(SharedList[T]):
    """The shared form of a tuple, which `share()` creates. It compares and combines with tuples, as one does."""

    _builtin = tuple

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return self + other

    def __imul__(self, times: SupportsIndex) -> Any:
        return self * times
