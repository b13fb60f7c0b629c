"""The probe in a worker. It takes a heap snapshot only once the worker has grown, so it leaves a healthy one alone."""

import os
from time import monotonic
from typing import Any

import torch

from flatload.doctor.probe import totals
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.probe.garbage import GarbageFinder
from flatload.doctor.probe.heap import handles
from flatload.doctor.probe.heap.roots import MODULES, Roots
from flatload.doctor.probe.heap.snapshot import HeapSnapshotBuilder
from flatload.doctor.probe.sample_timer import SampleTimer
from flatload.memory.usage import anonymous_bytes

_SECONDS_BETWEEN_LOOKS = 0.1
_LEAST_STEP = 12 << 20


def loader_roots(dataset: Any, collate_fn: Any) -> Roots:
    return {("", "dataset"): dataset, ("", "collate_fn"): collate_fn}


class WorkerProbe:
    def __init__(self, client: RecorderClient, inherited: int) -> None:
        """`inherited` is the anonymous memory of the process that it was forked from, or 0 if it was spawned."""
        self._inherited = inherited
        self._client = client
        self._garbage = GarbageFinder(client)
        self._due = 0.0
        self._first = self._next = 0
        self._baseline: int | None = None
        self._next_files = 0
        self._batches = 0
        self._timer = SampleTimer(client)

    def fetching(self, collate_fn: Any, stream: Any) -> None:
        self._batches += 1
        if (now := monotonic()) < self._due:
            return
        self._due = now + _SECONDS_BETWEEN_LOOKS
        info = torch.utils.data.get_worker_info()
        if info is None:
            return
        self._timer.adjust(info.dataset, self._batches)
        anonymous, files = anonymous_bytes(os.getpid()), handles.open_count()
        if not self._first:
            self._next_files = handles.next_notable(files)
            # gVisor's figure includes mapped files, which a forked worker starts without.
            self._first = min(self._inherited or anonymous, anonymous)
            self._client.send("fetching", anonymous=self._first)
            # A forked worker starts from its parent's snapshot, and a spawned one needs its own.
            self._next = self._inherited and self._first + _LEAST_STEP
        if files < self._next_files and (anonymous < self._next or self._client.credit() < -0.05):
            return
        self._next_files = handles.next_notable(files)
        self._next = anonymous + max(_LEAST_STEP, (anonymous - self._first) // 5)
        with self._client.inspecting():
            unexplained = self._take_snapshot(info.dataset, collate_fn, stream)
            if self._baseline is None:
                # Its growth before this first snapshot may be garbage too.
                self._baseline = unexplained - (anonymous - self._first)
            self._garbage.explain(unexplained - self._baseline, thorough=info.id == 0)

    def _take_snapshot(self, dataset: Any, collate_fn: Any, stream: Any) -> int:
        if not MODULES.listed:
            MODULES.refresh()
        builder = HeapSnapshotBuilder()
        builder.add(loader_roots(dataset, collate_fn))
        builder.add_globals()
        builder.add({("", "iter(dataset)"): stream})
        holdings, figures = builder.holdings(), totals.process_figures()
        self._client.send("snapshot", holdings=holdings, **figures)
        return totals.unexplained(holdings, figures)
