"""An epoch under sample seeding: its batches have places instead of workers, and can be regrouped on resume."""

from typing import Any

import numpy as np

from flatload._signals import ordinary
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.epoch import Bookmark, Epoch
from flatload.loader.sampling.indices import dealing, regrouping
from flatload.loader.sampling.schedule import EXHAUSTED
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan
from flatload.objects.state import from_portable, to_portable


class SeededEpoch(Epoch):
    """A sample's *place* counts the epoch's samples before it, in all ranks if the sampler deals them out in turn.

    The schedule may draw groups of another size than the batches: those of the run that a state was saved in.
    """

    def __init__(self, settings: LoaderSettings, schedule: ResumableSchedule, base_seed: int, *, trial: bool) -> None:
        super().__init__(settings, schedule)
        self._base_seed, self._batched, self._trial = base_seed, settings.spec.batched, trial
        self._size, self._drop_last = regrouping(settings.index_sampler) or (0, False)
        self._stride, self._rank = dealing(settings.index_sampler)
        self._place = schedule.start + self._rank
        """That of the first sample that is in no task."""
        self._carry: tuple[Any, ...] = ()
        """The indices that have been drawn, and are in no task."""

    def draw(self) -> None:
        try:
            while not self._size or len(self._carry) < self._size:
                if (index := self._schedule.draw()) is EXHAUSTED:
                    break
                if not self._size or (not self._carry and len(index) == self._size):
                    self._add_batch(index)
                    return
                self._carry += _keys(index)
        except ordinary(Exception) as error:  # It comes in its turn, however far ahead it was drawn.
            self.pending.append(BatchTask(0, None, done=True, error=error))
            return
        if len(self._carry) >= (self._size if self._drop_last else 1):
            batch, self._carry = self._carry[: self._size], self._carry[self._size :]
            self._add_batch(list(batch))

    def _add_batch(self, index: Any) -> None:
        # A sampler may go on to change the list that it gave us.
        if type(index) is list or (self._batched and not isinstance(index, tuple) and not hasattr(index, "ndim")):
            index = list(index)
        plan = ReadPlan((self._base_seed, self._place), {}, is_trial=self._trial)
        self._place += self._stride * (len(index) if self._batched else 1)
        self._trial = False
        self._add(BatchTask(0, index, plan))

    def skip_to(self, state: dict[str, Any]) -> None:
        """Drop as many samples as a saved state had delivered, or as many batches if they can't be regrouped."""
        batches = self.delivered = state["delivered"]
        wanted = batches * (state["loader"]["batch_size"] or 1)
        if self._in_order:
            wanted = state["seeded"]["first undelivered"] // self._stride
        samples, keys = 0, tuple[Any, ...]()
        while (samples < wanted if self._size else batches) and (index := self._schedule.draw()) is not EXHAUSTED:
            keys = _keys(index) if self._batched else (index,)
            samples, batches = samples + len(keys), batches - 1
        if self._size and samples > wanted:
            self._carry, samples = keys[wanted - samples :], wanted
        self._place += samples * self._stride

    def bookmark(self, positions: list[int]) -> Bookmark:
        return super().bookmark([])._replace(rest=(self._place, self._carry))

    def save(self, bookmark: Bookmark) -> dict[str, Any]:
        place, carry = bookmark.rest
        tasks = tuple(task for task in bookmark.pending if task.plan)
        places = [task.plan.seed[1] for task in tasks if task.plan and task.plan.seed]
        seeded = {
            "places": places,
            "next place": place,
            "carry": to_portable(carry),
            "first undelivered": (places[0] if places else place) - self._rank,
            "draw size": self._schedule.draw_size,
        }
        return {**super().save(bookmark._replace(pending=tasks)), "seeded": seeded}

    def restore(self, state: dict[str, Any]) -> None:
        seeded, indices = state["seeded"], [from_portable(index) for _, index in state["pending"]]
        self.delivered, self._carry = state["delivered"], from_portable(seeded["carry"])
        if self._size and self._size != state["loader"]["batch_size"]:
            drawn = tuple(key for index in indices for key in _keys(index))
            self._place, self._carry = seeded["next place"] - len(drawn) * self._stride, drawn + self._carry
            return
        for self._place, index in zip(seeded["places"], indices, strict=True):
            self._add_batch(index)
        self._place = seeded["next place"]


def _keys(index: Any) -> tuple[Any, ...]:
    return tuple(index.tolist() if isinstance(index, np.ndarray) else index)
