"""Keeping a loader's last few positions, for wrappers that take batches before the training loop asks for them."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from flatload.loader import callers
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.pipeline.plan import Bookmark
from flatload.loader.workers.executor import Executor
from flatload.objects import rngs
from flatload.objects.state import from_portable, to_portable

_NOBODY = callers.Caller()


class Moment(NamedTuple):
    """A loader just before it is asked for a batch."""

    bookmark: Bookmark
    slots: list[SlotState] | None
    """The workers' states, if they can't be worked out later."""
    rngs: Any
    item: int
    """Which of the reader's items the batch goes into, or -1 if the reader didn't ask for it."""


class ReadAhead:
    """A batch that was read ahead is read again after a resume, and must then find the global RNGs as it did."""

    def __init__(self, saved_rngs: list[Any]) -> None:
        self._moments: deque[Moment] = deque()
        self._saved_rngs = deque(saved_rngs)
        self._reader, self._items = _NOBODY, 0
        """The outermost caller that has read ahead, and the number of items that it read for in its first call."""
        self._gatherer: callers.Caller | None = None

    @classmethod
    def if_needed(cls, saved_rngs: list[Any] | None) -> "ReadAhead | None":
        is_wanted = saved_rngs or any(caller.takes_back for caller in callers.current.get())
        return cls(saved_rngs or []) if is_wanted else None

    def given(self, delivered: int) -> int:
        """Return how many of the delivered batches the training loop has had."""
        return next((moment.bookmark.delivered for moment in self._moments if self._is_held(moment)), delivered)

    def _is_held(self, moment: Moment) -> bool:
        return moment.item >= self._reader.given

    def _next_item(self) -> int:
        """Count a read, and return the item that it is for."""
        current = callers.current.get()
        readers = (one for one in current if one is self._reader or (one.reads_ahead and one.given_at_first is None))
        if (reader := next(readers, _NOBODY)) is not self._reader:  # An endless iterator gets one for each epoch.
            self._reader, self._items = reader, 0
            self._moments.clear()
        if reader is _NOBODY:
            return -1
        if reader.given_at_first is not None:
            return self._items + reader.given - reader.given_at_first
        gatherer = next((one for one in current if one.gathers), None)
        self._items += gatherer is None or gatherer is not self._gatherer
        self._gatherer = gatherer
        return self._items - 1

    @contextlib.contextmanager
    def reading(self, bookmark: Bookmark, executor: Executor) -> Iterator[None]:
        item, moments = self._next_item(), self._moments
        # What is held now includes the step that the loop is about to get, which a trainer may take back. This read may
        # also find the end, so the one before it is kept.
        while len(moments) > 1 and not self._is_held(moments[0]):
            moments.popleft()
        with rngs.globals_preserved() if self._saved_rngs else contextlib.nullcontext():
            slots = executor.save_if_fleeting(bookmark.positions)
            if self._saved_rngs:
                rngs.set_global_states(from_portable(self._saved_rngs.popleft()))
            moments.append(Moment(bookmark.without_batches(), slots, rngs.get_global_states(), item))
            executor.commit(moments[0].bookmark.positions)
            yield

    def since(self, delivered: int) -> tuple[Moment, list[Any]] | None:
        """Return the moment at which this many batches had been delivered, and the RNGs of each read from then on."""
        later = [moment for moment in self._moments if moment.bookmark.delivered >= delivered]
        if not later or later[0].bookmark.delivered != delivered:
            return None
        return later[0], [to_portable(moment.rngs) for moment in later]
