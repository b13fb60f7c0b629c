"""Exact resume through Accelerate's `save_state`, `load_state` and `skip_first_batches`.

`skip_first_batches` builds a new loader that reads past the first batches. If the loader that it was made from has a
loaded state at that very place, it gives that one's batches instead.
"""

import functools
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


@dataclass
class WrapperRecord:
    """What we know of one of Accelerate's wrappers."""

    latest: Pass | None = None
    loaded: Loaded | None = None
    failure: str | None = None
    """Why `load_state` couldn't restore it. That matters only if the script goes on to skip batches."""
    skipping: tuple[Any, int] | None = None
    """For a result of `skip_first_batches`: that function's two arguments."""
    miscounts: bool = False
    """Whether its caller may give wrong numbers of epochs and batches, as the Trainer does for a stream."""


_records: "weakref.WeakKeyDictionary[Any, WrapperRecord]" = weakref.WeakKeyDictionary()


def _record_of(wrapper: Any) -> WrapperRecord:
    return _records.setdefault(wrapper, WrapperRecord())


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
    if (record := _record_of(wrapper)).loaded:
        return dict(record.loaded.state)
    latest, loader = record.latest or Pass(), wrapper.base_dataloader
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
    loader, engine, record = wrapper.base_dataloader, Engine.of(wrapper.base_dataloader), _record_of(wrapper)
    record.latest = record.loaded = record.failure = None
    if "accelerate" not in state:
        engine.load_state_dict(loader, state)
        return
    (saved,) = state["accelerate"]
    if saved["over"]:
        checkpoints.load_for_next_epoch(loader, state)
    else:
        engine.load_state_dict(loader, state, otherwise=None if asked else "skip")
    wrapper.iteration = saved["next epoch" if saved["over"] else "epoch"]
    record.loaded = Loaded(state, needs_skip=not asked)
    record.miscounts |= miscounts


def _construct(original: Callable[..., None], wrapper: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(wrapper, *arguments, **keywords)
    caller = sys._getframe(2)
    if caller.f_code.co_name == "skip_first_batches":
        _record_of(wrapper).skipping = caller.f_locals["dataloader"], caller.f_locals["num_batches"]


def _iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    source, skipped = _record_of(wrapper).skipping or (wrapper, 0)
    record = _record_of(source)
    saved = record.loaded.state["accelerate"][0] if record.loaded else None
    if saved and saved["over"] and skipped and (skipped == saved["taken"] or record.miscounts):
        return  # The state was saved with the epoch's last batch, and is kept for the next.
    if skipped and (failure := record.failure):
        record.failure = None
        checkpoints.warn_unrestored(failure)
    loaded, record.loaded = record.loaded, None
    current = _take_up(loaded, source.base_dataloader, skipped, miscounts=record.miscounts) if loaded else None
    if current is None and source is not wrapper:
        record.latest = Pass(is_lost=True)
        yield from original(wrapper)
        return
    previous = record.latest or Pass()
    if current is None or not current.taken:
        earliest = (saved["epoch"] if saved else previous.epoch) + 1 if record.miscounts else 0
        current = Pass(max(wrapper.iteration, earliest))
    current.is_open, current.is_over = True, False
    current.outer, previous.outer = previous if previous.is_open else previous.outer, None
    record.latest, source.iteration = current, current.epoch
    try:
        for batch in original(source):
            current.taken, current.is_over = current.taken + 1, source.end_of_dataloader
            if record.latest and record.latest is not current:
                record.latest.is_lost = True
            yield batch
        current.is_over, current.outer = True, None
    finally:
        current.is_open = False
        wrapper.iteration = source.iteration


def _take_up(loaded: Loaded, loader: Any, skipped: int, *, miscounts: bool) -> Pass | None:
    """Use a loaded state for a pass that skips this many batches. Return None if it can't be used."""
    (saved,) = loaded.state["accelerate"]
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
        states = functools.cache(lambda: checkpoints.read(folder)["loaders"])
        for number, wrapper in _loaders_of(accelerator).items():
            if _record_of(wrapper).loaded:  # An earlier checkpoint's place mustn't remain if this one has none.
                load_into(wrapper, {})
            try:
                load_into(wrapper, states()[number], asked=False)
            except Exception as error:
                _record_of(wrapper).failure = checkpoints.describe(error)

    with accelerator.register_load_state_pre_hook(load):
        return original(accelerator, *arguments, **keywords)
