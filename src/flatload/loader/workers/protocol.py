"""What the training process and a worker process tell each other.

A worker first receives its `WorkerSetup`, and replies READY. It then answers each task with one reply. Requests and
replies are sent as plain tuples, which pickle faster than named ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.progress import WorkerWay
from flatload.loader.fetch import samples
from flatload.loader.tasks import SampleError
from flatload.objects.digests import Digest

# The kinds of request, which is a task's `request`: make a batch, answer for one that is no longer wanted, begin a
# stream's next epoch, or report the dataset's state.
FETCH, SKIP, RESTART, REPORT = range(4)
# The kinds of reply. SHARING_FAILED is an exception that the dataset might not have raised if it weren't shared.
BATCH, FAILED, SHARING_FAILED, FINISHED, RESTARTED, READY, SKIPPED, REPORTED = range(8)

# A worker's status is a few numbers in shared memory, which outlive it. These are their places.
# LENT_DEVICE_MEMORY says that it has sent a tensor that is on a device, which is valid only while the worker lives.
# Tasks up to the number REVOKED aren't wanted, unless they have been begun. STARTED is when the latest task was begun,
# and BUSY the time that the earlier ones took, both in ns. STEPPED is when its restore last got further: it was
# started as a replacement, or made a batch again. The `SampleReader` has its own numbers from READER on.
DOING, RECYCLING, TOOK_FROM_QUEUE, LENT_DEVICE_MEMORY, REVOKED, STARTED, BUSY, STEPPED, READER = range(9)
STATUS_BYTES = 8 * (READER + samples.STATUS_SIZE)
# What it is doing, other than the task of that number. While STARTING it hasn't read from the dataset.
STARTING, IDLE, RESTORING = 0, -1, -2
# Whether it exits when it outgrows its limit. The training process decides, and an outgrown worker waits for that.
UNDECIDED, EXIT, CARRY_ON = range(3)


def is_to_be_recycled(status: memoryview) -> bool:
    return status[RECYCLING] == EXIT and not status[LENT_DEVICE_MEMORY]


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker is given as it starts."""

    id: int
    num_workers: int
    base_seed: int
    prefetch_factor: int
    reading: samples.ReadOptions
    way: WorkerWay
    may_share: bool


class WorkerRequest(NamedTuple):
    kind: int
    number: int
    index: Any = None
    returned: Any = ()
    """The numbers of the blocks that the worker may fill again."""
    forgotten: Any = ()
    """The numbers of the blocks that the training process has freed."""
    limit: float | None = None
    """The private memory that the worker must not outgrow, or None if it needn't measure."""
    plan: tuple[Any, ...] | None = None
    """The fields of a `ReadPlan`."""


class WorkerReply(NamedTuple):
    kind: int
    resumable: bool
    batch: Any = None
    """The fields of an `EncodedBatch`."""
    error: bytes | None = None
    """A captured exception and its note, pickled."""
    snapshot: bytes | None = None
    digest: Digest | None = None
    comparison: Comparison | None = None
    """How the restore compared, if one was begun."""
    memory: int | None = None
    outgrown: bool = False
    """The worker has passed its limit. Unless it is told to carry on, this reply is its last."""
    forgotten: Any = ()
    """The numbers of the blocks that the worker has freed."""
    kept: Any = ()
    """The numbers of this batch's blocks that the dataset or collate function still has views of."""
    failures: Sequence[SampleError] = ()
    warnings: dict[str, str] | None = None
    took: int = 0
    """The time that the batch took, in ns."""
    state: bytes | None = None
    """The dataset's own state, pickled, if it was asked for."""
