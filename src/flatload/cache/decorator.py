"""`@shared_cache`: a function whose results are cached for all workers."""

import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, Generic, TypeVar, overload

from flatload._errors import BadTypeError
from flatload._stable import public, stable
from flatload.cache import definitions, instances, keys, values
from flatload.cache.handle import Cache, MaxBytes, parse_limit, warn_if_short
from flatload.cache.pool import CacheInfo

R = TypeVar("R")


@stable
class CachedFunction(Generic[R]):
    __wrapped__: Callable[..., R]
    __qualname__: str

    def __init__(self, function: Callable[..., R], cache: Cache) -> None:
        functools.update_wrapper(self, function, updated=())
        self._cache = cache
        self._is_method = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        cache, instance = self._cache, args[0] if self._is_method and args else None
        if kwargs:
            key = cache.digest(keys.encode(args, instance) + keys.encode(tuple(sorted(kwargs.items()))))
        else:
            key = cache.key(args, instance)
        found = cache.pool.read(cache.owner, key)
        if found is None:
            value: R = cache.fill(key, functools.partial(self.__wrapped__, *args, **kwargs))
        else:
            value = values.unpack(found)
        return value

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True
        instances.name_instances(owner, self)

    def __get__(self, instance: Any, owner: type | None = None) -> "CachedFunction[R]":
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[return-value]

    def cache_info(self) -> CacheInfo:
        """Return the cache's statistics, summed over all processes and, for a method, over all instances.

        Returns:
            A named tuple `(hits, misses, maxsize, currsize, nbytes)`. `maxsize` is in bytes.

        Example:
            >>> square = flatload.shared_cache(lambda x: x * x)
            >>> _ = square(3), square(3)
            >>> square.cache_info()
            CacheInfo(hits=1, misses=1, maxsize=..., currsize=1, nbytes=...)
        """
        return self._cache.pool.info(self._cache.owner)

    def cache_clear(self) -> None:
        """Drop the cached results and reset the statistics, in all processes.

        Example:
            >>> square = flatload.shared_cache(lambda x: x * x)
            >>> _ = square(3)
            >>> square.cache_clear()
            >>> square.cache_info().currsize
            0
        """
        self._cache.pool.clear(self._cache.owner)

    def _is_importable(self) -> bool:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return found is self

    def __reduce__(self) -> Any:
        """Pickle by name, like a function. One that can't be imported, such as `shared_cache(load)`, goes by value."""
        return self.__qualname__ if self._is_importable() else (CachedFunction, (self.__wrapped__, self._cache))


def _reduce_with_cache(function: CachedFunction[Any]) -> Any:
    if not (function._is_importable() and function._cache.pool.is_shared):
        return function.__reduce__()
    return _join_by_name, (function.__module__, function.__qualname__, function._cache)


def _join_by_name(module: str, name: str, cache: Cache) -> Any:
    """Unpickle a function and attach the sender's cache, which an unrelated process can't have inherited."""
    function = operator.attrgetter(name)(importlib.import_module(module))
    if function._cache.owner != cache.owner:  # If it's the same cache, replacing the object would empty it.
        function._cache = cache
    return function


reduction.register(CachedFunction, _reduce_with_cache)


@overload
def shared_cache(max_bytes: Callable[..., R]) -> CachedFunction[R]: ...
@overload
def shared_cache(max_bytes: MaxBytes = "auto") -> Callable[[Callable[..., R]], CachedFunction[R]]: ...
@public
def shared_cache(max_bytes: Any = "auto") -> Any:
    """Cache a function's results like `functools.lru_cache`, but in one cache that all worker processes share.

    Arguments are compared by type and value, and a method's results are kept separately for each instance. Results must
    be picklable, and a cached one is returned as a copy that the caller may change. Decorate before the workers start.
    The parentheses are optional.

    Args:
        max_bytes: The cache's limit: a number of bytes, a size such as "4GiB", or a share of memory such as "25%". All
            "auto" caches share one limit, which leaves a quarter of the memory free.

    Returns:
        A decorator. The decorated function has `cache_info()` and `cache_clear()`.

    Raises:
        ValueError: If `max_bytes` is not a size of at least 64 KiB.
        TypeError: If it decorates a generator function, coroutine function, property, classmethod or staticmethod. A
            call raises it if an argument is compared by identity, or an argument or the result can't be pickled.

    Example:
        >>> @flatload.shared_cache(max_bytes="1MiB")
        ... def load(name):
        ...     print("loading", name)
        ...     return name.upper()
        >>> load("cat"), load("cat")
        loading cat
        ('CAT', 'CAT')
    """
    if callable(max_bytes) or isinstance(max_bytes, classmethod | property):
        return shared_cache()(max_bytes)
    limit = parse_limit(max_bytes)

    def decorate(function: Callable[..., R]) -> CachedFunction[R]:
        _check(function)
        cached = CachedFunction(function, Cache.create(limit))
        # A worker that imports the function again would count the cache's own contents against the free memory.
        if not definitions.register(cached):
            warn_if_short(limit)
        return cached

    return decorate


def _check(function: object) -> None:
    if isinstance(function, staticmethod | classmethod | property):
        raise BadTypeError(f"@shared_cache can't wrap a {type(function).__name__}. Swap the two decorators.")
    if not callable(function):
        raise BadTypeError(f"@shared_cache decorates a function or method, not a {type(function).__name__}.")
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(function) for test in lazy):
        raise BadTypeError(
            "@shared_cache can't cache a generator or coroutine, which can be run only once. "
            "Decorate an ordinary function that returns the finished values."
        )
