"""Keeping a loader's last few positions, for wrappers that take batches before the training loop asks for them."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from flatload._errors import is_called_from
from flatload.distributed import ranks
from flatload.loader.epoch import Bookmark
from flatload.loader.tasks import without_batches
from flatload.objects import rngs
from flatload.objects.state import from_portable, to_portable

_FETCHERS = "lightning.pytorch.loops.fetchers.", "pytorch_lightning.loops.fetchers."
_ALWAYS_AHEAD = (
    "accelerate.data_loader.DataLoaderDispatcher.",
    "accelerate.data_loader.DataLoaderShard.",
    "ray.train.torch.train_loop_utils._WrappedDataLoader.",
    "timm.data.loader.PrefetchLoader.",
    "torch_geometric.loader.prefetch.PrefetchLoader.",
)
# Lightning reads ahead only where it doesn't know the length, and then reads its first batch in `iter()`.
_FIRST_READERS = *_ALWAYS_AHEAD, *(f"{module}_PrefetchDataFetcher.__iter__" for module in _FETCHERS)


class Moment(NamedTuple):
    """A loader just before it is asked for a batch."""

    bookmark: Bookmark
    slots: list[dict[str, Any]] | None
    """The workers' states, if they can't be worked out later."""
    rngs: Any


class ReadAhead:
    """A batch that was read ahead is read again after a resume, and must then find the global RNGs as it did."""

    def __init__(self, saved_rngs: list[Any]) -> None:
        # Accelerate's first rank may read ahead for every rank, and Lightning may take back a step besides.
        self.moments: deque[Moment] = deque(maxlen=ranks.place()[1] + 2)
        self.held = 0
        """The number of delivered batches that the training loop hasn't had, until the epoch's end."""
        self._saved_rngs = deque(saved_rngs)

    @classmethod
    def if_needed(cls, state: dict[str, Any] | None) -> "ReadAhead | None":
        saved_rngs = state.get("read ahead", []) if state and state["rank"] == ranks.rank() else []
        return cls(saved_rngs) if saved_rngs or is_called_from(_ALWAYS_AHEAD + _FETCHERS) else None

    @contextlib.contextmanager
    def reading(self, bookmark: Bookmark, slots: list[dict[str, Any]] | None) -> Iterator[None]:
        if not self.moments:
            self.held = int(is_called_from(_FIRST_READERS))
        with rngs.globals_preserved() if self._saved_rngs else contextlib.nullcontext():
            if self._saved_rngs:
                rngs.set_global_states(from_portable(self._saved_rngs.popleft()))
            light = bookmark._replace(pending=without_batches(bookmark.pending))
            self.moments.append(Moment(light, slots, rngs.get_global_states()))
            yield

    def forget(self) -> None:
        self.held = 0
        self.moments.clear()
        self._saved_rngs.clear()

    def since(self, delivered: int) -> tuple[Moment, list[Any]] | None:
        """Return the moment at which this many batches had been delivered, and the RNGs of each read from then on."""
        later = [moment for moment in self.moments if moment.bookmark.delivered >= delivered]
        if not later or later[0].bookmark.delivered != delivered:
            return None
        return later[0], [to_portable(moment.rngs) for moment in later]
