"""What every kind of worker offers: processes, threads, or the consumer itself."""

from typing import Any

from flatload._errors import FlatloadError
from flatload.loader.tasks import BatchTask


class WorkerGroup:
    """The workers that are alive, for one epoch or, if they are persistent, for many.

    A group has a *slot* for each of torch's worker ids, and does each slot's tasks in the order of their submission.
    This base class is a group that hasn't started.
    """

    waiting = False
    """True while `collect` only waits. An exception that a signal raises then leaves everything in order."""

    def submit(self, task: BatchTask) -> None:
        raise NotImplementedError

    def collect(self, seconds: float | None) -> list[BatchTask]:
        """The tasks that have become done. It returns none only if `seconds` pass first."""
        raise NotImplementedError

    def delivered(self, task: BatchTask) -> None:
        """Note that the consumer has had a task, so that `save` counts it."""

    def end_epoch(self) -> None:
        """Note that the epoch's last task has been delivered."""

    def restart(self) -> None:
        """Begin another epoch. Every task has been delivered."""

    def close(self) -> None:
        """Stop the workers."""

    def save(self) -> list[dict[str, Any]]:
        """Each slot's state, as of its last delivered task. It still answers after `close`."""
        return []

    def processes(self) -> list[Any]:
        return []

    def packed_bytes(self) -> int:
        return 0

    def block_bytes(self) -> tuple[int, int]:
        """Shared memory in batches that anyone holds, and in blocks that wait to be reused."""
        return 0, 0


def closed_early() -> FlatloadError:
    return FlatloadError("This iterator was closed before its epoch ended. Call iter(loader) for a new one.")


def timed_out(seconds: float) -> RuntimeError:
    return RuntimeError(f"DataLoader timed out after {seconds} seconds")
