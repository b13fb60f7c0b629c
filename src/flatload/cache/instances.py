"""An id (its "name") for each object that has a cached method, shared with the object's copies in workers.

The name must exist before workers are forked, when the method may never have been called, so the class's `__new__`
assigns it. It is stored here and not on the object, because `copy.copy` would copy it, and a copy that is then changed
(`validation.split = "val"`) must not see the original's values. Only multiprocessing's pickler passes it on.
"""

import copyreg
import functools
import pickle
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

from flatload._lifetime import WeakKeys
from flatload.cache.pool import new_name


class CachedMethod(Protocol):
    def _is_importable(self) -> bool: ...


# An object that can't be weakly referenced leaves its entry behind, which `__new__` overwrites on reuse.
_names = WeakKeys[int]()
_sendable = WeakKeys[None]()


def name_instances(cls: type, method: CachedMethod) -> None:
    """From now on, name every instance of a class and of its subclasses."""
    new = vars(cls).get("__new__")
    if not isinstance(new, _InstanceNamer):
        new = _InstanceNamer(cls, new)
    elif new.owner is not cls:  # `dataclass(slots=True)` makes a second class from the first one's namespace.
        new = _InstanceNamer(cls, new.own)
    if issubclass(cls, tuple) and hasattr(cls, "_make") and not new.methods:
        _name_what_is_made(cls)
    new.methods.append(method)
    cls.__new__ = new  # type: ignore[method-assign,assignment]


def _name_what_is_made(cls: Any) -> None:
    """Also name the results of a namedtuple's `_make` and `_replace`, which don't call its `__new__`."""
    make = cls._make.__func__

    def make_and_name(kind: type, *args: Any, **kwargs: Any) -> Any:
        made = make(kind, *args, **kwargs)
        _give_name(made, new_name())
        return made

    cls._make = classmethod(make_and_name)


def known_name(value: Any) -> int | None:
    return _names.get(value) if type(value) in _sendable else None


def _give_name(instance: Any, name: int) -> None:
    _names.set_any(instance, name)
    if (cls := type(instance)) not in _sendable:
        _sendable.add(cls)
        earlier = ForkingPickler._extra_reducers.get(cls)  # type: ignore[attr-defined]
        ForkingPickler.register(cls, functools.partial(_reduce, earlier))


class _InstanceNamer:
    """A `__new__` that names each instance. As a descriptor, it keeps the signature that `inspect` shows."""

    def __init__(self, owner: Any, own: Any) -> None:
        self.owner, self.own = owner, own
        self.methods: list[CachedMethod] = []

    def __get__(self, instance: Any, cls: Any) -> Callable[..., Any]:
        def new(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = self.own or super(self.owner, kind).__new__
            made = inner(kind) if inner is object.__new__ else inner(kind, *args, **kwargs)
            # A singleton's `__new__` returns an object that has its name already.
            if isinstance(made, self.owner) and (known_name(made) is None or not type(made).__weakrefoffset__):
                _give_name(made, new_name())
            return made

        shown = self.own if self.own and cls.__init__ is object.__init__ else cls.__init__
        new.__wrapped__ = shown  # type: ignore[attr-defined]
        return new


def _reduce(earlier: Callable[[Any], Any] | None, instance: Any) -> Any:
    reducer = earlier or copyreg.dispatch_table.get(type(instance))
    recipe = reducer(instance) if reducer else instance.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    name = known_name(instance)
    if isinstance(recipe, str) or name is None:
        return recipe
    return _rebuild, (name, *recipe[:2], _methods_to_send(type(instance))), *recipe[2:]


def _methods_to_send(cls: type) -> list[CachedMethod]:
    """List the cached methods to pickle with an instance, so that their caches are sent too.

    It is empty unless a process is starting: over a queue, the sender may exit before its descriptors are fetched.
    """
    if context.get_spawning_popen() is None:
        return []
    news = (vars(base).get("__new__") for base in cls.__mro__)
    return [one for new in news if isinstance(new, _InstanceNamer) for one in new.methods if one._is_importable()]


def _rebuild(name: int, make: Callable[..., Any], args: tuple[Any, ...], _methods: list[CachedMethod]) -> Any:
    instance = make(*args)
    _give_name(instance, name)
    return instance
