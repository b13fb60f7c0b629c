"""Keeping a loader's last few positions, for wrappers that take batches before the training loop asks for them."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from flatload.distributed import ranks
from flatload.loader import callers
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.pipeline.plan import Bookmark
from flatload.loader.workers.executor import Executor
from flatload.objects import rngs
from flatload.objects.state import from_portable, to_portable


class Moment(NamedTuple):
    """A loader just before it is asked for a batch."""

    bookmark: Bookmark
    slots: list[SlotState] | None
    """The workers' states, if they can't be worked out later."""
    rngs: Any


class ReadAhead:
    """A batch that was read ahead is read again after a resume, and must then find the global RNGs as it did."""

    def __init__(self, saved_rngs: list[Any]) -> None:
        # The first rank may read ahead for every rank, and a trainer may take back a step besides.
        self._moments: deque[Moment] = deque(maxlen=ranks.place()[1] + 2)
        self._saved_rngs = deque(saved_rngs)
        self._reader, self._read = callers.Caller(), 0
        """The outermost caller that has read ahead, and the batches that it read in that call."""

    @classmethod
    def if_needed(cls, saved_rngs: list[Any] | None) -> "ReadAhead | None":
        is_wanted = saved_rngs or any(caller.takes_back for caller in callers.current.get())
        return cls(saved_rngs or []) if is_wanted else None

    @property
    def held(self) -> int:
        """The number of delivered batches that the training loop hasn't had, until the epoch's end."""
        return max(self._read - self._reader.given, 0)

    @contextlib.contextmanager
    def reading(self, bookmark: Bookmark, executor: Executor) -> Iterator[None]:
        reader = next((caller for caller in callers.current.get() if caller.reads_ahead), None)
        with rngs.globals_preserved() if self._saved_rngs else contextlib.nullcontext():
            slots = executor.save_if_fleeting(bookmark.positions)
            if self._saved_rngs:
                rngs.set_global_states(from_portable(self._saved_rngs.popleft()))
            self._moments.append(Moment(bookmark.without_batches(), slots, rngs.get_global_states()))
            executor.commit(self._moments[0].bookmark.positions)
            yield
        if reader is not None:
            self._reader, self._read = reader, self._read + 1 if reader is self._reader else 1

    def since(self, delivered: int) -> tuple[Moment, list[Any]] | None:
        """Return the moment at which this many batches had been delivered, and the RNGs of each read from then on."""
        later = [moment for moment in self._moments if moment.bookmark.delivered >= delivered]
        if not later or later[0].bookmark.delivered != delivered:
            return None
        return later[0], [to_portable(moment.rngs) for moment in later]
