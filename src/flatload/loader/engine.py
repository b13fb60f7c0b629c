"""The engine: a loader's run-time state. It works with any torch DataLoader, and is stored in one attribute of it."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from flatload import _torch
from flatload._errors import BadValueError, FlatloadError
from flatload._stable import stable
from flatload.distributed import ranks
from flatload.loader import events
from flatload.loader.checkpoint import saved_state
from flatload.loader.fetch.direct import is_inline
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import AutoWorkerCount, LoaderOptions, LoaderSettings
from flatload.loader.stats import LoaderStats, measure
from flatload.memory import segment
from flatload.objects.rngs import OwnedRngs
from flatload.objects.state import from_portable, load_into, state_of, to_portable
from flatload.sharing.source import SharingReport, preview

if TYPE_CHECKING:
    from flatload.loader.prefetcher import Prefetcher

log = logging.getLogger("flatload")


def why_unserved(loader: DataLoader[Any], options: LoaderOptions) -> str | None:
    """Return why the loader must use torch's iterator, or None. Raise if that would ignore an explicit option."""
    reason = None
    if not segment.SUPPORTED:
        reason = "flatload's engine needs Linux"
    elif isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        reason = "flatload's engine doesn't serve DataPipes"
    if reason and (asked := options.asked_by_name()):
        raise FlatloadError(f"{reason}, so {' and '.join(asked)} can't be honoured. Leave that at its default.")
    options.check_against(iterable=_torch.is_iterable(loader))
    return reason


@stable
class Engine:
    """A loader's iterators, history and loaded state. The settings are read from the loader at each `iter()`."""

    def __init__(self, loader: DataLoader[Any] | None = None) -> None:
        self.history = LoaderHistory()
        self._owner = os.getpid(), id(loader)
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._latest: Prefetcher | None = None
        self._loaded: dict[str, Any] | None = None
        self._described: dict[str, Any] | None = None
        self._before_iter: dict[str, Any] | None = None
        """The latest position, while `iter()` is changing the sampler and might be interrupted."""
        self._dataset_rngs: OwnedRngs | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Engine":
        """Return a loader's engine. A copy of the loader, in any process, gets a new engine with no workers."""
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
        if hasattr(_torch.kept_iterator(loader), "prefetcher"):
            _torch.keep_iterator(loader, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle of torch's or fastai's loader must open where flatload isn't installed.
        return (type(None), ()) if self._loaded is None else (Engine, (), {"_loaded": self._loaded})

    def iterate(self, loader: DataLoader[Any], options: LoaderOptions, otherwise: Callable[[], Any]) -> Any:
        """Return an iterator for the next epoch. If the engine can't run this loader, return `otherwise()`."""
        if reason := why_unserved(loader, options):
            self.history.warn_once("unserved", f"{reason}, so this loader runs on torch's own.")
            return otherwise()
        announcements = [listener.iterator_starting(loader) for listener in events.listeners]
        if self._latest is not None and self._loaded is None and self._before_iter is None:
            with contextlib.suppress(Exception):  # Only state_dict() reports a state that can't be saved.
                self._before_iter = self._latest.position()
        iterator = self._next_iterator(loader, options)
        self._before_iter = None
        for announce in announcements:
            announce(iterator)
        return iterator

    def _next_iterator(self, loader: DataLoader[Any], options: LoaderOptions) -> Any:
        # These need Linux, and the loader must import elsewhere too.
        from flatload.loader.iterator import BatchIterator
        from flatload.loader.prefetcher import Prefetcher
        from flatload.loader.seeded_prefetcher import SeededPrefetcher

        started, kept = time.monotonic(), _torch.kept_iterator(loader)
        if isinstance(kept, BatchIterator) and not kept.prefetcher.closed:
            if self._loaded is None:
                kept.restart(started, _torch.reported_length(loader))
                return kept
            kept.prefetcher.close()
        settings = LoaderSettings.read(loader, options)
        log.info("Serving a %s with num_workers=%d.", type(loader.dataset).__name__, settings.num_workers)
        content = None if self._loaded is None else saved_state.unwrap(self._loaded)
        if options.sample_timeout and not settings.num_workers:
            self.history.warn_once("untimed", "This loader has no workers, so sample_timeout doesn't apply to it.")
        kind = SeededPrefetcher if options.seeded else Prefetcher
        prefetcher = self._latest = kind(settings, self.history, content)
        self._prefetchers.add(prefetcher)
        self._loaded = self._described = self._dataset_rngs = None
        iterator = BatchIterator(prefetcher, self.history, started, _torch.reported_length(loader))
        if settings.persistent:
            _torch.keep_iterator(loader, iterator)
        return iterator

    def state_dict(self, loader: DataLoader[Any], options: LoaderOptions) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        if self._latest is None:
            settings = LoaderSettings.read(loader, options)
            position = saved_state.before_first_epoch(settings)
        else:
            settings, position = self._latest.settings, self._before_iter or self._latest.position()
        if "loader" in position:  # It was loaded, and nothing has been delivered since.
            return saved_state.wrap(position)
        # A dataset's length may be slow to get, and frameworks save after every batch.
        described = self._described = (self._latest and self._described) or saved_state.describe(settings)
        extras = {"loader": dict(described), "rank": ranks.rank(), "dataset rngs": self._save_dataset_rngs(settings)}
        if options.seeded:  # No worker's copy of the dataset may matter.
            extras["dataset"] = to_portable(state_of(loader.dataset))
        return saved_state.wrap({**position, **extras})

    def _save_dataset_rngs(self, settings: LoaderSettings) -> Any:
        """Each epoch's workers inherit these, and an unseeded one is different each time that the dataset is built."""
        if not settings.num_workers or settings.options.seeded:
            return {}
        self._dataset_rngs = self._dataset_rngs or OwnedRngs({"loader": settings.spec})
        return to_portable(self._dataset_rngs.get())

    def load_state_dict(self, loader: DataLoader[Any], options: LoaderOptions, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self.close(loader)
            self._loaded = self._latest = self._before_iter = None
            return
        content = saved_state.unwrap(state)
        workers = loader.num_workers
        if isinstance(workers, AutoWorkerCount) and not options.seeded:
            loader.num_workers = AutoWorkerCount(content["loader"]["num_workers"])
        try:
            saved_state.check_fit(content, settings := LoaderSettings.read(loader, options))
        except BadValueError:
            vars(loader)["num_workers"] = workers
            raise
        saved_state.warn_of_limits(content, settings)
        load_into(loader.dataset, from_portable(content.get("dataset")))
        if content.get("dataset rngs") and content["rank"] == ranks.rank():
            OwnedRngs({"loader": settings.spec}).set(from_portable(content["dataset rngs"]))
        self._loaded = dict(state)

    def stats(self) -> LoaderStats:
        prefetchers = [prefetcher for prefetcher in self._prefetchers if not prefetcher.closed]
        with contextlib.ExitStack() as locks:
            for prefetcher in prefetchers:
                locks.enter_context(prefetcher.lock)
            return measure(self.history, prefetchers)

    def explain(self, loader: DataLoader[Any], options: LoaderOptions) -> SharingReport:
        if reason := why_unserved(loader, options):
            return SharingReport(note=f"{reason}, so this loader shares nothing.")
        settings = LoaderSettings.read(loader, options)
        if options.threaded or is_inline(settings):
            return SharingReport(note="This loader has no worker processes, so nothing is copied.")
        share = options.auto_share and self.history.may_share
        return self.history.sharing or preview(
            settings.spec, workers=settings.num_workers, forked=settings.forks, share=share
        )

    def close(self, loader: DataLoader[Any]) -> None:
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        _torch.keep_iterator(loader, None)
