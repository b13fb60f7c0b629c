"""Exact resume through the checkpoints of transformers' Trainer, by a callback that `train` is given.

The Trainer doesn't tell callbacks of the checkpoint that it makes on preemption. So ours is saved with the RNGs, which
every checkpoint has that can be resumed from.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from flatload._errors import FlatloadError
from flatload._signals import ordinary
from flatload.integrations.frameworks import ACCELERATE, TRANSFORMERS, accelerate, checkpoints
from flatload.memory.usage import exists


def patch(module: Any) -> None:
    TRANSFORMERS.wrap(module.Trainer, "train", _train)
    TRANSFORMERS.wrap(module.Trainer, "_save_rng_state", _save_rng_state)


def _train(original: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    with contextlib.ExitStack() as undo:
        with TRANSFORMERS.guard():
            _add_callback(trainer, arguments[0] if arguments else keywords.get("resume_from_checkpoint"), undo)
        return original(trainer, *arguments, **keywords)


def _add_callback(trainer: Any, folder: Any, undo: contextlib.ExitStack) -> None:
    from transformers import TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint

    if folder is True:
        folder = exists(trainer.args.output_dir) and get_last_checkpoint(trainer.args.output_dir)  # type: ignore[no-untyped-call]
    callback = type("FlatloadResume", (_Resume, TrainerCallback), TRANSFORMERS.hooks(_Resume))(trainer, folder)
    # It goes first, so that it knows a step has begun or ended before another callback saves a checkpoint.
    trainer.callback_handler.callbacks.insert(0, callback)
    undo.callback(trainer.callback_handler.pop_callback, callback)
    if folder or callback.saves_in_steps:  # It goes on the instance, since subclasses override the method.
        held, fetch = vars(trainer), trainer.get_batch_samples
        if "get_batch_samples" in held:
            undo.callback(held.update, get_batch_samples=fetch)
        held["get_batch_samples"] = functools.partial(callback.fetch, fetch)
        undo.callback(held.pop, "get_batch_samples", None)


def _save_rng_state(original: Callable[..., Any], trainer: Any, output_dir: str, *more: Any, **keywords: Any) -> Any:
    result = original(trainer, output_dir, *more, **keywords)
    with TRANSFORMERS.guard():
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, _Resume):
                callback.save(output_dir)
    return result


class _Resume:
    def __init__(self, trainer: Any, folder: Any) -> None:
        self._trainer, self._folder = trainer, folder
        self.saves_in_steps = getattr(trainer.args, "enable_jit_checkpoint", False)
        """Whether a checkpoint may come in the middle of a step, which a resume then makes again."""
        self._loader: Any = None
        self._rngs: Any = None
        """After a resume: the RNGs that the first fetch is to find, and then those that the first step is to."""
        self._is_in_step = False
        self._before_step: dict[str, Any] | str = "It was saved in the middle of a step."
        """What to save during a step, or why there is nothing."""

    @staticmethod
    def _is_ours(loader: Any) -> bool:
        return not ACCELERATE.is_off and accelerate.is_wrapper(loader) and checkpoints.is_ours(loader)

    def _content(self) -> dict[str, Any]:
        # The Trainer keeps an evaluation loader only if its workers are persistent.
        kept = getattr(self._trainer, "_eval_dataloaders", {})
        loaders = {0: self._loader} | {name: one for name, one in kept.items() if self._is_ours(one)}
        states = {name: accelerate.state_of(loader) for name, loader in loaders.items()}
        return {"loaders": states, "rngs": checkpoints.get_rngs()}

    def save(self, folder: str) -> None:
        if self._is_ours(self._loader):
            with checkpoints.saving():
                if isinstance(content := self._before_step if self._is_in_step else self._content(), str):
                    raise FlatloadError(content)
                checkpoints.write(folder, content)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._loader = train_dataloader
        if self._folder and self._is_ours(train_dataloader) and not args.ignore_data_skip:
            with checkpoints.loading():
                content = checkpoints.read(self._folder)
                accelerate.load_into(train_dataloader, content["loaders"].pop(0), asked=False, miscounts=True)
                self._rngs = content["rngs"]
                for name, saved in content["loaders"].items():
                    loader = self._trainer.get_eval_dataloader(None if name == "eval" else name)
                    accelerate.load_into(loader, saved, asked=False)

    def fetch(self, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The Trainer restores the RNGs after it has fetched the first batches, though fetching may draw from them."""
        rngs, self._rngs = self._rngs, None
        if rngs is not None:
            checkpoints.set_rngs(rngs)
        if self.saves_in_steps and self._is_ours(self._loader):
            try:
                self._before_step = self._content()
            except ordinary(Exception) as error:
                self._before_step = str(error)
        fetched = original(*arguments, **keywords)
        if rngs is not None:
            with TRANSFORMERS.guard():
                self._rngs = checkpoints.get_rngs() if fetched[0] else None
        return fetched

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_in_step = True
        if self._rngs is not None:
            checkpoints.set_rngs(self._rngs)
            self._rngs = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._is_in_step = False
