"""All that the loader knows of sharing: a source that each worker process opens to get its dataset.

The user's own objects never change. Whatever sharing takes is done inside each worker, as it opens the source.
"""

import gc
import math
from typing import Any

from flatload.memory import mirror
from flatload.memory.mirror import HeapMirror, PageReturner
from flatload.memory.pages import Demand
from flatload.objects.rngs import InheritedSearch
from flatload.packing.registry import ProxyRegistry
from flatload.sharing import copy_on_read, spawned
from flatload.sharing.automatic import AutoShare, SharedPart
from flatload.sharing.copy_watch import CopyWatch
from flatload.sharing.forked import ForkedShare
from flatload.sharing.report import HeldData, SharingReport
from flatload.sharing.transfer import Parcel

__all__ = ["SHARING_STOPPED", "UNSHARED", "DatasetSource", "SharedPart", "SharingReport", "WorkerDataset", "preview"]

SHARING_STOPPED = (
    "The dataset passes a large container to code that needs a real list or dict, such as json.dumps. So this "
    "loader's workers no longer share its containers, and their memory may grow. To keep it flat, pass that "
    "code only the items that it needs. To silence this, pass auto_share=False."
)


UNSHARED = SharingReport(note="Sharing is off, so each worker may copy all the Python objects that the dataset holds.")


class DatasetSource:
    """What one group of workers gets its dataset from. A forked worker inherits it, and any other is sent it.

    Args:
        root: An object that holds the dataset and whatever else workers need.
        share: Whether to share at all.
        expected_samples: How many samples the workers will probably read in one epoch, if there is a way to guess.
        persistent: Whether they go on to any number of further epochs.
    """

    def __init__(
        self, root: Any, *, workers: int, forked: bool, share: bool, expected_samples: int | None, persistent: bool
    ) -> None:
        demand = Demand(workers, math.inf if expected_samples is None else expected_samples, persistent)
        self.forked = forked
        self._root = root
        self._parcel: Parcel | None = None
        self._sharing: AutoShare | None = None
        if forked:
            self._sharing = ForkedShare(root, demand, will_fork=True) if share else None
        elif share:
            self._sharing = packing = spawned.PackingShare(root, workers)
            self._parcel = packing.wrap(root)
        else:
            self._parcel = spawned.wrap_unshared(root, workers)
        self._rngs: InheritedSearch | None = None
        if forked and self._sharing:
            self._rngs = InheritedSearch({"loader": root}, (one.node.value for one in self._sharing.planned))
        # Making it looks at every module, which after the fork would copy their pages.
        self.report = _report(self._sharing) if self._sharing else UNSHARED
        self._mirror = HeapMirror.if_useful(demand) if forked and share else None
        self.watch = CopyWatch(self._sharing if forked else None, mirrored=self._mirror is not None)

    def for_worker(self, worker: int) -> "DatasetSource":
        """Return what to pass to a worker's process. One that isn't forked is sent only what it will open."""
        if self._parcel is None:
            return self
        sent = object.__new__(DatasetSource)
        sent.forked, sent._parcel = False, self._parcel.for_receiver(worker)
        return sent

    def after_fork(self) -> None:
        """Call this first in each process that is forked with the source."""
        gc.freeze()  # A collection would copy every inherited container, and finalise the parent's garbage.
        mirror.close_inherited(self._mirror)
        InheritedSearch.current = self._rngs

    def open(self, worker: int, *, may_share: bool) -> "WorkerDataset":
        """In a worker: get the root. Without `may_share`, it holds ordinary containers only."""
        if self._parcel is not None:
            return WorkerDataset(*spawned.unwrap(self._parcel, may_share=may_share))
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

    def close(self) -> None:
        self._root = self._sharing = self._mirror = self._rngs = None
        self.watch = CopyWatch(None, mirrored=False)
        self._parcel = None


def preview(root: Any, *, workers: int, forked: bool, share: bool) -> SharingReport:
    """How a source would share what `root` holds, without packing anything."""
    if not share:
        return UNSHARED
    if forked:
        return _report(ForkedShare(root, Demand(workers), will_fork=False))
    return _report(spawned.PackingShare(root, workers))


def _report(sharing: AutoShare) -> SharingReport:
    rows = [
        HeldData(one.path, one.items, one.exposure.size, one.choice.means.value, reason, reason and sharing.advice(one))
        for one in sorted(sharing.planned, key=lambda one: -one.exposure.size)
        for reason in [one.choice.reason]
    ]
    if not rows:
        return SharingReport(note="The dataset holds no large container of Python objects, so there is little to copy.")
    if not any(row.reason for row in rows):
        return SharingReport(tuple(rows))
    if not sharing.forked:
        return SharingReport(tuple(rows), "Each worker is sent its own copy of what isn't shared.")
    if mirror.is_possible(sharing.workers):
        note = "Workers give back the pages of the rest where that saves memory, so it costs about one more copy."
        return SharingReport(tuple(rows), note)
    return SharingReport(tuple(rows), "Each worker may copy all of what isn't shared.")


class WorkerDataset:
    """An opened `DatasetSource`: the worker's own `root`, and the calls that keep it shared."""

    def __init__(self, root: Any, registry: ProxyRegistry | None = None) -> None:
        self.root = root
        self.copies_on_read = False
        self.pages: PageReturner | None = None
        self._registry = registry

    def end_batch(self, samples: int) -> None:
        """Let go of whatever reading a batch of this many samples has left in private memory."""
        if self._registry:
            self._registry.end_batch(samples)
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
