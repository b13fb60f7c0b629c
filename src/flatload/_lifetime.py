"""Acting on an object's death without running Python code in the thread where it dies.

Python runs a pending signal handler in the next Python frame, and a finalizer swallows what that raises. So flatload
has no `__del__` that is written in Python, and doesn't use `weakref.finalize` or the weak containers, whose callbacks
are. What runs here at a death is put together from callables that are written in C and never look for signals.
"""

import _thread
import atexit
import ctypes
import functools
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Step = Callable[[], object]


def _in_turn(*steps: Step) -> Callable[[Any], object]:
    """Return a callable that makes each call once, and returns the last result. It takes one unused argument."""
    return functools.partial(next, itertools.islice(map(operator.call, steps), len(steps) - 1, None))


class Resource:
    """An object that gives something back to the system when it dies, or earlier through `_release`."""

    _release: Step = tuple
    __del__ = property(operator.attrgetter("_release"))

    def _release_with(self, release: Step, **afterwards: Any) -> None:
        """`release` must be written in C. `afterwards` has the attributes that say that it has been called."""
        mark = functools.partial(vars(self).update, _release=tuple, **afterwards)
        self._release = functools.partial(_in_turn(mark, release), None)


class WeakValues(Generic[K, V]):
    """A mapping that drops an entry when its value dies."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        # The callback's argument becomes the default of `pop`.
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def setdefault(self, key: K, value: V) -> V:
        if (known := self.get(key)) is None:
            self[key] = known = value
        return known

    def items(self) -> list[tuple[K, V]]:
        return [
            (key, value) for key, reference in self._references.copy().items() if (value := reference()) is not None
        ]


class WeakKeys(Generic[V]):
    """A mapping that tells keys apart by identity, and drops an entry when its key dies. With `add` it is a set."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Callable[[], Any], V]] = {}

    def __setitem__(self, key: Any, value: V) -> None:
        self._entries[id(key)] = weakref.ref(key, functools.partial(self._entries.pop, id(key))), value

    def set_any(self, key: Any, value: V) -> None:
        """Also take a key that can't be weakly referenced, such as a list, but leave it out of `items`.

        Its entry outlives it, and is then found under the next object at its address.
        """
        if type(key).__weakrefoffset__:
            self[key] = value
        else:
            self._entries[id(key)] = type(None), value

    def keep_newest(self, count: int) -> None:
        for key in list(self._entries)[:-count]:
            self._entries.pop(key, None)

    def add(self: "WeakKeys[None]", key: Any) -> None:
        self[key] = None

    def get(self, key: Any) -> V | None:
        entry = self._entries.get(id(key))
        return entry and entry[1]

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._entries

    def items(self) -> list[tuple[Any, V]]:
        entries = self._entries.copy().values()
        return [(key, value) for reference, value in entries if (key := reference()) is not None]

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key, _ in self.items()])

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()


_watched: dict[object, tuple[weakref.ref[Any], Step | None]] = {}
"""For each cleanup that is to come: the reference to its owner, and what to call at exit if that still lives."""

# The wait for a cleanup has an end, since a collection may have struck while its thread held a lock that is needed.
_PAUSE_MICROSECONDS, _MOST_PAUSES = 100, 25_000
_pause: Step = tuple
if os.name == "posix":  # Every wait of Python's own runs signal handlers.
    _usleep = ctypes.CDLL(None).usleep
    _usleep.restype = None
    _pause = functools.partial(_usleep, _PAUSE_MICROSECONDS)


def clean_up_after(owner: object, action: Step, *, at_exit: bool = False) -> None:
    """When `owner` dies in this process, call `action` in a new thread, where no signal handler can run.

    The thread that dropped the owner waits for that, and then frees what the action returned. Objects of the user's
    can be handed back that way, such as a generator whose `finally` belongs in the user's thread.
    """
    key, results = object(), list[Any]()
    is_forked = map(os.getpid().__ne__, iter(os.getpid, None)).__next__
    starting = itertools.starmap(_thread.start_new_thread, [(_run, ([action], results))])
    fails_to_start = map(operator.not_, starting).__next__
    # These are called in turn until one gives a true result.
    waits = itertools.chain.from_iterable(itertools.repeat((_pause, results.__len__), _MOST_PAUSES))
    steps: Iterator[Step] = itertools.chain((sys.is_finalizing, is_forked, fails_to_start), waits)
    callback = _in_turn(
        functools.partial(any, map(operator.call, steps)),
        results.clear,
        # This goes last, since Python only borrows the weak reference that it passes to the callback.
        functools.partial(_watched.pop, key, None),
    )
    _watched[key] = weakref.ref(owner, callback), action if at_exit else None
    if at_exit:
        _finish_at_exit()


def _run(actions: list[Step], results: list[Any]) -> None:
    try:
        results.append(actions.pop()())
    except BaseException:
        results.append(None)
        raise


@functools.cache
def _finish_at_exit() -> None:
    """It is registered late, so that it runs before multiprocessing's own hook terminates the workers."""
    atexit.register(_finish)


def _finish() -> None:
    while _watched:
        if at_exit := _watched.popitem()[1][1]:
            at_exit()


if hasattr(os, "register_at_fork"):  # What a child inherits is its parent's to clean up.
    os.register_at_fork(after_in_child=_watched.clear)
