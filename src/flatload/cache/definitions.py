"""Joining a decorated function in a spawned process to the same function's cache in its parent.

Such a process imports the user's modules again, so it decorates its own functions, and nothing that it is sent need
mention them. But multiprocessing copies `current_process()._config` into each Process, and pickles that with it. A
courier placed there carries every function's cache, under the line of the module that was running when it was made.
"""

import multiprocessing
import sys
import weakref
from multiprocessing import context
from types import CodeType, FrameType
from typing import Any, Protocol

from flatload.cache.handle import Cache

Line = tuple[str, int, str]
"""A module, a line of it, and the name of a function."""
Place = tuple[Line, int]
"""The number tells apart the functions of a loop."""


class Definition(Protocol):
    _cache: Cache


_defined: "weakref.WeakValueDictionary[Place, Definition]" = weakref.WeakValueDictionary()
_last_at: dict[Line, tuple[CodeType, int]] = {}
_inherited: dict[Place, Cache] = {}


def enrol(definition: Definition, name: str) -> bool:
    """Call it while the function is being decorated. It says whether this repeats what a parent has done."""
    inherited = None
    if definition._cache.pool.is_shared and (place := _place(name)):
        _defined[place] = definition
        inherited = _inherited.pop(place, None)
        definition._cache = inherited or definition._cache
        _config()["flatload.cache"] = _COURIER
    return inherited is not None or hasattr(multiprocessing.current_process(), "_inheriting")


def _config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def _place(name: str) -> Place | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    # Code typed in or run by a thread is not what another process will import.
    if frame is None or "__file__" not in frame.f_globals:
        return None
    line = frame.f_globals.get("__name__", "").replace("__mp_main__", "__main__"), frame.f_lineno, name
    code, number = _last_at.get(line, (None, 0))
    number = number + 1 if code is frame.f_code else 0  # A reloaded module starts again.
    _last_at[line] = frame.f_code, number
    return line, number


class _Courier:
    def __reduce__(self) -> tuple[Any, ...]:
        starting: Any = context.get_spawning_popen()
        if starting is None:
            return _deliver, ([],)
        caches = _inherited | {place: definition._cache for place, definition in list(_defined.items())}
        # Spawn passes descriptors by number, so a collection must not close one before the process has started.
        starting.flatload_pools = [cache.pool for cache in caches.values()]
        return _deliver, ([(place, cache.pool, cache.owner) for place, cache in caches.items()],)


def _deliver(caches: list[tuple[Place, Any, int]]) -> _Courier:
    """The main module has been imported by now, and others may be later."""
    for place, pool, owner in caches:
        if definition := _defined.get(place):
            definition._cache = Cache(pool, owner)
        else:
            _inherited[place] = Cache(pool, owner)
    return _COURIER


_COURIER = _Courier()
