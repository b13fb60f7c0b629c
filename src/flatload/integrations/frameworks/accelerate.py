"""Exact resume through Accelerate's `save_state`, `load_state` and `skip_first_batches`.

`skip_first_batches` builds a new loader that reads past the first batches. If the loader that it was made from has a
loaded state at that very place, it gives that one's batches instead.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flatload import _torch
from flatload._errors import warn
from flatload.integrations import patches, wrappers
from flatload.integrations.frameworks import checkpoints
from flatload.loader.engine import Engine


@dataclass
class Place:
    """How far the training loop has got through one of Accelerate's wrappers."""

    epoch: int = -1
    taken: int = 0
    is_open: bool = False
    is_loaded: bool = False
    """Whether this describes a loaded state, which no pass has taken up yet."""
    needs_skip: bool = False
    """Whether only `skip_first_batches` takes it up. A script may skip by itself, or mean to start afresh."""
    trusts_skip: bool = False
    """Whether the caller's counts of epochs and batches may be wrong, as the Trainer's are for a stream."""


_places: "weakref.WeakKeyDictionary[Any, Place]" = weakref.WeakKeyDictionary()


def is_wrapper(value: Any) -> bool:
    return "accelerate" in wrappers.libraries_of(value) and hasattr(type(value), "set_epoch")


def patch_loaders(module: Any) -> None:
    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
        patches.wrap(kind, "__iter__", _iterate)


def patch_accelerator(module: Any) -> None:
    patches.wrap(module.Accelerator, "save_state", _save_state)
    patches.wrap(module.Accelerator, "load_state", _load_state)


def state_of(wrapper: Any) -> dict[str, Any]:
    place, loader = _places.get(wrapper, Place()), wrapper.base_dataloader
    is_over = not place.is_open or (wrapper.end_of_dataloader and not place.is_loaded)
    # The first rank's dispatcher reads a batch for every rank.
    each = wrapper.state.num_processes if not vars(wrapper).get("split_batches", True) else 1
    is_reading = not is_over and not place.is_loaded and Engine.of(loader).delivered > 0
    state = Engine.of(loader).state_dict(loader, place.taken * each if is_reading else Engine.of(loader).delivered)
    following = wrapper.iteration + (place.is_open and not place.is_loaded)
    summary = {"epoch": place.epoch, "taken": place.taken, "over": is_over, "next epoch": following}
    return {**state, "accelerate": (summary,)}


def load_into(wrapper: Any, state: Mapping[str, Any], *, asked: bool = True, trusts_skip: bool = False) -> None:
    """Load a result of `state_of`. Unless the user `asked` for it, a restore that fails its check only warns."""
    loader, engine = wrapper.base_dataloader, Engine.of(wrapper.base_dataloader)
    _places.pop(wrapper, None)
    if "accelerate" not in state:
        engine.load_state_dict(loader, state)
        return
    (saved,) = state["accelerate"]
    if saved["over"]:
        checkpoints.load_for_next_epoch(loader, state)
    else:
        engine.load_state_dict(loader, state, otherwise=None if asked else "skip")
    wrapper.iteration = saved["next epoch" if saved["over"] else "epoch"]
    _places[wrapper] = Place(saved["epoch"], saved["taken"], not saved["over"], True, not asked, trusts_skip)


def _skipped_by(wrapper: Any) -> int:
    samplers = wrapper.batch_sampler, wrapper.sampler
    counts = (sampler.skip_batches for sampler in samplers if type(sampler).__name__ == "SkipBatchSampler")
    return int(next(counts, wrapper.skip_batches))


def _source_of(wrapper: Any) -> Any:
    """Return the wrapper with a loaded state that `skip_first_batches` made this one from, or else this one."""
    if wrapper in _places:
        return wrapper
    batcher = next((one for one in (wrapper.batch_sampler, wrapper.sampler) if hasattr(one, "skip_batches")), None)
    for source, place in _places.items():
        if place.is_loaded and source.dataset is wrapper.dataset and type(source) is type(wrapper):
            is_copy = batcher is not None and any(
                batcher.batch_sampler is own for own in (source.batch_sampler, source.sampler)
            )
            if is_copy or (batcher is None and _torch.is_iterable(source.base_dataloader)):
                return source
    return wrapper


def _iterate(original: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    source, skipped = _source_of(wrapper), _skipped_by(wrapper)
    place = _places.setdefault(source, Place())
    if place.is_loaded and skipped and not place.is_open and (place.trusts_skip or skipped == place.taken):
        return  # The state was saved with the epoch's last batch, and is kept for the next.
    if place.is_loaded and not _fits(place, skipped):
        warn(
            f"The checkpoint was saved after {place.taken} batches of an epoch, but {skipped} are being skipped. So "
            f"the loader's place isn't restored. To resume exactly, iterate skip_first_batches(loader, {place.taken})."
        )
        Engine.of(source.base_dataloader).load_state_dict(source.base_dataloader, {})
        _places[source] = Place()
        source, place = wrapper, _places.setdefault(wrapper, Place())
    if place.is_loaded and place.is_open:
        source.iteration = place.epoch
    else:
        source.iteration = max(wrapper.iteration, place.epoch + 1 if place.trusts_skip else 0)
        place.taken = 0
    place.epoch, place.is_open, place.is_loaded = source.iteration, True, False
    place = _places[source] = Place(**vars(place))  # An abandoned pass may be closed after this one has begun.
    try:
        for batch in original(source):
            place.taken += 1
            yield batch
    finally:
        place.is_open = False
        wrapper.iteration = source.iteration


def _fits(place: Place, skipped: int) -> bool:
    if not place.is_open:
        return not skipped
    return skipped == place.taken or (place.trusts_skip if skipped else not place.needs_skip)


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
        if loaders := _loaders_of(accelerator):
            with checkpoints.loading():
                for number, state in checkpoints.read(folder)["loaders"].items():
                    if number in loaders:
                        load_into(loaders[number], state, asked=False)

    with accelerator.register_load_state_pre_hook(load):
        return original(accelerator, *arguments, **keywords)
