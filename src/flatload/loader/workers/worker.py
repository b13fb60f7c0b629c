"""The worker process. It answers its tasks in order, one reply each, until its channel closes."""

import contextlib
import faulthandler
import pickle
import select
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from flatload import _torch
from flatload.ipc.channel import Channel, ChannelClosedError
from flatload.ipc.pickler import compact_dumps
from flatload.ipc.polling import SpinningPoll
from flatload.loader.checkpoint import checks, restore, snapshots
from flatload.loader.checkpoint.snapshots import OVERHEAD, Snapshotter
from flatload.loader.fetch.collate import serve_default_collate
from flatload.loader.fetch.fetcher import ENDED, BatchFetcher
from flatload.loader.fetch.samples import CUT, DEADLINE, NO_SAMPLE, POSITION, BatchCut
from flatload.loader.settings import FetchSpec
from flatload.loader.tasks import ReadPlan, samples_in
from flatload.loader.transport.blocks import BlockPool
from flatload.loader.transport.encoding import BatchEncoder
from flatload.loader.workers import protocol, queues, stuck
from flatload.loader.workers.child import connect, unwindable
from flatload.loader.workers.protocol import DOING, READER, WorkerReply, WorkerRequest, WorkerSetup
from flatload.memory import heap
from flatload.memory.meter import PrivateMemoryMeter
from flatload.memory.segment import FileDescriptor, Segment
from flatload.objects import rngs
from flatload.objects.digests import Digest
from flatload.sharing.source import DatasetSource

_REPORT_SECONDS = 0.05


def run(source: DatasetSource, ends: Sequence[FileDescriptor]) -> None:
    if source.forked:
        source.after_fork()
    channel = connect(ends)
    if not faulthandler.is_enabled():
        with contextlib.suppress(RuntimeError, OSError, ValueError, AttributeError):  # stderr may have no descriptor.
            faulthandler.enable(sys.__stderr__ or 2)
    with contextlib.suppress(ChannelClosedError), unwindable():
        _WorkerLoop(source, channel.receive(), channel, Segment(ends[2].detach())).serve()
    _torch.release_named_storages()


class _WorkerLoop:
    def __init__(self, source: DatasetSource, setup: WorkerSetup, channel: Channel, status: Segment) -> None:
        self._setup, self._channel, self._meter = setup, channel, PrivateMemoryMeter(forked=source.forked)
        self._status = status.map().array().data.cast("q")
        self._status[READER + POSITION], self._status[READER + CUT] = NO_SAMPLE, -1
        self._is_seeded = setup.reading.options.seeded
        if setup.reading.options.sample_timeout:
            stuck.dump_on_request(status)
        self._dataset = source.open(setup.id, may_share=setup.may_share)
        self._spec: FetchSpec = self._dataset.root
        self._blocks = BlockPool()
        self._encoder = BatchEncoder(self._blocks)
        self._dumps = compact_dumps()
        self._failure: tuple[int, bytes] | None = None
        self._unsaveable = self._has_finished = False
        self._limit: float | None = None
        self._peak = 0
        self._next_report = 0.0
        self._last_peak: int | None = None
        self._has_snapshot = self._is_seeded  # Then a replacement needs none.
        """Whether this worker has sent a snapshot from the middle of the pass, which a replacement could check."""
        self._digest_credit = 0.0
        self._state: bytes | None = None
        self._initialise()

    def _initialise(self) -> None:
        setup, spec = self._setup, self._spec
        heap.reuse_freed_memory()
        torch.set_num_threads(1)
        rngs.seed_worker(setup.base_seed, setup.id)
        _torch.become_worker(setup.id, setup.num_workers, setup.base_seed + setup.id, spec.dataset)
        # The fetcher comes first, to find the dataset's RNGs as a loader without workers would.
        self._fetcher = BatchFetcher(spec, setup.reading, self._blocks.allocate, self._status[READER:])
        self._reader = self._fetcher.reader
        self._reader.is_skippable = lambda error: not self._dataset.is_to_blame(error)
        try:
            if spec.worker_init_fn is not None:
                spec.worker_init_fn(setup.id)
        except Exception as error:
            self._failure = self._capture(error)
        serve_default_collate(self._blocks.allocate)
        self._snapshots = Snapshotter(spec, self._fetcher, snapshots.track(spec), in_worker=True)
        if spec.iterable:
            queues.notice_reading(lambda: self._status.__setitem__(protocol.TOOK_FROM_QUEUE, 1))

    def _catch_up(self) -> WorkerReply:
        """Get to the slot's position, and return the reply that says how that went."""
        way = self._setup.replay
        has_origin = way.snapshot is None and self._failure is None and not self._is_seeded
        origin = self._snapshot(begun=False) if has_origin else None
        self._status[DOING] = protocol.RESTORING
        comparison = None
        if self._failure is None and way.position:
            comparison = restore.replay(way, self._snapshots, self._fetch_again, iterable=self._spec.iterable)
        elif self._failure is None:
            try:
                self._snapshots.restore(pickle.loads(way.snapshot) if way.snapshot else None)
            except Exception as error:  # As under torch, it is raised at the first batch.
                self._failure = self._capture(error)
        self._fetcher.before_collate = self._note_memory
        if self._failure is not None and self._failure[0] == protocol.SHARING_FAILED:
            return WorkerReply(*self._failure, None, self._resumable)
        return WorkerReply(protocol.READY, comparison, origin, self._resumable)

    def _fetch(self, index: Any, plan: ReadPlan | None) -> Any:
        try:
            if plan is None or plan.part is None:
                batch = self._fetcher.fetch(index, plan)
                self._dataset.check()
                return batch
            self._fetcher.fetch_part(index, plan)
            self._dataset.check()
            raise BatchCut
        finally:
            self._status[READER + POSITION], self._status[READER + DEADLINE] = NO_SAMPLE, 0

    def _fetch_again(self, index: Any, plan: ReadPlan | None) -> Any:
        try:
            return self._fetch(index, plan)
        except Exception as error:
            if (failure := self._capture(error))[0] == protocol.SHARING_FAILED:
                self._failure = failure
            return error
        finally:
            self._dataset.end_batch(samples_in(index))

    def _capture(self, error: Exception) -> tuple[int, bytes]:
        """Return the kind and content of the reply that reports an exception."""
        kind = protocol.SHARING_FAILED if self._dataset.is_to_blame(error) else protocol.FAILED
        captured = _torch.capture_error(f"in DataLoader worker process {self._setup.id}")
        try:
            return kind, pickle.dumps((captured, self._reader.note))
        except Exception:  # Its class may be defined inside a function.
            try:
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            except RuntimeError as substitute:
                return self._capture(substitute)

    def serve(self) -> None:
        self._channel.send(tuple(self._catch_up()))
        requests = SpinningPoll()
        requests.register(self._channel.fd, select.POLLIN)
        while True:
            self._status[DOING] = protocol.IDLE
            requests.wait()
            request = WorkerRequest._make(self._channel.receive())
            self._status[READER + CUT], self._status[protocol.STARTED] = -1, time.monotonic_ns()
            self._status[DOING] = request.number
            if request.kind == protocol.RESTART:
                self._restart()
            elif request.kind == protocol.REPORT:
                self._report()
            elif self._answer(request) and self._must_exit():
                return

    def _must_exit(self) -> bool:
        self._status[DOING] = protocol.IDLE
        while self._status[protocol.RECYCLING] == protocol.UNDECIDED:
            time.sleep(0.002)
        return protocol.is_to_be_recycled(self._status)

    def _restart(self) -> None:
        snapshot, self._failure = self._snapshot(begun=False, search=True), None
        self._has_finished = False
        try:
            self._snapshots.begin_pass()
        except Exception as error:
            self._failure = self._capture(error)
        self._channel.send(tuple(WorkerReply(protocol.RESTARTED, None, snapshot, self._resumable)))

    @property
    def _resumable(self) -> bool:
        return self._snapshots.resumable and not (self._unsaveable and self._spec.iterable)

    def _snapshot(self, *, begun: bool = True, search: bool = False) -> bytes | None:
        try:
            return self._dumps(self._snapshots.take(begun=begun, search=search))
        except Exception as error:
            # torch never asks a dataset for its state, so a failure here must not end the run.
            is_origin = not begun or self._fetcher.ended
            self._unsaveable |= not is_origin
            if self._spec.iterable and not is_origin:
                return None
            snapshot = self._snapshots.take(begun=begun, with_state=False)
            return self._dumps(snapshot if is_origin else {**snapshot, "error": f"{type(error).__name__}: {error}"})

    def _report(self) -> None:
        state, failure = None, self._failure
        try:
            state = None if failure else self._dumps(self._snapshots.own_states())
        except Exception as error:
            failure = self._capture(error)
        reply = WorkerReply(protocol.REPORTED, failure and failure[1], None, self._resumable, state=state)
        self._channel.send(tuple(reply))

    def _note_memory(self) -> None:
        if self._limit is not None:
            memory = self._meter.measure(self._limit)
            if self._would_outgrow(memory):
                heap.trim()  # Freed memory that the allocator holds is no reason to replace a worker.
                memory = self._meter.exact()
            self._peak = max(self._peak, memory)
        elif self._last_peak is None:
            self._peak = max(self._peak, self._meter.estimate())

    def _would_outgrow(self, memory: int, batches: int = 1) -> bool:
        """Whether more batches would pass the limit. Never for a first batch, where a replacement is no better."""
        if self._limit is None or self._last_peak is None:
            return False
        return memory + batches * max(memory - self._last_peak, 0) > self._limit

    def _answer(self, request: WorkerRequest) -> bool:
        """Make a batch and send the reply. Return whether this worker has outgrown its limit."""
        started = time.monotonic()
        self._blocks.take_back(request.returned, request.forgotten)
        self._limit, self._peak, self._state = request.limit, 0, None
        samples, plan = samples_in(request.content), ReadPlan._make(request.plan) if request.plan else None
        if plan and request.number <= self._status[protocol.REVOKED]:
            plan = plan._replace(part=range(0))
        kind, content, digest, new = self._make_batch(request.content, plan, samples)
        self._dataset.end_batch(samples)

        seconds = time.monotonic() - started
        self._status[protocol.BUSY] += (took := int(seconds * 1e9))
        if kind == protocol.PART:
            self._channel.send(tuple(WorkerReply(kind, content, None, True)))
            return False
        self._digest_credit += seconds * OVERHEAD
        due = self._snapshots.due(seconds)
        memory, outgrown, is_near = None, False, False
        if self._peak or started >= self._next_report:
            self._next_report = started + _REPORT_SECONDS
            memory = (self._peak or self._meter.estimate()) + self._blocks.scratch_bytes()
            may_exit = self._resumable and self._status[protocol.RECYCLING] != protocol.CARRY_ON
            outgrown = self._would_outgrow(memory) and (self._has_snapshot or not may_exit)
            # A replacement reads again what came after the snapshot, and so leaks it again. Keep that short.
            is_near = (
                may_exit and self._limit is not None and (self._would_outgrow(memory, 3) or not self._has_snapshot)
            )
            self._last_peak = memory
        snapshot = None
        if self._failure is None and kind == protocol.FINISHED:
            snapshot = None if self._has_finished else self._snapshot(search=True)
            self._has_finished = True
        elif (due or is_near) and self._resumable and not (self._failure or self._fetcher.ended or self._is_seeded):
            snapshot = self._snapshot(search=is_near and not self._has_snapshot)
            self._has_snapshot = True

        blocks = self._blocks.forgotten(), self._blocks.kept()
        self._channel.send(
            (
                kind,
                content,
                snapshot,
                self._resumable,
                digest,
                memory,
                *blocks,
                outgrown,
                self._remarks(),
                took,
                self._state,
            )
        )
        self._blocks.end_batch(new, self._setup.prefetch_factor)
        return outgrown

    def _remarks(self) -> Any:
        reader = self._reader
        if not reader.failures and not reader.warnings:
            return None
        remarks, reader.failures, reader.warnings = (reader.failures, reader.warnings), [], {}
        return remarks

    def _hand_over(self) -> bytes | None:
        """Pickle the samples that have been read, for another worker to collate."""
        samples, self._reader.samples, self._reader.failures = self._reader.samples, {}, []
        try:
            return self._dumps(samples)
        except Exception:
            return None

    def _make_batch(
        self, index: Any, plan: ReadPlan | None, samples: int
    ) -> tuple[int, Any, Digest | None, Iterable[Segment]]:
        """Return the kind of reply, its content, its digest if one is wanted, and the segments of any new blocks."""
        if self._failure is not None:
            return *self._failure, None, []
        digest = None
        try:
            batch = self._fetch(index, plan)
            digest = None if self._is_seeded else self._digest(batch, samples)
            if plan and (plan.wants_state or (plan.wants_state is False and batch is ENDED)):
                self._state = self._dumps(self._snapshots.own_states())
            if batch is ENDED:
                return protocol.FINISHED, None, digest, []
            self._note_memory()
            encoded = self._encoder.encode(batch)
            self._status[protocol.LENT_DEVICE_MEMORY] = self._encoder.has_lent_device_memory
        except BatchCut:
            return protocol.PART, self._hand_over(), None, []
        except Exception as error:
            return *self._capture(error), digest or checks.digest_outcome(error), []
        return protocol.BATCH, tuple(encoded), digest, encoded.new_blocks.values()

    def _digest(self, batch: Any, samples: int) -> Digest | None:
        """A stream may go astray at any batch. Other datasets are checked after a snapshot, and as is affordable."""
        if self._spec.iterable or self._snapshots.batches < checks.checks_wanted(samples):
            return checks.digest_outcome(batch)
        if self._digest_credit <= 0:
            return None
        started, digest = time.monotonic(), checks.digest_outcome(batch)
        self._digest_credit -= time.monotonic() - started
        return digest
