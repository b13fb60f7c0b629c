"""Telling `flatload run`'s monitor about each loader of this process, for the summary at the end."""

import itertools
from collections.abc import Callable
from typing import Any

from flatload._lifetime import WeakKeys
from flatload.doctor.probe.client import RecorderClient
from flatload.loader import events

_MOST_ROWS = 20
_LONGEST_TEXT = 200


def report_to(address: str) -> None:
    reporter = _Reporter(RecorderClient(address))
    events.watchers.append(reporter.epoch_starting)
    events.listeners.append(reporter)


class _Reporter:
    def __init__(self, client: RecorderClient) -> None:
        self._client, self._numbers = client, itertools.count()
        self._loaders = WeakKeys[dict[str, Any]]()
        """What never changes of each loader, by its counts."""
        self._sent = WeakKeys[Any]()

    def epoch_starting(self, loader: Any, engine: Any) -> None:
        if engine not in self._loaders:
            name = f"{type(loader).__name__} of {type(loader.dataset).__name__}"[:_LONGEST_TEXT]
            name = "fastai's DataLoader" if name.startswith("_FakeLoader ") else name
            self._loaders[engine] = {
                "number": next(self._numbers),
                "name": name,
                "workers": int(loader.num_workers),
            }
        self._send_changes(engine)

    def _send_changes(self, engine: Any) -> None:
        counts = engine.statistics
        facts = engine.unserved, id(counts.sharing), counts.recycled, counts.crashes, len(counts.errors)
        if facts == self._sent.get(engine) or (loader := self._loaders.get(engine)) is None:
            return
        self._sent[engine] = facts
        rows = counts.sharing.rows[:_MOST_ROWS] if counts.sharing else ()
        self._client.send(
            "loader",
            **loader,
            unserved=engine.unserved,
            held=[(row.path[:_LONGEST_TEXT], row.size, row.reason) for row in rows],
            grown=counts.recycled,
            died=counts.crashes,
            errors=len(counts.errors),
        )

    def iterator_starting(self, loader: Any) -> Callable[[Any], None]:
        return lambda iterator: self._send_changes(iterator.engine)

    def fetch_starting(self, collate_fn: Any, stream: Any) -> None:
        pass

    def batch_delivered(self, iterator: Any, batch: Any, asked_at: float) -> None:
        self._send_changes(iterator.engine)
