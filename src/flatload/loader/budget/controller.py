"""Applying the budget: gathers what workers and the machine report, and keeps the current limits."""

import math
import time

from flatload._errors import MemoryBudgetError
from flatload.distributed import ranks
from flatload.loader import options
from flatload.loader.budget import policy
from flatload.loader.budget.policy import MemoryLimits, WorkerMemory
from flatload.loader.budget.shortage import ShortageWatch
from flatload.loader.fetch import batches
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Statistics
from flatload.loader.tasks import BatchTask
from flatload.memory.limits import headroom
from flatload.memory.sizes import format_size

_TORCH_PREFETCH = 2
# How far workers may run ahead of a late batch, beyond the prefetch window.
_AHEAD_BYTES = 64 << 20
_AHEAD_BATCHES = 512


class MemoryController:
    def __init__(self, settings: LoaderSettings) -> None:
        workers = settings.num_workers
        self.batch = 0
        """The expected size of a batch in bytes: the largest recent one."""
        self.depth = max(settings.depth, 1)
        self._statistics, self._shortage = settings.lasting.of(Statistics), settings.lasting.of(ShortageWatch)
        self._prefetch_factor = settings.prefetch_factor
        self._explicit = settings.options.budget_bytes() if workers else None
        self._automatic = settings.options.memory_budget == options.AUTO
        self._may_drop_workers = settings.options.seeded
        self._cast = bool(settings.spec.cast)
        self._is_installed = settings.options.memory_budget == options.installed.get("memory_budget")
        self._uses: list[WorkerMemory | None] = [None] * workers
        self._pinned = 0
        self._share = math.inf
        """Under "auto": the memory that the loader may take."""
        self._near = False
        self._next_look = 0.0
        self._next_update = 0.0
        self.limits = self._first_limits()

    def _first_limits(self) -> MemoryLimits:
        # The size of a batch is unknown until the first one arrives, so start with a small window.
        window, workers = self.depth, len(self._uses)
        if self._explicit:
            window = 1
        elif self._automatic and workers:
            window = min(window, _TORCH_PREFETCH * workers)
        return MemoryLimits(window, (math.inf,) * workers, math.inf)

    def resize(self, workers: int) -> None:
        """Note that workers have been added, or the last ones dropped."""
        self._uses = (self._uses + [None] * workers)[:workers]
        self.depth = workers * self._prefetch_factor
        self.limits, self._next_look = self._first_limits(), 0.0
        if self._explicit and any(self._uses):
            self._update_limits(self._explicit)

    def workers_that_fit(self) -> float | None:
        """Return how many workers there is memory for, or None until one has reported."""
        if not any(self._uses):
            return None
        return policy.workers_within((self._explicit or self._share) - self._pinned, self.batch, self._workers())

    def has_room_ahead(self, under_way: int) -> bool:
        """Whether one more batch may be dispatched, beyond those that the window allows."""
        ahead = under_way + 1 - self.limits.window
        return 0 < ahead * self.batch <= min(self.limits.spare, _AHEAD_BYTES) and ahead <= _AHEAD_BATCHES

    def limit(self, slot: int) -> float | None:
        """Return the memory limit to send to a worker slot, or None if its worker needn't measure."""
        return self.limits.per_worker[slot] if self._explicit or self._near else None

    def memory(self, slot: int) -> int | None:
        use = self._uses[slot]
        return use.current if use else None

    def baselines(self) -> int:
        """What all workers together had at their first batches."""
        return sum(worker.baseline for worker in self._workers())

    def is_half_grown(self, slot: int) -> bool:
        """Whether a worker has used half of the room that its limit gives it to grow."""
        use, limit = self._uses[slot], self.limit(slot)
        return use is not None and limit is not None and 2 * use.current > use.baseline + limit

    def note(self, task: BatchTask, memory: int | None, *, first: bool) -> None:
        """Record a finished task. If it is its worker's `first`, then `memory` is that worker's baseline."""
        larger = task.size > self.batch * 1.05
        self.batch = max(task.size, self.batch - self.batch // 64)
        use = self._uses[task.slot]
        if memory is not None:
            self._uses[task.slot] = WorkerMemory(memory if first or use is None else use.baseline, memory)
        if self._explicit:
            if larger or first:
                self._check(task)
            # Small batches arrive too fast to recompute the limits after each one.
            if larger or first or time.monotonic() >= self._next_update:
                self._update_limits(self._explicit)
        elif larger or use is None:
            self._next_look = 0.0

    def note_pinning(self, task: BatchTask, batch_bytes: int) -> None:
        """Count the pinned allocator's blocks for the next batch, and those that the consumer has just let go."""
        held = (policy.PINNED_BATCHES + 1) * batch_bytes  # With the one that the consumer has.
        self._statistics.pinned_bytes = max(self._statistics.pinned_bytes, held)
        if self._pinned < policy.PINNED_BATCHES * batch_bytes:
            self._pinned = policy.PINNED_BATCHES * batch_bytes
            if self._explicit:
                self._check(task)
                self._update_limits(self._explicit)

    def replaced(self, slot: int) -> None:
        if use := self._uses[slot]:
            self._uses[slot] = WorkerMemory(use.baseline, use.baseline)

    def _workers(self) -> list[WorkerMemory]:
        """Return each worker's memory. One that hasn't reported yet is given the largest known baseline."""
        baseline = max((use.baseline for use in self._uses if use), default=0)
        return [use or WorkerMemory(baseline, baseline) for use in self._uses]

    def _update_limits(self, total: int) -> None:
        self.limits = policy.divide_budget(total - self._pinned, self.batch, self._workers(), self.depth)
        self._next_update = time.monotonic() + 0.005

    def _check(self, task: BatchTask) -> None:
        assert self._explicit is not None
        workers = self._workers()[: 1 if self._may_drop_workers else None]
        needed = policy.least_budget(self.batch, workers) + self._pinned
        if needed <= self._explicit:
            return
        shape = batches.describe(task.batch)
        remedies = f"lower batch_size{' or num_workers' if len(workers) > 1 else ''}"
        if shape.endswith(("float32", "float64")) and not self._cast:
            # A budget that `flatload run` or `install()` gave may be for torch's loader, which has no `cast`.
            how = "have the dataset return" if self._is_installed else "pass cast= to send"
            remedies += f", or {how} that field as torch.float16"
        raise MemoryBudgetError(
            f"memory_budget is {format_size(self._explicit)}, but one batch takes {format_size(self.batch)}"
            f"{f' ({shape})' if shape else ''} and the {len(workers)} worker(s) need "
            f"{format_size(needed - self.batch)} to make it"
            f"{f', of which {format_size(self._pinned)} is for pin_memory' if self._pinned else ''}. "
            f"Raise memory_budget to at least {policy.suggest(needed) // policy.MIB} MiB, {remedies}."
        )

    def watch(self, now: float, under_way: int) -> None:
        """Under "auto", adapt the limits to the free memory. `under_way` counts dispatched, undelivered batches."""
        if now < self._next_look or not self._automatic:
            return
        memory = headroom()
        self._next_look = now + policy.seconds_until_next_look(memory)
        self._near = policy.is_near(memory)
        workers = self._workers()
        in_workers = sum(worker.current for worker in workers)
        if any(self._uses) or self.batch:
            in_use = in_workers + under_way * self.batch + self._pinned
            self._share = policy.fair_share(memory, in_use, local_ranks := ranks.local_ranks())
            self._update_limits(policy.automatic_budget(memory, in_use, workers, local_ranks))
        self._shortage.look(now, memory, in_workers)
