"""Running epochs under sample seeding, where nothing may depend on the number of workers.

So each epoch draws a base seed and calls `iter(sampler)` once, as torch's loader does without workers. A saved state
holds nothing of the workers, and no batch is made again to restore it.
"""

from typing import Any

from flatload.distributed import ranks
from flatload.loader.fetch.samples import ReadOptions
from flatload.loader.prefetcher import Prefetcher
from flatload.loader.sampling.indices import regrouping, sharded_sampler
from flatload.loader.seeded_epoch import SeededEpoch
from flatload.loader.tasks import BatchTask
from flatload.loader.workers.local import InlineWorkers
from flatload.loader.workers.pool import WorkerPool

# How far workers may run ahead of a late batch, beyond the prefetch window.
_AHEAD_BYTES = 64 << 20
_AHEAD_BATCHES = 512


class SeededPrefetcher(Prefetcher):
    def _start(self, state: dict[str, Any] | None) -> None:
        schedule, is_sharded = self._schedule, sharded_sampler(self.settings.index_sampler) is not None
        is_own = state is not None and state["rank"] == ranks.rank()
        if state is None:
            self._begin_epoch()
        elif state["finished"]:
            if is_own and not is_sharded:
                schedule.draw_size = state.get("seeded", {}).get("draw size", 0)
                schedule.resume_after(state["schedule"], run_forward=False)
            else:
                schedule.follow_epoch(state["schedule"], finished=True, with_rngs=is_sharded)
            self._begin_epoch()
        elif is_sharded and self.settings.in_order:
            schedule.follow_epoch(state["schedule"], finished=False, with_rngs=True)
            self._begin_epoch(state["base_seed"], state["seeded"]["first undelivered"])
            self.epoch.delivered = state["delivered"]
        elif is_own:
            schedule.draw_size = state["seeded"]["draw size"]
            schedule.resume(state["schedule"])
            self._new_epoch(state["base_seed"], trial=False).restore(state)
        else:
            schedule.follow_epoch(state["schedule"], finished=False)
            self._begin_epoch().skip_to(state)
        self._start_workers(self._base_seed, [], afresh=True)
        self._fill()

    def _begin_epoch(self, base_seed: int | None = None, start: int = 0) -> SeededEpoch:
        if self._history.drew_ahead:
            self._history.warn_once(
                "drew ahead",
                "An epoch was left early, after prefetching had advanced an RNG or a position that its sampler keeps. "
                'So despite seeding="sample", the next epoch may depend on how far the workers had got. Reset the '
                "sampler for each epoch, as in set_epoch().",
            )
        schedule = self._schedule
        schedule.draw_size, schedule.start = (regrouping(self.settings.index_sampler) or (0,))[0], start
        schedule.begin()
        is_new = base_seed is None
        base_seed = schedule.draw_base_seed() if base_seed is None else base_seed
        schedule.seed_draws(base_seed)
        return self._new_epoch(base_seed, trial=is_new and not self._history.batches)

    def _new_epoch(self, base_seed: int, *, trial: bool) -> SeededEpoch:
        self._base_seed = base_seed
        epoch = self.epoch = SeededEpoch(self.settings, self._schedule, base_seed, trial=trial)
        return epoch

    def _start_workers(self, base_seed: int, slots: list[dict[str, Any]], *, afresh: bool) -> None:
        reading = ReadOptions.of(self.settings)
        if self._inline:
            self.workers = InlineWorkers(self.settings, reading, [], self._history, afresh=True)
            return
        shared = self._controller, self._history, self._schedule.log
        pool = self.workers = WorkerPool(self.settings, reading, [], base_seed, *shared, self._expected_samples())
        pool.draw_ahead = self._draw_ahead

    def _begin_next_epoch(self) -> None:
        self._note_leaving()
        self._schedule.close()  # Nothing more is drawn ahead.
        self._finish_pending()
        self.workers.restart()
        self._begin_epoch()
        self._fill()

    def _fill(self) -> None:
        self._try_draw()
        self._dispatch()

    def _try_draw(self) -> BatchTask | None:
        for _ in range(self._controller.depth - len(self.epoch.pending)):
            self.epoch.draw()
        return None

    def _draw_ahead(self) -> bool:
        epoch, controller = self.epoch, self._controller
        ahead = epoch.in_flight + 1 - controller.limits.window
        fits = 0 < controller.batch * ahead <= _AHEAD_BYTES and controller.has_room_for(ahead)
        if not fits or ahead > _AHEAD_BATCHES:
            return False
        if not epoch.held_back:
            epoch.draw()
        if not epoch.held_back:
            return False
        self.workers.submit(epoch.held_back.popleft())
        return True

    def _note_leaving(self) -> None:
        self._history.drew_ahead |= bool(self.epoch.pending) and self._schedule.has_moved_on()

    def close(self) -> None:
        if not self.closed:
            self._note_leaving()
        super().close()
