"""Keeping each worker slot going: restoring its worker on resume, after a crash, or when it outgrows the budget.

A new worker says in its first reply how its restore compared with the batches that were delivered. If that isn't good
enough, it is dismissed unheard, and another tries the next way.

Recycling is a choice, so it is *rehearsed* first: a spare worker is restored while the old one still lives.
"""

import dataclasses
import functools
import math
import pickle
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flatload._errors import FlatloadError, WorkerCrashError, printable
from flatload._signals import deferred, suppress
from flatload.ipc.channel import ChannelClosedError
from flatload.loader.budget.controller import MemoryController
from flatload.loader.budget.worker_count import MOST_WORKERS
from flatload.loader.checkpoint import checks, restore, snapshots
from flatload.loader.checkpoint.checks import FIRST_CHECKS, Comparison
from flatload.loader.checkpoint.progress import WorkerWay
from flatload.loader.fetch.samples import DEADLINE, POSITION, ReadOptions
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Statistics
from flatload.loader.workers import protocol, recovery, stuck
from flatload.loader.workers.child import GRACE_SECONDS
from flatload.loader.workers.executor import Opening
from flatload.loader.workers.launcher import WorkerLauncher
from flatload.loader.workers.protocol import (
    DOING,
    LENT_DEVICE_MEMORY,
    READER,
    RECYCLING,
    TOOK_FROM_QUEUE,
    WorkerReply,
    WorkerSetup,
)
from flatload.loader.workers.slots import SlotPoller, WorkerSlot
from flatload.memory.sizes import format_size
from flatload.sharing.source import SHARING_STOPPED, UNSHARED

if TYPE_CHECKING:
    from flatload.loader.workers.locks import LockWatch

# worker_init_fn may wait for something that the old worker holds.
_REHEARSAL_SECONDS = 120.0
_BRIEF_SECONDS, _BRIEF_EPOCHS = 1.0, 4
_LOCKED = re.compile(r"BlockingIOError|\block(ed)?\b")


class Lessons:
    """What a loader's workers have shown of its dataset."""

    may_share = True
    """False once sharing has made the dataset fail."""
    recyclable: bool | None = None
    """Whether a worker can be replaced without changing its batches, once that has been tried."""
    spare_runs = True
    """False once a spare worker couldn't run beside the one that it was to stand in for."""
    left_behind: frozenset[str] = frozenset()
    """The changed attributes that those rehearsals did without."""
    brief_epochs = 0
    """How many of the latest groups of workers, in a row, got through an epoch in a moment and without mishap."""

    def __init__(self) -> None:
        self.losers: set[str] = set()
        """The paths of the containers that sharing was measured to make worse."""


class WorkerSupervisor:
    def __init__(
        self,
        settings: LoaderSettings,
        opening: Opening,
        launcher: WorkerLauncher,
        poller: SlotPoller,
        controller: MemoryController,
    ) -> None:
        self._settings, self._launcher, self._poller, self._controller = settings, launcher, poller, controller
        self._base_seed, self._index_log = opening.base_seed, opening.index_log
        self._reading, self._iterable, self._lasting = (
            ReadOptions.of(settings),
            settings.spec.iterable,
            settings.lasting,
        )
        self._lessons, self._statistics = self._lasting.of(Lessons), self._lasting.of(Statistics)
        self._locks: LockWatch | None = None
        self._has_said_why = False
        self._brief_epochs, self._lessons.brief_epochs = self._lessons.brief_epochs, 0
        self._brief_until = time.monotonic() + _BRIEF_SECONDS
        # A fork server adds a third to the cost of brief epochs, in which workers have no time to grow.
        is_ordinary = not opening.slots and not settings.options.asked_by_name()
        self._may_recycle = not is_ordinary or self._brief_epochs < _BRIEF_EPOCHS
        if self._may_recycle:
            launcher.start_fork_server()

    def note_whole_epoch(self) -> None:
        """Call it as workers end that have answered all their tasks."""
        if time.monotonic() < self._brief_until:
            self._lessons.brief_epochs = self._brief_epochs + 1

    def _setup(self, slot: WorkerSlot, way: WorkerWay) -> WorkerSetup:
        settings = self._settings
        # Where workers may be added, get_worker_info() gives the most that there can be.
        workers = max(settings.num_workers, MOST_WORKERS * (settings.is_auto and settings.options.seeded))
        return WorkerSetup(
            slot.id, workers, self._base_seed, settings.prefetch_factor, self._reading, way, self._lessons.may_share
        )

    def _ways(self, slot: WorkerSlot, *, briefly: bool = False) -> tuple[WorkerWay | None, WorkerWay | None]:
        first_indices = functools.partial(self._index_log.of_slot, slot.id, self._settings.num_workers)
        recent, origin = slot.progress.ways(first_indices, briefly=briefly)
        # A stream that has ended for good needs nothing more from its past.
        has_ended = self._iterable and origin is not None and origin.start > 0 and not self._settings.persistent
        if origin is not None and (has_ended or slot.progress.took_from_queue):
            origin = dataclasses.replace(origin, experiments=False)
        return None if has_ended else recent, origin

    def _attempts(self, recent: WorkerWay | None, origin: WorkerWay | None) -> restore.Attempts:
        plain = recent and dataclasses.replace(recent, experiments=False)
        return restore.restore(recent, origin, last_resort=plain, has_fixed_samples=not self._iterable)

    def start(self, slot: WorkerSlot, *, late: bool) -> None:
        """Start a slot's first worker, at a loaded state's position if there is one. A `late` one joins a group."""
        recent, origin = self._ways(slot)
        if slot.progress.took_from_queue:
            if origin is None or not origin.start or origin.start in origin.restarts:
                raise FlatloadError(
                    "The loader can't resume in the middle of an epoch, because the iterable dataset takes its samples "
                    "from a queue, and those that had been prefetched are gone. To go on with what the queue holds "
                    "now, load {} in place of the state."
                )
            recent = None
        slot.attempts = self._attempts(recent, origin)
        slot.event = checks.RESUMING
        self._launch(slot, next(slot.attempts), replacement=late)

    def retire(self, slot: WorkerSlot) -> None:
        self._poller.remove(slot)
        self._launcher.dismiss(slot.handle)

    def _replace(self, slot: WorkerSlot, event: str, *, briefly: bool = False) -> None:
        slot.attempts = self._attempts(*self._ways(slot, briefly=briefly))
        slot.event, self._brief_until = event, 0
        self._launch(slot, next(slot.attempts), replacement=True)

    def _launch(self, slot: WorkerSlot, way: WorkerWay, *, replacement: bool) -> None:
        if hasattr(slot, "handle"):
            self.retire(slot)
            self._controller.replaced(slot.id)
        slot.handle = self._launcher.start(self._setup(slot, way), replacement=replacement)
        if replacement:
            slot.handle.status[protocol.STEPPED] = time.monotonic_ns()
        # A worker that replays batches may grow meanwhile, so its first report is not used as a baseline.
        slot.is_new = way.start == way.position
        self._poller.add(slot)

    def ready(self, slot: WorkerSlot, reply: WorkerReply) -> None:
        """Take a new worker's first reply, and keep the worker or try another way."""
        if reply.snapshot is not None:
            slot.progress.begin(reply.snapshot)
        attempts, slot.attempts = slot.attempts, None
        assert attempts is not None
        if reply.comparison is None:
            return
        try:
            way = attempts.send(reply.comparison)
        except StopIteration as last:
            comparison, was_reread, _ = last.value
        else:
            slot.attempts = attempts
            self._launch(slot, way, replacement=True)
            return
        if not self._settings.persistent:  # No other pass will follow, in which that could matter.
            comparison.unsaved = []
        error = WorkerCrashError if slot.crashed else FlatloadError
        checks.conclude(
            comparison, self._lasting, slot.event, iterable=self._iterable, was_reread=was_reread, error=error
        )
        if was_reread:
            self._lessons.recyclable = False

    def answered(self, slot: WorkerSlot, reply: WorkerReply) -> None:
        """Follow up a worker's answer to a task."""
        if slot.strikes:
            slot.strikes.clear()
        if self._locks:
            self._locks.heard_from_workers()
        if slot.unproven and reply.kind not in (protocol.RESTARTED, protocol.REPORTED):
            self._prove(slot, reply)
        elif reply.outgrown and not self._may_recycle:
            slot.handle.status[RECYCLING], self._brief_until = protocol.CARRY_ON, 0
        elif (
            self._may_recycle
            and reply.memory is not None
            and (reply.outgrown or (not self._iterable and self._controller.is_half_grown(slot.id)))
        ):
            # It is decided while the budget has room for a spare worker, unless reading again might use up a stream.
            self._consider_recycling(slot, reply)

    def _prove(self, slot: WorkerSlot, reply: WorkerReply) -> None:
        """Have another worker make the batch that this one has just made. A stream that is used up won't repeat it."""
        if reply.kind == protocol.FINISHED:
            raise WorkerCrashError(
                f"{slot.event} The iterable dataset gave its replacement nothing, so it may have been used up, and its "
                f"samples lost. Make it one that can be read again from the start."
            )
        slot.unproven = False
        if not slot.handle.status[LENT_DEVICE_MEMORY]:
            self._replace(slot, slot.event)

    def _consider_recycling(self, slot: WorkerSlot, reply: WorkerReply) -> None:
        status = slot.handle.status
        if status[RECYCLING] == protocol.UNDECIDED:
            # A worker waits for this as it outgrows its limit, so what it has come to keep by then counts too.
            recyclable = self._is_recyclable(slot, is_due=reply.outgrown)
            if recyclable is False or reply.outgrown:
                status[RECYCLING] = protocol.EXIT if recyclable else protocol.CARRY_ON
        if not reply.outgrown:
            return
        size = format_size(reply.memory or 0)
        grown = f"DataLoader worker {slot.id} has grown to {size}, the most that memory_budget allows it"
        if protocol.is_to_be_recycled(status):
            slot.crashed = False
            self._replace(slot, f"{grown}, and was replaced.", briefly=True)
            self._statistics.recycled += 1
            forgets = recovery.forgets(self._settings)
            self._lasting.warn_once(
                "replaced", f"{grown}, and was replaced. {forgets} Look for a leak, or raise memory_budget."
            )
            return
        if self._has_said_why:
            return
        self._has_said_why = True
        why = (
            "the iterable dataset can't save its place" if not reply.resumable else "a new one would give other batches"
        )
        if status[TOOK_FROM_QUEUE]:
            why = "the iterable dataset takes its samples from a queue"
        remedy = "Give the dataset a state_dict() and load_state_dict() that include its buffers and counters"
        if status[LENT_DEVICE_MEMORY]:
            why, remedy = recovery.ON_DEVICE, recovery.USE_HOST
        kept = printable(", ".join(_left_behind(self._ways(slot, briefly=True)[0])[:3]))[:200]
        what = f"What has grown or changed is {kept}." if kept else "None of the dataset's attributes shows what grows."
        self._lasting.warn_once(
            "irreplaceable",
            f"{grown}, but can't be replaced, because {why}. So it goes on growing. {what} {remedy}, or keep less.",
        )

    def _is_recyclable(self, slot: WorkerSlot, *, is_due: bool) -> bool | None:
        """Whether a replacement would go on as the worker does. None if it is too early to tell."""
        if slot.handle.status[LENT_DEVICE_MEMORY]:
            return False
        if self._settings.options.seeded:
            return True
        if not slot.progress.resumable or slot.handle.status[TOOK_FROM_QUEUE]:
            return False
        lessons = self._lessons
        if lessons.recyclable is False or (lessons.recyclable and not is_due):
            return lessons.recyclable
        if (latest := self._ways(slot, briefly=True)[0]) is None:
            return None
        # The default budget takes no chance, since the dataset may have changed its ways since the last rehearsal.
        is_explicit, left = self._settings.options.budget_bytes() is not None, set(_left_behind(latest))
        if lessons.recyclable is None or not is_explicit or not left <= lessons.left_behind:
            longer = self._ways(slot)[0]
            way = longer if longer and left <= set(_left_behind(longer)) else latest
            is_exact = self._rehearse(
                slot, dataclasses.replace(way, position=min(way.position, way.start + FIRST_CHECKS))
            )
            # If a spare can't run beside the worker, the restore's own check must do.
            lessons.recyclable = is_explicit or not left if is_exact is None else is_exact
            lessons.left_behind |= left
        return lessons.recyclable

    def _rehearse(self, slot: WorkerSlot, way: WorkerWay) -> bool | None:
        first = self._restore_spare(slot, way) if self._lessons.spare_runs else None
        if first is None or _LOCKED.search((first.error or "").strip().rpartition("\n")[2]):
            self._lessons.spare_runs = False
            return None
        if first.exact:
            return True
        second = self._restore_spare(slot, dataclasses.replace(way, checks=first.made))
        if second is None or not second.differing:  # Both forgot the same thing.
            return False
        if self._iterable and second.suggests_other_samples:
            doubt = (
                f"DataLoader worker {slot.id} is outgrowing memory_budget. To see whether it could be replaced, a few "
                f"of its batches were read again, twice, and the iterable dataset gave other samples each time. If it "
                f"takes them from a queue, those are now lost. Seed its shuffles, or pass memory_budget=None."
            )
            if self._settings.options.budget_bytes():
                raise FlatloadError(doubt)
            self._lasting.warn_once("other samples", doubt)  # The default never ends a run that torch would finish.
        # No two runs of this dataset are alike, so there is no exact result to keep, and indices fix its samples.
        return not self._iterable

    def _restore_spare(self, slot: WorkerSlot, way: WorkerWay) -> Comparison | None:
        spare = self._launcher.start(self._setup(slot, way), replacement=True)
        try:
            reply = WorkerReply._make(spare.channel.receive()) if spare.channel.readable(_REHEARSAL_SECONDS) else None
        except ChannelClosedError:
            return None
        finally:
            self._launcher.dismiss(spare)
        return reply.comparison if reply and reply.kind == protocol.READY else None

    def stop_sharing(self, slot: WorkerSlot) -> bool:
        """Replace the worker with one whose dataset isn't shared, which makes the batch again. False if it can't be."""
        status = slot.handle.status
        if (status[TOOK_FROM_QUEUE] and slot.attempts is None) or status[LENT_DEVICE_MEMORY]:
            return False
        self._lessons.may_share, self._statistics.sharing = False, UNSHARED
        self._replace(slot, f"DataLoader worker {slot.id} was replaced by one whose dataset isn't shared.")
        self._lasting.warn_once("unshared", SHARING_STOPPED)
        return True

    def look_after(self, slots: Sequence[WorkerSlot]) -> None:
        """Call it when no worker has replied for a while."""
        with deferred():  # Each check would otherwise do this by itself, which is most of its cost.
            dead = [slot for slot in slots if not slot.handle.process.is_alive()]
        for slot in dead:
            if not slot.handle.channel.readable():
                self.recover(slot)
        if self._locks:
            self._locks.check([slot.handle.process.pid for slot in slots if slot.handle.status[DOING] != protocol.IDLE])

    def end_stuck(self, slots: Sequence[WorkerSlot]) -> float:
        """Kill the workers that have passed `sample_timeout`. Return the seconds until another one might."""
        soonest = self._settings.options.sample_timeout or math.inf
        for slot in slots:
            if slot.stuck is None and (deadline := slot.handle.status[READER + DEADLINE]):
                if (left := (deadline - time.monotonic_ns()) / 1e9) > 0:
                    soonest = min(soonest, left)
                elif not slot.handle.channel.readable():  # Otherwise it may have died, with its answers unread.
                    slot.stuck = stuck.end(slot.handle.process.pid, slot.handle.status)
                    if not slot.handle.channel.readable(GRACE_SECONDS):  # The kernel can't end every wait.
                        self.recover(slot)
        return soonest

    def recover(self, slot: WorkerSlot) -> None:
        """Replace a worker that has died, or raise."""
        from flatload.loader.workers.locks import LockWatch  # It imports much of multiprocessing, and few workers die.

        handle, was_stuck, slot.stuck = slot.handle, slot.stuck, None
        doing, position = handle.status[DOING], handle.status[READER + POSITION]
        handle.process.join(GRACE_SECONDS)
        task = next((task for task in slot.unanswered if task.number == doing and task.request <= protocol.SKIP), None)
        death = recovery.WorkerDeath(
            slot.id,
            handle.process.pid,
            handle.process.exitcode,
            # It may have died between answering a task and saying that it was idle.
            protocol.IDLE if task is None and doing > 0 else doing,
            position,
            recovery.describe_work(task, position, self._settings),
            self._controller.memory(slot.id),
        )
        if was_stuck:
            death = dataclasses.replace(death, timeout=self._settings.options.sample_timeout, stack=was_stuck.stack)
        if handle.status[TOOK_FROM_QUEUE]:
            raise recovery.refuse_after_queue(death)
        if handle.status[LENT_DEVICE_MEMORY]:
            raise recovery.refuse_after_lending(death)
        if task is None:
            recovery.judge_idle(death, slot.strikes)
        elif was_stuck is None or (was_stuck.doing, was_stuck.position) == (doing, position):
            recovery.judge_task(death, task, self._settings)
        self._locks = LockWatch(str(death), self._settings.spec)
        slot.unproven |= self._iterable and doing != protocol.STARTING and slot.progress.is_unread()
        slot.crashed = True
        self._replace(slot, str(death))
        self._statistics.crashes += 1
        self._lasting.warn_once(
            "stuck" if was_stuck else "crashed",
            f"{death} It was replaced, and its batches are fetched again. {recovery.forgets(self._settings)}"
            f"{death.whereabouts}",
        )


def _left_behind(way: WorkerWay | None) -> list[str]:
    with suppress(Exception):  # The dataset's own state may open only in a worker.
        return snapshots.left_behind(pickle.loads(way.snapshot)) if way and way.snapshot else []
    return []
