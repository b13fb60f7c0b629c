"""The engine: a loader's run-time state. It works with any torch DataLoader, and is stored in one attribute of it."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from flatload import _torch
from flatload._errors import BadValueError, FlatloadError, warn
from flatload._lifetime import WeakKeys
from flatload._signals import suppress
from flatload._stable import stable
from flatload.distributed import ranks
from flatload.loader import events
from flatload.loader.checkpoint import saved_state
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import AutoWorkerCount, LoaderOptions, LoaderSettings
from flatload.loader.stats import LoaderStats, measure
from flatload.memory import segment
from flatload.objects.rngs import OwnedRngs
from flatload.objects.state import from_portable, load_into, state_of, to_portable
from flatload.sharing.source import SharingReport, preview

if TYPE_CHECKING:
    from flatload.loader.iterator import BatchIterator
    from flatload.loader.prefetcher import Prefetcher

log = logging.getLogger("flatload")
Fallback = Literal["afresh", "skip"]


def why_unserved(loader: DataLoader[Any], options: LoaderOptions | None = None) -> str | None:
    """Return why the loader must use torch's iterator, or None. Raise if that would ignore an explicit option."""
    options, reason = options or LoaderOptions.of(loader), None
    if not segment.SUPPORTED:
        reason = "flatload's engine needs Linux"
    elif isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        reason = "flatload's engine doesn't serve DataPipes"
    elif loader.num_workers and not _starts_processes(loader.multiprocessing_context):
        reason = "flatload's engine doesn't serve a multiprocessing_context that starts threads"
    if reason and (asked := options.asked_by_name()):
        raise FlatloadError(f"{reason}, so {' and '.join(asked)} can't be honoured. Leave that at its default.")
    options.check_against(iterable=_torch.is_iterable(loader))
    return reason


def _starts_processes(context: Any) -> bool:
    kind = getattr(context, "Process", None)
    return not (isinstance(kind, type) and issubclass(kind, threading.Thread))


@stable
class Engine:
    """A loader's iterators, history and loaded state. The settings are read from the loader at each `iter()`."""

    def __init__(self, loader: DataLoader[Any] | None = None) -> None:
        self.history = LoaderHistory()
        self._owner = os.getpid(), id(loader)
        self._prefetchers = WeakKeys[None]()
        self._latest: Prefetcher | None = None
        self._loaded: dict[str, Any] | None = None
        self._otherwise: Fallback | None = None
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
        if loader.persistent_workers and hasattr(_torch.kept_iterator(loader), "prefetcher"):
            _torch.keep_iterator(loader, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle of torch's or fastai's loader must open where flatload isn't installed.
        return (type(None), ()) if self._loaded is None else (Engine, (), {"_loaded": self._loaded})

    def decline(self, loader: Any, reason: str) -> None:
        """Record that the loader isn't served, and say so once if it has workers or was asked for more than torch's."""
        self.history.unserved = reason
        events.announce(loader, self.history)
        ignored = LoaderOptions.of(loader).asked_by_name()
        if loader.num_workers or ignored or hasattr(loader, "_has_flatload_options"):
            without = f", without {' or '.join(ignored)}" if ignored else ""
            self.history.warn_once("unserved", f"{reason}, so this loader runs on torch's own{without}.")

    def open(self, loader: DataLoader[Any]) -> Any:
        """Return an iterator for a new epoch, or None if the engine can't run this loader."""
        if reason := why_unserved(loader):
            return self.decline(loader, reason)
        from flatload.loader.iterator import BatchIterator

        return self._begin(loader, lambda: BatchIterator(self._new_prefetcher(loader), self.history, self._reset))

    def open_stateful(self, loader: DataLoader[Any], state: Any) -> Any:
        """Do as `open` does for torchdata's StatefulDataLoader, which passes on the state that it was given."""
        options = LoaderOptions.of(loader)
        if options.seeded or options.threaded:
            return self.decline(loader, "A StatefulDataLoader's state belongs to its worker processes")
        if reason := why_unserved(loader):
            return self.decline(loader, reason)
        from flatload.loader.iterator import StatefulIterator

        return self._begin(
            loader, lambda: StatefulIterator(self._new_stateful(loader, state), self.history, self._reset)
        )

    def _begin(self, loader: DataLoader[Any], start: Callable[[], "BatchIterator"]) -> "BatchIterator":
        self.history.unserved = None
        events.announce(loader, self.history)
        announcements = [listener.iterator_starting(loader) for listener in events.listeners]
        if self._latest is not None and self._loaded is None and self._before_iter is None:
            with suppress(Exception):  # Only state_dict() reports a state that can't be saved.
                self._before_iter = self._latest.position()
        started, iterator = time.monotonic(), start()
        iterator.note_start(started, _torch.reported_length(loader))
        self._before_iter, self._latest = None, iterator.prefetcher
        for announce in announcements:
            announce(iterator)
        return iterator

    def _reset(self, iterator: "BatchIterator", loader: DataLoader[Any]) -> None:
        """Begin another epoch in the same iterator, and with the same workers if it still has them."""

        def start() -> "BatchIterator":
            old = iterator.prefetcher
            if old.closed or self._loaded is not None:
                old.close()
                if hasattr(iterator, "state_dict"):
                    iterator.attach(self._new_stateful(loader, None))
                else:
                    iterator.attach(self._new_prefetcher(loader, reseeds=old.settings.num_workers > 0))
                return iterator
            try:
                old.restart()
            except BaseException:
                old.close()
                raise
            return iterator

        self._begin(loader, start)

    def _new_prefetcher(self, loader: DataLoader[Any], *, reseeds: bool = True) -> "Prefetcher":
        # These need Linux, and the loader must import elsewhere too.
        from flatload.loader.prefetcher import Prefetcher
        from flatload.loader.seeded_prefetcher import SeededPrefetcher

        settings = self._settings_to_serve(loader)
        content = None if self._loaded is None else saved_state.unwrap(self._loaded)
        kind = SeededPrefetcher if settings.options.seeded else Prefetcher
        if content is None or self._otherwise is None:
            prefetcher = kind(settings, self.history, content, reseeds=reseeds or content is not None)
        else:
            try:
                prefetcher = kind(settings, self.history, content, confirms=True)
            except FlatloadError as error:
                skips = self._otherwise == "skip"
                what = f"skips {content['delivered']} batches of a new epoch" if skips else "starts a new epoch"
                warn(f"The checkpoint's place can't be restored, so the loader {what}. {error}")
                prefetcher = kind(settings, self.history, {**content, "rank": None} if skips else None)
        self._prefetchers.add(prefetcher)
        self._latest, self._loaded, self._described, self._dataset_rngs = prefetcher, None, None, None
        return prefetcher

    def _new_stateful(self, loader: DataLoader[Any], state: Any) -> "Prefetcher":
        from flatload.loader.stateful_prefetcher import StatefulPrefetcher

        prefetcher = StatefulPrefetcher(self._settings_to_serve(loader), self.history, loader, state)
        self._prefetchers.add(prefetcher)
        return prefetcher

    def _settings_to_serve(self, loader: DataLoader[Any]) -> LoaderSettings:
        settings = LoaderSettings.read(loader)
        log.info("Serving a %s with num_workers=%d.", type(loader.dataset).__name__, settings.num_workers)
        if settings.options.sample_timeout and not settings.num_workers:
            self.history.warn_once("untimed", "This loader has no workers, so sample_timeout doesn't apply to it.")
        return settings

    @property
    def delivered(self) -> int:
        """The number of batches that the latest epoch has delivered."""
        return self._latest.committed.delivered if self._latest else 0

    @property
    def is_read_by_a_wrapper(self) -> bool:
        """Whether the latest iterator, if there is one, is that of a framework's wrapper or loop."""
        return self._latest is None or self._loaded is not None or self._latest.read_ahead is not None

    def state_dict(self, loader: DataLoader[Any], delivered: int | None = None) -> dict[str, Any]:
        """Return the state after a number of batches. By default that is as many as the training loop has had."""
        if self._loaded is not None:
            return dict(self._loaded)
        if self._latest is None:
            settings = LoaderSettings.read(loader)
            position = saved_state.before_first_epoch(settings)
        else:
            settings = self._latest.settings
            position = self._before_iter or self._latest.position(delivered)
        if "loader" in position:  # It was loaded, and nothing has been delivered since.
            return saved_state.wrap(position)
        # A dataset's length may be slow to get, and frameworks save after every batch.
        described = self._described = (self._latest and self._described) or saved_state.describe(settings)
        extras = {"loader": dict(described), "rank": ranks.rank(), "dataset rngs": self._save_dataset_rngs(settings)}
        if settings.options.seeded:  # No worker's copy of the dataset may matter.
            extras["dataset"] = to_portable(state_of(loader.dataset))
        return saved_state.wrap({**position, **extras})

    def _save_dataset_rngs(self, settings: LoaderSettings) -> Any:
        """Each epoch's workers inherit these, and an unseeded one is different each time that the dataset is built."""
        if not settings.num_workers or settings.options.seeded:
            return {}
        self._dataset_rngs = self._dataset_rngs or OwnedRngs({"loader": settings.spec})
        return to_portable(self._dataset_rngs.get())

    def load_state_dict(
        self, loader: DataLoader[Any], state: Mapping[str, Any], *, otherwise: Fallback | None = None
    ) -> None:
        """With `otherwise`, a restore that fails its check only warns, and starts afresh or skips as many batches."""
        if isinstance(state, Mapping) and not state:
            self.close(loader)
            self._loaded = self._latest = self._before_iter = None
            return
        content = saved_state.unwrap(state)
        workers = loader.num_workers
        if isinstance(workers, AutoWorkerCount) and not LoaderOptions.of(loader).seeded:
            loader.num_workers = AutoWorkerCount(content["loader"]["num_workers"])
        try:
            saved_state.check_fit(content, settings := LoaderSettings.read(loader))
        except BadValueError:
            vars(loader)["num_workers"] = workers
            raise
        saved_state.warn_of_limits(content, settings)
        load_into(loader.dataset, from_portable(content.get("dataset")))
        if content.get("dataset rngs") and content["rank"] == ranks.rank():
            OwnedRngs({"loader": settings.spec}).set(from_portable(content["dataset rngs"]))
        self._loaded, self._otherwise = dict(state), otherwise

    def stats(self) -> LoaderStats:
        prefetchers = [prefetcher for prefetcher in self._prefetchers if not prefetcher.closed]
        with contextlib.ExitStack() as locks:
            for prefetcher in prefetchers:
                locks.enter_context(prefetcher.lock)
            return measure(self.history, prefetchers)

    def explain(self, loader: DataLoader[Any]) -> SharingReport:
        if reason := self.history.unserved or why_unserved(loader):
            return SharingReport(note=f"{reason}, so this loader shares nothing.")
        settings = LoaderSettings.read(loader)
        options = settings.options
        if options.threaded or not settings.num_workers:
            return SharingReport(note="This loader has no worker processes, so nothing is copied.")
        share = options.auto_share and self.history.may_share
        return self.history.sharing or preview(
            settings.spec, workers=settings.num_workers, forked=settings.forks, share=share
        )

    def close(self, loader: DataLoader[Any]) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.close()
        _torch.keep_iterator(loader, None)
