"""The engine: a loader's run-time state. It works with any torch DataLoader, and is stored in one attribute of it."""

import dataclasses
import logging
import os
import threading
from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from flatload import _torch
from flatload._errors import BadValueError, FlatloadError, warn
from flatload._lifetime import WeakKeys
from flatload._signals import suppress
from flatload._stable import stable
from flatload.distributed import ranks
from flatload.loader import events
from flatload.loader.checkpoint import fit, saved_state
from flatload.loader.checkpoint.sampler import before_first_epoch
from flatload.loader.checkpoint.state import Position, SavedState
from flatload.loader.iterator import BatchIterator
from flatload.loader.options import LoaderOptions
from flatload.loader.sampling import plain_indices
from flatload.loader.settings import AutoWorkerCount, Lasting, LoaderSettings
from flatload.loader.stats import LoaderStats, Statistics
from flatload.memory import segment
from flatload.objects.rngs import OwnedRngs
from flatload.objects.state import from_portable, load_into, state_of, to_portable
from flatload.sharing.source import SharingReport, preview

if TYPE_CHECKING:
    from flatload.loader.pipeline.pipeline import Pipeline

log = logging.getLogger("flatload")
Fallback = Literal["afresh", "skip"]
_NO_RANK = -1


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
    """A loader's pipelines, lasting parts and loaded state. The settings are read from the loader at each `iter()`."""

    def __init__(self, loader: DataLoader[Any] | None = None) -> None:
        self.unserved: str | None = None
        """Why the engine didn't run the loader's latest epoch, if it didn't."""
        self._lasting = Lasting()
        self.statistics = self._lasting.of(Statistics)
        self._owner = os.getpid(), id(loader)
        self._pipelines = WeakKeys[None]()
        self._latest: Pipeline | None = None
        self._loaded: dict[str, Any] | None = None
        self._parsed: dict[int, SavedState] = {}
        """The loaded state, by the rank that it was parsed for. A process may learn its rank only after loading."""
        self._otherwise: Fallback | None = None
        self._before_iter: Position | None = None
        """The latest position, while `iter()` is changing the sampler and might be interrupted."""
        self._described: dict[str, Any] | None = None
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

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle of another library's loader must open where flatload isn't installed.
        return (type(None), ()) if self._loaded is None else (Engine, (), {"_loaded": self._loaded})

    def decline(self, loader: Any, reason: str) -> None:
        """Record that the loader isn't served, and say so once if it has workers or was asked for more than torch's."""
        self.unserved = reason
        events.announce(loader, self)
        ignored = LoaderOptions.of(loader).asked_by_name()
        if loader.num_workers or ignored or hasattr(loader, "_has_flatload_options"):
            without = f", without {' or '.join(ignored)}" if ignored else ""
            self._lasting.warn_once("unserved", f"{reason}, so this loader runs on torch's own{without}.")

    def open(self, loader: DataLoader[Any], kind: Any = BatchIterator) -> Any:
        """Return an iterator for a new epoch, or None if the engine can't run this loader."""
        return self.decline(loader, reason) if (reason := why_unserved(loader)) else kind(self, loader)

    def before_epoch(self, loader: DataLoader[Any]) -> None:
        self.unserved = None
        events.announce(loader, self)
        if self._latest is not None and self._loaded is None and self._before_iter is None:
            with suppress(Exception):  # Only state_dict() reports a state that can't be saved.
                self._before_iter = self._latest.position()

    def follow(self, pipeline: "Pipeline") -> None:
        """Make a pipeline that has begun an epoch the one whose place is saved."""
        self._pipelines.add(pipeline)
        if pipeline is not self._latest:
            self._described = self._dataset_rngs = None
        self._latest, self._before_iter, self._loaded, self._parsed = pipeline, None, None, {}

    def settings_to_serve(self, loader: DataLoader[Any]) -> LoaderSettings:
        settings = LoaderSettings.read(loader, self._lasting)
        log.info("Serving a %s with num_workers=%d.", type(loader.dataset).__name__, settings.num_workers)
        if settings.options.sample_timeout and not settings.num_workers:
            self._lasting.warn_once("untimed", "This loader has no workers, so sample_timeout doesn't apply to it.")
        return settings

    def new_pipeline(self, loader: DataLoader[Any], *, reseeds: bool) -> "Pipeline":
        # These need Linux, and the loader must import elsewhere too.
        from flatload.loader.pipeline.modes import choose
        from flatload.loader.pipeline.pipeline import Pipeline

        settings, state = self.settings_to_serve(loader), self.loaded_state()
        reseeds |= state is not None
        if state is not None and self._otherwise is not None:
            try:
                return Pipeline(settings, *choose(settings, reseeds=reseeds), state, confirms=True)
            except FlatloadError as error:
                skips = self._otherwise == "skip"
                what = f"skips {state.delivered} batches of a new epoch" if skips else "starts a new epoch"
                warn(f"The checkpoint's place can't be restored, so the loader {what}. {error}")
                state = dataclasses.replace(state, rank=_NO_RANK) if skips else None
        return Pipeline(settings, *choose(settings, reseeds=reseeds), state)

    @property
    def has_loaded_state(self) -> bool:
        return self._loaded is not None

    def loaded_state(self) -> SavedState | None:
        if self._loaded is not None and ranks.rank() not in self._parsed:
            self._parsed[ranks.rank()] = saved_state.load(self._loaded)
        return self._parsed.get(ranks.rank())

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
            position = before_first_epoch(settings := LoaderSettings.read(loader))
        else:
            settings, position = self._latest.settings, self._before_iter or self._latest.position(delivered)
        if isinstance(position, SavedState):  # It was loaded, and nothing has been delivered since.
            return saved_state.dump(position)
        indices = chain((index for _, index in position.pending), *(slot.indices for slot in position.slots))
        if not position.finished or settings.persistent:
            for reason in filter(None, map(plain_indices.why_unsaved, indices)):
                self._lasting.warn_once("unsaved indices", reason)
        # A dataset's length may be slow to get, and frameworks save after every batch.
        self._described = (self._latest and self._described) or fit.describe(settings)
        whose: dict[str, Any] = {"loader": dict(self._described), "rank": ranks.rank(), "dataset_rngs": {}}
        if settings.options.seeded:  # No worker's copy of the dataset may matter.
            whose["dataset"] = to_portable(state_of(loader.dataset))
        elif settings.num_workers:  # Each epoch's workers inherit these, and an unseeded one differs in each run.
            self._dataset_rngs = self._dataset_rngs or OwnedRngs({"loader": settings.spec})
            whose["dataset_rngs"] = to_portable(self._dataset_rngs.get())
        return saved_state.dump(SavedState(**vars(position), **whose))

    def load_state_dict(
        self, loader: DataLoader[Any], saved: Mapping[str, Any], *, otherwise: Fallback | None = None
    ) -> None:
        """With `otherwise`, a restore that fails its check only warns, and starts afresh or skips as many batches."""
        if isinstance(saved, Mapping) and not saved:
            self.close(loader)
            self._loaded, self._parsed, self._latest, self._before_iter = None, {}, None, None
            return
        state, workers = saved_state.load(saved), loader.num_workers
        if isinstance(workers, AutoWorkerCount) and not LoaderOptions.of(loader).seeded:
            loader.num_workers = AutoWorkerCount(state.loader["num_workers"])
        try:
            fit.check(state, settings := LoaderSettings.read(loader))
        except BadValueError:
            vars(loader)["num_workers"] = workers
            raise
        load_into(loader.dataset, from_portable(state.dataset))
        if state.dataset_rngs and state.rank == ranks.rank():
            OwnedRngs({"loader": settings.spec}).set(from_portable(state.dataset_rngs))
        self._loaded, self._parsed, self._otherwise = dict(saved), {ranks.rank(): state}, otherwise

    def stats(self) -> LoaderStats:
        return self.statistics.report([pipeline.usage() for pipeline in self._pipelines if not pipeline.closed])

    def explain(self, loader: DataLoader[Any]) -> SharingReport:
        if reason := self.unserved or why_unserved(loader):
            return SharingReport(note=f"{reason}, so this loader shares nothing.")
        settings = LoaderSettings.read(loader)
        if settings.options.threaded or not settings.num_workers:
            return SharingReport(note="This loader has no worker processes, so nothing is copied.")
        for pipeline in self._pipelines:
            pipeline.usage()  # That measures its workers.
        return self.statistics.explain() or preview(
            settings.spec, workers=settings.num_workers, forked=settings.forks, share=settings.options.auto_share
        )

    def close(self, loader: DataLoader[Any]) -> None:
        for pipeline in self._pipelines:
            pipeline.close()
        _torch.keep_iterator(loader, None)
