"""What a wrapper or trainer does with a loader. An integration tells that, for as long as the caller's code runs."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class Caller:
    takes_back: bool = False
    """It may ask for the loader's state as of a few batches ago."""
    reads_ahead: bool = False
    """It holds back from the training loop the batches that it reads in this call, but for those it has `given`."""
    given: int = 0
    shards: bool = False
    """It takes each rank's shard from whatever a sampler gives."""
    counts_steps: bool = False
    """It ends an epoch when its own count of steps reaches `len(loader)`."""


current: ContextVar[tuple[Caller, ...]] = ContextVar("flatload callers", default=())
"""The outermost comes first."""
