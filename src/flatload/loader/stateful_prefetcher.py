"""Running the epochs of torchdata's StatefulDataLoader, whose order after a resume and whose state are its own.

That state is a snapshot, taken every few batches, and the number of batches since. It holds the `state_dict()` of the
sampler and of each worker's dataset, but no worker's RNGs.
"""

import pickle
from typing import Any

from flatload._errors import BadValueError, FlatloadError
from flatload.loader.checkpoint import saved_state
from flatload.loader.history import LoaderHistory
from flatload.loader.prefetcher import Prefetcher
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan


class StatefulPrefetcher(Prefetcher):
    def __init__(self, settings: LoaderSettings, history: LoaderHistory, loader: Any, saved: Any) -> None:
        """Start the workers and an epoch, from a state of torchdata's if `saved` is one."""
        self._interval, self._saved = loader.snapshot_every_n_steps, saved
        self._sampler_states: dict[BatchTask, dict[str, Any]] = {}
        self._worker_states: list[bytes] = []
        self._last_slot = settings.num_workers - 1
        self.was_finished = False
        """Whether the loaded state was saved after its epoch's end."""
        super().__init__(settings, history, None)

    def _start(self, state: None) -> None:  # type: ignore[override]
        saved, self._saved = self._saved, None
        if saved is None:
            self._start_afresh([])
            return
        snapshot = _snapshot_in(saved, self.settings.num_workers)
        main, step = snapshot["_main_snapshot"], snapshot["_snapshot_step"]
        workers = [snapshot["_worker_snapshots"].get(f"worker_{slot}") for slot in range(self.settings.num_workers)]
        self._schedule.begin_unused()
        self._schedule.draw_base_seed()
        self._start_workers(main["_base_seed"], list(map(_slot_from, workers)), afresh=False)
        self._schedule.begin()
        self._schedule.jump(main["_index_sampler_state"], main["_sampler_iter_state"], main["_sampler_iter_yielded"])
        if self.settings.spec.iterable and all(part is None for part in _parts_of(workers[0]).values()):
            if step:
                saved_state.warn_of_dropping(step)
        else:
            self._last_slot = snapshot["_last_yielded_worker_id"]
            self.epoch.begin_at(step, self._last_slot + 1)
        self._fill()
        self._drop_until(step)
        if self._last_slot != snapshot["_last_yielded_worker_id"]:
            raise BadValueError("last_yielded_worker_id does not match, the dataset may have changed")
        self._snapshot = step, self._last_slot, main, list(self._worker_states)
        self._drop_until(step + saved["_steps_since_snapshot"])
        self.was_finished = saved["_iterator_finished"]

    def _drop_until(self, position: int) -> None:
        while self.epoch.delivered < position and (task := self._next()) is not None:
            if task.error is not None and not task.done:
                raise task.error

    def _begin_next_epoch(self) -> None:
        self.was_finished, self._last_slot = False, self.settings.num_workers - 1
        super()._begin_next_epoch()

    def _fill(self) -> None:
        self._sampler_states.clear()
        self._worker_states = self.workers.report()
        self._snapshot = self.epoch.delivered, self._last_slot, self._sampler_state(), list(self._worker_states)
        super()._fill()

    def _sampler_state(self) -> dict[str, Any]:
        sampler, iterator = self._schedule.states()
        return {
            "_num_workers": self.settings.num_workers,
            "_sampler_iter_state": iterator,
            "_index_sampler_state": sampler,
            "_sampler_iter_yielded": self._schedule.drawn,
            "_shared_seed": None,
            "_base_seed": self._base_seed,
        }

    def _draw(self) -> None:
        epoch, before = self.epoch, len(self.epoch.pending)
        epoch.draw()
        if len(epoch.pending) == before or not self._interval:
            return
        # States are wanted with the last batch that each worker delivers before a snapshot. Where streams may end,
        # that could be any of those that are prefetched.
        place, reach = self._schedule.drawn - 1, self.settings.num_workers
        if self.settings.spec.iterable:
            place, reach = epoch.delivered, reach + self._depth + 1
        if place % self._interval + reach >= self._interval:
            self._sampler_states[epoch.pending[-1]] = self._sampler_state()
        task = epoch.pending[-1]
        task.plan = ReadPlan(fatal={}, wants_state=task in self._sampler_states)

    def _take(self) -> BatchTask | None:
        task = super()._take()
        if task is not None:
            self._worker_states[task.slot] = task.state or self._worker_states[task.slot]
            if task.ended:
                self._sampler_states.pop(task, None)
        return task

    def _deliver(self, task: BatchTask) -> BatchTask:
        super()._deliver(task)
        self._last_slot, sampler = task.slot, self._sampler_states.pop(task, None)
        if sampler is not None and not self.epoch.delivered % self._interval:
            self._snapshot = self.epoch.delivered, task.slot, sampler, list(self._worker_states)
        return task

    def position(self, delivered: int | None = None) -> dict[str, Any]:
        raise FlatloadError("A StatefulDataLoader saves its place with its own state_dict().")

    def torchdata_state(self, reported_length: int | None) -> dict[str, Any]:
        step, slot, sampler, workers = self._snapshot
        iterable = self.settings.spec.iterable
        return {
            "_snapshot": {
                "_snapshot_step": step,
                "_last_yielded_worker_id": slot,
                "_main_snapshot": {**sampler, "_IterableDataset_len_called": reported_length},
                "_worker_snapshots": {
                    f"worker_{number}": _worker_state(number, report, iterable) for number, report in enumerate(workers)
                },
            },
            "_steps_since_snapshot": self.epoch.delivered - step,
            "_iterator_finished": self.was_finished or self.epoch.finished,
        }


def _snapshot_in(saved: Any, workers: int) -> dict[str, Any]:
    snapshot: dict[str, Any] | None = saved.get("_snapshot")
    had = snapshot["_main_snapshot"]["_num_workers"] if snapshot else 0
    if snapshot is None or had != workers:
        raise saved_state.misfit(f"num_workers was {had} and is {workers}")
    return snapshot


def _worker_state(number: int, report: bytes, iterable: bool) -> dict[str, Any]:
    dataset, iterator, ended = pickle.loads(report)
    fetcher = {"dataset_iter_state": iterator, "fetcher_ended": ended} if iterable else None
    return {"worker_id": number, "fetcher_state": fetcher, "dataset_state": dataset}


def _parts_of(worker: dict[str, Any] | None) -> dict[str, Any]:
    worker = worker or {}
    fetcher = worker.get("fetcher_state") or {}
    return {"dataset": worker.get("dataset_state"), "iterator": fetcher.get("dataset_iter_state")}


def _slot_from(worker: dict[str, Any] | None) -> dict[str, Any]:
    """Return a worker slot's state in flatload's format, at an origin that has the worker's states."""
    return saved_state.slot_at_origin(
        {"globals": None, "owned": {}, "begun": True, "ended": False, **_parts_of(worker)}
    )
