"""The settings that the engine reads from a torch DataLoader each time that an iterator is created."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import DataLoader

from flatload import _torch
from flatload._errors import warn
from flatload._stable import stable
from flatload.loader.options import LoaderOptions

T = TypeVar("T")
Cast = Mapping[Any, torch.dtype]


@stable
class AutoWorkerCount(int):
    """A `num_workers` chosen by "auto". As an int subclass, it survives a framework's rebuilding of the loader."""


@dataclass
class FetchSpec:
    """Everything needed to turn indices into a batch. Each worker process has its own copy."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    drop_last: bool
    cast: Cast | None


class Lasting:
    """Keeps what outlasts an iterator. A part of the engine declares a class for its own state, and asks for that."""

    def __init__(self) -> None:
        self._states: dict[type, Any] = {}
        self._topics: set[str] = set()

    def of(self, kind: type[T]) -> T:
        state: T = self._states[kind] if kind in self._states else self._states.setdefault(kind, kind())
        return state

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


def forks(context: Any) -> bool:
    """Whether worker processes would be forked. Asking plainly would fix a start method that isn't set yet."""
    if not isinstance(context, str):
        context = (context or multiprocessing).get_start_method(allow_none=True)
    return bool((context or multiprocessing.get_all_start_methods()[0]) == "fork")


@dataclass(frozen=True)
class LoaderSettings:
    spec: FetchSpec
    options: LoaderOptions
    lasting: Lasting
    index_sampler: Iterable[Any]
    sampler: Any
    batch_size: int | None
    generator: torch.Generator | None
    num_workers: int
    is_auto: bool
    """Whether `num_workers` was "auto"."""
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    pin_memory_device: str
    context: Any

    @classmethod
    def read(cls, loader: DataLoader[Any], lasting: Lasting | None = None) -> Self:
        options, workers = LoaderOptions.of(loader), int(loader.num_workers)
        spec = FetchSpec(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            iterable=_torch.is_iterable(loader),
            batched=_torch.is_batched(loader),
            drop_last=loader.drop_last,
            cast=dict(options.cast) if options.cast else None,
        )
        # A loader that was built without workers, and given some later, has no prefetch_factor.
        prefetch_factor = 2 if loader.prefetch_factor is None else loader.prefetch_factor
        if loader.timeout and not workers:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0. Set num_workers above 0.")
        if workers and prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        return cls(
            spec,
            options,
            lasting or Lasting(),
            index_sampler=_torch.index_sampler(loader),
            sampler=getattr(loader, "sampler", None),
            batch_size=getattr(loader, "batch_size", None),
            generator=loader.generator,
            num_workers=workers,
            is_auto=isinstance(loader.num_workers, AutoWorkerCount),
            prefetch_factor=prefetch_factor,
            # A class that only imitates torch's may have the attribute, but builds a new iterator for each epoch.
            persistent=loader.persistent_workers and workers > 0 and isinstance(loader, DataLoader),
            in_order=loader.in_order,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            context=loader.multiprocessing_context or multiprocessing,
        )

    @property
    def forks(self) -> bool:
        return forks(self.context)

    @property
    def depth(self) -> int:
        """How many index batches are drawn ahead of the consumer."""
        return self.num_workers * self.prefetch_factor
