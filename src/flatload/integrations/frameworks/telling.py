"""Telling the loader what a framework's wrapper or trainer does with it, while that one's code runs.

It works through any wrappers of the user's own in between. It needs no `install()`, and is never undone. A class or
method that a framework no longer has is left out.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import Any

from flatload._startup import when_imported
from flatload.integrations import patches
from flatload.integrations.frameworks import launchers
from flatload.loader import callers
from flatload.loader.callers import Caller

_READS = {"takes_back": True}
_READS_AHEAD = {"takes_back": True, "reads_ahead": True}
_SHARDS = {"shards": True}
_COUNTS = {"counts_steps": True}

# A module, one of its classes, methods of that, and what their code does.
_CALLERS = [
    ("accelerate.data_loader", "BatchSamplerShard", ("__init__", "__len__", "__iter__"), _SHARDS),
    ("accelerate.data_loader", "DataLoaderDispatcher", ("__init__", "__len__", "__iter__"), _SHARDS),
    ("ray.train.torch.train_loop_utils", "_WrappedDataLoader", ("__iter__",), _READS_AHEAD),
    ("timm.data.loader", "PrefetchLoader", ("__iter__",), _READS_AHEAD),
    ("torch_geometric.loader.prefetch", "PrefetchLoader", ("__iter__",), _READS_AHEAD),
    ("transformers.trainer", "Trainer", ("train",), _COUNTS),
]
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _CALLERS += [
        (f"{_package}.loops.fetchers", "_DataFetcher", ("__iter__", "__next__"), _READS),
        (f"{_package}.loops.fetchers", "_PrefetchDataFetcher", ("__iter__",), _READS_AHEAD),
        (f"{_package}.trainer.trainer", "Trainer", ("_run",), _COUNTS),
    ]
for _package in ("lightning.fabric", "lightning_fabric"):
    _methods = "__init__", "__len__", "reset"
    _CALLERS.append((f"{_package}.utilities.distributed", "_DatasetSamplerWrapper", _methods, _SHARDS))


@functools.cache
def start() -> None:
    launchers.register()
    for module, name, methods, does in _CALLERS:
        when_imported(module, functools.partial(_patch, name, methods, does))


def _patch(name: str, methods: Any, does: dict[str, bool], module: ModuleType) -> None:
    if (kind := vars(module).get(name)) is not None:
        for method in vars(kind).keys() & set(methods):
            patches.wrap(kind, method, functools.partial(_call, does), lasting=True)


def _call(does: dict[str, Any], original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = _call_as(caller := Caller(**does), original, *arguments, **keywords)
    return _from_first_step(result, caller, 1) if isinstance(result, Generator) else result


def _call_as(caller: Caller, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    outer = callers.current.get()
    try:
        callers.current.set((*outer, caller))
        return function(*arguments, **keywords)
    finally:
        callers.current.set(outer)


def reading_ahead(batches: Iterator[Any], each: int) -> Iterator[Any]:
    """Iterate a wrapper that gives the training loop `each` of its loader's batches in a step."""
    return _from_first_step(batches, Caller(takes_back=True, reads_ahead=True), each)


def _from_first_step(batches: Iterator[Any], caller: Caller, each: int) -> Iterator[Any]:
    """A generator begins its loader's epoch, and gets as far ahead as it will be, before its first item."""
    first = _call_as(caller, list, itertools.islice(batches, 1))
    caller.given = each
    while first:
        yield first.pop()
    yield from batches
