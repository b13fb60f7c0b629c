"""The probe in a process that iterates over loaders."""

import array
import itertools
import multiprocessing
import os
import sys
import types
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from flatload import _torch
from flatload._lifetime import WeakKeys
from flatload._signals import ordinary
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.probe.epochs import EpochWatcher
from flatload.doctor.probe.garbage import SnapshotSender
from flatload.doctor.probe.heap import handles, roots
from flatload.doctor.probe.heap.buffers import BatchTracker
from flatload.doctor.probe.heap.snapshot import HeapSnapshotBuilder
from flatload.doctor.probe.indices import index_lists
from flatload.doctor.probe.sample_timer import SampleTimer
from flatload.doctor.probe.worker import loader_snapshot
from flatload.doctor.record import Epoch
from flatload.memory.usage import anonymous_bytes, kernel_fields, memory_totals
from flatload.objects.walk import instance_dict

_SECONDS_BETWEEN_REPORTS = 0.25
# Marking a batch takes some 15 µs, so a loop faster than this has only some of its batches marked.
_SECONDS_BETWEEN_MARKS = 0.002
_MOST_DATASETS = 8
_LEAST_SNAPSHOTS = 4
_SPARE_SECONDS = 0.2
_LEAST_CHANGE, _LARGE_CHANGE = 3 << 20, 64 << 20
_MOST_BORROWED_SECONDS = 0.5
_MOST_FILES = 200
# An epoch's first batch includes starting the workers, so it says what is usual only until there are this many.
_USUAL_BATCHES = 20


@dataclass
class IteratorStart:
    number: int
    loader: "weakref.ref[Any] | None" = None
    epoch: Epoch | None = None
    fields: dict[str, Any] | None = None
    children: frozenset[int | None] = frozenset()
    time: float = 0.0
    ready: float = 0.0
    anonymous: int = 0
    batch_bytes: int = -1


def _sampler(loader: Any) -> Any:
    batcher = getattr(loader, "batch_sampler", None)  # An imitation of torch's loader may have neither attribute.
    if batcher is None:
        return getattr(loader, "sampler", None)
    return batcher.sampler if type(batcher) is BatchSampler else batcher


def _start_method(loader: Any) -> str:
    if context := loader.multiprocessing_context:
        return str(context.get_start_method())
    # Without allow_none this call would fix the start method, which the program may still want to set.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


class TrainerProbe:
    def __init__(self, client: RecorderClient) -> None:
        self._client = client
        self.loading = False
        self._sites = WeakKeys[str]()
        self._starts = WeakKeys[IteratorStart]()
        self._dataset_holdings = WeakKeys[list[dict[str, Any]]]()
        self._numbers = itertools.count()
        self._tracker = BatchTracker()
        self._snapshots = SnapshotSender(client)
        self._private: int | None = None
        self._mark_due = self._report_due = self._snapshot_due = 0.0
        self._sizes, self._snapshot_age, self._taken = (0, 0), 0.0, 0
        self._first = self._latest = self._waited = 0.0
        self._longest_wait = self._longest_first_wait = 0.0
        self._next_files = self._known_files = 0
        self._timer, self.epochs = SampleTimer(client), EpochWatcher(client)
        # Progress notes are too far apart to count a rank's last batches, so the recorder reads these from outside:
        # the batches delivered, and that number when an epoch last began or ended.
        self._counts = array.array("q", [0, 0])

    def close(self) -> None:
        self._timer.stop()

    def epoch_changed(self) -> None:
        self._counts[1] = self._counts[0]

    def created(self, loader: Any) -> None:
        with self._client.inspecting():
            self._sites[loader] = roots.call_site()

    def starting(self, loader: Any) -> IteratorStart:
        """Inspect a loader before its workers exist, when touching the dataset copies no pages."""
        self.loading = True
        self.epoch_changed()
        self._timer.stop()  # Workers must inherit the dataset's class as it was.
        now = monotonic()
        start = IteratorStart(next(self._numbers), time=now, ready=now)
        with self._client.inspecting():
            start.loader, site = weakref.ref(loader), self._sites.get(loader) or roots.call_site()
            start.children = frozenset(child.pid for child in multiprocessing.active_children())
            start.epoch = self.epochs.starting(loader, site)
        start.ready = monotonic()
        # Skip the inspection if iter() is called too often to afford it. Without workers there is little to miss.
        may_skip = not loader.num_workers and self._first and self._client.credit() < 0
        if (may_skip and loader.dataset in self._dataset_holdings) or _torch.kept_iterator(loader) in self._starts:
            return start
        with self._client.inspecting():
            if self._private is None:
                self._private = memory_totals(os.getpid()).get("Private_Dirty", 0)
                self._client.send("starting", counts=self._counts.buffer_info()[0])
            roots.MODULES.refresh()
            if len(files := roots.MODULES.own_files()[:_MOST_FILES]) != self._known_files:
                self._known_files = len(files)
                self._client.send("sources", files=files)
            start.fields = {
                "site": site,
                "workers": int(loader.num_workers),
                "depth": loader.prefetch_factor or 0,
                "start_method": _start_method(loader),
                "pinned": bool(loader.pin_memory),
                "iterable": isinstance(loader.dataset, IterableDataset),
                "partial": instance_dict(_sampler(loader)).get("num_replicas") not in (None, 1),
                "private": self._private,
                "holdings": self._holdings_of(loader),
            }
            start.anonymous = anonymous_bytes(os.getpid())
        start.ready = monotonic()
        return start

    def _holdings_of(self, loader: Any) -> list[dict[str, Any]] | None:
        # Reuse an earlier snapshot when epochs are short. Inspect a new dataset even if that overdraws the budget.
        if self._client.credit() > (_SPARE_SECONDS if loader.dataset in self._dataset_holdings else -1):
            builder = loader_snapshot(loader.dataset, loader.collate_fn)
            holdings = builder.holdings()
            builder.add_addresses(holdings)
            self._dataset_holdings.set_any(loader.dataset, holdings)
            self._dataset_holdings.keep_newest(_MOST_DATASETS)
        return self._dataset_holdings.get(loader.dataset)

    def started(self, iterator: Any, start: IteratorStart) -> None:
        waited = monotonic() - start.ready
        self._waited += waited if self._first else 0
        with self._client.inspecting():
            pids = [child.pid or 0 for child in multiprocessing.active_children() if child.pid not in start.children]
            if start.epoch:
                start.epoch.first_wait = waited
            self.epochs.started(start.epoch, start.loader and start.loader(), iterator, pids)
            if start.fields is None or iterator in self._starts:  # Persistent workers, in another epoch.
                return
            self._starts[iterator] = start
            pipeline = getattr(iterator, "pipeline", None)
            start.fields["engine"] = "torch" if isinstance(iterator, _torch.BaseIterator) else "flatload"
            start.fields["budget"] = (pipeline and pipeline.settings.options.budget_bytes()) or 0
            self._client.send("iterator", number=start.number, time=start.time, pids=pids, **start.fields)
            start.fields = None

    def delivered(self, iterator: Any, batch: Any, asked: float) -> None:
        self._latest = now = monotonic()
        wait = now - asked
        self.epochs.delivered(iterator, asked, now)
        if wait > self._longest_wait:
            if self._counts[0] == self._counts[1]:
                self._longest_first_wait = max(self._longest_first_wait, wait)
            else:
                self._longest_wait = wait
        self._counts[0] = self._tracker.delivered = self._tracker.delivered + 1
        if self._first:
            self._waited += wait
        else:
            self._first, self.loading = now, True
        if now >= self._mark_due:
            self._mark_due = now + _SECONDS_BETWEEN_MARKS
            self._look(iterator, batch, now)

    def _look(self, iterator: Any, batch: Any, now: float) -> None:
        try:
            size = self._tracker.mark(batch)
            start = self._starts.get(iterator)
        except ordinary(Exception):  # The batch and the iterator may be of any type.
            size, start = 0, None
        if start and size > start.batch_bytes * 1.1:
            with self._client.inspecting():
                self._describe(iterator, start, size)
        if now >= self._report_due:
            self._report_due = now + _SECONDS_BETWEEN_REPORTS
            self.report_progress()
            loader = start.loader() if start and start.loader else None
            if loader is not None and not loader.num_workers and self._waited > (now - self._first) / 2:
                self._timer.adjust(loader.dataset, self._tracker.delivered)
            files = handles.open_count()
            self._next_files = self._next_files or handles.next_notable(files)
            # Wait for the third batch, by when the first training step has made its gradients and optimizer state.
            if self._tracker.delivered < 3:
                self._report_due = now
            elif files >= self._next_files:
                self._next_files = handles.next_notable(files)
                self.take_snapshot()
            elif now >= self._snapshot_due:
                self._snapshot_due = now + min((now - self._first) / 4, 2.0)
                self._consider_snapshot(now - self._first)

    def _consider_snapshot(self, age: float) -> None:
        status = kernel_fields(os.getpid(), "status")
        # A batch that is kept but never read shows only in the address space.
        sizes = status.get("RssAnon", status.get("VmRSS", 0)), status.get("VmSize", 0)
        change = max(abs(now - then) for now, then in zip(sizes, self._sizes, strict=True))
        if change < _LEAST_CHANGE:
            self._client.send("unchanged", patience=0)
            return
        # A short run that is growing needs several well-spaced snapshots, so let it overdraw the time budget.
        on_credit = change >= 4 * _LEAST_CHANGE and age >= self._snapshot_age * 1.7 + 0.5
        allowed = self._client.credit() > (-_MOST_BORROWED_SECONDS if on_credit else 0)
        # Growth that starts late gets its snapshots too. Each such rise is a fifth of the process, so they are few.
        allowed |= sizes[0] - self._sizes[0] >= max(self._sizes[0] / 5, _LARGE_CHANGE)
        if allowed or self._taken < (_LEAST_SNAPSHOTS if on_credit else 1):
            self._sizes, self._snapshot_age, self._taken = sizes, age, self._taken + 1
            self.take_snapshot()

    def _describe(self, iterator: Any, start: IteratorStart, size: int) -> None:
        fields: dict[str, Any] = {"batch_bytes": size}
        if start.batch_bytes < 0 and start.loader and (loader := start.loader()) is not None:
            count, index_bytes = index_lists(_torch.index_source(iterator), loader.dataset)
            fields |= {"sampler": type(_sampler(loader)).__name__, "indices": count, "index_bytes": index_bytes}
        start.batch_bytes = size
        self._client.send("batches", number=start.number, **fields)

    def report_progress(self, patience: float = 0) -> None:
        self.epochs.report()
        if self._first:
            batches, pools = self._tracker.delivered, sys.modules.get("flatload.cache.pool")
            self._client.send(
                "progress",
                patience=patience,
                batches=batches,
                waited=self._waited,
                looped=self._latest - self._first,
                longest_wait=max(self._longest_wait, self._longest_first_wait * (batches < _USUAL_BATCHES)),
                cache_limit=int(pools.explicit_limits()) if pools else 0,
            )

    def take_snapshot(self, raised_in: types.FrameType | None = None) -> None:
        with self._client.inspecting():
            self._snapshots.send(self._holdings(raised_in), kept=self._tracker.kept())

    def _holdings(self, raised_in: types.FrameType | None) -> list[dict[str, Any]]:
        roots.MODULES.refresh()
        own, others = roots.variables(raised_in)
        builder = HeapSnapshotBuilder()
        builder.add(roots.MODULES.own_globals() | own)
        builder.add(others)
        builder.add_globals()
        return builder.holdings(self._tracker)
