"""Telling the monitor about this process's loaders. It passes on their counters, and measures nothing itself."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from flatload._lifetime import WeakKeys
from flatload._signals import suppress
from flatload.doctor.probe.client import RecorderClient
from flatload.integrations.summary import rank_copies
from flatload.loader import events

if TYPE_CHECKING:
    from flatload.loader.stats import Statistics
    from flatload.sharing.report import SharingReport

_MOST_KINDS = 32
_MOST_ROWS = 20
_LONGEST_TEXT = 200
_SECONDS_BETWEEN_NOTES = 1.0


def report_to(address: str, *, explains: bool) -> None:
    reporter = _Reporter(RecorderClient(address), explains)
    events.watchers.append(reporter.epoch_starting)
    events.listeners.append(reporter)


def _counts(statistics: "Statistics") -> dict[str, float]:
    names = "batches", "waited", "elapsed", "recycled", "crashes"
    return {"loaders": 1, "errors": len(statistics.errors), **{name: getattr(statistics, name) for name in names}}


@dataclass
class _Kind:
    """Loaders that are alike, which share one note. A program may make a new one for each epoch or each file."""

    facts: dict[str, Any]
    live: list[tuple[weakref.ref[Any], "Statistics"]] = field(default_factory=list)
    ended: Counter[str] = field(default_factory=Counter)
    report: "SharingReport | None" = None
    """That of the loader whose workers added most."""
    least_peak: int = 0
    """The job's footprint has been at least this, by what the loaders measured."""
    sent: Any = None

    def take_counts(self) -> Counter[str]:
        counts, loaders, self.live = self.ended.copy(), self.live, []
        for engine, statistics in loaders:
            counts.update(_counts(statistics))
            if (report := statistics.explain()) and (not self.report or report.added >= self.report.added):
                self.report = report
            if peak := statistics.peak:
                self.least_peak = max(self.least_peak, peak.trainer + peak.least_total)
            if engine() is None:
                self.ended.update(_counts(statistics))
            else:
                self.live.append((engine, statistics))
        return counts


class _Reporter:
    def __init__(self, client: RecorderClient, explains: bool) -> None:
        self._client, self._explains = client, explains
        self._pid, self._due, self._lock = 0, 0.0, threading.RLock()
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        self._engines = WeakKeys[tuple[str | None]]()
        """Why each one's loader wasn't served, when it was last counted."""

    def epoch_starting(self, loader: Any, engine: Any) -> None:
        if self._pid != os.getpid():
            from multiprocessing.util import Finalize

            self._pid, self._kinds, self._lock = os.getpid(), {}, threading.RLock()
            # Unlike atexit's hooks, this also runs in a rank that multiprocessing has forked.
            Finalize(None, self._send_changes, exitpriority=0)
        if self._engines.get(engine) != (engine.unserved,):
            self._engines[engine] = (engine.unserved,)
            with self._lock:
                self._kind_of(loader, engine.unserved).live.append((weakref.ref(engine), engine.statistics))
        if time.monotonic() >= self._due:
            self._send_changes()

    def _kind_of(self, loader: Any, unserved: str | None) -> _Kind:
        name = f"{type(loader).__name__} of {type(loader.dataset).__name__}"[:_LONGEST_TEXT]
        name = "fastai's DataLoader" if name.startswith("_FakeLoader ") else name
        length = _length(loader.dataset) if len(self._kinds) < _MOST_KINDS else None
        if (key := (name, length, int(loader.num_workers), unserved)) not in self._kinds:
            facts: dict[str, Any] = dict(zip(("name", "length", "workers", "unserved"), key, strict=True))
            facts |= {"number": len(self._kinds), "holds": rank_copies.describe(loader.dataset)}
            self._kinds[key], self._due = _Kind(facts), 0.0
        return self._kinds[key]

    def _send_changes(self) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_NOTES
        with self._lock:
            for kind in [kind for kind in self._kinds.values() if kind.live]:
                counts, report = kind.take_counts(), kind.report
                if kind.sent != (counts, report):
                    kind.sent = counts, report
                    plain = report and self._plain(report)
                    self._client.send("loader", **kind.facts, counts=counts, report=plain, least_peak=kind.least_peak)

    def _plain(self, report: "SharingReport") -> dict[str, Any]:
        rows = [{**asdict(row), "path": row.path[:_LONGEST_TEXT]} for row in report.rows[:_MOST_ROWS]]
        return {**vars(report), "rows": rows, "whole": repr(report) if self._explains else ""}

    def iterator_starting(self, loader: Any) -> Callable[[Any], None]:
        return lambda iterator: None

    def fetch_starting(self, collate_fn: Any, stream: Any) -> None:
        pass

    def batch_delivered(self, iterator: Any, batch: Any, asked_at: float) -> None:
        if asked_at >= self._due:
            self._send_changes()


def _length(dataset: Any) -> int | None:
    """This tells a validation loader from a training one. A stream might count its samples by reading them."""
    from torch.utils.data import IterableDataset

    with suppress(Exception):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None
