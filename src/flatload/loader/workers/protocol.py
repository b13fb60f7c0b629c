"""What the training process and a worker process tell each other.

Requests and replies are sent as plain tuples, which pickle faster than named ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from flatload.loader.checkpoint.progress import WorkerProgress

# The kinds of request: make a batch, begin a stream's next epoch, or take an update from the dataset's source.
FETCH, RESTART, UPDATE = range(3)
# The kinds of reply. SHARING_FAILED is an exception that the dataset might not have raised if it weren't shared.
BATCH, FAILED, SHARING_FAILED, FINISHED, RESTARTED = range(5)
# The values of a worker's status other than the number of its current task.
STARTING, IDLE = 0, -1


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker is given as it starts."""

    id: int
    num_workers: int
    base_seed: int
    prefetch_factor: int
    progress: WorkerProgress
    may_share: bool


class WorkerRequest(NamedTuple):
    kind: int
    number: int = IDLE
    content: Any = None
    """A batch's indices, or an update."""
    returned: Any = ()
    """The numbers of the blocks that the worker may fill again."""
    forgotten: Any = ()
    """The numbers of the blocks that the training process has freed."""
    limit: float | None = None
    """The private memory that the worker must not outgrow, or None if it needn't measure."""


class WorkerReply(NamedTuple):
    kind: int
    content: Any
    """An encoded batch, or a captured exception."""
    snapshot: bytes | None
    memory: int | None
    forgotten: list[int]
    """The numbers of the blocks that the worker has freed."""
    kept: list[int]
    """The numbers of this batch's blocks that the dataset or collate function still has views of."""
    resumable: bool
    outgrown: bool
    """The worker has passed its limit. If it is resumable, this reply has a snapshot and is its last."""
