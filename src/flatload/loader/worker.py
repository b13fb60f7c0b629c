"""The worker process. It answers its tasks in order, one reply each, until its channel closes."""

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flatload import _torch
from flatload.containers.codec import compact_dumps
from flatload.loader.blocks import BlockPool
from flatload.loader.collating import Collating
from flatload.loader.fetcher import ENDED, Fetcher
from flatload.loader.link import connect, unwindable
from flatload.loader.settings import Work
from flatload.loader.snapshots import Progress, Snapshots
from flatload.loader.transport import Encoder
from flatload.memory import heap
from flatload.memory.meter import Meter
from flatload.memory.parcel import Parcel
from flatload.memory.segment import Descriptor, Segment
from flatload.objects import generators
from flatload.sharing import automatic
from flatload.sharing.automatic import AutoShare
from flatload.sharing.channel import Channel, ClosedError
from flatload.sharing.session import Session

FETCH, RESTART, ADOPT = range(3)
# REFUSED is a failure for which a stand-in may be to blame.
BATCH, FAILED, REFUSED, FINISHED, RESTARTED = range(5)
# What a worker's status cell says when it isn't the number of the task in hand.
STARTING, IDLE = 0, -1
_ALERT_SECONDS = 0.0005
_REPORT_SECONDS = 0.05


class Request(NamedTuple):
    """Like Reply, it is sent as a plain tuple."""

    kind: int
    number: int = IDLE
    key: Any = None
    returned: Any = ()
    forgotten: Any = ()
    limit: float | None = None
    """Measure copied pages too, and retire before private memory passes this."""


class Reply(NamedTuple):
    kind: int
    content: Any
    """A batch's wire form, or a captured exception."""
    snapshot: bytes | None
    memory: int | None
    forgotten: list[int]
    kept: list[int]
    resumable: bool
    outgrown: bool
    """It has passed its limit. If it is resumable, this reply has a snapshot and is its last."""


@dataclass(frozen=True)
class Role:
    id: int
    num_workers: int
    base_seed: int
    prefetch_factor: int
    progress: Progress
    stand_ins: bool


@dataclass(frozen=True)
class Inheritance:
    """What a forked worker starts from. A spawned one gets parcels."""

    work: Work
    sharing: AutoShare | None


def run(source: Inheritance | list[Parcel], role: Role, ends: Sequence[Descriptor]) -> None:
    if isinstance(source, Inheritance):
        gc.freeze()  # A collection would copy every inherited container, and finalise the parent's garbage.
    channel = connect(ends[:2])
    if not faulthandler.is_enabled():
        with contextlib.suppress(RuntimeError, OSError, ValueError, AttributeError):  # There is no real stderr.
            faulthandler.enable(sys.__stderr__ or 2)
    with contextlib.suppress(ClosedError), unwindable():
        _Worker(source, role, channel, Segment(ends[2].detach())).serve()


class _Worker:
    def __init__(self, source: Inheritance | list[Parcel], role: Role, channel: Channel, cell: Segment) -> None:
        self._role, self._channel, self._meter = role, channel, Meter()
        self._status = cell.map().array().data.cast("q")
        self._session = Session()
        self._sharing = source.sharing if isinstance(source, Inheritance) and role.stand_ins else None
        self._work: Work = source.work if isinstance(source, Inheritance) else automatic.unwrap(source, self._session)
        if self._sharing:
            self._sharing.install(self._session)
        elif not role.stand_ins and not isinstance(source, Inheritance):
            self._session.withdraw(self._work)
        self._blocks = BlockPool()
        self._encoder = Encoder(self._blocks)
        self._dumps = compact_dumps()
        self._failure: tuple[int, bytes] | None = None
        self._unsaveable = self._in_demand = False
        self._limit: float | None = None
        self._peak = 0
        self._next_report = 0.0
        self._last_peak: int | None = None
        self._set_up()

    def _set_up(self) -> None:
        role, work = self._role, self._work
        heap.reuse_freed_memory()
        torch.set_num_threads(1)
        generators.seed_worker(role.base_seed, role.id)
        _torch.become_worker(role.id, role.num_workers, role.base_seed + role.id, work.dataset)
        try:
            if work.worker_init_fn is not None:
                work.worker_init_fn(role.id)
        except Exception as error:
            self._failure = self._capture(error)
        collating = Collating(self._blocks)
        collating.serve_default_collate()
        self._fetcher = Fetcher(work, collating.allocate)
        self._snapshots = Snapshots(work, self._fetcher, in_worker=True)
        try:
            if self._failure is None:
                self._catch_up(role.progress)
        except Exception as error:
            self._failure = self._capture(error)
        self._fetcher.before_collate = self._note_memory

    def _catch_up(self, progress: Progress) -> None:
        self._snapshots.restore(pickle.loads(progress.snapshot) if progress.snapshot else None)
        for index in itertools.islice(itertools.cycle(progress.indices), progress.count):
            started = time.monotonic()
            with contextlib.suppress(Exception):  # The consumer has had that exception.
                self._fetcher.fetch(index)
            self._session.end_batch()
            self._snapshots.due(time.monotonic() - started)

    def _capture(self, error: Exception) -> tuple[int, bytes]:
        """The kind of reply, and its content."""
        refused = self._role.stand_ins and self._session.is_refusal(error)
        if refused:
            error.add_note("flatload: this code may need a real list or dict. Pass auto_share=False to the loader.")
        captured = _torch.capture_error(f"in DataLoader worker process {self._role.id}")
        try:
            return REFUSED if refused else FAILED, pickle.dumps(captured)
        except Exception:  # Its class was defined inside a function.
            try:
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            except RuntimeError as substitute:
                return self._capture(substitute)

    def serve(self) -> None:
        while True:
            self._status[0] = IDLE
            message, enclosed = self._next_request()
            request = Request._make(message)
            self._status[0] = request.number
            if request.kind == ADOPT:
                if self._sharing is not None:
                    self._sharing.adopt(self._session, Parcel(enclosed).open())
            elif request.kind == RESTART:
                self._restart()
            elif not self._answer(request):
                return

    def _next_request(self) -> tuple[Any, list[Segment]]:
        """Waking a sleeping process costs the consumer more than a tiny batch does, so stay up while they come fast."""
        started = time.monotonic()
        while self._in_demand and not self._channel.readable() and time.monotonic() - started < _ALERT_SECONDS:
            os.sched_yield()
        request = self._channel.receive()
        self._in_demand = time.monotonic() - started < _ALERT_SECONDS
        return request

    def _restart(self) -> None:
        snapshot, self._failure = self._snapshot(begun=False), None
        try:
            self._fetcher.begin()
        except Exception as error:
            self._failure = self._capture(error)
        self._channel.send(tuple(Reply(RESTARTED, None, snapshot, None, [], [], self._resumable, False)))

    @property
    def _resumable(self) -> bool:
        return self._snapshots.resumable and not (self._unsaveable and self._work.iterable)

    def _snapshot(self, *, begun: bool = True, last: bool = False) -> bytes | None:
        try:
            return self._dumps(self._snapshots.take(begun=begun, last=last))
        except Exception as error:
            # torch never asks a dataset for its state, so a failure here must not end the run.
            self._unsaveable = True
            if self._work.iterable:
                return None
            reason = f"{type(error).__name__}: {error}"
            return self._dumps({**self._snapshots.take(begun=begun, last=last, with_dataset=False), "error": reason})

    def _note_memory(self) -> None:
        if self._limit is not None:
            memory = self._meter.measure(self._limit)
            if self._would_outgrow(memory):
                heap.trim()  # What the allocator merely holds on to is no reason to be replaced.
                memory = self._meter.exact()
            self._peak = max(self._peak, memory)
        elif self._last_peak is None:
            self._peak = max(self._peak, self._meter.estimate())

    def _would_outgrow(self, memory: int) -> bool:
        """It must stop one batch early. A first batch shows no growth, and a replacement would do no better."""
        if self._limit is None or self._last_peak is None:
            return False
        return memory + max(memory - self._last_peak, 0) > self._limit

    def _answer(self, request: Request) -> bool:
        """Returns False if this worker is retiring."""
        started = time.monotonic()
        self._blocks.take_back(request.returned, request.forgotten)
        self._limit, self._peak = request.limit, 0
        kind, content, new = self._make_batch(request.key)
        self._session.end_batch()

        due = self._snapshots.due(time.monotonic() - started) or kind == FINISHED
        memory, outgrown = None, False
        if self._peak or started >= self._next_report:
            self._next_report = started + _REPORT_SECONDS
            memory = (self._peak or self._meter.estimate()) + self._blocks.scratch_bytes()
            outgrown, self._last_peak = self._would_outgrow(memory), memory
        last = outgrown and self._resumable
        snapshot = self._snapshot(last=last) if (due or last) and self._failure is None else None
        outgrown = outgrown and (snapshot is not None or not self._resumable)

        reply = Reply(
            kind, content, snapshot, memory, self._blocks.forgotten(), self._blocks.kept(), self._resumable, outgrown
        )
        self._channel.send(tuple(reply), new)
        self._blocks.end_batch(new, self._role.prefetch_factor)
        return not (outgrown and reply.resumable)

    def _make_batch(self, index: Any) -> tuple[int, Any, list[Segment]]:
        if self._failure is not None:
            return *self._failure, []
        try:
            batch = self._fetcher.fetch(index)
            if batch is ENDED:
                return FINISHED, None, []
            self._note_memory()
            wire, new = self._encoder.encode(batch)
        except Exception as error:
            return *self._capture(error), []
        return BATCH, tuple(wire), new
