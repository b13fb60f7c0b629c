"""A read-only dict in shared memory."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, TypeVar

from flatload._stable import public, stable
from flatload.containers import chunks
from flatload.containers.base import SharedContainer, brief, preview, refuse
from flatload.containers.columns import Column
from flatload.containers.index import KeyIndex
from flatload.containers.keys import index_distinct
from flatload.containers.records.writer import by_column
from flatload.containers.writer import ColumnWriter, stream, write_column
from flatload.memory.arena import Arena

K = TypeVar("K")
V = TypeVar("V")
_KEYS_HELD = 8192


@public
class SharedDict(SharedContainer, Mapping[K, V]):
    """A read-only, ordered dict in shared memory, so that all workers read one copy.

    Each read returns a fresh copy of the value, so changing that copy doesn't change the dict. `|` and `copy()` return
    ordinary dicts.

    Args:
        mapping_or_pairs: A mapping, or an iterable of (key, value) pairs. If it is a defaultdict, a missing key returns
            the default without storing it.

    Raises:
        TypeError: If a key or value can't be pickled, or a key is compared by identity. Any write raises it too.

    Example:
        >>> boxes = flatload.SharedDict({"cat.jpg": [0, 0, 8, 8]})
        >>> boxes["cat.jpg"], "dog.jpg" in boxes
        ([0, 0, 8, 8], False)
    """

    def __init__(self, mapping_or_pairs: Mapping[K, V] | Iterable[tuple[K, V]] = (), /) -> None:
        source: Any = mapping_or_pairs
        arena = Arena()
        keys = ColumnWriter(arena)
        pairs: Iterable[tuple[K, V]]
        if isinstance(source, Mapping):
            pairs = source.items()
        else:
            pairs = ((key, source[key]) for key in source.keys()) if hasattr(source, "keys") else source  # noqa: SIM118
        values = write_column(stream(_divert_keys(pairs, keys)), Arena())
        index, *distinct = index_distinct(keys.finish(), arena, values)
        self._attach(index, by_column(distinct[0]), getattr(source, "default_factory", None))

    def _attach(self, *parts: Any) -> None:
        self._parts = parts
        self._index: KeyIndex = parts[0]
        self._column: Column = parts[1]
        self._default: Callable[[], V] | None = parts[2]
        self._find: Callable[[Any], int] = self._index.finder(self._column)
        self._read: Callable[[int], V] = self._column.read

    def _saved(self) -> tuple[list[Column], tuple[Any, ...]]:
        return [self._index.keys, self._column], (self._default,)

    @classmethod
    def _restored(cls, *contents: Any) -> Self:
        keys, values, default = contents
        return cls._over(KeyIndex.build(keys, Arena()), by_column(values), default)

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, key: K) -> V:
        position = self._find(key)
        if position >= 0:
            return self._read(position)
        if self._default is None:
            raise KeyError(key)
        return self._default()

    def get(self, key: Any, default: Any = None, /) -> Any:
        position = self._find(key)
        return self._read(position) if position >= 0 else default

    def __contains__(self, key: object) -> bool:
        return self._find(key) >= 0

    def __iter__(self) -> Iterator[K]:
        return iter(self._index.keys)

    def __reversed__(self) -> Iterator[K]:
        return map(self._index.keys.read, reversed(range(len(self))))

    def _values(self) -> Iterator[V]:
        return iter(self._column)

    def keys(self) -> KeysView[K]:
        return DictKeysView(self)

    def values(self) -> ValuesView[V]:
        return DictValuesView(self)

    def items(self) -> ItemsView[K, V]:
        return DictItemsView(self)

    def copy(self) -> dict[K, V]:
        return dict(self.items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        if self is other:
            return True
        return len(self) == len(other) and all(key in other and other[key] == value for key, value in self.items())

    def __or__(self, other: Mapping[K, V]) -> dict[K, V]:
        return {**self, **other} if isinstance(other, dict | SharedDict) else NotImplemented

    def __ror__(self, other: Mapping[K, V]) -> dict[K, V]:
        return {**other, **self} if isinstance(other, dict) else NotImplemented

    def __repr__(self) -> str:
        return preview(self, (f"{brief(key)}: {brief(value)}" for key, value in self.items()), "{}")

    __setitem__ = refuse("item assignment", "dict")
    __delitem__ = refuse("item deletion", "dict")
    __ior__ = refuse("|=", "dict")
    clear = refuse("clear()", "dict")
    pop = refuse("pop()", "dict")
    popitem = refuse("popitem()", "dict")
    setdefault = refuse("setdefault()", "dict")
    update = refuse("update()", "dict")


def _divert_keys(pairs: Iterable[tuple[K, V]], writer: ColumnWriter) -> Iterator[V]:
    """Yield the values of the pairs, and write their keys to `writer` in the same pass."""
    held: list[K] = []
    dumps = chunks.explaining_dumps()
    for key, value in pairs:
        held.append(key)
        yield value
        if len(held) == _KEYS_HELD:
            writer.add(chunks.encode(held, dumps))
            held.clear()
    if held:
        writer.add(chunks.encode(held, dumps))


@stable
class DictKeysView(KeysView[K]):
    """Like the two views below, it works for any reversible mapping with `_values()`, which saves lookups."""

    _mapping: Any

    def __reversed__(self) -> Any:
        return reversed(self._mapping)


@stable
class DictValuesView(ValuesView[V]):
    _mapping: Any

    def __iter__(self) -> Any:
        return iter(self._mapping._values())

    def __reversed__(self) -> Iterator[V]:
        return map(self._mapping.__getitem__, reversed(self._mapping))


@stable
class DictItemsView(ItemsView[K, V]):
    _mapping: Any

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return zip(self._mapping, self._mapping._values(), strict=True)

    def __reversed__(self) -> Iterator[tuple[K, V]]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and item[0] in self._mapping and super().__contains__(item)


Keys, Values, Items = DictKeysView, DictValuesView, DictItemsView  # Their names in the first release's pickles.
