"""What a loader remembers from one set of workers to the next."""

from dataclasses import dataclass, field

from flatload._errors import warn
from flatload.loader.budget import Reading
from flatload.sharing.automatic import SharedPart


@dataclass
class History:
    batches: int = 0
    replacements: int = 0
    crashes: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    """From each `iter()` to that epoch's last `next()`, in seconds."""
    samples_read: int | None = None
    """In the latest epoch."""
    shared: tuple[SharedPart, ...] = ()
    stand_ins: bool = True
    """False once the dataset has shown that it needs its real containers."""
    readings: list[Reading] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
