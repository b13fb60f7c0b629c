"""Drawing indices as torch's loader would, and saving and restoring the sampler's position."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from flatload.loader.sampling.indices import SamplerPass
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.state import is_stateful, load_into, state_of, to_portable
from flatload.objects.walk import instance_dict

EXHAUSTED = object()


class IndexSchedule:
    """Draws a loader's indices. Its state is that of the latest prefetched batch, not the last delivered one."""

    def __init__(self, settings: LoaderSettings, *, as_arrays: bool) -> None:
        self.drawn = 0
        self.exhausted = False
        self._settings = settings
        self._as_arrays = as_arrays
        roots = {"generator": settings.generator, "sampler": settings.sampler, "batch_sampler": settings.index_sampler}
        self._owned = rngs.OwnedRngs(roots, avoid=settings.spec.dataset)
        self._counters = {
            node.path: attributes
            for node in self._owned.nodes.values()
            if type((attributes := instance_dict(node.value)).get("epoch")) is int
        }
        inner = getattr(settings.index_sampler, "sampler", None)
        self._sampler = settings.index_sampler if is_stateful(settings.index_sampler) else inner
        self._length: float | None = None
        self._marks: list[Any] = []
        self._indices: SamplerPass | None = None
        self._iterator: Any = None
        self._batches: Iterator[Any] = iter(())

    @property
    def has_epochs(self) -> bool:
        return bool(self._counters)

    def begin(self) -> None:
        """Begin a pass, as `iter(sampler)` does in torch's loader."""
        self._marks = [to_portable(self._mark())]
        self._open()

    def _open(self) -> None:
        self._indices = SamplerPass(self._settings.index_sampler, as_arrays=self._as_arrays)
        self._batches = self._indices.batches
        self.drawn, self.exhausted = 0, False

    def draw_base_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._settings.generator).item())

    def draw(self) -> Any:
        if self.exhausted:
            return EXHAUSTED
        if len(self._marks) == 1:
            # A sampler shuffles either in iter() or at its first index, and the model may use the RNGs in between.
            self._marks.append(to_portable(self._mark()))
        index = next(self._batches, EXHAUSTED)
        if index is EXHAUSTED:
            self.exhausted = True
        else:
            self.drawn += 1
        return index

    def close(self) -> None:
        """Release the permutation, or whatever the user's iterator holds."""
        if self._indices is not None:
            iterator = self._indices.iterator()
            self._iterator = iterator if is_stateful(iterator) else None
            self._indices, self._batches = None, iter(())

    def _mark(self) -> dict[str, Any]:
        return {"globals": rngs.get_global_states(), **self._own_state()}

    def _own_state(self) -> dict[str, Any]:
        return {"owned": self._owned.get(), "epochs": {path: held["epoch"] for path, held in self._counters.items()}}

    def _set_epochs(self, epochs: dict[str, int], *, forward_only: bool = False) -> None:
        for path in epochs.keys() & self._counters.keys():
            held = self._counters[path]
            held["epoch"] = max(held["epoch"], epochs[path]) if forward_only else epochs[path]

    def _go_to(self, mark: dict[str, Any]) -> None:
        rngs.set_global_states(mark["globals"])
        self._owned.set(mark["owned"])
        self._set_epochs(mark["epochs"])

    def save(self) -> dict[str, Any]:
        iterator = self._indices.iterator() if self._indices else self._iterator
        sampler = self._sampler
        now = {
            **self._own_state(),
            "sampler": state_of(sampler),
            "iterator": None if iterator is sampler else state_of(iterator),
        }
        return {"drawn": self.drawn, "exhausted": self.exhausted, "marks": list(self._marks), "now": to_portable(now)}

    def resume(self, state: dict[str, Any]) -> None:
        """Continue from the middle of a pass. The global RNGs belong to the caller, and are left unchanged."""
        now, marks = state["now"], state["marks"]
        stateful = now["sampler"] is not None or now["iterator"] is not None
        with rngs.globals_preserved():
            self._go_to(marks[0])
            if stateful:
                self._load(now, state["exhausted"])
            elif not state["exhausted"]:
                self._open()
                self._go_to(marks[-1])
                self._skip(state["drawn"])
        self._owned.set(now["owned"])
        if not stateful:
            self._set_epochs(now["epochs"])
        self.drawn, self.exhausted, self._marks = state["drawn"], state["exhausted"], to_portable(marks)

    def _load(self, now: dict[str, Any], exhausted: bool) -> None:
        load_into(self._sampler, now["sampler"])
        self._open()
        assert self._indices is not None
        if now["iterator"] is not None:
            load_into(self._indices.iterator(make=True), now["iterator"])
        if exhausted:
            self._use_up(now)

    def _use_up(self, now: dict[str, Any]) -> None:
        # At the end of a pass, some samplers save a state that must still be exhausted, and others a fresh start.
        if next(self._batches, EXHAUSTED) is not EXHAUSTED:
            self.close()
            load_into(self._sampler, now["sampler"])

    def resume_after(self, state: dict[str, Any]) -> None:
        """Prepare for the pass that follows a finished one, for which the caller may have set the epoch already."""
        chosen = self._own_state()["epochs"]
        if state["marks"]:
            self.resume(state)
            if not self.exhausted:  # Let the sampler reach its end, as a for loop would have.
                with rngs.globals_preserved():
                    self._use_up(state["now"])
        else:
            self._owned.set(state["now"]["owned"])
            load_into(self._sampler, state["now"]["sampler"])
        self._set_epochs(chosen, forward_only=True)

    def follow_epoch(self, state: dict[str, Any], *, finished: bool) -> None:
        """Take only the samplers' epochs from a state that another rank saved."""
        if finished:
            self._set_epochs(state["now"]["epochs"], forward_only=True)
        else:
            self._set_epochs(state["marks"][-1]["epochs"])

    def begin_at(self, position: int) -> None:
        self.begin()
        self.draw()
        self._skip(position - 1)
        self.drawn = position

    def known_samples(self) -> int | None:
        """Return the number of samples in a pass, if the sampler has a length."""
        return _length(self._settings.sampler) if self._settings.batch_size else None

    def has_drawn_all(self) -> bool:
        """Whether a loader without workers has drawn its last batch, though its sampler hasn't been exhausted yet."""
        if self._settings.depth or self._settings.spec.iterable:
            return False
        if self._length is None:
            with rngs.globals_preserved():  # Some batch samplers shuffle to find their length.
                self._length = _length(self._settings.index_sampler) or math.inf
        return self.drawn >= self._length

    def _skip(self, count: int) -> None:
        if not self._settings.spec.iterable:
            next(islice(self._batches, count, count), None)


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except Exception:  # torch's loader never needs the length.
        return None
