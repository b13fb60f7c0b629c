"""The unit of work that passes between an epoch and its workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, slots=True)
class BatchTask:
    """One batch, from the drawing of its indices to its delivery."""

    slot: int
    """The worker slot: the id of the worker that torch would give this task to."""
    index: Any
    number: int = 0
    done: bool = False
    batch: Any = None
    error: BaseException | None = None
    ended: bool = False
    """There is no batch, because the worker's copy of an iterable dataset has run out."""
    size: int = 0


def without_batches(tasks: Iterable[BatchTask]) -> tuple[BatchTask, ...]:
    return tuple(BatchTask(task.slot, task.index) for task in tasks)


def samples_in(index: Any) -> int:
    return len(index) if isinstance(index, list | tuple) or getattr(index, "ndim", None) else 1
