"""An executor runs tasks: in the consumer itself, in threads or in processes."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from flatload._errors import FlatloadError
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.sampling.index_log import IndexLog
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask


class Opening(NamedTuple):
    """What a plan has the workers start with."""

    base_seed: int
    slots: list[SlotState]
    index_log: IndexLog
    expected_samples: Callable[[], int | None]
    """Says how many samples an epoch will probably have, if there is a way to guess."""
    resumes: bool = False
    """Whether the saved workers go on. Otherwise these are new, and `slots` is from an epoch that has finished."""
    restarts: bool = False
    """Whether they go on with another epoch."""
    drops: int = 0
    """The number of batches that are to be made and dropped."""


class Executor:
    """It has a *worker slot* for each of torch's worker ids, and runs each slot's tasks in the order of submission."""

    is_concurrent = True
    """Whether tasks run while the consumer does something else."""
    _is_waiting = False

    def __init__(self, settings: LoaderSettings) -> None:
        """Nothing runs until `start`, but it can be closed before that."""
        self._settings = settings

    def start(self, opening: Opening, controller: MemoryController) -> None:
        raise NotImplementedError

    def submit(self, task: BatchTask) -> None:
        raise NotImplementedError

    def collect(self, seconds: float | None, has_more: bool = False) -> bool:
        """Wait until a task is done, or it `is_starved` and the caller `has_more`. False if `seconds` pass first."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers."""
        raise NotImplementedError

    def restart(self) -> None:
        """Begin another epoch. No task is under way."""

    def free_idle(self) -> None:
        """Free the memory that waits to be reused for later batches."""

    def is_starved(self) -> bool:
        """Whether it has use for a task from beyond the prefetch window."""
        return False

    def was_waiting(self) -> bool:
        """After an exception: whether `collect` was only waiting, so that all is still consistent. It answers once."""
        was_waiting, self._is_waiting = self._is_waiting, False
        return was_waiting

    def end_with(self, owner: object) -> None:
        """See that the workers end when `owner` dies, if they wouldn't by themselves."""

    def positions(self) -> list[int]:
        """Return the number of tasks that each slot has answered. No task is under way."""
        return [0] * max(self._settings.num_workers, 1)

    def commit(self, positions: tuple[int, ...]) -> None:
        """Note that `save` won't be asked for any earlier positions."""

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        """Return each worker slot's state, as of these positions. It also works after `close`."""
        return []

    def save_if_fleeting(self, positions: tuple[int, ...]) -> list[SlotState] | None:
        """Return the result of `save` if that can't be had once another task has run."""
        return None

    def is_restoring(self) -> bool:
        """Whether a worker has yet to reach its saved position. `collect` returns when one has, or raises."""
        return False

    def descriptors(self) -> list[int]:
        """Return those that become readable when there is something to `collect`, if there are any such."""
        return []

    def processes(self) -> list[Any]:
        return []

    def stream(self) -> Any:
        """Return the iterable dataset's iterator, if that is in this process."""
        return None

    def measure(self) -> None:
        """Bring the loader's peak up to date, whatever that costs."""

    def shared_bytes(self) -> tuple[int, int, int]:
        """Return the bytes of packed data, of blocks that hold live batches, and of blocks that wait to be reused."""
        return 0, 0, 0


def noted(error: BaseException, note: str | None) -> BaseException:
    if note is not None and note not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError, TypeError):  # Its class may be a frozen dataclass.
            error.add_note(note)
    return error


def closed_early() -> FlatloadError:
    return FlatloadError("This iterator was closed before its epoch ended. Call iter(loader) for a new one.")


def timed_out(seconds: float, waiting_for: str = "") -> RuntimeError:
    cause = waiting_for and f", waiting for {waiting_for}. See what has stopped it, or raise timeout."
    return RuntimeError(f"DataLoader timed out after {seconds} seconds{cause}")
