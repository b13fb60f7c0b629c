"""A name for each object that has a cached method, which its copies in worker processes share.

The name must exist before workers are forked, when the method may never have been called, so the class's `__new__`
gives it. It is kept here rather than on the object: `copy.copy` would take it along, and a copy that is then changed
(`validation.split = "val"`) must not see the original's values. Only multiprocessing's pickler passes it on.
"""

import contextlib
import copyreg
import functools
import pickle
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from flatload.cache.pool import new_name

# By id. An object that can't be weakly referenced leaves its entry behind, which `__new__` overwrites on reuse.
_names: dict[int, int] = {}
_sendable: "weakref.WeakSet[type]" = weakref.WeakSet()


def name_instances(cls: type) -> None:
    """From now on, name every instance of a class and of its subclasses."""
    if not isinstance(vars(cls).get("__new__"), _NamingNew):
        cls.__new__ = _NamingNew(cls)  # type: ignore[method-assign,assignment]


def known_name(value: Any) -> int | None:
    return _names.get(id(value)) if type(value) in _sendable else None


def _give_name(instance: Any, name: int) -> None:
    _names[id(instance)] = name
    with contextlib.suppress(TypeError):
        weakref.finalize(instance, _names.pop, id(instance), None).atexit = False
    if (cls := type(instance)) not in _sendable:
        _sendable.add(cls)
        earlier = ForkingPickler._extra_reducers.get(cls)  # type: ignore[attr-defined]
        ForkingPickler.register(cls, functools.partial(_reduce, earlier))


class _NamingNew:
    """A descriptor, so that each subclass's `__new__` can show the signature that `inspect` found before."""

    def __init__(self, owner: type) -> None:
        self._owner = owner
        self._own = vars(owner).get("__new__")

    def __get__(self, instance: Any, cls: Any) -> Callable[..., Any]:
        def new(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = self._own or super(self._owner, kind).__new__
            made = inner(kind) if inner is object.__new__ else inner(kind, *args, **kwargs)
            # A singleton's `__new__` returns an object that has its name already.
            if isinstance(made, self._owner) and (id(made) not in _names or not type(made).__weakrefoffset__):
                _give_name(made, new_name())
            return made

        shown = self._own if self._own and cls.__init__ is object.__init__ else cls.__init__
        new.__wrapped__ = shown  # type: ignore[attr-defined]
        return new


def _reduce(earlier: Callable[[Any], Any] | None, instance: Any) -> Any:
    reducer = earlier or copyreg.dispatch_table.get(type(instance))
    recipe = reducer(instance) if reducer else instance.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    name = known_name(instance)
    if isinstance(recipe, str) or name is None:
        return recipe
    return _rebuild, (name, *recipe[:2]), *recipe[2:]


def _rebuild(name: int, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    instance = make(*args)
    _give_name(instance, name)
    return instance
