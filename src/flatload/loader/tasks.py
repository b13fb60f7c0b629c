"""The unit of work that passes between an epoch and its workers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flatload._stable import stable


@stable
@dataclass(frozen=True)
class SampleError:
    """A sample that was skipped or replaced, as `stats().errors` lists it.

    Attributes:
        index: What the sampler gave for it.
        message: The exception's type and text, or how the sample ended its worker.

    Example:
        >>> loader = flatload.DataLoader(["a", "b"], batch_size=3, sampler=[0, 7, 1], on_error="skip")
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore"):
        ...     list(loader), loader.stats().errors
        ([['a', 'b']], (SampleError(index=7, message='IndexError: list index out of range'),))
    """

    index: Any
    message: str


class ReadPlan(NamedTuple):
    """What a worker may need to know of a batch besides its indices. A *position* is a sample's place in the batch."""

    seed: tuple[int, int] | None = None
    """Under `seeding="sample"`: the epoch's base seed, and the place in the epoch of the batch's first sample."""
    fatal: dict[int, str] | None = None
    """The samples that must not be read, because they end their worker: each one's position and message."""
    is_trial: bool = False
    """Whether to read the first sample twice, to see that seeding fixes it."""
    wants_state: bool | None = None
    """Whether to send the dataset's state with the batch. If False, it is still sent at a stream's end."""


@dataclass(eq=False, slots=True)
class BatchTask:
    """One batch, from the drawing of its indices to its delivery."""

    slot: int
    """The worker slot: the id of the worker that torch would give this task to."""
    index: Any
    plan: ReadPlan | None = None
    number: int = 0
    request: int = 0
    """What a worker process is asked to do. By default that is to make the batch."""
    done: bool = False
    batch: Any = None
    error: BaseException | None = None
    ended: bool = False
    """There is no batch, because the worker's copy of an iterable dataset has run out."""
    size: int = 0
    digest: Any = None
    """Now and then the batch's digest, if the executor keeps no record of its own."""
    state: bytes | None = None
    """The dataset's state after this batch, if the plan asked for it."""
    failures: Sequence[SampleError] = ()
    warnings: dict[str, str] | None = None
    """What its worker has to warn of, by topic."""
    deaths: "Counter[int] | None" = None
    """How many workers have died of this task, by the position of the sample that they were reading."""


def without_batches(tasks: Iterable[BatchTask]) -> tuple[BatchTask, ...]:
    return tuple(BatchTask(task.slot, task.index, task.plan) for task in tasks)


def samples_in(index: Any) -> int:
    return len(index) if isinstance(index, list | tuple) or getattr(index, "ndim", None) else 1
