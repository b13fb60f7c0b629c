"""The interface that all kinds of worker group share: processes, threads, or the consumer itself."""

import contextlib
from typing import Any

from flatload._errors import FlatloadError
from flatload.loader.tasks import BatchTask


class WorkerGroup:
    """The workers that are alive, for one epoch or, if they are persistent, for many.

    A group has a *worker slot* for each of torch's worker ids, and runs each slot's tasks in the order of submission.
    This base class is a group that hasn't started.
    """

    waiting = False
    """True while `collect` is only waiting, when an exception from a signal handler leaves the state consistent."""

    def __init__(self, slots: int = 0) -> None:
        self.positions = [0] * slots
        """The number of each slot's tasks that the prefetcher has taken."""
        self.committed: tuple[int, ...] = (0,) * slots
        """The earliest positions that `save` may yet be asked for."""

    def submit(self, task: BatchTask) -> None:
        raise NotImplementedError

    def collect(self, seconds: float | None) -> list[BatchTask]:
        """Wait for tasks to finish, and return them. The list is empty only if `seconds` pass first."""
        raise NotImplementedError

    def descriptors(self) -> list[int]:
        """Return those that become readable when there is something to `collect`, if there are any such."""
        return []

    def restart(self) -> None:
        """Begin another epoch. Every task has been delivered."""

    def wait_until_restored(self) -> None:
        """Return once every worker has reached its saved position, or raise if one can't."""

    def report(self) -> list[bytes]:
        """Return each worker's pickled `Snapshotter.own_states`. No task may be under way."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers."""

    def save(self, positions: tuple[int, ...]) -> list[dict[str, Any]]:
        """Return each worker slot's state, as of these positions. It also works after `close`."""
        return []

    def processes(self) -> list[Any]:
        return []

    def stream(self) -> Any:
        """Return the iterable dataset's iterator, if that is in this process."""
        return None

    def packed_bytes(self) -> int:
        return 0

    def block_bytes(self) -> tuple[int, int]:
        """Return the bytes of shared blocks that hold live batches, and of those that wait to be reused."""
        return 0, 0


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
