"""Copy on read: a forked worker indexes its inherited containers without copying their pages.

`_copy_on_read.c` has the mechanism and the rules that keep it exact. Here a container gets the subclass that uses it.
"""

import functools
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt

try:
    from flatload.sharing import _copy_on_read

    AVAILABLE = True
except ImportError:  # It was installed without a compiler, or this Python's layouts are unknown.
    AVAILABLE = False

_BUILTINS = (list, tuple, dict)
_KNOWN = (*_BUILTINS, defaultdict, OrderedDict, Counter)
_SUBCLASS_HOOKS = ("__getitem__", "get", "__init_subclass__", "__class__", "__getattribute__", "__del__")


def obstacle(container: Any) -> str | None:
    """Why this container can't copy its records on read, if it can't."""
    kind = type(container)
    if not AVAILABLE:
        return "flatload was installed without its C extension"
    if not issubclass(kind, _BUILTINS):
        return f"a {kind.__name__} isn't read by index"
    if issubclass(kind, dict) and dict.__contains__(container, "__builtins__"):
        return "it is a module's globals"
    own = [base for base in kind.__mro__[:-1] if base not in _KNOWN]
    if type(kind) is not type or any(name in vars(base) for base in own for name in _SUBCLASS_HOOKS):
        return f"{kind.__name__} reads its items in its own way"
    return None


def can_copy(part: Any) -> bool:
    """Whether a part of a record is of a kind that is copied, if nothing else refers to it."""
    return _copy_on_read.can_copy(part)


def take_ints(numbers: Any, places: npt.NDArray[np.int64]) -> npt.NDArray[np.int64] | None:
    """Read a plain list's ints at these places, and copy none of its pages. None if they must be read one by one."""
    taken = np.empty_like(places)
    return (
        taken if AVAILABLE and numbers.__class__ is list and _copy_on_read.take_ints(numbers, places, taken) else None
    )


def start(container: Any) -> None:
    """In a forked worker: have a container copy each record that it is asked for."""
    kind: Any = type(container)
    _copy_on_read.start_lending(container, _subclass(kind))


def end_batch() -> None:
    """Drop the copies that are unchanged, and that nothing holds."""
    _copy_on_read.end_loans()


@functools.cache
def _subclass(kind: Any) -> type:
    """A subclass that passes for `kind` wherever it can: only `type(container)` tells them apart."""

    def reduce(self: Any, protocol: int) -> Any:
        make, arguments, *rest = kind.__reduce_ex__(self, max(protocol, 2))
        make, *arguments = (kind if part is subclass else part for part in (make, *arguments))
        return make, tuple(arguments), *rest

    namespace = {
        **_copy_on_read.methods_for(next(builtin for builtin in _BUILTINS if issubclass(kind, builtin))),
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda self: kind),
        "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),
        "__reduce_ex__": reduce,
    }
    subclass = type(kind.__name__, (kind,), namespace)
    return subclass
