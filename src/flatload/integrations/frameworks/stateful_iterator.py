"""Running the epochs of torchdata's StatefulDataLoader, whose order after a resume and whose state are its own.

That state is a snapshot, taken every few batches, and the number of batches since. It holds the `state_dict()` of the
sampler and of each worker's dataset, but no worker's RNGs.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from flatload._errors import BadValueError, FlatloadError
from flatload.loader.checkpoint import fit
from flatload.loader.checkpoint.state import SavedState, SlotState
from flatload.loader.engine import Engine
from flatload.loader.iterator import BatchIterator
from flatload.loader.options import LoaderOptions
from flatload.loader.pipeline.plan import Bookmark
from flatload.loader.pipeline.torch_order import TorchOrder
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan
from flatload.loader.workers.executor import Opening
from flatload.objects.state import is_stateful, load_into, state_of


def serve(loader: Any, saved: Any) -> Any:
    """Return an iterator, from a state of torchdata's if `saved` is one, or None if the engine can't run the loader."""
    engine, options = Engine.of(loader), LoaderOptions.of(loader)
    if options.seeded or options.threaded:
        return engine.decline(loader, "A StatefulDataLoader's state belongs to its worker processes")
    return engine.open(loader, functools.partial(StatefulIterator, saved=saved))


class StatefulIterator(BatchIterator):
    def __init__(self, engine: Engine, loader: Any, saved: Any) -> None:
        self._saved = saved
        super().__init__(engine, loader)

    def _new_pipeline(self, loader: Any, *, reseeds: bool) -> Any:
        # These need Linux.
        from flatload.loader.pipeline.pipeline import Pipeline
        from flatload.loader.workers.processes import ProcessExecutor

        settings, saved, self._saved = self.engine.settings_to_serve(loader), self._saved, None
        executor = ProcessExecutor(settings)
        plan = self._plan = _StatefulOrder(settings, executor.report, loader.snapshot_every_n_steps, saved)
        pipeline = Pipeline(settings, plan, executor, None)
        if saved is not None:
            try:
                plan.catch_up(saved, pipeline.drop_until)
            except BaseException:
                pipeline.close()
                raise
        return pipeline

    @property
    def _finished(self) -> bool:
        return self._plan.was_finished or self._plan.finished

    def state_dict(self) -> dict[str, Any]:
        step, slot, sampler, workers = self._plan.snapshot
        iterable = self.pipeline.settings.spec.iterable
        return {
            "_snapshot": {
                "_snapshot_step": step,
                "_last_yielded_worker_id": slot,
                "_main_snapshot": {**sampler, "_IterableDataset_len_called": self._reported_length},
                "_worker_snapshots": {
                    f"worker_{number}": _worker_state(number, report, iterable) for number, report in enumerate(workers)
                },
            },
            "_steps_since_snapshot": self._plan.delivered - step,
            "_iterator_finished": self._finished,
        }


class _StatefulOrder(TorchOrder):
    """`report` gets the workers' states while no task is under way, and `interval` is the batches between snapshots."""

    def __init__(self, settings: LoaderSettings, report: Callable[[], list[bytes]], interval: int, saved: Any) -> None:
        super().__init__(settings, logs_indices=True)
        self._report, self._interval = report, interval
        self._resumed = None if saved is None else _snapshot_in(saved, settings.num_workers)
        self._sampler_states: dict[BatchTask, dict[str, Any]] = {}

    def restore(self, state: SavedState | None) -> Opening:
        opening = super().restore(None)
        if (snapshot := self._resumed) is None:
            return opening
        workers = (snapshot["_worker_snapshots"].get(f"worker_{slot}") for slot in range(self._slots))
        begun: dict[str, Any] = {"globals": None, "owned": {}, "begun": True, "ended": False}
        slots = [SlotState.at_origin(begun | _parts_of(worker)) for worker in workers]
        return self._opening(snapshot["_main_snapshot"]["_base_seed"], slots, resumes=True)

    def begin(self) -> None:
        super().begin()
        self.was_finished, self._last_slot = False, self._slots - 1
        """Whether the loaded state was saved after its epoch's end, and the slot of the latest batch."""
        snapshot, self._resumed = self._resumed, None
        if snapshot is not None:
            self._jump(snapshot)
        self._sampler_states.clear()
        self._worker_states = self._report()
        self.snapshot = self.delivered, self._last_slot, self._sampler_state(), list(self._worker_states)

    def _jump(self, snapshot: dict[str, Any]) -> None:
        """Go to the sampler's saved states, or else past as many draws. As in torchdata, nothing is checked."""
        main, step, schedule = snapshot["_main_snapshot"], snapshot["_snapshot_step"], self.schedule
        sampler, is_iterable = self._settings.index_sampler, self._settings.spec.iterable
        if not is_stateful(sampler) and not is_stateful(schedule.batches):
            schedule.begin_at(0 if is_iterable else main["_sampler_iter_yielded"])
        else:
            load_into(sampler, main["_index_sampler_state"])
            schedule.begin_at(0)
            load_into(schedule.batches, main["_sampler_iter_state"])
        schedule.drawn = main["_sampler_iter_yielded"]
        first = _parts_of(snapshot["_worker_snapshots"].get("worker_0"))
        if not is_iterable or any(part is not None for part in first.values()):
            self._last_slot = snapshot["_last_yielded_worker_id"]
            self._start_epoch(step, self._last_slot + 1)
        elif step:
            fit.warn_of_dropping(step)

    def catch_up(self, saved: Any, drop_until: Callable[[int], None]) -> None:
        """Have the batches dropped that lie between where the workers start and the saved place."""
        snapshot = saved["_snapshot"]
        drop_until(step := snapshot["_snapshot_step"])
        if self._last_slot != snapshot["_last_yielded_worker_id"]:
            raise BadValueError("last_yielded_worker_id does not match, the dataset may have changed")
        self.snapshot = step, self._last_slot, snapshot["_main_snapshot"], list(self._worker_states)
        drop_until(step + saved["_steps_since_snapshot"])
        self.was_finished = saved["_iterator_finished"]

    def _sampler_state(self) -> dict[str, Any]:
        return {
            "_num_workers": self._slots,
            "_index_sampler_state": state_of(self._settings.index_sampler),
            "_sampler_iter_state": state_of(self.schedule.batches),
            "_sampler_iter_yielded": self.schedule.drawn,
            "_shared_seed": None,
            "_base_seed": self.base_seed,
        }

    def draw(self) -> None:
        before = len(self.pending)
        super().draw()
        if len(self.pending) == before or not self._interval:
            return
        # States are wanted with the last batch that each worker delivers before a snapshot. Where streams may end,
        # that could be any of those that are prefetched.
        task, place, reach = self.pending[-1], self.schedule.drawn - 1, self._slots
        if self._settings.spec.iterable:
            place, reach = self.delivered, reach + self._depth + 1
        if place % self._interval + reach >= self._interval:
            self._sampler_states[task] = self._sampler_state()
        task.plan = ReadPlan(fatal={}, wants_state=task in self._sampler_states)

    def take(self, task: BatchTask) -> None:
        super().take(task)
        self._worker_states[task.slot] = task.state or self._worker_states[task.slot]
        if task.ended:
            self._sampler_states.pop(task, None)

    def deliver(self, task: BatchTask) -> None:
        super().deliver(task)
        self._last_slot, sampler = task.slot, self._sampler_states.pop(task, None)
        if sampler is not None and not self.delivered % self._interval:
            self.snapshot = self.delivered, task.slot, sampler, list(self._worker_states)

    def save(self, bookmark: Bookmark, slots: list[SlotState]) -> NoReturn:
        raise FlatloadError("A StatefulDataLoader saves its place with its own state_dict().")


def _snapshot_in(saved: Any, workers: int) -> dict[str, Any]:
    snapshot: dict[str, Any] | None = saved.get("_snapshot")
    had = snapshot["_main_snapshot"]["_num_workers"] if snapshot else 0
    if snapshot is None or had != workers:
        raise fit.misfit(f"num_workers was {had} and is {workers}")
    return snapshot


def _worker_state(number: int, report: bytes, iterable: bool) -> dict[str, Any]:
    dataset, iterator, ended = pickle.loads(report)
    fetcher = {"dataset_iter_state": iterator, "fetcher_ended": ended} if iterable else None
    return {"worker_id": number, "fetcher_state": fetcher, "dataset_state": dataset}


def _parts_of(worker: dict[str, Any] | None) -> dict[str, Any]:
    worker = worker or {}
    fetcher = worker.get("fetcher_state") or {}
    return {"dataset": worker.get("dataset_state"), "iterator": fetcher.get("dataset_iter_state")}
