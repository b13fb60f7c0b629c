"""Exact resume through Accelerate's `save_state`, `load_state` and `skip_first_batches`.

`skip_first_batches` builds a new loader that reads past the first batches. If the loader that it was made from has a
loaded state at that very place, it gives that one's batches instead.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flatload._errors import FlatloadError, warn
from flatload.integrations import patches, wrappers
from flatload.integrations.frameworks import checkpoints
from flatload.loader.engine import Engine


@dataclass
class Pass:
    """How far the training loop has got through one of Accelerate's wrappers."""

    epoch: int = -1
    taken: int = 0
    is_over: bool = True
    """Whether the loop has had the last batch, or has never begun."""
    is_open: bool = False
    is_lost: bool = False
    """Whether the loop's batches come from some other iterator than the loader's latest."""
    outer: "Pass | None" = None
    """A pass that was under way when this one began."""


@dataclass
class Loaded:
    """A loaded state that no pass has taken up yet."""

    state: Mapping[str, Any]
    needs_skip: bool
    """Whether only `skip_first_batches` takes it up. A script may skip by itself, or mean to start afresh."""


_passes: "weakref.WeakKeyDictionary[Any, Pass]" = weakref.WeakKeyDictionary()
_loaded: "weakref.WeakKeyDictionary[Any, Loaded]" = weakref.WeakKeyDictionary()
_failures: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
"""Why `load_state` couldn't restore a wrapper. That matters only if the script goes on to skip batches."""
_copies: "weakref.WeakKeyDictionary[Any, tuple[Any, int]]" = weakref.WeakKeyDictionary()
"""For each result of `skip_first_batches`: its two arguments."""
_miscounted: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The wrappers whose caller may give wrong numbers of epochs and batches, as the Trainer does for a stream."""


def is_wrapper(value: Any) -> bool:
    return "accelerate" in wrappers.libraries_of(value) and hasattr(type(value), "set_epoch")


def patch_loaders(module: Any) -> None:
    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
        patches.wrap(kind, "__init__", _construct)
        patches.wrap(kind, "__iter__", _iterate)


def patch_accelerator(module: Any) -> None:
    patches.wrap(module.Accelerator, "save_state", _save_state)
    patches.wrap(module.Accelerator, "load_state", _load_state)


def state_of(wrapper: Any) -> dict[str, Any]:
    if wrapper in _loaded:
        return dict(_loaded[wrapper].state)
    latest, loader = _passes.get(wrapper, Pass()), wrapper.base_dataloader
    if latest.is_lost or (latest.outer and latest.outer.is_open and not latest.is_open):
        raise FlatloadError(
            "This epoch's batches come from skip_first_batches without a restored place, or the loader was iterated a "
            "second time during it. Its place is known again from the next epoch."
        )
    # The first rank's dispatcher reads a batch for every rank, and the other ranks' read none.
    each = 1 if vars(wrapper).get("split_batches", True) else wrapper.state.num_processes
    engine = Engine.of(loader)
    state = engine.state_dict(
        loader, engine.delivered if latest.is_over else min(latest.taken * each, engine.delivered)
    )
    summary = {
        "epoch": latest.epoch,
        "taken": latest.taken,
        "over": latest.is_over,
        "left": not latest.is_open,
        "next epoch": wrapper.iteration + latest.is_open,
    }
    return {**state, "accelerate": (summary,)}


def load_into(wrapper: Any, state: Mapping[str, Any], *, asked: bool = True, miscounts: bool = False) -> None:
    """Load a result of `state_of`. Unless the user `asked` for it, a restore that fails its check only warns."""
    loader, engine = wrapper.base_dataloader, Engine.of(wrapper.base_dataloader)
    for known in (_passes, _loaded, _failures):
        known.pop(wrapper, None)
    if "accelerate" not in state:
        engine.load_state_dict(loader, state)
        return
    (saved,) = state["accelerate"]
    if saved["over"]:
        checkpoints.load_for_next_epoch(loader, state)
    else:
        engine.load_state_dict(loader, state, otherwise=None if asked else "skip")
    wrapper.iteration = saved["next epoch" if saved["over"] else "epoch"]
    _loaded[wrapper] = Loaded(state, needs_skip=not asked)
    if miscounts:
        _miscounted.add(wrapper)


def _construct(original: Callable[..., None], wrapper: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(wrapper, *arguments, **keywords)
    caller = sys._getframe(2)
    if caller.f_code.co_name == "skip_first_batches":
        _copies[wrapper] = caller.f_locals["dataloader"], caller.f_locals["num_batches"]


def _iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    source, skipped = _copies.get(wrapper, (wrapper, 0))
    saved = _loaded[source].state["accelerate"][0] if source in _loaded else None
    if saved and saved["over"] and skipped and (skipped == saved["taken"] or source in _miscounted):
        return  # The state was saved with the epoch's last batch, and is kept for the next.
    if skipped and source in _failures:
        checkpoints.warn_unrestored(_failures.pop(source))
    current = _take_up(source, skipped) if saved else None
    if current is None and source is not wrapper:
        _passes[source] = Pass(is_lost=True)
        yield from original(wrapper)
        return
    previous = _passes.get(source, Pass())
    if current is None or not current.taken:
        earliest = (saved["epoch"] if saved else previous.epoch) + 1 if source in _miscounted else 0
        current = Pass(max(wrapper.iteration, earliest))
    current.is_open, current.is_over = True, False
    current.outer, previous.outer = previous if previous.is_open else previous.outer, None
    _passes[source], source.iteration = current, current.epoch
    try:
        for batch in original(source):
            current.taken, current.is_over = current.taken + 1, source.end_of_dataloader
            if (latest := _passes.get(source, current)) is not current:
                latest.is_lost = True
            yield batch
        current.is_over, current.outer = True, None
    finally:
        current.is_open = False
        wrapper.iteration = source.iteration


def _take_up(source: Any, skipped: int) -> Pass | None:
    """Use a loaded state for a pass that skips this many batches. Return None if it can't be used."""
    loaded, loader = _loaded.pop(source), source.base_dataloader
    (saved,), miscounts = loaded.state["accelerate"], source in _miscounted
    if not saved["over"] and (skipped == saved["taken"] or (miscounts if skipped else not loaded.needs_skip)):
        return Pass(saved["epoch"], saved["taken"])
    if not skipped and (saved["over"] or saved["left"] or miscounts):
        if not saved["over"]:
            checkpoints.load_for_next_epoch(loader, loaded.state)
        return Pass()
    warn(
        f"The checkpoint was saved after {saved['taken']} batches of an epoch, but {skipped} are being skipped. So the "
        f"loader's place isn't restored. To resume exactly, iterate skip_first_batches(loader, {saved['taken']})."
    )
    Engine.of(loader).load_state_dict(loader, {})
    return None


def _loaders_of(accelerator: Any) -> dict[int, Any]:
    numbered = enumerate(accelerator._dataloaders)
    return {number: loader for number, loader in numbered if is_wrapper(loader) and checkpoints.is_ours(loader)}


def _save_state(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    def save(models: Any, weights: Any, folder: str) -> None:
        if loaders := _loaders_of(accelerator):
            with checkpoints.saving():
                checkpoints.write(folder, {"loaders": {number: state_of(one) for number, one in loaders.items()}})

    with accelerator.register_save_state_pre_hook(save):
        return original(accelerator, *arguments, **keywords)


def _load_state(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    def load(models: Any, folder: str) -> None:
        for number, loader in _loaders_of(accelerator).items():
            try:
                load_into(loader, checkpoints.read(folder)["loaders"][number], asked=False)
            except Exception as error:
                _failures[loader] = checkpoints.describe(error)

    with accelerator.register_load_state_pre_hook(load):
        return original(accelerator, *arguments, **keywords)
