"""What a wrapper or trainer does with a loader. An integration tells that, for as long as the caller's code runs."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class Caller:
    takes_back: bool = False
    """It may ask for the loader's state as of a few batches ago."""
    reads_ahead: bool = False
    """It gives the training loop *items* that it made of earlier batches. It gets ahead in its first call, and in each
    later call it gives one item, and reads for one more."""
    given: int = 0
    """The number of items that it has given."""
    given_at_first: int | None = None
    """How many of those it gave in its first call. None during that call."""
    gathers: bool = False
    """The batches that it reads make one item."""
    shards: bool = False
    """It takes each rank's shard from whatever a sampler gives."""
    counts_steps: bool = False
    """It ends an epoch when its own count of steps reaches `len(loader)`."""


current: ContextVar[tuple[Caller, ...]] = ContextVar("flatload callers", default=())
"""The outermost comes first."""
