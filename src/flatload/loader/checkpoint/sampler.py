"""Restoring a sampler's position, with a check that it then draws what it drew before.

A sampler is put back as it was at an earlier draw, and run forward. That is a recent trial if it has any, and otherwise
the start of the pass.
"""

import functools
from collections.abc import Callable
from typing import Any

from flatload._errors import FlatloadError
from flatload._signals import ordinary
from flatload.loader.checkpoint import restore
from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.restore import Restored, Way
from flatload.loader.checkpoint.sampler_record import RecordedSchedule, comparable, holds_a_state
from flatload.loader.checkpoint.state import Position, ScheduleState
from flatload.loader.sampling.schedule import EXHAUSTED, IndexSchedule
from flatload.loader.sampling.shuffle_sampler import ShuffleSampler
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.state import from_portable, is_same_state


class ResumableSchedule(RecordedSchedule):
    """A `Replayable`. A way's snapshot is a trial's, or None for the start of the pass."""

    _undo: Callable[[], object] = tuple
    """While it resumes: takes back what an attempt has done to the sampler."""

    def _set_epochs(self, epochs: dict[str, int], *, forward_only: bool = False) -> None:
        for path in epochs.keys() & self._counters.keys():
            held = self._counters[path]
            held["epoch"] = max(held["epoch"], epochs[path]) if forward_only else epochs[path]

    def _go_to(self, mark: Any) -> None:
        mark = from_portable(mark)
        rngs.set_global_states(mark["globals"])
        self._owned.set(mark["owned"])
        self._set_epochs(mark["epochs"])

    def _go_to_origin(self) -> None:
        if self._origin is not None:
            self._undo()
            self._tracker.restore(self._origin["attributes"], self._sampler, from_portable(self._origin["sampler"]))
        self._go_to(self._marks[0])

    def resume(self, state: ScheduleState) -> None:
        """Continue from the middle of a pass. The global RNGs belong to the caller, and are left unchanged."""
        with self._tracker.keeping_settings(*_saved_attributes(state), only_weights=True):
            self._resume(state, run_forward=True)

    def _resume(self, state: ScheduleState, *, run_forward: bool) -> None:
        now = from_portable(state.now)
        self._marks, self._origin, self._end = list(state.marks), state.origin, state.end
        self._past.load(state.steps, state)
        latest = now if now is not None and holds_a_state(now) else None
        # Without an origin there is nothing to check a state against, and our own sampler's state needs no check.
        is_ours = self._is_plain and getattr(type(self._sampler), "state_dict", None) is ShuffleSampler.state_dict
        is_trusted = latest is not None and (self._origin is None or is_ours or not run_forward)
        if self._origin is not None:
            self._undo = self._tracker.rewind()
        with rngs.globals_preserved():
            if is_trusted or (run_forward and self._run_forward(latest).trusts_latest):
                self._load(now)
                # After its last index, our own sampler saves the start of its next pass.
                if state.exhausted or (is_ours and self.is_last(state.drawn)):
                    self._use_up(now)
        self._undo = tuple
        if self._end is not None:
            self._tracker.restore(self._end)
        if now is not None:
            self._owned.set(now["owned"])
            if latest is None:
                self._set_epochs(now["epochs"])
        self.drawn, self.exhausted = state.drawn, state.exhausted

    def _run_forward(self, latest: dict[str, Any] | None) -> Restored:
        """Raise unless the sampler then draws what it drew before."""
        past, last = self._past, 0 if self._settings.spec.iterable else self._past.position
        way = functools.partial(past.way, give_up=restore.is_inexact)

        # The training loop may have changed it between two draws, as when it updates a sampler's weights.
        def is_stale(_: object) -> bool:
            return latest is not None and not all(is_same_state(latest[k], v) for k, v in self._state().items())

        trials = [way(snapshot, step, step) for step, snapshot in past.trials]
        recent = way(trials[0].snapshot, trials[0].position, last) if trials else None
        attempts = restore.restore(recent, way(None, 1, last), trials if latest else (), is_stale=is_stale)
        restored = restore.run(attempts, functools.partial(restore.replay, self))
        _require_same(restored.comparison, self._settings, past.rng_log.exact_from)
        return restored

    def _load(self, state: dict[str, Any]) -> None:
        self.log.drop()
        self._go_to_origin()
        self._tracker.load(self._sampler, state["sampler"])
        IndexSchedule.begin(self)
        assert self._indices is not None
        if state["iterator"] is not None:
            self._tracker.load(self._indices.iterator(make=True), state["iterator"])

    def restore(self, way: Way) -> None:
        if way.snapshot is None:
            self._go_to_origin()
            IndexSchedule.begin(self)
            self._go_to(self._marks[-1])
        else:
            self._load(from_portable(way.snapshot))
            self._go_to({**way.snapshot, "epochs": {}})
        self._prepare = self._past.rng_log.replayer(self._past.position)

    def step(self, position: int) -> Any:
        self._prepare(position)
        try:
            index = IndexSchedule.draw(self)
        except ordinary(Exception) as error:
            return error
        if self.log.is_whole and index is not EXHAUSTED:
            self.log.add(index)
        return comparable(index)

    def _use_up(self, now: dict[str, Any]) -> None:
        # At the end of a pass, some samplers save a state that must still be exhausted, and others a fresh start.
        if next(self.batches, EXHAUSTED) is not EXHAUSTED:
            IndexSchedule.close(self)
            self._tracker.load(self._sampler, now["sampler"])

    def resume_after(self, state: ScheduleState, *, run_forward: bool) -> None:
        """Prepare for the pass that follows a finished one, for which the caller may have set the epoch already."""
        chosen, now = self._own_state()["epochs"], from_portable(state.now)
        with self._tracker.keeping_settings(*_saved_attributes(state)):
            if state.marks:
                self._resume(state, run_forward=run_forward or not state.exhausted or now is None)
                if not self.exhausted:  # Let the sampler reach its end, as a for loop would have.
                    with rngs.globals_preserved():
                        self._use_up(now or {"sampler": None})
            else:
                self._owned.set(now["owned"])
                self._tracker.restore(None, self._sampler, now["sampler"])
        self._set_epochs(chosen, forward_only=True)

    def follow_epoch(self, state: ScheduleState, *, finished: bool, with_rngs: bool = False) -> None:
        """Take only the samplers' epochs from a state that another rank may have saved, and perhaps their RNGs."""
        if with_rngs:
            self._owned.set(from_portable((state.now or state.marks[-1])["owned"]))
        if finished:
            self._set_epochs((state.now or state.marks[-1])["epochs"], forward_only=True)
        else:
            self._set_epochs(state.marks[-1]["epochs"])

    def begin_at(self, position: int) -> None:
        self.begin()
        self.log.drop()
        for _ in range(position):
            self.draw()


def before_first_epoch(settings: LoaderSettings) -> Position:
    schedule = ResumableSchedule(settings, as_arrays=False).save()
    return Position(
        finished=True, delivered=0, base_seed=None, schedule=schedule, pending=[], next_slot=0, ended=[], slots=[]
    )


def _saved_attributes(state: ScheduleState) -> tuple[Any, Any]:
    return state.origin and state.origin["attributes"], state.end


def _require_same(comparison: Comparison, settings: LoaderSettings, exact_from: int) -> None:
    if comparison.exact:
        return
    name = type(getattr(settings.index_sampler, "sampler", settings.index_sampler)).__name__
    cause = "It may shuffle without a seed, have been built differently, or depend on something that has changed."
    if exact_from:
        cause = "It drew from a global RNG between the model's draws more often than a state has room for."
    raise FlatloadError(
        f"The loader can't resume: when its {name} was run again it gave other indices than before, so going on would "
        f"lose some samples and repeat others. {cause} Give it a seeded RNG of its own, or a state_dict() and "
        f"load_state_dict() that include its order. To start the epoch afresh, load {{}} in place of the state."
        + (f"\n\n{comparison.error}" if comparison.error else "")
    )
