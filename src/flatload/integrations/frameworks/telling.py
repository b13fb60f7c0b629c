"""Telling the loader what a framework's wrapper or trainer does with it, while that one's code runs.

It works through any wrappers of the user's own in between. It needs no `install()`, and is never undone. A class or
method that a framework no longer has is left out.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import Any

from flatload._lifetime import WeakKeys
from flatload._startup import when_imported
from flatload.integrations import patches
from flatload.integrations.frameworks import launchers
from flatload.loader import callers
from flatload.loader.callers import Caller

_READS = {"takes_back": True}
_READS_AHEAD = {"takes_back": True, "reads_ahead": True}
_GATHERS = {"gathers": True}
_SHARDS = {"shards": True}
_COUNTS = {"counts_steps": True}

# A module, one of its classes, methods of that, and what their code does.
_CALLERS = [
    ("accelerate.data_loader", "BatchSamplerShard", ("__init__", "__len__", "__iter__"), _SHARDS),
    ("accelerate.data_loader", "DataLoaderDispatcher", ("__init__", "__len__", "__iter__"), _SHARDS),
    ("accelerate.data_loader", "DataLoaderDispatcher", ("_fetch_batches",), _GATHERS),
    ("ray.train.torch.train_loop_utils", "_WrappedDataLoader", ("__iter__", "__next__"), _READS_AHEAD),
    ("timm.data.naflex_loader", "NaFlexPrefetchLoader", ("__iter__",), _READS_AHEAD),
    ("timm.data.loader", "PrefetchLoader", ("__iter__",), _READS_AHEAD),
    ("torch_geometric.loader.prefetch", "PrefetchLoader", ("__iter__",), _READS_AHEAD),
    ("transformers.trainer", "Trainer", ("train",), _COUNTS),
]
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _CALLERS += [
        (f"{_package}.loops.fetchers", "_DataFetcher", ("__iter__", "__next__"), _READS),
        (f"{_package}.loops.fetchers", "_PrefetchDataFetcher", ("__iter__", "__next__"), _READS_AHEAD),
        (f"{_package}.trainer.trainer", "Trainer", ("_run",), _COUNTS),
    ]
for _package in ("lightning.fabric", "lightning_fabric"):
    _methods = "__init__", "__len__", "reset"
    _CALLERS.append((f"{_package}.utilities.distributed", "_DatasetSamplerWrapper", _methods, _SHARDS))

_readers = WeakKeys[Caller]()
"""For each wrapper that is its own iterator and reads ahead: the caller of its current epoch."""


@functools.cache
def start() -> None:
    launchers.register()
    for module, name, methods, does in _CALLERS:
        when_imported(module, functools.partial(_patch, name, methods, does))


def _patch(name: str, methods: Any, does: dict[str, bool], module: ModuleType) -> None:
    if (kind := vars(module).get(name)) is not None:
        for method in vars(kind).keys() & set(methods):
            is_step = method == "__next__" and does.get("reads_ahead")
            patches.wrap(kind, method, _next if is_step else functools.partial(_call, does), lasting=True)


def _call(does: dict[str, Any], original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = _call_as(caller := Caller(**does), original, *arguments, **keywords)
    if isinstance(result, Generator):
        return _steps(result, caller)
    if caller.reads_ahead:
        caller.given_at_first, _readers[arguments[0]] = 0, caller
    return result


def _next(original: Callable[[Any], Any], wrapper: Any) -> Any:
    item = _call_as(caller := _readers.get(wrapper) or Caller(), original, wrapper)
    caller.given += 1
    return item


def _call_as(caller: Caller, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    outer = callers.current.get()
    try:
        callers.current.set((*outer, caller))
        return function(*arguments, **keywords)
    finally:
        callers.current.set(outer)


def reading_ahead(items: Iterator[Any], dropped: int) -> Iterator[Any]:
    """Iterate a wrapper's generator, which leaves out its first `dropped` items."""
    return _steps(items, Caller(takes_back=True, reads_ahead=True, given=dropped))


def _steps(items: Iterator[Any], caller: Caller) -> Iterator[Any]:
    """A generator begins its loader's epoch, and gets as far ahead as it will be, before its first item."""
    while item := _call_as(caller, list, itertools.islice(items, 1)):
        caller.given += 1
        caller.given_at_first = caller.given_at_first or caller.given
        yield item.pop()
