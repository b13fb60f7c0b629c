"""Connecting a decorated function in a spawned process to the same function's cache in its parent.

A spawned process imports the user's modules again, so it decorates its own copies of the functions, and its arguments
may never mention them. But multiprocessing pickles `current_process()._config` with each Process. We put an object
there that carries every function's cache, keyed by the module line that was running when the function was decorated.
"""

import contextlib
import enum
import functools
import hashlib
import multiprocessing
import sys
from multiprocessing import context
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from flatload._atoms import ATOMS
from flatload._lifetime import WeakValues
from flatload._signals import suppress
from flatload.cache.handle import Cache

DefinitionSite = tuple[str, int, str, bytes]
"""A module, a line in it, the function's name, and a digest of the values that the function holds."""
DefinitionKey = tuple[DefinitionSite, int]
"""The number distinguishes functions from one loop that have the same DefinitionSite."""
_DEEPEST = 3
_MOST_PARTS = 64


class DecoratedFunction(Protocol):
    _cache: Cache
    __wrapped__: Any


_defined = WeakValues[DefinitionKey, DecoratedFunction]()
_last_at: dict[DefinitionSite, tuple[CodeType, int]] = {}
_inherited: dict[DefinitionKey, Cache] = {}


def register(definition: DecoratedFunction) -> bool:
    """Register a function as it is decorated. Return True if a parent process has decorated it already."""
    inherited = None
    if definition._cache.pool.is_shared and (key := _definition_key(definition.__wrapped__)):
        _defined[key] = definition
        inherited = _inherited.pop(key, None)
        definition._cache = inherited or definition._cache
        _config()["flatload.cache"] = _INHERITED_CACHES
    return inherited is not None or hasattr(multiprocessing.current_process(), "_inheriting")


def _config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def _definition_key(function: Any) -> DefinitionKey | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    # Another process won't import code that was typed interactively or run by a thread.
    if frame is None or "__file__" not in frame.f_globals:
        return None
    module = frame.f_globals.get("__name__", "").replace("__mp_main__", "__main__")
    settings = hashlib.blake2b(ascii(_settings(function, _DEEPEST)).encode()).digest()
    site = module, frame.f_lineno, getattr(function, "__qualname__", ""), settings
    code, number = _last_at.get(site, (None, 0))
    number = number + 1 if code is frame.f_code else 0  # A reloaded module starts again.
    _last_at[site] = frame.f_code, number
    return site, number


def _settings(value: Any, depth: int) -> Any:
    """Collect the numbers, strings and paths that a function holds, to identify it whatever the loop's order."""
    if type(value) is bytes:  # That is data, which may be large or differ between processes, and no setting.
        return None
    if type(value) in ATOMS or isinstance(value, PurePath):
        return hex(value) if type(value) is int else value
    if isinstance(value, enum.Enum):
        return value.name
    parts: list[Any] = []
    if isinstance(value, FunctionType):
        parts += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
    elif isinstance(value, functools.partial):
        parts += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts += [value.__self__]
    elif isinstance(value, tuple):
        parts += value[:_MOST_PARTS]
    elif not isinstance(value, type | ModuleType | Cache):
        with contextlib.suppress(AttributeError):
            parts += object.__getattribute__(value, "__dict__").values()
    return [_settings(part, depth - 1) for part in parts[:_MOST_PARTS]] if depth else None


class _InheritedCaches:
    def __reduce__(self) -> tuple[Any, ...]:
        starting: Any = context.get_spawning_popen()
        if starting is None:
            return _attach_inherited, ([],)
        caches = _inherited | {key: definition._cache for key, definition in _defined.items()}
        # Spawn passes descriptors by number, so a collection must not close one before the process has started.
        starting.flatload_pools = [cache.pool for cache in caches.values()]
        return _attach_inherited, ([(key, cache.pool, cache.owner) for key, cache in caches.items()],)


def _attach_inherited(caches: list[tuple[DefinitionKey, Any, int]]) -> _InheritedCaches:
    """Attach the parent's caches in a new process. Those of modules not yet imported wait in `_inherited`."""
    for key, pool, owner in caches:
        if definition := _defined.get(key):
            definition._cache = Cache(pool, owner)
        else:
            _inherited[key] = Cache(pool, owner)
    return _INHERITED_CACHES


_INHERITED_CACHES = _InheritedCaches()
