"""Everything that changes as a loader is used. It serves any torch DataLoader, and lives in one attribute of it."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from flatload import _torch
from flatload._errors import BadValueError, FlatloadError
from flatload.loader import state as saved_state
from flatload.loader.history import History
from flatload.loader.ranks import ChosenCount
from flatload.loader.settings import Options, Settings
from flatload.loader.stats import LoaderStats, measure
from flatload.memory import segment

if TYPE_CHECKING:
    from flatload.loader.run import Run

log = logging.getLogger("flatload")


def why_unserved(loader: DataLoader[Any], options: Options) -> str | None:
    """Why the loader must use torch's iterator, if it must. Raises if that would ignore an explicit option."""
    reason = None
    if not segment.SUPPORTED:
        reason = "flatload's engine needs Linux"
    elif isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        reason = "flatload's engine doesn't serve DataPipes"
    if reason and (asked := options.asked_by_name()):
        raise FlatloadError(f"{reason}, so {' and '.join(asked)} can't be honoured. Leave that at its default.")
    if options.threaded and _torch.is_iterable(loader):
        raise BadValueError(
            'worker_method="thread" serves map-style datasets only: threads have no copy of their own to iterate. '
            'Use worker_method="multiprocessing".'
        )
    return reason


class Engine:
    def __init__(self, loader: DataLoader[Any] | None = None) -> None:
        self.history = History()
        self._owner = os.getpid(), id(loader)
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._latest: Run | None = None
        self._described: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Engine":
        """A copy of the loader, in this process or another, gets a new engine with no workers."""
        engine: Engine | None = vars(loader).get("_engine")
        if engine is None or engine._owner != (os.getpid(), id(loader)):
            inherited, engine = engine, cls(loader)
            vars(loader)["_engine"] = engine
            if inherited is not None:
                engine._loaded = inherited._loaded
                _torch.keep_iterator(loader, None)
        return engine

    @staticmethod
    def release(loader: DataLoader[Any]) -> None:
        """Give a loader back to torch's engine. Persistent workers end once nothing is iterating over them."""
        if hasattr(_torch.kept_iterator(loader), "run"):
            _torch.keep_iterator(loader, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle of torch's or fastai's loader must open where flatload isn't installed.
        return (type(None), ()) if self._loaded is None else (Engine, (), {"_loaded": self._loaded})

    def iterate(self, loader: DataLoader[Any], options: Options, otherwise: Callable[[], Any]) -> Any:
        """An iterator for the next epoch. `otherwise` makes torch's."""
        if reason := why_unserved(loader, options):
            self.history.warn_once("unserved", f"{reason}, so this loader runs on torch's own.")
            return otherwise()
        # These need Linux, and the loader must import elsewhere too.
        from flatload.loader.iterator import BatchIterator
        from flatload.loader.run import Run

        started, kept = time.monotonic(), _torch.kept_iterator(loader)
        if isinstance(kept, BatchIterator) and not kept.run.closed:
            if self._loaded is None:
                kept.restart(started, _torch.reported_length(loader))
                return kept
            kept.run.close()
        settings = Settings.read(loader, options)
        log.info("Serving a %s with num_workers=%d.", type(loader.dataset).__name__, settings.num_workers)
        run = self._latest = Run(settings, self.history, self._loaded)
        self._runs.add(run)
        self._loaded = self._described = None
        iterator = BatchIterator(run, self.history, started, _torch.reported_length(loader))
        if settings.persistent:
            _torch.keep_iterator(loader, iterator)
        return iterator

    def state_dict(self, loader: DataLoader[Any], options: Options) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        if self._latest is None:
            settings = Settings.read(loader, options)
            return saved_state.wrap(saved_state.describe(settings), saved_state.before_first_epoch(settings))
        self._described = self._described or saved_state.describe(self._latest.settings)
        return saved_state.wrap(self._described, self._latest.position())

    def load_state_dict(self, loader: DataLoader[Any], options: Options, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self.close(loader)
            self._loaded = self._latest = None
            return
        saved_state.check_format(state)
        workers = loader.num_workers
        if isinstance(workers, ChosenCount):
            loader.num_workers = ChosenCount(state["loader"]["num_workers"])
        try:
            saved_state.check_fit(state, Settings.read(loader, options))
        except BadValueError:
            vars(loader)["num_workers"] = workers
            raise
        saved_state.warn_of_limits(state)
        self._loaded = dict(state)

    def stats(self) -> LoaderStats:
        return measure(self.history, [run for run in self._runs if not run.closed])

    def close(self, loader: DataLoader[Any]) -> None:
        for run in list(self._runs):
            run.close()
        _torch.keep_iterator(loader, None)
