"""Exact resume through Lightning's checkpoints, by a callback that `fit` is given.

Lightning keeps only the first rank's loader state, and no RNGs. So the checkpoint gains an entry with both, by rank.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from flatload._errors import warn
from flatload.distributed import ranks
from flatload.integrations import patches, wrappers
from flatload.integrations.frameworks import checkpoints
from flatload.loader.engine import Engine

_KEY = "flatload"


def patch(module: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")

    def fit(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not any(isinstance(callback, _Resume) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _callback(package))
        return original(trainer, *arguments, **keywords)

    patches.wrap(module.Trainer, "fit", fit)


def _callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type[Any]:
    base = importlib.import_module(f"{package}.callbacks").Callback
    return type("FlatloadResume", (_Resume, base), {"__reduce__": lambda _: (_callback, (package,))})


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
    _saved: dict[str, Any] | None = None
    _rngs: Any = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not (loaders := _training_loaders(trainer)):
            return
        mine, progress = None, trainer.fit_loop.epoch_loop.batch_progress
        with checkpoints.saving():
            is_over = progress.is_last_batch or progress.current.ready >= trainer.num_training_batches
            lasting = _lasting_loaders(trainer)
            content = {
                "training": [_state_of(loader, is_over=is_over) for loader in loaders],
                "validation": {number: _state_of(loader, is_over=True) for number, loader in lasting.items()},
                "over": bool(is_over),
                "rngs": checkpoints.get_rngs(),
            }
            mine = checkpoints.dumps(content)
        everyones = [mine]
        # A checkpoint for an exception may be saved by one rank alone.
        if ranks.has_group() and trainer.world_size > 1 and sys.exception() is None:
            everyones *= dist.get_world_size()
            dist.all_gather_object(everyones, mine)
        checkpoint[_KEY] = everyones

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved, everyones = None, checkpoint.get(_KEY, ())
        if trainer.state.fn != "fit" or not everyones:
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if len(everyones) != trainer.world_size and "combined_loader" in loop:
            return  # Lightning gives the first rank's state to all, and that may be one that suits any number.
        with checkpoints.loading():
            if len(everyones) != trainer.world_size or not all(everyones):
                raise ValueError(f"It has the places of {sum(map(bool, everyones))} of {trainer.world_size} ranks.")
            self._saved = checkpoints.loads(everyones[trainer.global_rank])
            loop.pop("combined_loader", None)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, None
        if saved is None or not (loaders := _training_loaders(trainer)):
            return
        with checkpoints.loading():
            for loader, state in zip(loaders, saved["training"], strict=True):
                if saved["over"]:
                    checkpoints.load_for_next_epoch(loader, state)
                else:
                    Engine.of(loader).load_state_dict(loader, state, otherwise="afresh")
            if saved["over"] and trainer.fit_loop.epoch_loop.restarted_on_train_batch_end:
                _warn_of_last_step(trainer)
            self._rngs = saved["rngs"]
            self._iterate_again(trainer)
            for number, loader in _lasting_loaders(trainer).items():
                if number in saved["validation"]:
                    checkpoints.load_for_next_epoch(loader, saved["validation"][number])

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._rngs is not None:
            checkpoints.set_rngs(self._rngs)
            self._rngs = None

    def _iterate_again(self, trainer: Any) -> None:
        """Lightning has called `iter()` before any hook that could load a state, and may go on with that iterator."""
        loop, stale = trainer.fit_loop.epoch_loop, trainer.fit_loop._combined_loader._iterator
        original = loop.on_run_start

        def on_run_start(fetcher: Any) -> None:
            self.on_train_epoch_start()
            original(fetcher)
            if fetcher.combined_loader._iterator is stale:
                if loop._num_ready_batches_reached():
                    return
                iter(fetcher)
                fetcher.fetched += loop.batch_progress.current.ready
            del loop.on_run_start

        loop.on_run_start = on_run_start


def _warn_of_last_step(trainer: Any) -> None:
    lacks_length = math.isinf(trainer.num_training_batches)
    if lacks_length or trainer.enable_validation:
        lost = "the next epoch of a loader without a length" if lacks_length else "that epoch's validation"
        warn(
            f"The checkpoint was saved at an epoch's last step, and from there Lightning leaves out {lost}. So this "
            f"run may differ from an unbroken one. Resume from a checkpoint of another step, or of the epoch's end."
        )


def _state_of(loader: Any, *, is_over: bool) -> dict[str, Any]:
    engine = Engine.of(loader)
    return engine.state_dict(loader, engine.delivered if is_over else None)
