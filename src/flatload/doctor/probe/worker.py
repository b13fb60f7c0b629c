"""The probe in a worker. It takes a census only after the worker has grown, so a healthy one is left untouched."""

import os
from time import monotonic
from typing import Any

import torch

from flatload.doctor.probe import census, totals
from flatload.doctor.probe.garbage import GarbageWatch
from flatload.doctor.probe.line import Line
from flatload.doctor.probe.roots import MODULES, Roots
from flatload.memory.usage import anonymous_bytes

_SECONDS_BETWEEN_LOOKS = 0.1
_LEAST_STEP = 12 << 20


def loader_roots(dataset: Any, collate_fn: Any) -> Roots:
    return {("", "dataset"): dataset, ("", "collate_fn"): collate_fn}


class Worker:
    def __init__(self, line: Line, inherited: int) -> None:
        """`inherited` is the anonymous memory of the process that it was forked from, or 0 if it was spawned."""
        self._inherited = inherited
        self._line = line
        self._garbage = GarbageWatch(line)
        self._due = 0.0
        self._first = self._next = 0
        self._baseline: int | None = None

    def fetching(self, fetcher: Any) -> None:
        if (now := monotonic()) < self._due:
            return
        self._due = now + _SECONDS_BETWEEN_LOOKS
        info = torch.utils.data.get_worker_info()
        if info is None:
            return
        anonymous = anonymous_bytes(os.getpid())
        if not self._first:
            self._first = self._inherited or anonymous
            self._line.send("fetching", anonymous=self._first)
            # A forked worker starts from its parent's census, and a spawned one needs its own.
            self._next = self._inherited and self._inherited + _LEAST_STEP
        if anonymous < self._next or self._line.credit() < -0.05:
            return
        self._next = anonymous + max(_LEAST_STEP, (anonymous - self._first) // 5)
        with self._line.inspecting():
            unexplained = self._take_census(info.dataset, fetcher)
            if self._baseline is None:
                # What it gained before this first census may be garbage too.
                self._baseline = unexplained - (anonymous - self._first)
            self._garbage.explain(unexplained - self._baseline, thorough=info.id == 0)

    def _take_census(self, dataset: Any, fetcher: Any) -> int:
        if not MODULES.listed:
            MODULES.refresh()
        state = vars(fetcher)
        survey = census.Survey()
        survey.add(loader_roots(dataset, vars(state.get("_work", fetcher)).get("collate_fn")))
        survey.add_globals()
        survey.add({("", "iter(dataset)"): state.get("dataset_iter", state.get("iterator"))})
        holdings, figures = survey.holdings(), totals.process_figures()
        self._line.send("census", holdings=holdings, **figures)
        return totals.unexplained(holdings, figures)
