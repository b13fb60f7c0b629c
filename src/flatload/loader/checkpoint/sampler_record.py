"""Recording a sampler's pass as it is drawn, so that it can be saved at any batch and checked when it is restored.

A *trial* is a draw before which the state of a sampler that has a `state_dict()` was saved.
"""

import array
import contextlib
import zlib
from typing import Any

from flatload._signals import suppress
from flatload.loader.checkpoint.recording import Recording, Trackers
from flatload.loader.checkpoint.state import ScheduleState
from flatload.loader.sampling.index_log import IndexLog
from flatload.loader.sampling.indices import draws_only_at_first
from flatload.loader.sampling.schedule import EXHAUSTED, IndexSchedule
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.attributes import AttributeTracker
from flatload.objects.digests import digest
from flatload.objects.rng_log import SeededSteps
from flatload.objects.state import is_same_state, is_stateful, state_of, to_portable
from flatload.objects.walk import instance_dict

_SECONDS_BETWEEN_TRIALS = 1.0


class RecordedSchedule(IndexSchedule):
    def __init__(self, settings: LoaderSettings, *, as_arrays: bool, logs_indices: bool = False) -> None:
        """With `logs_indices`, the first pass's indices are kept in `log`."""
        super().__init__(settings, as_arrays=as_arrays)
        dataset = settings.spec.dataset
        roots = {"sampler": settings.sampler, "batch_sampler": settings.index_sampler}
        self.log, self._logs_indices = IndexLog(wanted=logs_indices), logs_indices
        self._owned = rngs.OwnedRngs({"generator": settings.generator, **roots}, avoid=dataset)
        trackers = settings.lasting.of(Trackers)
        self._tracker = trackers.get("sampler", settings.sampler, lambda: AttributeTracker(roots, avoid=dataset))
        parts = set(map(id, self._tracker.parts.values()))
        self._counters = {
            node.path: instance_dict(node.value)
            for node in self._owned.nodes.values()
            if type(instance_dict(node.value).get("epoch")) is int
            and (id(node.value) in parts or hasattr(type(node.value), "set_epoch"))
        }
        inner = getattr(settings.index_sampler, "sampler", None)
        self._sampler = settings.index_sampler if is_stateful(settings.index_sampler) else inner
        self._is_plain = draws_only_at_first(settings.index_sampler)
        self._iterator: Any = None
        self._clear()

    def _clear(self) -> None:
        self._marks: list[Any] = []
        self._origin: Any = None
        self._end: Any = None
        self._past = Recording(_SECONDS_BETWEEN_TRIALS)
        self._after_first: Any = None
        """Under sample seeding: the sampler's own RNGs and attributes after its first index."""

    @property
    def has_epochs(self) -> bool:
        return bool(self._counters) or any(hasattr(type(part), "set_epoch") for part in self._tracker.parts.values())

    def begin_unused(self) -> None:
        """Begin a pass that will never be drawn from, as torch's loader does before it starts workers."""
        self.log, self._past.position = IndexLog(wanted=self._logs_indices), 0
        self._tracker.forget_loads()
        super().begin()

    def begin(self) -> None:
        if self._past.position:
            self.log.drop()
        self._clear()
        self._tracker.forget_loads()
        self._marks = [to_portable(self._mark())]
        self._origin = {"attributes": self._tracker.save(), "sampler": None}
        with suppress(Exception):  # It may have no state before its first pass.
            self._origin["sampler"] = to_portable(state_of(self._sampler))
        super().begin()

    def seed_draws(self, base_seed: int) -> None:
        """Keep the rest of this pass apart from the training loop's use of the global RNGs."""
        self._past.rng_log = SeededSteps(base_seed)

    def has_moved_on(self) -> bool:
        """Whether the sampler has changed since its first index, in a way that may outlast the pass."""
        return self._after_first is not None and not is_same_state(self._after_first, self._lasting_state())

    def _lasting_state(self) -> Any:
        return self._owned.get(), None if self._is_plain else self._tracker.save()

    def draw(self) -> Any:
        if self.exhausted:
            return EXHAUSTED
        past = self._past
        step = past.position = past.position + 1
        if step == 1:
            # A sampler shuffles either in iter() or at its first index, and the model may use the RNGs in between.
            self._marks.append(to_portable(self._mark()))
        index = super().draw() if self._is_plain or step == 1 else self._draw_watched(step)
        if step == 1 and type(past.rng_log) is SeededSteps:
            self._after_first = self._lasting_state()
        if index is EXHAUSTED:
            self._end = self._tracker.save()
        elif self.log.is_whole:
            self.log.add(index)
        if not self._is_plain or step.bit_count() == 1:
            past.add_check(digest(comparable(index)))
        return index

    def _draw_watched(self, step: int) -> Any:
        before = self._past.snapshot_if_due(self._before_trial)
        index = self._past.rng_log.record(step, super().draw)
        if before is not None and index is not EXHAUSTED:
            self._past.add_trial(before)
        return index

    def _before_trial(self) -> Any:
        state = self._state()
        return to_portable({**state, **self._mark()}) if holds_a_state(state) else None

    def close(self) -> None:
        if self._indices is not None:
            iterator = self.iterator()
            self._iterator = iterator if is_stateful(iterator) else None
        self.log.drop()
        super().close()

    def _mark(self) -> dict[str, Any]:
        return {"globals": rngs.get_global_states(), **self._own_state()}

    def _own_state(self) -> dict[str, Any]:
        return {"owned": self._owned.get(), "epochs": {path: held["epoch"] for path, held in self._counters.items()}}

    def _state(self) -> dict[str, Any]:
        iterator = self.iterator() if self._indices else self._iterator
        return {
            "sampler": state_of(self._sampler),
            "iterator": None if iterator is self._sampler else state_of(iterator),
        }

    @property
    def steps(self) -> tuple[int, int, bool]:
        """How far the pass has got, for `save`."""
        return self._past.position, self.drawn, self.exhausted

    def save(self, steps: int = 0, drawn: int = 0, exhausted: bool = False) -> ScheduleState:
        """Return the state as of `steps`. If Ctrl-C came after a later draw, the sampler's own state is of no use."""
        now = to_portable({**self._own_state(), **self._state()}) if steps == self._past.position else None
        marks, end = self._marks[: steps + 1], self._end if exhausted else None
        return ScheduleState(steps, drawn, exhausted, marks, now, self._origin, end, **self._past.save(steps))


def comparable(index: Any) -> Any:
    """Return what to take the digest of. For a batch of ints that is their checksum, which is quicker to get."""
    if type(index) is list:
        with contextlib.suppress(TypeError, OverflowError):
            return zlib.crc32(array.array("q", index))
    return None if index is EXHAUSTED else index


def holds_a_state(state: dict[str, Any]) -> bool:
    return state["sampler"] is not None or state["iterator"] is not None
