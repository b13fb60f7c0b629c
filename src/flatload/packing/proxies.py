"""What takes a large container's place inside a worker.

A proxy serves the common reads from its `_backing`, and passes `isinstance`, `match` and `type(proxy) == list` as the
original does. Any other operation makes the real container its backing, from then on. It is no subclass of list or
dict, because C code would read the empty storage of such a base and carry on.
"""

import copy
import functools
import operator
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from flatload.containers.shared_dict import DictItemsView, DictKeysView, DictValuesView

_LEAVES_PER_READ = 16


class ProxyTarget(Protocol):
    """Knows how to get one proxy's real container."""

    kind: type
    is_real: bool
    has_records: bool

    def real(self) -> Any: ...
    def copy(self) -> Any: ...
    def note_text(self) -> None: ...


def _through_real(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "ContainerProxy", *args: Any) -> Any:
        real = self._target.real()
        result = operation(real, *map(_as_operand, args))
        return self if result is real else result

    return method


def _on_copy(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    """For an operation that reads everything and changes nothing."""

    def method(self: "ContainerProxy", other: Any) -> Any:
        mine, theirs = self._target.copy(), _as_operand(other)
        return operation(theirs, mine) if reflected else operation(mine, theirs)

    return method


def _as_operand(value: Any) -> Any:
    return value._target.copy() if issubclass(type(value), ContainerProxy) else value


class _PassesForItsKind(type):
    """The metaclass of a proxy's own class, which compares and hashes as the real container's."""

    _kind: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._kind

    def __hash__(cls) -> int:
        return hash(cls._kind)


class ContainerProxy:
    __slots__ = ("__weakref__", "_backing", "_reads_left", "_target")
    _backing: Any
    _target: ProxyTarget
    _reads_left: float
    """Until the time spent on decoding calls for the real container."""
    _kind: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(container)(items)` is a common way to make another of the same kind."""
        return cls._kind(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._target.kind

    def __len__(self) -> int:
        return len(self._backing)

    def _reading(self, items: float) -> Any:
        """Return the backing to read this many items from."""
        self._reads_left -= items
        return self._backing if self._reads_left > 0 else self._target.real()

    def __contains__(self, item: Any) -> bool:
        return item in self._reading(1)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._target.kind, name):
            raise AttributeError(f"{self._target.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self._target.real(), name)

    def __copy__(self) -> Any:
        return self._target.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self._target.copy(),)

    def __repr__(self) -> str:
        self._target.note_text()
        return repr(self._target.copy())

    def __hash__(self) -> int:
        return hash(self._target.copy())

    def __eq__(self, other: object) -> Any:
        if isinstance(other, list | tuple | dict | set | frozenset) and len(other) != len(self):
            return False
        return self is other or (other is not None and self._target.copy() == _as_operand(other))

    __lt__ = _on_copy(operator.lt)
    __le__ = _on_copy(operator.le)
    __gt__ = _on_copy(operator.gt)
    __ge__ = _on_copy(operator.ge)


class _SubscriptProxy(ContainerProxy):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and isinstance(self, list | tuple):
            items = len(range(len(self))[key])
            return self._reading(items if self._target.has_records else items / _LEAVES_PER_READ)[key]
        self._reads_left -= 1
        return (self._backing if self._reads_left > 0 else self._target.real())[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target.real()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._target.real()[key]


class TupleContainerProxy(_SubscriptProxy):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._backing) if self._target.is_real else self._by_position()

    def _by_position(self) -> Iterator[Any]:
        """As a list does it, so that it follows a change of backing half way."""
        position = 0
        while position < len(self._backing):
            yield self._reading(1)[position]
            position += 1

    def __contains__(self, item: Any) -> bool:
        return item in (self._backing if self._target.is_real else self._by_position())

    def index(self, *args: Any) -> Any:
        return self._reading(len(self)).index(*args)

    def count(self, value: Any) -> Any:
        return self._reading(len(self)).count(value)

    __add__ = _on_copy(operator.add)
    __radd__ = _on_copy(operator.add, reflected=True)
    __mul__ = __rmul__ = _on_copy(operator.mul)


class ListContainerProxy(TupleContainerProxy):
    __slots__ = ()
    copy = ContainerProxy.__copy__
    __hash__ = None  # type: ignore[assignment]
    __iadd__ = _through_real(operator.iadd)
    __imul__ = _through_real(operator.imul)


class DictContainerProxy(_SubscriptProxy):
    __slots__ = ()

    def __iter__(self) -> Any:
        return self._counted(iter(self._backing))

    def __reversed__(self) -> Any:
        return self._counted(reversed(self._backing))

    def _counted(self, keys: Iterator[Any]) -> Iterator[Any]:
        return keys if self._target.is_real else (key for key in keys if self._reading(1) is not None)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._reading(1).get(key, default)

    def _values(self) -> Iterable[Any]:
        return (self._backing[key] for key in self)

    def keys(self) -> Any:
        return self._backing.keys() if self._target.is_real else DictKeysView(self)

    def values(self) -> Any:
        return self._backing.values() if self._target.is_real else DictValuesView(self)

    def items(self) -> Any:
        return self._backing.items() if self._target.is_real else DictItemsView(self)

    copy = ContainerProxy.__copy__
    __hash__ = None  # type: ignore[assignment]
    __or__ = _on_copy(operator.or_)
    __ror__ = _on_copy(operator.or_, reflected=True)
    __ior__ = _through_real(operator.ior)


def _set_operator(name: str) -> Callable[..., Any]:
    def method(self: ContainerProxy, other: Any) -> Any:
        real = self._target.real()
        theirs = other._target.real() if issubclass(type(other), FrozenSetContainerProxy) else other
        result = getattr(real, name)(theirs)
        return self if result is real else result

    return method


class FrozenSetContainerProxy(ContainerProxy):
    """Serves only `in` and `len`: a set's order can't be reproduced, and the order of any result follows from it."""

    __slots__ = ()

    def __iter__(self) -> Any:
        return iter(self._target.real())

    __and__, __or__, __sub__, __xor__ = map(_set_operator, ("__and__", "__or__", "__sub__", "__xor__"))
    __rand__, __ror__, __rsub__, __rxor__ = map(_set_operator, ("__rand__", "__ror__", "__rsub__", "__rxor__"))


class SetContainerProxy(FrozenSetContainerProxy):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __iand__, __ior__, __isub__, __ixor__ = map(_set_operator, ("__iand__", "__ior__", "__isub__", "__ixor__"))


_BASES: dict[type, tuple[type, Any]] = {
    list: (ListContainerProxy, abc.MutableSequence),
    tuple: (TupleContainerProxy, abc.Sequence),
    dict: (DictContainerProxy, abc.MutableMapping),
    set: (SetContainerProxy, abc.MutableSet),
    frozenset: (FrozenSetContainerProxy, abc.Set),
}


@functools.cache
def _class_for(kind: type) -> Any:
    base, interface = next(pair for builtin, pair in _BASES.items() if issubclass(kind, builtin))
    interface.register(base)  # That is what `match` goes by.
    return _PassesForItsKind(base.__name__, (base,), {"__slots__": (), "_kind": kind})


def make_proxy(target: ProxyTarget, backing: Any, reads: float) -> ContainerProxy:
    proxy: ContainerProxy = object.__new__(_class_for(target.kind))
    proxy._target, proxy._backing, proxy._reads_left = target, backing, reads
    return proxy
