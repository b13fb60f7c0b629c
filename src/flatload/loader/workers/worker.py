"""The worker process. It answers its tasks in order, one reply each, until its channel closes."""

import contextlib
import faulthandler
import itertools
import os
import pickle
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from flatload import _torch
from flatload.ipc.channel import Channel, ChannelClosedError
from flatload.ipc.pickler import compact_dumps
from flatload.loader.checkpoint.progress import WorkerProgress
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.fetch.collate import serve_default_collate
from flatload.loader.fetch.fetcher import ENDED, BatchFetcher
from flatload.loader.settings import FetchSpec
from flatload.loader.tasks import samples_in
from flatload.loader.transport.blocks import BlockPool
from flatload.loader.transport.encoding import BatchEncoder
from flatload.loader.workers import protocol
from flatload.loader.workers.child import connect, unwindable
from flatload.loader.workers.protocol import WorkerReply, WorkerRequest, WorkerSetup
from flatload.memory import heap
from flatload.memory.meter import PrivateMemoryMeter
from flatload.memory.segment import FileDescriptor, Segment
from flatload.objects import rngs
from flatload.sharing.source import DatasetSource

_SPIN_SECONDS = 0.0005
_REPORT_SECONDS = 0.05


def run(source: DatasetSource, setup: WorkerSetup, ends: Sequence[FileDescriptor]) -> None:
    if source.forked:
        source.after_fork()
    channel = connect(ends)
    if not faulthandler.is_enabled():
        with contextlib.suppress(RuntimeError, OSError, ValueError, AttributeError):  # stderr may have no descriptor.
            faulthandler.enable(sys.__stderr__ or 2)
    with contextlib.suppress(ChannelClosedError), unwindable():
        _WorkerLoop(source, setup, channel, Segment(ends[2].detach())).serve()


class _WorkerLoop:
    def __init__(self, source: DatasetSource, setup: WorkerSetup, channel: Channel, status: Segment) -> None:
        self._setup, self._channel, self._meter = setup, channel, PrivateMemoryMeter()
        self._status = status.map().array().data.cast("q")
        self._dataset = source.open(setup.id, may_share=setup.may_share)
        self._spec: FetchSpec = self._dataset.root
        self._blocks = BlockPool()
        self._encoder = BatchEncoder(self._blocks)
        self._dumps = compact_dumps()
        self._failure: tuple[int, bytes] | None = None
        self._unsaveable = self._in_demand = False
        self._limit: float | None = None
        self._peak = 0
        self._next_report = 0.0
        self._last_peak: int | None = None
        self._initialise()

    def _initialise(self) -> None:
        setup, spec = self._setup, self._spec
        heap.reuse_freed_memory()
        torch.set_num_threads(1)
        rngs.seed_worker(setup.base_seed, setup.id)
        _torch.become_worker(setup.id, setup.num_workers, setup.base_seed + setup.id, spec.dataset)
        try:
            if spec.worker_init_fn is not None:
                spec.worker_init_fn(setup.id)
        except Exception as error:
            self._failure = self._capture(error)
        serve_default_collate(self._blocks.allocate)
        self._fetcher = BatchFetcher(spec, self._blocks.allocate)
        self._snapshots = Snapshotter(spec, self._fetcher, in_worker=True)
        try:
            if self._failure is None:
                self._catch_up(setup.progress)
        except Exception as error:
            self._failure = self._capture(error)
        self._fetcher.before_collate = self._note_memory

    def _catch_up(self, progress: WorkerProgress) -> None:
        self._snapshots.restore(pickle.loads(progress.snapshot) if progress.snapshot else None)
        for index in itertools.islice(itertools.cycle(progress.indices), progress.count):
            started = time.monotonic()
            with contextlib.suppress(Exception):  # The consumer has already received that exception.
                self._fetcher.fetch(index)
            self._dataset.end_batch(samples_in(index))
            self._snapshots.due(time.monotonic() - started)

    def _capture(self, error: Exception) -> tuple[int, bytes]:
        """Return the kind and content of the reply that reports an exception."""
        kind = protocol.SHARING_FAILED if self._dataset.is_to_blame(error) else protocol.FAILED
        captured = _torch.capture_error(f"in DataLoader worker process {self._setup.id}")
        try:
            return kind, pickle.dumps(captured)
        except Exception:  # Its class may be defined inside a function.
            try:
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            except RuntimeError as substitute:
                return self._capture(substitute)

    def serve(self) -> None:
        while True:
            self._status[0] = protocol.IDLE
            request = self._next_request()
            self._status[0] = request.number
            if request.kind == protocol.UPDATE:
                self._dataset.apply_update(request.content)
            elif request.kind == protocol.RESTART:
                self._restart()
            elif not self._answer(request):
                return

    def _next_request(self) -> WorkerRequest:
        """Wait for a request. Spin briefly if they come fast, since waking a process costs more than a tiny batch."""
        started = time.monotonic()
        while self._in_demand and not self._channel.readable() and time.monotonic() - started < _SPIN_SECONDS:
            os.sched_yield()
        request = WorkerRequest._make(self._channel.receive())
        self._in_demand = time.monotonic() - started < _SPIN_SECONDS
        return request

    def _restart(self) -> None:
        snapshot, self._failure = self._snapshot(begun=False), None
        try:
            self._fetcher.begin()
        except Exception as error:
            self._failure = self._capture(error)
        self._channel.send(tuple(WorkerReply(protocol.RESTARTED, None, snapshot, None, [], [], self._resumable, False)))

    @property
    def _resumable(self) -> bool:
        return self._snapshots.resumable and not (self._unsaveable and self._spec.iterable)

    def _snapshot(self, *, begun: bool = True, last: bool = False) -> bytes | None:
        try:
            return self._dumps(self._snapshots.take(begun=begun, last=last))
        except Exception as error:
            # torch never asks a dataset for its state, so a failure here must not end the run.
            self._unsaveable = True
            if self._spec.iterable:
                return None
            reason = f"{type(error).__name__}: {error}"
            return self._dumps({**self._snapshots.take(begun=begun, last=last, with_dataset=False), "error": reason})

    def _note_memory(self) -> None:
        if self._limit is not None:
            memory = self._meter.measure(self._limit)
            if self._would_outgrow(memory):
                heap.trim()  # Freed memory that the allocator holds is no reason to replace a worker.
                memory = self._meter.exact()
            self._peak = max(self._peak, memory)
        elif self._last_peak is None:
            self._peak = max(self._peak, self._meter.estimate())

    def _would_outgrow(self, memory: int) -> bool:
        """Whether the next batch would pass the limit. Never for a first batch, where a replacement is no better."""
        if self._limit is None or self._last_peak is None:
            return False
        return memory + max(memory - self._last_peak, 0) > self._limit

    def _answer(self, request: WorkerRequest) -> bool:
        """Make a batch and send the reply. Return False if this worker must now exit, to be replaced."""
        started = time.monotonic()
        self._blocks.take_back(request.returned, request.forgotten)
        self._limit, self._peak = request.limit, 0
        kind, content, new = self._make_batch(request.content)
        self._dataset.end_batch(samples_in(request.content))

        due = self._snapshots.due(time.monotonic() - started) or kind == protocol.FINISHED
        memory, outgrown = None, False
        if self._peak or started >= self._next_report:
            self._next_report = started + _REPORT_SECONDS
            memory = (self._peak or self._meter.estimate()) + self._blocks.scratch_bytes()
            outgrown, self._last_peak = self._would_outgrow(memory), memory
        last = outgrown and self._resumable
        snapshot = self._snapshot(last=last) if (due or last) and self._failure is None else None
        outgrown = outgrown and (snapshot is not None or not self._resumable)

        reply = WorkerReply(
            kind, content, snapshot, memory, self._blocks.forgotten(), self._blocks.kept(), self._resumable, outgrown
        )
        self._channel.send(tuple(reply))
        self._blocks.end_batch(new, self._setup.prefetch_factor)
        return not (outgrown and reply.resumable)

    def _make_batch(self, index: Any) -> tuple[int, Any, Iterable[Segment]]:
        """Return the kind of reply, its content, and the segments of any new blocks."""
        if self._failure is not None:
            return *self._failure, []
        try:
            batch = self._fetcher.fetch(index)
            if batch is ENDED:
                return protocol.FINISHED, None, []
            self._note_memory()
            encoded = self._encoder.encode(batch)
        except Exception as error:
            return *self._capture(error), []
        return protocol.BATCH, tuple(encoded), encoded.new_blocks.values()
