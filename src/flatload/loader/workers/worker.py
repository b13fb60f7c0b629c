"""The worker process. It answers its tasks in order, one reply each, until its channel closes."""

import contextlib
import faulthandler
import select
import sys
import time
from collections.abc import Sequence
from typing import Any

from flatload import _torch
from flatload.ipc import queues
from flatload.ipc.channel import Channel, ChannelClosedError
from flatload.ipc.polling import SpinningPoll
from flatload.loader.budget.growth import GrowthGuard
from flatload.loader.checkpoint import checks
from flatload.loader.checkpoint.worker_record import NoRecorder, WorkerRecorder
from flatload.loader.fetch.fetcher import ENDED
from flatload.loader.fetch.samples import NO_SAMPLE, POSITION
from flatload.loader.tasks import ReadPlan, samples_in
from flatload.loader.transport.blocks import BlockPool
from flatload.loader.transport.encoding import BatchEncoder
from flatload.loader.workers import protocol, stuck
from flatload.loader.workers.child import connect, unwindable
from flatload.loader.workers.open_dataset import OpenDataset
from flatload.loader.workers.protocol import DOING, READER, WorkerReply, WorkerRequest, WorkerSetup
from flatload.memory.segment import FileDescriptor, Segment
from flatload.sharing.source import DatasetSource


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
    """Answers requests. The dataset reads, the encoder packs, the recorder snapshots and the guard measures."""

    def __init__(self, source: DatasetSource, setup: WorkerSetup, channel: Channel, status: Segment) -> None:
        self._setup, self._channel, self._guard = setup, channel, GrowthGuard(forked=source.forked)
        self._status = status.map().array().data.cast("q")
        self._status[READER + POSITION] = NO_SAMPLE
        if setup.reading.options.sample_timeout:
            stuck.dump_on_request(status)
        self._blocks = BlockPool()
        self._encoder = BatchEncoder(self._blocks)
        dataset = self._dataset = OpenDataset(source, setup, self._status[READER:], self._blocks.allocate)
        recorder = NoRecorder if setup.reading.options.seeded else WorkerRecorder
        self._recorder = recorder(dataset.spec, dataset.fetcher, self._fetch_again)
        if dataset.spec.iterable:
            queues.notice_reading(lambda: self._status.__setitem__(protocol.TOOK_FROM_QUEUE, 1))

    def serve(self) -> None:
        self._channel.send(tuple(self._catch_up()))
        status, requests = self._status, SpinningPoll()
        requests.register(self._channel.fd, select.POLLIN)
        while True:
            status[DOING] = protocol.IDLE
            requests.wait()
            request = WorkerRequest._make(self._channel.receive())
            status[protocol.STARTED], status[DOING] = time.monotonic_ns(), request.number
            self._blocks.take_back(request.returned, request.forgotten)
            if request.kind == protocol.RESTART:
                self._channel.send(tuple(self._restart()))
            elif request.kind == protocol.REPORT:
                self._channel.send(tuple(self._report()))
            elif request.kind == protocol.SKIP or request.number <= status[protocol.REVOKED]:
                self._channel.send(tuple(WorkerReply(protocol.SKIPPED, True)))
            elif self._answer(request) and self._must_exit():
                return

    def _catch_up(self) -> WorkerReply:
        """Get to the slot's position, and return the reply that says how that went."""
        way, dataset, recorder, comparison = self._setup.way, self._dataset, self._recorder, None
        origin = recorder.origin() if way.snapshot is None and dataset.failure is None else None
        self._status[DOING] = protocol.RESTORING
        if dataset.failure is None and way.position:
            comparison = recorder.replay(way)
        elif dataset.failure is None:
            dataset.prepare(recorder.restore, way)
        dataset.fetcher.before_collate = self._guard.note_peak
        if dataset.failure is not None and dataset.failure.kind == protocol.SHARING_FAILED:
            return WorkerReply(protocol.SHARING_FAILED, recorder.resumable, error=dataset.failure.error)
        return WorkerReply(protocol.READY, recorder.resumable, snapshot=origin, comparison=comparison)

    def _fetch_again(self, index: Any, plan: ReadPlan | None) -> Any:
        outcome = self._dataset.fetch_again(index, plan)
        self._status[protocol.STEPPED] = time.monotonic_ns()
        return outcome

    def _restart(self) -> WorkerReply:
        snapshot = self._recorder.origin(search=True)
        self._dataset.prepare(self._recorder.snapshots.begin_pass)
        return WorkerReply(protocol.RESTARTED, self._recorder.resumable, snapshot=snapshot)

    def _report(self) -> WorkerReply:
        state, failure = None, self._dataset.failure
        try:
            state = None if failure else self._recorder.own_states()
        except Exception as error:
            failure = self._dataset.capture(error)
        return WorkerReply(protocol.REPORTED, self._recorder.resumable, error=failure and failure.error, state=state)

    def _answer(self, request: WorkerRequest) -> bool:
        """Make a batch and send the reply. Return whether this worker has outgrown its limit."""
        started, dataset, recorder = time.monotonic(), self._dataset, self._recorder
        samples, plan = samples_in(request.index), ReadPlan._make(request.plan) if request.plan else None
        self._guard.begin_batch(request.limit)
        failure, batch, encoded, digest, state = dataset.failure, None, None, None, None
        if failure is None:
            try:
                batch = dataset.fetch(request.index, plan)
                digest = recorder.digest(batch, samples)
                if plan and (plan.wants_state or (plan.wants_state is False and batch is ENDED)):
                    state = recorder.own_states()
                if batch is not ENDED:
                    self._guard.note_peak()
                    encoded = self._encoder.encode(batch)
                    self._status[protocol.LENT_DEVICE_MEMORY] = self._encoder.has_lent_device_memory
            except Exception as error:
                failure, digest = dataset.capture(error), digest or checks.digest_outcome(error)
        del batch  # Its records and blocks are let go next.
        kind = failure.kind if failure else protocol.BATCH if encoded else protocol.FINISHED
        dataset.end_batch(samples)
        seconds = time.monotonic() - started
        self._status[protocol.BUSY] += (took := int(seconds * 1e9))

        growth = self._guard.end_batch(started, self._blocks.scratch_bytes)
        may_exit = (
            request.limit is not None and recorder.resumable and self._status[protocol.RECYCLING] != protocol.CARRY_ON
        )
        # It may exit only once a replacement has a snapshot to go on from. That one reads again what came after the
        # snapshot, and so leaks it again. Keep that short.
        outgrown = growth.is_over and (recorder.has_snapshot or not may_exit)
        is_wanted = may_exit and (growth.is_near or not recorder.has_snapshot)
        has_ended = kind == protocol.FINISHED
        snapshot = None if dataset.failure else recorder.after_batch(seconds, has_ended=has_ended, is_wanted=is_wanted)

        failures, warnings = dataset.fetcher.reader.take_remarks()
        forgotten, kept = self._blocks.settle()
        reply = WorkerReply(
            kind,
            recorder.resumable,
            batch=encoded and tuple(encoded),
            error=failure and failure.error,
            snapshot=snapshot,
            digest=digest,
            memory=growth.memory,
            outgrown=outgrown,
            forgotten=forgotten,
            kept=kept,
            failures=failures,
            warnings=warnings,
            took=took,
            state=state,
        )
        self._channel.send(tuple(reply))
        self._blocks.end_batch(encoded.new_blocks.values() if encoded else (), self._setup.prefetch_factor)
        return outgrown

    def _must_exit(self) -> bool:
        self._status[DOING] = protocol.IDLE
        while self._status[protocol.RECYCLING] == protocol.UNDECIDED:
            time.sleep(0.002)
        return protocol.is_to_be_recycled(self._status)
