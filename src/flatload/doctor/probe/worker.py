"""The probe in a worker. It takes a heap snapshot only once the worker has grown, so it leaves a healthy one alone."""

import os
from time import monotonic
from typing import Any

import torch

from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.probe.garbage import SnapshotSender
from flatload.doctor.probe.heap import handles
from flatload.doctor.probe.heap.roots import MODULES
from flatload.doctor.probe.heap.snapshot import HeapSnapshotBuilder
from flatload.doctor.probe.sample_timer import SampleTimer
from flatload.memory.usage import anonymous_bytes

_SECONDS_BETWEEN_LOOKS = 0.1
_LEAST_STEP = 12 << 20


def loader_snapshot(dataset: Any, collate_fn: Any) -> HeapSnapshotBuilder:
    builder = HeapSnapshotBuilder()
    builder.add({("", "dataset"): dataset, ("", "collate_fn"): collate_fn})
    builder.add_globals()
    return builder


class WorkerProbe:
    def __init__(self, client: RecorderClient, inherited: int) -> None:
        """`inherited` is the anonymous memory of the process that it was forked from, or 0 if it was spawned."""
        self._inherited = inherited
        self._client = client
        self._snapshots = SnapshotSender(client)
        self._due = 0.0
        self._first = self._next = self._next_files = self._batches = 0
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
            holdings = _holdings(info.dataset, collate_fn, stream)
            self._snapshots.send(holdings, grown=anonymous - self._first, thorough=info.id == 0)


def _holdings(dataset: Any, collate_fn: Any, stream: Any) -> list[dict[str, Any]]:
    if not MODULES.listed:
        MODULES.refresh()
    builder = loader_snapshot(dataset, collate_fn)
    builder.add({("", "iter(dataset)"): stream})
    return builder.holdings()
