"""The plan under sample seeding, where nothing may depend on the number of workers.

So each epoch draws a base seed and calls `iter(sampler)` once, as torch's loader does without workers. A saved state
holds nothing of the workers.
"""

import traceback
from typing import Any

import numpy as np

from flatload._signals import ordinary
from flatload.distributed import ranks
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.checkpoint.state import Position, SavedState, SeededState, SlotState
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.pipeline.plan import Bookmark, Plan
from flatload.loader.sampling import plain_indices
from flatload.loader.sampling.indices import dealing, regrouping, sharded_sampler
from flatload.loader.sampling.schedule import EXHAUSTED
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan
from flatload.loader.workers.executor import Opening, noted


class _EarlierEpochs:
    have_delivered = False
    drew_ahead = False
    """Whether one was left with its sampler wherever prefetching had taken it."""


class SeededOrder(Plan):
    """A sample's *place* counts the epoch's samples before it, in all ranks if the sampler deals them out in turn.

    The schedule may draw groups of another size than the batches: those of the run that a state was saved in.
    """

    def __init__(self, settings: LoaderSettings) -> None:
        super().__init__(settings, ResumableSchedule(settings, as_arrays=DirectIndexer.of(settings.spec) is not None))
        self._earlier = settings.lasting.of(_EarlierEpochs)
        self._start_epoch(0)

    def _start_epoch(self, base_seed: int, *, is_trial: bool = False) -> None:
        self._clear()
        self.base_seed, self._is_trial, self._is_left, self.may_run_ahead = base_seed, is_trial, False, True
        self._size, self._drop_last = regrouping(self._settings.index_sampler) or (0, False)
        self._stride, self._rank = dealing(self._settings.index_sampler)
        self._place = self.schedule.start + self._rank
        """That of the first sample that is in no task."""
        self._carry: tuple[Any, ...] = ()
        """The indices that have been drawn, and are in no task."""

    def restore(self, state: SavedState | None) -> Opening:
        schedule, is_sharded = self.schedule, sharded_sampler(self._settings.index_sampler) is not None
        if state is None:
            self._begin_pass()
        elif state.finished or state.seeded is None or state.base_seed is None:
            if state.rank == ranks.rank() and not is_sharded:
                schedule.draw_size = state.seeded.draw_size if state.seeded else 0
                schedule.resume_after(state.schedule, run_forward=False)
            else:
                schedule.follow_epoch(state.schedule, finished=True, with_rngs=is_sharded)
            self._begin_pass()
        elif is_sharded and self._settings.in_order:
            schedule.follow_epoch(state.schedule, finished=False, with_rngs=True)
            self._begin_pass(state.base_seed, state.seeded.first_undelivered)
        elif state.rank == ranks.rank():
            schedule.draw_size = state.seeded.draw_size
            schedule.resume(state.schedule)
            self._start_epoch(state.base_seed)
            self._restore_tasks(state, state.seeded)
        else:
            schedule.follow_epoch(state.schedule, finished=False)
            self._begin_pass()
            self._skip_to(state, state.seeded)
        self.delivered = state.delivered if state and not state.finished else 0
        return self._opening(self.base_seed, [])

    def _begin_pass(self, base_seed: int | None = None, start: int = 0) -> None:
        if self._earlier.drew_ahead:
            self._settings.lasting.warn_once(
                "drew ahead",
                "An epoch was left early, after prefetching had advanced an RNG or a position that its sampler keeps. "
                'So despite seeding="sample", the next epoch may depend on how far the workers had got. Reset the '
                "sampler for each epoch, as in set_epoch().",
            )
        self.schedule.draw_size, self.schedule.start = (regrouping(self._settings.index_sampler) or (0,))[0], start
        self.schedule.begin()
        is_trial = base_seed is None and not self._earlier.have_delivered
        base_seed = self.schedule.draw_base_seed() if base_seed is None else base_seed
        self.schedule.seed_draws(base_seed)
        self._start_epoch(base_seed, is_trial=is_trial)

    def _restore_tasks(self, state: SavedState, seeded: SeededState) -> None:
        indices = [plain_indices.decode(index) for _, index in state.pending]
        self._carry = plain_indices.decode(seeded.carry)
        if self._size and self._size != state.loader["batch_size"]:
            drawn = tuple(key for index in indices for key in _keys(index))
            self._place, self._carry = seeded.next_place - len(drawn) * self._stride, drawn + self._carry
            return
        for self._place, index in zip(seeded.places, indices, strict=True):
            self._add_batch(index)
        self._place = seeded.next_place

    def _skip_to(self, state: SavedState, seeded: SeededState) -> None:
        """Drop as many samples as a saved state had delivered, or as many batches if they can't be regrouped."""
        batches, wanted = state.delivered, seeded.first_undelivered // self._stride
        if not self._settings.in_order:
            wanted = batches * (state.loader["batch_size"] or 1)
        samples, keys = 0, tuple[Any, ...]()
        while (samples < wanted if self._size else batches) and (index := self.schedule.draw()) is not EXHAUSTED:
            keys = _keys(index) if self._settings.spec.batched else (index,)
            samples, batches = samples + len(keys), batches - 1
        if self._size and samples > wanted:
            self._carry, samples = keys[wanted - samples :], wanted
        self._place += samples * self._stride

    def leave(self) -> None:
        self._earlier.drew_ahead |= bool(self.pending) and not self._is_left and self.schedule.has_moved_on()
        self._is_left, self.may_run_ahead = True, False

    def begin(self) -> None:
        if self._is_left:
            self.schedule.close()  # The last pass's order is freed before the next is made.
            self._begin_pass()

    def refill(self, depth: int) -> None:
        for _ in range(depth - len(self.pending)):
            self.draw()

    def draw(self) -> None:
        try:
            while not self._size or len(self._carry) < self._size:
                if (index := self.schedule.draw()) is EXHAUSTED:
                    break
                if not self._size or (not self._carry and len(index) == self._size):
                    self._add_batch(index)
                    return
                self._carry += _keys(index)
        except ordinary(Exception) as error:  # It comes in its turn, however far ahead it was drawn.
            # Its frames would keep the iterator alive, and with it the workers, if it were never delivered.
            where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            failure = noted(error.with_traceback(None), f"The sampler raised it here:\n{where}")
            self._add(BatchTask(0, None, done=True, error=failure))
            return
        if len(self._carry) >= (self._size if self._drop_last else 1):
            batch, self._carry = self._carry[: self._size], self._carry[self._size :]
            self._add_batch(list(batch))
        else:
            self.may_run_ahead = False

    def _add_batch(self, index: Any) -> None:
        is_batched = self._settings.spec.batched
        # A sampler may go on to change the list that it gave us.
        if type(index) is list or (is_batched and not isinstance(index, tuple) and not hasattr(index, "ndim")):
            index = list(index)
        plan = ReadPlan((self.base_seed, self._place), {}, is_trial=self._is_trial)
        self._place += self._stride * (len(index) if is_batched else 1)
        self._is_trial = False
        self._add(BatchTask(0, index, plan))

    def take(self, task: BatchTask) -> None:
        self.pending.remove(task)
        if task.plan is None and task in self.held_back:  # A sampler's error needs no worker.
            self.held_back.remove(task)

    def deliver(self, task: BatchTask) -> None:
        super().deliver(task)
        self._earlier.have_delivered |= task.error is None

    def bookmark(self, positions: list[int]) -> Bookmark:
        place = self._place, self._carry
        return Bookmark(self.finished, self.delivered, tuple(self.pending), self.schedule.steps, (), place)

    def save(self, bookmark: Bookmark, slots: list[SlotState]) -> Position:
        place, carry = bookmark.place
        tasks = tuple(task for task in bookmark.pending if task.plan)
        places = [task.plan.seed[1] for task in tasks if task.plan and task.plan.seed]
        first = (places[0] if places else place) - self._rank
        seeded = SeededState(places, place, plain_indices.encode(carry), first, self.schedule.draw_size)
        return self._position(bookmark._replace(pending=tasks), next_slot=0, ended=[], slots=[], seeded=seeded)

    def close(self) -> None:
        self.leave()
        super().close()


def _keys(index: Any) -> tuple[Any, ...]:
    return tuple(index.tolist() if isinstance(index, np.ndarray) else index)
