"""Exact resume through Lightning's checkpoints, by a callback that `fit` is given.

Lightning keeps only the first rank's loader state, and no RNGs. So the checkpoint gains an entry with both, by rank.
Most strategies write only the first rank's checkpoint, so that has every rank's. Some, such as DeepSpeed's ZeRO-3, have
each rank write and read its own, so the others have their own too.
"""

import datetime
import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

from flatload import _torch
from flatload._errors import FlatloadError, warn
from flatload._signals import ordinary
from flatload.distributed import ranks
from flatload.integrations import patches, wrappers
from flatload.integrations.frameworks import LIGHTNING, PYTORCH_LIGHTNING, Integration, checkpoints
from flatload.loader.engine import Engine

_KEY = "flatload"
_ELSEWHERE = "in another rank's file"


def patch(module: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    integration = _integration(package)

    def with_callback(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_added = False
        with integration.guard():
            if not any(isinstance(callback, _Resume) for callback in trainer.callbacks):
                trainer.callbacks.insert(0, _callback(package))
                is_added = True
        try:
            return original(trainer, *arguments, **keywords)
        finally:
            if is_added:  # Scripts look up their own callbacks by position.
                trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, _Resume)]

    integration.wrap(module.Trainer, "fit", with_callback)
    integration.wrap(module.Trainer, "save_checkpoint", with_callback)


def _integration(package: str) -> Integration:
    return PYTORCH_LIGHTNING if package == PYTORCH_LIGHTNING.name else LIGHTNING


def _callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type[Any]:
    base = importlib.import_module(f"{package}.callbacks").Callback
    integration = _integration(package)
    own = {"__reduce__": lambda _: (_callback, (package,)), "_integration": integration}
    return type("FlatloadResume", (_Resume, base), own | integration.hooks(_Resume))


def _loaders(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


def _training_loaders(trainer: Any) -> list[Any]:
    """Return them if the places of all are for us to save."""
    loaders = _loaders(trainer.fit_loop)
    return list(map(wrappers.unwrap, loaders)) if all(map(checkpoints.is_ours, loaders)) else []


def _lasting_loaders(trainer: Any) -> dict[int, Any]:
    """Return the validation loaders whose workers, and so whose RNGs, last from one pass to the next."""
    loaders = enumerate(_loaders(trainer.fit_loop.epoch_loop.val_loop))
    ours = {number: wrappers.unwrap(loader) for number, loader in loaders if checkpoints.is_ours(loader)}
    return {number: loader for number, loader in ours.items() if loader.persistent_workers}


class _Resume:
    _integration: Integration
    _saved: dict[str, Any] | None = None
    _rngs: Any = None
    _patience = 30.0
    """The seconds that the first rank waits for the others' states."""

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not (loaders := _training_loaders(trainer)):
            return
        mine, progress = None, trainer.fit_loop.epoch_loop.batch_progress
        with checkpoints.saving():
            is_over = progress.is_last_batch or progress.current.ready >= trainer.num_training_batches
            unfinished = progress.current.ready - progress.current.processed
            lasting = _lasting_loaders(trainer)
            content = {
                "training": [_last_state(loader) if is_over else _state_of(loader, unfinished) for loader in loaders],
                "validation": {number: _last_state(loader) for number, loader in lasting.items()},
                "over": bool(is_over),
                "rngs": checkpoints.get_rngs(),
            }
            mine = checkpoints.dumps(content)
        checkpoint[_KEY] = [mine]
        if ranks.has_group() and trainer.world_size > 1:
            with checkpoints.saving():
                checkpoint[_KEY] = self._gather(trainer, mine)

    def _gather(self, trainer: Any, mine: bytes | None) -> list[bytes | str | None]:
        """Give the first rank every rank's state. A collective would hang if one rank were to save alone."""
        store, progress = _torch.rendezvous_store(), trainer.fit_loop.epoch_loop.batch_progress
        keys = [f"{_KEY} {progress.total.ready} {rank}" for rank in range(trainer.world_size)]
        if trainer.global_rank:
            store.set(keys[trainer.global_rank], mine or b"")
            return [mine if rank == trainer.global_rank else _ELSEWHERE for rank in range(trainer.world_size)]
        try:
            store.wait(keys[1:], datetime.timedelta(seconds=self._patience if sys.exception() is None else 1))
        except ordinary(RuntimeError):
            self._patience = 1.0
            raise FlatloadError("The other ranks didn't save this checkpoint too. Save it in every rank.") from None
        others = [store.get(key) or None for key in keys[1:]]
        for key in keys[1:]:
            store.delete_key(key)
        return [mine, *others]

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved, everyones = None, checkpoint.get(_KEY)
        if trainer.state.fn != "fit" or everyones is None or not patches.resumes:
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if len(everyones) not in (0, trainer.world_size) and "combined_loader" in loop:
            return  # Lightning gives the first rank's state to all, and that may be one that suits any number.
        with checkpoints.loading():
            if len(everyones) != trainer.world_size or not all(everyones):
                raise ValueError(f"It has the places of {sum(map(bool, everyones))} of {trainer.world_size} ranks.")
            if (mine := everyones[trainer.global_rank]) == _ELSEWHERE:
                raise ValueError(f"Rank {trainer.global_rank} was given a file that another rank saved for itself.")
            self._saved = checkpoints.loads(mine)
            loop.pop("combined_loader", None)
            if not self._saved["over"] and not hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end"):
                _complete_step(checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, None
        if saved is None or not (loaders := _training_loaders(trainer)):
            return
        with checkpoints.loading():
            is_reloading = saved["over"] and trainer.fit_loop._should_reload_train_dl
            for loader, state in () if is_reloading else zip(loaders, saved["training"], strict=True):
                if saved["over"]:
                    checkpoints.load_for_next_epoch(loader, state)
                else:
                    Engine.of(loader).load_state_dict(loader, state, otherwise="afresh")
            # Lightning tells this from 2.5 on.
            if saved["over"] and getattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end", False):
                _warn_of_last_step(trainer)
            self._rngs = saved["rngs"]
            self._iterate_again(trainer)
            if is_reloading:  # The new loader is built before the next hook.
                self.on_train_epoch_start()
            for number, loader in _lasting_loaders(trainer).items():
                if number in saved["validation"]:
                    checkpoints.load_for_next_epoch(loader, saved["validation"][number])

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._rngs is not None:
            checkpoints.set_rngs(self._rngs)
            self._rngs = None

    def _iterate_again(self, trainer: Any) -> None:
        """Lightning has called `iter()` before any hook that could load a state, and may go on with that iterator."""
        loop = trainer.fit_loop.epoch_loop
        original = loop.on_run_start

        def on_run_start(fetcher: Any, *arguments: Any, **keywords: Any) -> None:
            self.on_train_epoch_start()
            stale, is_stale = None, False
            with self._integration.guard():
                stale = trainer.fit_loop._combined_loader._iterator
            original(fetcher, *arguments, **keywords)
            with self._integration.guard():
                is_same = trainer.fit_loop._combined_loader._iterator is stale
                if is_same and loop._num_ready_batches_reached():
                    _warn_of_extra_step(trainer)
                    return
                is_stale, ready = is_same, loop.batch_progress.current.ready
            del loop.on_run_start
            if is_stale:
                iter(fetcher)  # An error here is the loader's, so it isn't guarded.
                with self._integration.guard():
                    fetcher.fetched += ready

        loop.on_run_start = on_run_start


def _complete_step(progress: dict[str, Any]) -> None:
    """Count the step that a checkpoint was saved after, as Lightning does from 2.5. Its batch won't come again."""
    for counts in (progress["total"], progress["current"]):
        counts["completed"] = counts["processed"]


def _warn_of_extra_step(trainer: Any) -> None:
    if not trainer.fit_loop.epoch_loop.done and not trainer.enable_validation:
        warn(
            "With max_steps and no validation, Lightning adds a step to the epoch that the checkpoint had finished, "
            "so this run differs from an unbroken one. Use max_epochs, or resume from a checkpoint in the middle of an "
            "epoch."
        )


def _warn_of_last_step(trainer: Any) -> None:
    lacks_length = math.isinf(trainer.num_training_batches)
    if lacks_length or trainer.enable_validation:
        lost = "the next epoch of a loader without a length" if lacks_length else "that epoch's validation"
        warn(
            f"The checkpoint was saved at an epoch's last step, and from there Lightning leaves out {lost}. So this "
            f"run may differ from an unbroken one. Resume from a checkpoint of another step, or of the epoch's end."
        )


def _last_state(loader: Any) -> dict[str, Any]:
    return Engine.of(loader).state_dict(loader, Engine.of(loader).delivered)


def _state_of(loader: Any, unfinished: int) -> dict[str, Any]:
    """Return the state before the steps that are unfinished, which Lightning makes again."""
    state = wrappers.state_through_wrapper(loader)
    return Engine.of(loader).state_dict(loader, max(state["delivered"] - unfinished, 0)) if unfinished else state
