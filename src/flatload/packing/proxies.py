"""What takes a large container's place inside a worker.

A proxy serves the common reads from its `_backing`, and passes `isinstance` as the original does. Any other
operation makes the real container its backing, from then on. It is no subclass of list or dict, because C code would
read the empty storage of such a base and carry on.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from flatload.containers.shared_dict import DictItemsView, DictKeysView, DictValuesView

_READS_PER_LOOK = 2048


class ProxyTarget(Protocol):
    """Knows how to get one proxy's real container."""

    kind: type

    def real(self) -> Any: ...
    def copy(self) -> Any: ...
    def note_reads(self) -> None: ...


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


class ContainerProxy:
    __slots__ = ("__weakref__", "_backing", "_reads", "_target")
    _backing: Any
    _target: ProxyTarget
    _reads: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(container)(items)` is a common way to make another of the same kind."""
        return _BUILTINS[cls](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._target.kind

    def __len__(self) -> int:
        return len(self._backing)

    def __contains__(self, item: Any) -> bool:
        self._reads += 1
        if not self._reads % _READS_PER_LOOK:
            self._target.note_reads()
        return item in self._backing

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._target.kind, name):
            raise AttributeError(f"{self._target.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self._target.real(), name)

    def __copy__(self) -> Any:
        return self._target.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self._target.copy(),)

    def __repr__(self) -> str:
        return repr(self._target.copy())

    def __hash__(self) -> int:
        return hash(self._target.kind() if self._target.kind.__hash__ is None else self._target.copy())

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
        self._reads += 1
        if not self._reads % _READS_PER_LOOK:
            self._target.note_reads()
        return self._backing[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target.real()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._target.real()[key]


class TupleContainerProxy(_SubscriptProxy):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        # By position, as a list does, so that it follows a change of backing half way.
        position = 0
        while position < len(self._backing):
            yield self._backing[position]
            position += 1

    def index(self, *args: Any) -> Any:
        return self._backing.index(*args)

    def count(self, value: Any) -> Any:
        return self._backing.count(value)

    __add__ = _on_copy(operator.add)
    __radd__ = _on_copy(operator.add, reflected=True)
    __mul__ = __rmul__ = _on_copy(operator.mul)


class ListContainerProxy(TupleContainerProxy):
    __slots__ = ()
    copy = ContainerProxy.__copy__
    __iadd__ = _through_real(operator.iadd)
    __imul__ = _through_real(operator.imul)


class DictContainerProxy(_SubscriptProxy):
    __slots__ = ()

    def __iter__(self) -> Any:
        return iter(self._backing)

    def __reversed__(self) -> Any:
        return reversed(self._backing)

    def get(self, key: Any, default: Any = None) -> Any:
        self._reads += 1
        if not self._reads % _READS_PER_LOOK:
            self._target.note_reads()
        return self._backing.get(key, default)

    def _values(self) -> Iterable[Any]:
        return (self._backing[key] for key in self)

    def keys(self) -> Any:
        return DictKeysView(self)

    def values(self) -> Any:
        return DictValuesView(self)

    def items(self) -> Any:
        return DictItemsView(self)

    copy = ContainerProxy.__copy__
    __or__ = _on_copy(operator.or_)
    __ror__ = _on_copy(operator.or_, reflected=True)
    __ior__ = _through_real(operator.ior)


def _set_operator(name: str) -> Callable[..., Any]:
    def method(self: ContainerProxy, other: Any) -> Any:
        real = self._target.real()
        result = getattr(real, name)(
            other._target.real() if issubclass(type(other), FrozenSetContainerProxy) else other
        )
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
    __iand__, __ior__, __isub__, __ixor__ = map(_set_operator, ("__iand__", "__ior__", "__isub__", "__ixor__"))


_BUILTINS: dict[type, type] = {
    ListContainerProxy: list,
    TupleContainerProxy: tuple,
    DictContainerProxy: dict,
    SetContainerProxy: set,
    FrozenSetContainerProxy: frozenset,
}


def make_proxy(target: ProxyTarget, backing: Any) -> ContainerProxy:
    cls = next(cls for cls, builtin in _BUILTINS.items() if issubclass(target.kind, builtin))
    proxy: ContainerProxy = object.__new__(cls)
    proxy._target, proxy._backing, proxy._reads = target, backing, 0
    return proxy
