"""A read-only set in shared memory."""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, Self, TypeVar

from flatload._stable import public
from flatload.containers.base import SharedContainer, brief, preview, refuse
from flatload.containers.columns import Column
from flatload.containers.index import KeyIndex
from flatload.containers.keys import index_distinct
from flatload.containers.writer import stream, write_column
from flatload.memory.arena import Arena

T = TypeVar("T")


@public
class SharedSet(SharedContainer, Set[T]):
    """A read-only set in shared memory, so that all workers read one copy.

    It iterates in insertion order, in every process. Set operations and `copy()` return ordinary sets.

    Args:
        iterable: Hashable, picklable items. Duplicates are dropped.

    Raises:
        TypeError: If an item can't be pickled or is compared by identity. Any write raises it too.

    Example:
        >>> names = flatload.SharedSet(["dog", "cat", "dog"])
        >>> "cat" in names, list(names)
        (True, ['dog', 'cat'])
    """

    def __init__(self, iterable: Iterable[T] = (), /) -> None:
        arena = Arena()
        self._attach(*index_distinct(write_column(stream(iterable), arena), arena))

    def _attach(self, *parts: Any) -> None:
        self._parts = parts
        self._index: KeyIndex = parts[0]
        self._find: Callable[[Any], int] = self._index.finder()

    def _saved(self) -> tuple[list[Column], tuple[Any, ...]]:
        return [self._index.keys], ()

    @classmethod
    def _restored(cls, *columns: Any) -> Self:
        return cls._over(KeyIndex.build(columns[0], Arena()))

    @classmethod
    def _from_iterable(cls, it: Iterable[Any]) -> set[Any]:
        return set(it)

    def __len__(self) -> int:
        return len(self._index.keys)

    def __contains__(self, item: object) -> bool:
        return self._find(frozenset(item) if isinstance(item, set) else item) >= 0

    def __iter__(self) -> Iterator[T]:
        return iter(self._index.keys)

    def copy(self) -> set[T]:
        return set(self)

    def union(self, *others: Iterable[Any]) -> set[Any]:
        return set(self).union(*others)

    def intersection(self, *others: Iterable[Any]) -> set[T]:
        if not others:
            return set(self)
        return {item for item in others[0] if item in self}.intersection(*others[1:])

    def difference(self, *others: Iterable[Any]) -> set[T]:
        return set(self).difference(*others)

    def symmetric_difference(self, other: Iterable[Any]) -> set[Any]:
        return set(self).symmetric_difference(other)

    def issubset(self, other: Iterable[Any]) -> bool:
        return self <= (other if isinstance(other, Set) else set(other))

    def issuperset(self, other: Iterable[Any]) -> bool:
        return all(item in self for item in other)

    def __repr__(self) -> str:
        return preview(self, map(brief, self), "{}")

    __ior__ = refuse("|=", "set")
    __iand__ = refuse("&=", "set")
    __isub__ = refuse("-=", "set")
    __ixor__ = refuse("^=", "set")
    add = refuse("add()", "set")
    clear = refuse("clear()", "set")
    difference_update = refuse("difference_update()", "set")
    discard = refuse("discard()", "set")
    intersection_update = refuse("intersection_update()", "set")
    pop = refuse("pop()", "set")
    remove = refuse("remove()", "set")
    symmetric_difference_update = refuse("symmetric_difference_update()", "set")
    update = refuse("update()", "set")
