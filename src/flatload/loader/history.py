"""What a loader remembers from one group of workers to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flatload._errors import warn
from flatload.loader.tasks import SampleError
from flatload.objects.attributes import AttributeTracker
from flatload.sharing.source import SharedPart, SharingReport


@dataclass(frozen=True)
class MemoryReading:
    """The private memory of the training process and of all its workers, at one time."""

    time: float
    main: int
    workers: int


@dataclass
class LoaderHistory:
    unserved: str | None = None
    """Why the engine doesn't run the loader, if it doesn't."""
    batches: int = 0
    replacements: int = 0
    crashes: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    """The total seconds from each `iter()` to that epoch's last `next()`."""
    samples_read: int | None = None
    """The number of samples delivered in the latest epoch."""
    shared: tuple[SharedPart, ...] = ()
    sharing: SharingReport | None = None
    """How the latest worker processes got the dataset."""
    may_share: bool = True
    """False once sharing has made the dataset fail."""
    readings: list[MemoryReading] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)
    recyclable: bool | None = None
    """Whether a worker can be replaced without changing its batches, once that has been tried."""
    errors: dict[str, SampleError] = field(default_factory=dict)
    """The samples that were skipped or replaced, by their index as text."""
    pinned_batch: int = 0
    """What torch's pinned allocator needs for one batch."""
    may_split: bool = True
    """False once a part of a batch couldn't be pickled."""
    useful_workers: int = 0
    """How many workers "auto" last wanted."""
    fitting_workers: int = 1
    """How many workers last fitted in the budget."""
    drew_ahead: bool = False
    """Whether an epoch was left with its sampler wherever prefetching had taken it."""
    trackers: dict[str, tuple[Any, AttributeTracker]] = field(default_factory=dict)

    def tracker(self, role: str, tracked: Any, make: Callable[[], AttributeTracker]) -> AttributeTracker:
        """Return the tracker of the loader's sampler or dataset, which has known it since the loader's first epoch."""
        if role not in self.trackers or self.trackers[role][0] is not tracked:
            self.trackers[role] = tracked, make()
        return self.trackers[role][1]

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
