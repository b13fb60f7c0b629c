"""The plan that draws tasks, and gives them to worker slots, exactly as torch's loader would."""

from flatload.distributed import ranks
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.checkpoint.state import Position, SavedState, SlotState
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.pipeline.plan import Bookmark, Plan
from flatload.loader.sampling import plain_indices
from flatload.loader.sampling.schedule import EXHAUSTED
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask
from flatload.loader.workers.executor import Opening


class TorchOrder(Plan):
    """It draws for the requested workers and prefetch whatever the budget, as a sampler may share the model's RNGs.

    Args:
        logs_indices: Whether the executor may want to read the epoch again from its start.
        reseeds: Whether a new epoch draws a base seed.
    """

    def __init__(self, settings: LoaderSettings, *, logs_indices: bool, reseeds: bool = True) -> None:
        direct = DirectIndexer.of(settings.spec)
        # Rows of arrays are the same whatever was read before them, so nothing would read those again from the start.
        logs_indices &= settings.in_order and not settings.spec.iterable and not (direct and direct.is_pure)
        super().__init__(settings, ResumableSchedule(settings, as_arrays=direct is not None, logs_indices=logs_indices))
        self._depth, self._slots, self._reseeds = settings.depth, max(settings.num_workers, 1), reseeds
        self.draws_late = not self._depth
        self._begins_at: int | None = 0
        """The number of batches that `begin` is to skip, or None if the sampler's pass has been begun."""
        self._start_epoch()

    def _start_epoch(self, delivered: int = 0, next_slot: int = 0) -> None:
        self._clear(delivered)
        self._next_slot, self._due = next_slot % self._slots, self._depth
        self._ended: frozenset[int] = frozenset()
        """The worker slots whose copies of an iterable dataset have run out."""
        self._load = [0] * self._slots

    def restore(self, state: SavedState | None) -> Opening:
        if state is None:
            return self._open_afresh([])
        if state.rank != ranks.rank():
            return self._open_at_position(state)
        if not state.finished and state.base_seed is not None:
            self.schedule.resume(state.schedule)
            self._start_epoch(state.delivered, state.next_slot)
            self._ended, self._due, self._begins_at = frozenset(state.ended), 0, None
            for slot, index in state.pending:
                self._add(BatchTask(slot, plain_indices.decode(index)))
            return self._opening(state.base_seed, state.slots, resumes=True)
        base_seed = state.base_seed if self._settings.persistent else None
        self.schedule.resume_after(state.schedule, run_forward=base_seed is not None and self.schedule.log.is_whole)
        if base_seed is None:
            return self._open_afresh(state.slots)
        return self._opening(base_seed, state.slots, resumes=True, restarts=True)

    def _open_afresh(self, slots: list[SlotState], drops: int = 0) -> Opening:
        if self._depth:
            self.schedule.begin_unused()  # torch calls iter() on the sampler twice.
        else:
            self.schedule.begin()
            self._begins_at = None
        return self._opening(self.schedule.draw_base_seed() if self._reseeds else 0, slots, drops=drops)

    def _open_at_position(self, state: SavedState) -> Opening:
        """Use the position in another rank's state, without that rank's indices or RNG states."""
        position = 0 if state.finished else state.delivered
        self.schedule.follow_epoch(state.schedule, finished=state.finished)
        if not position or self._settings.spec.iterable:
            return self._open_afresh([], drops=position)
        self._begins_at = position
        return self._opening(self.schedule.draw_base_seed(), [])

    def leave(self) -> None:
        self._begins_at = 0

    def begin(self) -> None:
        if (position := self._begins_at) is None:
            return
        if position:
            self.schedule.begin_at(position)
        else:
            self.schedule.begin()
        self._start_epoch(position, position)

    def refill(self, depth: int) -> None:
        while self._due:
            self._due -= 1
            self.draw()

    def draw(self) -> None:
        if len(self._ended) == self._slots or (index := self.schedule.draw()) is EXHAUSTED:
            return
        # A sampler may go on to change the list that it gave us.
        self._add(BatchTask(self._choose_slot(), index.copy() if self._depth and type(index) is list else index))

    def _choose_slot(self) -> int:
        fair_load = self._depth // (self._slots - len(self._ended))
        fallback = None
        for _ in range(self._slots):
            slot, self._next_slot = self._next_slot, (self._next_slot + 1) % self._slots
            if slot not in self._ended:
                if self._settings.in_order or self._load[slot] < fair_load:
                    return slot
                fallback = slot
        assert fallback is not None
        return fallback

    def _add(self, task: BatchTask) -> None:
        super()._add(task)
        self._load[task.slot] += 1

    def take(self, task: BatchTask) -> None:
        self.pending.remove(task)
        self._load[task.slot] -= 1
        # torch draws once for each batch, and once when it first hears that a worker's stream has run out.
        if self._depth and not (task.ended and task.slot in self._ended):
            self._due += 1
        if task.ended:
            self._ended |= {task.slot}

    def bookmark(self, positions: list[int]) -> Bookmark:
        place = self._next_slot, self._ended
        return Bookmark(
            self.finished, self.delivered, tuple(self.pending), self.schedule.steps, tuple(positions), place
        )

    def save(self, bookmark: Bookmark, slots: list[SlotState]) -> Position:
        next_slot, ended = bookmark.place
        return self._position(bookmark, next_slot=next_slot, ended=sorted(ended), slots=slots)
