"""Keeping our loader through Accelerate's `prepare`, and resuming exactly through its checkpoints.

`skip_first_batches` builds a new loader that reads past the first batches. If the loader that it was made from has a
loaded state at that very place, it gives that one's batches instead.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypedDict

from flatload._errors import FlatloadError, warn
from flatload._lifetime import WeakKeys
from flatload._signals import ordinary
from flatload.integrations import serving, wrappers
from flatload.integrations.frameworks import ACCELERATE, TORCHDATA, checkpoints, telling
from flatload.integrations.frameworks.rebuilding import keep_options
from flatload.loader.checkpoint.plain import parse
from flatload.loader.data_loader import DataLoader
from flatload.loader.engine import Engine
from flatload.loader.options import LoaderOptions, own_options
from flatload.objects.code import package_of
from flatload.objects.walk import instance_dict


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


_records = WeakKeys[WrapperRecord]()
_Summary = TypedDict("_Summary", {"epoch": int, "taken": int, "over": bool, "left": bool, "next epoch": int})


def _record_of(wrapper: Any) -> WrapperRecord:
    if (record := _records.get(wrapper)) is None:
        record = _records[wrapper] = WrapperRecord()
    return record


def is_wrapper(value: Any) -> bool:
    return "accelerate" in wrappers.libraries_of(value) and hasattr(type(value), "set_epoch")


def patch_loaders(module: Any) -> None:
    for holder, name, wrapper in (
        (module.DataLoaderAdapter, "__init__", _construct),
        (module.DataLoaderAdapter, "state_dict", _for_our_class(state_of)),
        (module.DataLoaderAdapter, "load_state_dict", _for_our_class(load_into)),
        # It would take our loader's state at every batch, though `state_of` can take it when it is wanted.
        (module.DataLoaderAdapter, "_update_state_dict", _for_our_class(lambda wrapper: None)),
        (module.DataLoaderShard, "__iter__", _iterate),
        (module.DataLoaderDispatcher, "__iter__", _iterate),
    ):
        ACCELERATE.wrap(holder, name, wrapper, lasting=True)
    _ = module.DataLoaderDispatcher._fetch_batches  # Without it, `telling` couldn't count the batches of a step.
    keep_options(module, "skip_first_batches")  # Of a loader that wasn't prepared, it makes one of torch's.


def patch_accelerator(module: Any) -> None:
    ACCELERATE.wrap(module.Accelerator, "save_state", _save_state)
    ACCELERATE.wrap(module.Accelerator, "load_state", _load_state)


def _for_our_class(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(original: Callable[..., Any], wrapper: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if wrappers.is_our_class(getattr(wrapper, "base_dataloader", None)):
            return function(wrapper, *arguments, *keywords.values())
        return original(wrapper, *arguments, **keywords)

    return method


def _require_on() -> None:
    if ACCELERATE.is_off:
        raise FlatloadError(
            f"A loader's place can't be saved or loaded through this Accelerate's wrappers. flatload serves "
            f"accelerate{ACCELERATE.versions}, so install one of those."
        )


def state_of(wrapper: Any) -> dict[str, Any]:
    _require_on()
    wrapper, _ = _record_of(wrapper).skipping or (wrapper, 0)
    if (record := _record_of(wrapper)).loaded:
        return dict(record.loaded.state)
    latest, loader = record.latest or Pass(), wrapper.base_dataloader
    if latest.is_lost or (latest.outer and latest.outer.is_open and not latest.is_open):
        raise FlatloadError(
            "This epoch's batches come from skip_first_batches without a restored place, or the loader was iterated a "
            "second time during it. Its place is known again from the next epoch."
        )
    engine = Engine.of(loader)
    state = engine.state_dict(loader, engine.delivered) if latest.is_over else wrappers.state_through_wrapper(loader)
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
    _require_on()
    loader, engine, record = wrapper.base_dataloader, Engine.of(wrapper.base_dataloader), _record_of(wrapper)
    record.latest = record.loaded = record.failure = None
    if "accelerate" not in state:
        engine.load_state_dict(loader, state)
        return
    (saved,) = parse(state["accelerate"], tuple[_Summary], "state['accelerate']")
    if saved["over"]:
        checkpoints.load_for_next_epoch(loader, state)
    else:
        engine.load_state_dict(loader, state, otherwise=None if asked else "skip")
    wrapper.iteration = saved["next epoch" if saved["over"] else "epoch"]
    record.loaded = Loaded(state, needs_skip=not asked)
    record.miscounts |= miscounts


def _construct(original: Callable[..., None], wrapper: Any, dataset: Any, /, *more: Any, **keywords: Any) -> None:
    """Build a wrapper's inner loader. If the wrapper is being made from a loader of ours, that is ours too."""
    ours = None
    with ACCELERATE.guard():
        caller = _rebuilding_call()
        if caller and caller.f_code.co_name == "skip_first_batches":
            _record_of(wrapper).skipping = caller.f_locals["dataloader"], caller.f_locals["num_batches"]
        source = caller and caller.f_locals["dataloader"]
        source = source.base_dataloader if source is not None and is_wrapper(source) else source
        ours = source if wrappers.has_our_options(source) else None
    if ours is None:
        return original(wrapper, dataset, *more, **keywords)
    is_stateful, keywords["use_stateful_dataloader"] = keywords.get("use_stateful_dataloader", False), False
    original(wrapper, dataset, *more, **keywords)
    del keywords["use_stateful_dataloader"]
    wrapper.use_stateful_dataloader, options = is_stateful, LoaderOptions.of(ours)
    if is_stateful and not (options.seeded or options.threaded or (options.asked_by_name() and not ours.num_workers)):
        # torchdata draws its seeds at other moments, and the program's checkpoints have its format, so keep both.
        wrapper.base_dataloader = _stateful_loader(dataset, keywords, own_options(ours))
        wrapper.dl_state_dict = wrapper.base_dataloader.state_dict()
    else:
        wrapper.base_dataloader = DataLoader(dataset, **keywords, **own_options(ours))
    return None


def _rebuilding_call() -> FrameType | None:
    """Return the frame of Accelerate's function that is making a wrapper from another loader, which it doesn't pass."""
    frame = sys._getframe().f_back
    while frame and (frame.f_code.co_name == "__init__" or package_of(frame.f_globals.get("__name__")) == "flatload"):
        frame = frame.f_back
    is_accelerates = frame and frame.f_globals.get("__name__") == "accelerate.data_loader"
    return frame if frame and is_accelerates and "dataloader" in frame.f_code.co_varnames else None


def _stateful_loader(dataset: Any, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    from flatload.integrations.frameworks.torchdata import StatefulLoader

    if cause := TORCHDATA.why_unknown("torchdata"):
        TORCHDATA.switch_off(cause)
    if cause or not arguments.get("num_workers"):
        return StatefulDataLoader(dataset, **arguments)
    loader = StatefulLoader(dataset, **arguments)
    instance_dict(loader).update(options)
    return loader


def _iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    with ACCELERATE.guard():
        if serving.is_on() or wrappers.is_our_class(wrapper.base_dataloader):
            # All that `_follow` reads.
            _ = wrapper.base_dataloader, wrapper.iteration, wrapper.end_of_dataloader, wrapper.skip_batches
            return _follow(original, wrapper)
    return original(wrapper)


def _follow(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    """Yield a wrapper's batches, from a loaded place if there is one, and count those that the loop has had."""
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
    record.latest, source.iteration, is_resumed = current, current.epoch, current.taken > 0
    try:
        for batch in telling.reading_ahead(original(source), source.skip_batches):
            current.taken, current.is_over = current.taken + 1, source.end_of_dataloader
            if record.latest and record.latest is not current:
                record.latest.is_lost = True
            if is_resumed and current.is_over:
                _warn_of_padding(source)
            yield batch
        current.is_over, current.outer = True, None
    finally:  # This runs as an unfinished iterator dies. It makes no call, so no signal handler can run in it.
        current.is_open = False
        wrapper.iteration = source.iteration


@ACCELERATE.hook
def _warn_of_padding(wrapper: Any) -> None:
    if "slice_fn" in vars(wrapper) and not wrapper._drop_last and wrapper.remainder % wrapper.state.num_processes:
        warn(
            "The epoch's last step has too few samples for the ranks, and Accelerate's dispatcher pads it from the "
            "first batch since the resume. So that step differs from an unbroken run's. To avoid that, pass "
            "drop_last=True."
        )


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
    """Return those whose places are for us to save. Accelerate itself saves those that it was told are stateful."""
    numbered = ((number, one) for number, one in enumerate(accelerator._dataloaders) if is_wrapper(one))
    return {number: one for number, one in numbered if checkpoints.is_ours(one) and not one.use_stateful_dataloader}


def _save_state(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    @ACCELERATE.hook
    def save(models: Any, weights: Any, folder: str) -> None:
        if loaders := _loaders_of(accelerator):
            with checkpoints.saving():
                checkpoints.write(folder, {"loaders": {number: state_of(one) for number, one in loaders.items()}})

    with contextlib.ExitStack() as hooks:
        with ACCELERATE.guard():
            hooks.enter_context(accelerator.register_save_state_pre_hook(save))
        return original(accelerator, *arguments, **keywords)


def _load_state(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    @ACCELERATE.hook
    def load(models: Any, folder: str) -> None:
        states = functools.cache(lambda: checkpoints.read(folder)["loaders"])
        for number, wrapper in _loaders_of(accelerator).items():
            if _record_of(wrapper).loaded:  # An earlier checkpoint's place mustn't remain if this one has none.
                load_into(wrapper, {})
            try:
                load_into(wrapper, states()[number], asked=False)
            except ordinary(Exception) as error:
                if checkpoints.has_only_other_ranks(folder):  # Those ranks restore theirs even if nothing is skipped.
                    checkpoints.warn_unrestored(checkpoints.describe(error))
                else:
                    _record_of(wrapper).failure = checkpoints.describe(error)

    with contextlib.ExitStack() as hooks:
        with ACCELERATE.guard():
            hooks.enter_context(accelerator.register_load_state_pre_hook(load))
        return original(accelerator, *arguments, **keywords)
