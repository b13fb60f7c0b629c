"""Restoring a sampler's position, with a check that it then draws what it drew before.

A sampler is put back as it was at an earlier draw, and run forward. That is a recent trial if it has any, and otherwise
the start of the pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

from flatload._errors import FlatloadError
from flatload._signals import ordinary
from flatload.loader.checkpoint import checks
from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.sampler_record import RecordedSchedule, comparable, holds_a_state
from flatload.loader.checkpoint.trials import Trial
from flatload.loader.sampling.schedule import EXHAUSTED, IndexSchedule
from flatload.loader.sampling.shuffle_sampler import ShuffleSampler
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.rng_log import GlobalRngLog, SeededSteps
from flatload.objects.state import from_portable, is_same_state, is_stateful, load_into, state_of


class ResumableSchedule(RecordedSchedule):
    _undo: Callable[[], None] | None = None
    """While it resumes: takes back what an attempt has done to the sampler."""

    def _set_epochs(self, epochs: dict[str, int], *, forward_only: bool = False) -> None:
        for path in epochs.keys() & self._counters.keys():
            held = self._counters[path]
            held["epoch"] = max(held["epoch"], epochs[path]) if forward_only else epochs[path]

    def _go_to(self, mark: dict[str, Any]) -> None:
        mark = from_portable(mark)
        rngs.set_global_states(mark["globals"])
        self._owned.set(mark["owned"])
        self._set_epochs(mark["epochs"])

    def _go_to_origin(self) -> None:
        if self._origin is not None:
            assert self._undo is not None
            self._undo()
            self._tracker.restore(self._origin["attributes"], self._sampler, from_portable(self._origin["sampler"]))
        self._go_to(self._marks[0])

    def resume(self, state: dict[str, Any]) -> None:
        """Continue from the middle of a pass. The global RNGs belong to the caller, and are left unchanged."""
        with self._tracker.keeping_settings(*_saved_attributes(state), only_weights=True):
            self._resume(state, run_forward=True)

    def _resume(self, state: dict[str, Any], *, run_forward: bool) -> None:
        now = from_portable(state["now"])
        self._marks, self._origin, self._end = list(state["marks"]), state["origin"], state["end"]
        self._checks, self._trials.kept = dict(state["checks"]), list(state["trials"])
        self._steps, log = state["steps"], state["rngs"]
        self._rng_log = SeededSteps(log["seed"]) if log and "seed" in log else GlobalRngLog(log)
        latest = now if now is not None and holds_a_state(now) else None
        # Format 1 has nothing to check a state against, and our own sampler's state needs no check.
        is_ours = self._is_plain and getattr(type(self._sampler), "state_dict", None) is ShuffleSampler.state_dict
        is_trusted = latest is not None and (self._origin is None or is_ours or not run_forward)
        if self._origin is not None:
            self._undo = self._tracker.rewind()
        with rngs.globals_preserved():
            if is_trusted or (run_forward and not self._run_to(state["steps"], latest)):
                self._load(now)
                # After its last index, our own sampler saves the start of its next pass.
                if state["exhausted"] or (is_ours and self.is_last(state["drawn"])):
                    self._use_up(now)
        self._undo = None
        if self._end is not None:
            self._tracker.restore(self._end)
        if now is not None:
            self._owned.set(now["owned"])
            if latest is None:
                self._set_epochs(now["epochs"])
        self.drawn, self.exhausted = state["drawn"], state["exhausted"]

    def _run_to(self, steps: int, latest: dict[str, Any] | None) -> bool:
        """Run the sampler forward, or raise. Return False if its `latest` state is to be loaded after all."""
        trials = self._trials.kept
        for start in (*trials[:1], None):
            if (comparison := self._run_forward(start, steps)).exact:
                break
        if comparison.exact and (latest is None or all(is_same_state(latest[k], v) for k, v in self._state().items())):
            return True
        # The training loop may have changed it between two draws, as when it updates a sampler's weights.
        if latest and trials and all(self._run_forward(trial, trial[0]).exact for trial in trials):
            return False
        if comparison.exact:  # The trials have moved it since.
            comparison = self._run_forward(start, steps)
        _require_same(comparison, self._settings, self._rng_log.exact_from)
        return True

    def _load(self, state: dict[str, Any]) -> None:
        self.log.drop()
        self._go_to_origin()
        self._tracker.load(self._sampler, state["sampler"])
        IndexSchedule.begin(self)
        assert self._indices is not None
        if state["iterator"] is not None:
            self._tracker.load(self._indices.iterator(make=True), state["iterator"])

    def _run_forward(self, trial: Trial | None, steps: int) -> Comparison:
        def outcomes() -> Iterator[tuple[int, Any]]:
            prepare = self._rng_log.replayer(self._steps)
            for step in range(trial[0] if trial else 1, steps + 1):
                prepare(step)
                try:
                    index = IndexSchedule.draw(self)
                except ordinary(Exception) as error:
                    index = error
                else:
                    if self.log.is_whole and index is not EXHAUSTED:
                        self.log.add(index)
                yield step, comparable(index)

        if trial is None:
            self._go_to_origin()
            IndexSchedule.begin(self)
            self._go_to(self._marks[-1])
        else:
            self._load(from_portable(trial[1]))
            self._go_to({**trial[1], "epochs": {}})
        wanted = {step: value for step, value in self._checks.items() if step >= self._rng_log.exact_from}
        return checks.compare(wanted, () if self._settings.spec.iterable else outcomes(), give_up="if inexact")

    def _use_up(self, now: dict[str, Any]) -> None:
        # At the end of a pass, some samplers save a state that must still be exhausted, and others a fresh start.
        if next(self._batches, EXHAUSTED) is not EXHAUSTED:
            IndexSchedule.close(self)
            self._tracker.load(self._sampler, now["sampler"])

    def resume_after(self, state: dict[str, Any], *, run_forward: bool) -> None:
        """Prepare for the pass that follows a finished one, for which the caller may have set the epoch already."""
        chosen, now = self._own_state()["epochs"], from_portable(state["now"])
        with self._tracker.keeping_settings(*_saved_attributes(state)):
            if state["marks"]:
                self._resume(state, run_forward=run_forward or not state["exhausted"] or now is None)
                if not self.exhausted:  # Let the sampler reach its end, as a for loop would have.
                    with rngs.globals_preserved():
                        self._use_up(now or {"sampler": None})
            else:
                self._owned.set(now["owned"])
                self._tracker.restore(None, self._sampler, now["sampler"])
        self._set_epochs(chosen, forward_only=True)

    def follow_epoch(self, state: dict[str, Any], *, finished: bool, with_rngs: bool = False) -> None:
        """Take only the samplers' epochs from a state that another rank may have saved, and perhaps their RNGs."""
        if with_rngs:
            self._owned.set(from_portable((state["now"] or state["marks"][-1])["owned"]))
        if finished:
            self._set_epochs((state["now"] or state["marks"][-1])["epochs"], forward_only=True)
        else:
            self._set_epochs(state["marks"][-1]["epochs"])

    def states(self) -> tuple[Any, Any]:
        """Return the states of the index sampler and of its iterator, as torchdata's loader saves them."""
        return state_of(self._settings.index_sampler), state_of(self._batches)

    def jump(self, sampler_state: Any, iterator_state: Any, drawn: int) -> None:
        """Go to a result of `states`, or else past this many draws, as torchdata's loader does. Nothing is checked."""
        sampler = self._settings.index_sampler
        if not is_stateful(sampler) and not is_stateful(self._batches):
            self.begin_at(0 if self._settings.spec.iterable else drawn)
        else:
            load_into(sampler, sampler_state)
            self.begin_at(0)
            load_into(self._batches, iterator_state)
        self.drawn = drawn

    def begin_at(self, position: int) -> None:
        self.begin()
        self.log.drop()
        for _ in range(position):
            self.draw()


def _saved_attributes(state: dict[str, Any]) -> tuple[Any, Any]:
    return state["origin"] and state["origin"]["attributes"], state["end"]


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
