"""All that the loader knows of sharing: a source that each worker process opens to get its dataset.

The user's own objects never change. Whatever sharing takes is done inside each worker, as it opens the source.
"""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flatload._errors import printable
from flatload.memory import mirror
from flatload.memory.heap import FilledHoles
from flatload.memory.mirror import HeapMirror, PageReturner
from flatload.memory.pages import Demand
from flatload.memory.sizes import format_size
from flatload.objects.rngs import InheritedSearch
from flatload.sharing import copy_on_read
from flatload.sharing.automatic import AutoShare, SharedPart
from flatload.sharing.copy_watch import Switches, copied_after_fork
from flatload.sharing.forked import ForkedShare
from flatload.sharing.plan import Means
from flatload.sharing.report import UNSHARED, HeldData, Reading, SharingReport, judged

if TYPE_CHECKING:  # Packing is a fifth of the engine's code, and is imported only for workers that aren't forked.
    from flatload.packing.registry import ProxyRegistry
    from flatload.sharing.transfer import Parcel

__all__ = ["SHARING_STOPPED", "UNSHARED", "DatasetSource", "SharedPart", "SharingReport", "WorkerDataset", "preview"]

SHARING_STOPPED = (
    "The dataset passes a large container to code that needs a real list or dict, such as json.dumps. So this "
    "loader's workers no longer share its containers, and their memory may grow. To keep it flat, pass that "
    "code only the items that it needs. To silence this, pass auto_share=False."
)
WORTH_A_WARNING = 256 << 20
_BEYOND_THE_MIRROR = 2  # Workers that give pages back never have this many whole copies between them.
# A means has lost once workers have copied this share of a container anyway, as a sample shows it, and this much.
_LOSING_SHARE, _LEAST_LOSS = 0.9, 32 << 20


class DatasetSource:
    """What one group of workers gets its dataset from. A forked worker inherits it, and any other is sent it.

    Args:
        root: An object that holds the dataset and whatever else workers need.
        share: Whether to share at all.
        expected_samples: How many samples the workers will probably read in one epoch, if there is a way to guess.
        persistent: Whether they go on to any number of further epochs.
        losers: The paths of the containers that are better left alone. `copied` adds to it.
    """

    def __init__(
        self,
        root: Any,
        *,
        workers: int,
        forked: bool,
        share: bool,
        expected_samples: int | None,
        persistent: bool,
        losers: set[str],
    ) -> None:
        demand = Demand(workers, math.inf if expected_samples is None else expected_samples, persistent)
        self.forked = forked
        self._root, self._losers = root, losers
        self._switches: Switches | None = None
        self._parcel: Parcel | None = None
        self._sharing: AutoShare | None = None
        if forked:
            self._sharing = ForkedShare(root, demand, losers, will_fork=True) if share else None
        else:
            self._wrap(workers, share=share)
        self._rngs: InheritedSearch | None = None
        if forked and self._sharing:
            self._rngs = InheritedSearch({"loader": root}, (one.node.value for one in self._sharing.planned))
        # Making it looks at every module, which after the fork would copy their pages.
        self.report = _report(self._sharing) if self._sharing else UNSHARED
        self._mirror = HeapMirror.if_useful(demand) if forked and share else None
        self.may_give_back = self._mirror is not None
        self._holes = FilledHoles() if forked else None

    def _wrap(self, workers: int, *, share: bool) -> None:
        from flatload.sharing import spawned

        if share:
            self._sharing = packing = spawned.PackingShare(self._root, workers, self._losers)
            self._parcel, self._switches = packing.wrap(self._root), packing.switches()
        else:
            self._parcel = spawned.wrap_unshared(self._root, workers)

    def for_worker(self, worker: int) -> "DatasetSource":
        """Return what to pass to a worker's process. One that isn't forked is sent only what it will open."""
        if self._parcel is None:
            return self
        sent = object.__new__(DatasetSource)
        sent.forked, sent._parcel, sent._switches = False, self._parcel.for_receiver(worker), self._switches
        return sent

    def after_fork(self) -> None:
        """Call this first in each process that is forked with the source."""
        gc.freeze()  # A collection would copy every inherited container, and finalise the parent's garbage.
        mirror.close_inherited(self._mirror)
        InheritedSearch.current = self._rngs

    def open(self, worker: int, *, may_share: bool) -> "WorkerDataset":
        """In a worker: get the root. Without `may_share`, it holds ordinary containers only."""
        if self._parcel is not None:
            from flatload.sharing import spawned

            opened = WorkerDataset(*spawned.unwrap(self._parcel, may_share=may_share))
            opened.note_switches = self._switches and functools.partial(self._switches.note, worker)
            return opened
        opened = WorkerDataset(self._root)
        if isinstance(self._sharing, ForkedShare) and may_share:
            opened.copies_on_read = self._sharing.install()
        if self._mirror and worker < len(self._mirror.copied):  # It has no row for a worker that was added later.
            opened.pages = PageReturner(self._mirror, worker)
        return opened

    def parts(self) -> tuple[SharedPart, ...]:
        return self._sharing.parts() if self._sharing else ()

    def packed_bytes(self) -> int:
        return self._sharing.packed_bytes if self._sharing else 0

    def own_bytes(self) -> int:
        """The memory that sharing itself takes: its index, mirrors and packed data."""
        sent, mirrored = self._parcel.size if self._parcel else 0, self._mirror.file.allocated if self._mirror else 0
        return sent + mirrored + (self._sharing.own_bytes() if self._sharing else 0)

    def copied(self, pids: Sequence[int], reads: int, private: int) -> dict[str, int]:
        """What workers that have `private` bytes in all have copied of each container, by its path."""
        planned, count = self._sharing.planned if self._sharing else [], len(pids)
        sizes = self._switches.copied(planned, count) if self._switches else copied_after_fork(planned, pids, reads)
        # The sampled records may be the only ones that were read, and containers may have pages in common.
        most = private + self.own_bytes()
        for one in planned:
            least = max(_LOSING_SHARE * count * one.exposure.size, _LEAST_LOSS)
            if one.choice.means is not Means.NONE and min(sizes.get(one.path, 0), most) >= least:
                self._losers.add(one.path)
        scale = min(most / max(sum(sizes.values()), 1), 1)
        return {path: int(scale * size) for path, size in sizes.items()}

    def warning(self, reading: Reading | None) -> str | None:
        """What to say if forked workers copy a great deal. Without the C extension that is known before a reading."""
        if not self.forked or (reading is None and copy_on_read.AVAILABLE):
            return None
        least, mirrored = _BEYOND_THE_MIRROR * self.may_give_back, self._mirror.file.allocated if self._mirror else 0
        rows = judged(self.report, reading).rows
        rows = tuple(row for row in rows if row.reason and row.copied - min(mirrored, row.size) > least * row.size)
        if sum(row.copied for row in rows) <= WORTH_A_WARNING:
            return None
        worst = max(rows, key=lambda row: row.copied)
        return (
            f"The loader's workers {'have copied about' if reading else 'will copy up to'} {format_size(worst.copied)} "
            f"of {printable(worst.path)} by reading it, and can't give that back: {printable(worst.reason)}. "
            f"{worst.advice} print(loader.explain()) shows all that the dataset holds."
        )

    def close(self) -> None:
        if self._holes:
            self._holes.close()
        self._root = self._sharing = self._mirror = self._rngs = self._parcel = self._switches = None


def preview(root: Any, *, workers: int, forked: bool, share: bool) -> SharingReport:
    """How a source would share what `root` holds, without packing anything."""
    from flatload.sharing import spawned

    if not share:
        return judged(UNSHARED, None)
    sharing = ForkedShare(root, Demand(workers), will_fork=False) if forked else spawned.PackingShare(root, workers, ())
    return judged(_report(sharing), None)


def _report(sharing: AutoShare) -> SharingReport:
    rows = []
    for one in sorted(sharing.planned, key=lambda one: -one.exposure.size):
        size, means, reason = one.exposure.size, one.choice.means, one.choice.reason
        copied = sharing.workers * (size if means is Means.NONE else one.uncovered or 0)
        rows.append(HeldData(one.path, one.items, size, means.value, reason, reason and sharing.advice(one), copied))
    if not rows:
        return SharingReport(note="No large container of Python objects was found in the dataset.")
    if sharing.forked and any(row.reason for row in rows) and mirror.is_possible(sharing.workers):
        return SharingReport(tuple(rows), "Where it saves memory, workers give those pages back, and keep one copy.")
    return SharingReport(tuple(rows))


class WorkerDataset:
    """An opened `DatasetSource`: the worker's own `root`, and the calls that keep it shared."""

    def __init__(self, root: Any, registry: "ProxyRegistry | None" = None) -> None:
        self.root = root
        self.copies_on_read = False
        self.pages: PageReturner | None = None
        self.note_switches: Callable[[ProxyRegistry], None] | None = None
        self._registry = registry

    def end_batch(self, samples: int) -> None:
        """Let go of whatever reading a batch of this many samples has left in private memory."""
        if self._registry:
            self._registry.end_batch(samples)
            if self.note_switches:
                self.note_switches(self._registry)
        if self.copies_on_read:
            copy_on_read.end_batch(samples)
        if self.pages:
            self.pages.end_batch(samples)

    def check(self) -> None:
        """Raise an exception that sharing is to blame for, if what has been read may be wrong because of it."""
        if self._registry:
            self._registry.check()

    def is_to_blame(self, error: Exception) -> bool:
        """Whether sharing may have caused an exception. If so, the exception gets a note that says what to do."""
        if blamed := self._registry is not None and self._registry.is_refusal(error):
            error.add_note("flatload: this code may need a real list or dict. Pass auto_share=False to the loader.")
        return blamed
