"""What a loader remembers from one group of workers to the next."""

from dataclasses import dataclass, field

from flatload._errors import warn
from flatload.sharing.source import SharedPart, SharingReport


@dataclass(frozen=True)
class MemoryReading:
    """The private memory of the training process and of all its workers, at one time."""

    time: float
    main: int
    workers: int


@dataclass
class LoaderHistory:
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

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
