"""Exact resume through the checkpoints of transformers' Trainer, by a callback that `train` is given."""

import os
from collections.abc import Callable
from typing import Any

from flatload.integrations.frameworks import ACCELERATE, TRANSFORMERS, accelerate, checkpoints
from flatload.memory.usage import exists


def patch(module: Any) -> None:
    TRANSFORMERS.wrap(module.Trainer, "train", _train)


def _train(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    callback = None
    with TRANSFORMERS.guard():
        callback = _add_callback(trainer, arguments[0] if arguments else keywords.get("resume_from_checkpoint"))
    try:
        return original(trainer, *arguments, **keywords)
    finally:
        if callback is not None:
            with TRANSFORMERS.guard():
                if callback.is_waiting:
                    del trainer.get_batch_samples
                trainer.remove_callback(callback)


def _add_callback(trainer: Any, folder: Any) -> Any:
    from transformers import TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint

    if folder is True:
        folder = exists(trainer.args.output_dir) and get_last_checkpoint(trainer.args.output_dir)  # type: ignore[no-untyped-call]
    callback = type("FlatloadResume", (_Resume, TrainerCallback), TRANSFORMERS.hooks(_Resume))(trainer, folder)
    # It goes first, so that a callback which uploads the checkpoint finds our file in it.
    trainer.callback_handler.callbacks.insert(0, callback)
    return callback


class _Resume:
    def __init__(self, trainer: Any, folder: Any) -> None:
        self._trainer, self._folder = trainer, folder
        self._rngs: Any = None
        self.is_waiting = False
        """Whether the first batches after a resume have yet to be fetched."""

    @staticmethod
    def _is_ours(loader: Any) -> bool:
        return not ACCELERATE.is_off and accelerate.is_wrapper(loader) and checkpoints.is_ours(loader)

    def on_save(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        if self._is_ours(train_dataloader) and not args.save_only_model and exists(folder):
            with checkpoints.saving():
                # The Trainer keeps an evaluation loader only if its workers are persistent.
                kept = getattr(self._trainer, "_eval_dataloaders", {})
                loaders = {0: train_dataloader} | {name: one for name, one in kept.items() if self._is_ours(one)}
                states = {name: accelerate.state_of(loader) for name, loader in loaders.items()}
                checkpoints.write(folder, {"loaders": states, "rngs": checkpoints.get_rngs()})

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self._folder and self._is_ours(train_dataloader) and not args.ignore_data_skip:
            with checkpoints.loading():
                content = checkpoints.read(self._folder)
                accelerate.load_into(train_dataloader, content["loaders"].pop(0), asked=False, miscounts=True)
                self._fetch_first_with(content["rngs"])
                for name, saved in content["loaders"].items():
                    loader = self._trainer.get_eval_dataloader(None if name == "eval" else name)
                    accelerate.load_into(loader, saved, asked=False)

    def _fetch_first_with(self, rngs: Any) -> None:
        """The Trainer restores the RNGs after it has fetched the first batches, though fetching may draw from them."""

        def get_batch_samples(*arguments: Any, **keywords: Any) -> Any:
            del self._trainer.get_batch_samples
            self.is_waiting = False
            checkpoints.set_rngs(rngs)
            fetched = self._trainer.get_batch_samples(*arguments, **keywords)
            with TRANSFORMERS.guard():
                self._rngs = checkpoints.get_rngs() if fetched[0] else None
            return fetched

        self._trainer.get_batch_samples, self.is_waiting = get_batch_samples, True

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._rngs is not None:
            checkpoints.set_rngs(self._rngs)
            self._rngs = None
