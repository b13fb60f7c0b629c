"""Putting our engine under loaders that other code has built.

However a subclass iterates, it ends by constructing one of torch's iterator classes, so that is where we step in.
This runs as torch is imported, which may be from one of our own modules. So the engine is imported only when needed.
"""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from flatload._lifetime import WeakKeys
from flatload.integrations import frameworks, patches

_OWN_WAY = "This loader's class makes its batches without torch's iterator"

_is_on = False
_seen = WeakKeys[None]()
"""The loaders that have asked for one of torch's iterators."""
_watched = WeakKeys[None]()
_requests = 0
"""How often any loader has asked for one."""


def is_on() -> bool:
    return _is_on


def is_our_iterator(value: Any) -> bool:
    from flatload.loader.iterator import BatchIterator

    return issubclass(type(value), BatchIterator)


def patch(torch: Any) -> None:
    global _is_on
    data = torch.utils.data
    # Python can't take `__new__` off a class again, so it stays, and does nothing while we are off.
    data.dataloader._BaseDataLoaderIter.__new__ = _new_iterator
    _is_on = True
    patches.undo.callback(_hand_back)
    patches.wrap(data.DataLoader, "__iter__", _iterate)
    patches.wrap(data.DataLoader, "__init__", _construct)


def _hand_back() -> None:
    global _is_on
    _is_on = False
    for loader in _seen:
        from flatload import _torch

        # Persistent workers end once nothing is iterating over them.
        if loader.persistent_workers and is_our_iterator(_torch.kept_iterator(loader)):
            _torch.keep_iterator(loader, None)
    _seen.clear()
    _watched.clear()


def _new_iterator(kind: type[Any], *arguments: Any, **keywords: Any) -> Any:
    loader = arguments[0] if arguments else keywords.get("loader")
    iterator = _serve(kind, loader, *arguments[1:2]) if _is_on and hasattr(loader, "_dataset_kind") else None
    return object.__new__(kind) if iterator is None else iterator


def _serve(kind: type[Any], loader: Any, state: Any = None) -> Any:
    from flatload import _torch
    from flatload.loader.engine import Engine

    global _requests
    _seen.add(loader)
    _requests += 1
    engine = Engine.of(loader)
    if kind in _torch.ITERATORS:
        return engine.open(loader)
    if kind.__module__.startswith("torchdata.") and kind.__name__ == "_StatefulMultiProcessingDataLoaderIter":
        if cause := frameworks.TORCHDATA.why_unknown(kind.__module__):
            return engine.decline(loader, cause)
        from flatload.integrations.frameworks import stateful_iterator

        return stateful_iterator.serve(loader, state)
    if kind.__module__.startswith("torchdata.") and not loader.num_workers:
        return engine.decline(loader, "A StatefulDataLoader without workers copies nothing")
    return engine.decline(loader, f"This loader has an iterator class of its own, {kind.__name__}")


def _iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    from flatload import _torch
    from flatload.loader.engine import Engine

    Engine.of(loader)  # A copy of a loader must not reset the original's workers.
    if loader not in _seen and type(_torch.kept_iterator(loader)) in _torch.ITERATORS:
        _torch.keep_iterator(loader, None)  # Its workers began before `install()`.
    return _watch(original, loader)


def _construct(original: Callable[..., None], loader: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Watch the `__iter__` that the loader's class will use."""
    owner = next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    is_foreign = not owner.__module__.startswith(("torch.utils.data.", "flatload."))
    if is_foreign and owner not in _watched and inspect.isfunction(vars(owner)["__iter__"]):
        _watched.add(owner)
        patches.wrap(owner, "__iter__", _watch)
    original(loader, *arguments, **keywords)


def _watch(original: Callable[[Any], Any], loader: Any) -> Any:
    """Iterate a loader, and say so if that never came to torch's iterator, its own or that of a loader inside it."""
    before, iterator = _requests, original(loader)
    if loader in _seen or before != _requests or not getattr(loader, "num_workers", 0):
        return iterator
    if isinstance(iterator, Generator | itertools.chain):
        return _watch_first(iterator, loader, before)
    # A loader that is its own iterator may ask for torch's at its first batch, so it has until its next epoch.
    if iterator is loader and not vars(loader).get("_has_been_watched"):
        vars(loader)["_has_been_watched"] = True
    elif not is_our_iterator(iterator):
        _decline(loader)
    return iterator


def _watch_first(batches: Iterator[Any], loader: Any, before: int) -> Iterator[Any]:
    first = list(itertools.islice(batches, 1))
    if first and before == _requests:
        _decline(loader)
    while first:
        yield first.pop()
    yield from batches


def _decline(loader: Any) -> None:
    from flatload.loader.engine import Engine

    Engine.of(loader).decline(loader, _OWN_WAY)
