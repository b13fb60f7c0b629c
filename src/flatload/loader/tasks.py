"""What passes between an epoch and whichever pool does its fetching."""

from dataclasses import dataclass
from typing import Any

from flatload._errors import FlatloadError


@dataclass(eq=False, slots=True)
class Task:
    """One batch, from the drawing of its indices to its delivery."""

    lane: int
    """The worker that torch would give it to."""
    index: Any
    number: int = 0
    done: bool = False
    batch: Any = None
    error: BaseException | None = None
    ended: bool = False
    """There is no batch: the lane's copy of an iterable dataset has run out."""
    size: int = 0
    snapshot: bytes | None = None


class Pool:
    """Fetches each lane's tasks in the order that they were submitted. This base is a pool that hasn't started."""

    waiting = False
    """True while `collect` only waits. An exception that a signal raises then leaves everything in order."""

    def submit(self, task: Task) -> None:
        raise NotImplementedError

    def collect(self, seconds: float | None) -> list[Task]:
        """The tasks that have become done. It returns none only if `seconds` pass first."""
        raise NotImplementedError

    def rest(self) -> None:
        """The epoch's last task has been delivered."""

    def restart(self) -> None:
        """Begin another epoch. Every task has been delivered."""

    def close(self) -> None:
        pass

    def delivered(self, task: Task) -> None:
        pass

    def save(self) -> list[dict[str, Any]]:
        """Each lane's state, as of its last delivered task. It still answers after `close`."""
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


def samples_in(index: Any) -> int:
    return len(index) if isinstance(index, list | tuple) or getattr(index, "ndim", None) else 1
