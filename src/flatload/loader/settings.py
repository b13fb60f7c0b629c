"""The settings that the engine reads from a torch DataLoader each time that an iterator is created."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from flatload import _torch
from flatload._errors import BadTypeError, BadValueError
from flatload._stable import stable
from flatload.loader import defaults
from flatload.loader.defaults import CHOICES, check_limits
from flatload.memory.sizes import parse_size

AUTO = "auto"
Cast = Mapping[Any, torch.dtype]


@stable
class AutoWorkerCount(int):
    """A `num_workers` chosen by "auto". As an int subclass, it survives a framework's rebuilding of the loader."""


@dataclass(frozen=True)
class LoaderOptions:
    """The arguments that flatload adds to torch's. They are validated on construction."""

    memory_budget: int | float | str | None = AUTO
    auto_share: bool = True
    worker_method: str = "multiprocessing"
    cast: Cast | None = None
    seeding: str = "worker"
    on_error: str = "raise"
    max_errors: int = 100
    sample_timeout: float | None = None

    def __post_init__(self) -> None:
        self.budget_bytes()
        for name, choices in CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                *others, last = (f'"{choice}"' for choice in choices)
                raise BadValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
        check_limits(self.max_errors, self.sample_timeout)
        if not isinstance(self.auto_share, bool):
            raise BadTypeError(f"auto_share must be True or False, not {self.auto_share!r}.")
        cast = self.cast
        if cast is not None and not (isinstance(cast, Mapping) and all(type(t) is torch.dtype for t in cast.values())):
            raise BadTypeError(
                f"cast must map a batch's keys or positions to torch dtypes, as in "
                f'{{"image": torch.float16}} or {{0: torch.float16}}, not {cast!r}.'
            )

    @classmethod
    def of(cls, loader: Any) -> Self:
        """Return a loader's options. Those that it wasn't given come from `install()`."""
        return cls(**(defaults.installed | own_options(loader)))

    @property
    def threaded(self) -> bool:
        return self.worker_method == "thread"

    @property
    def seeded(self) -> bool:
        """Whether each sample is seeded, so that any worker may read it."""
        return self.seeding == "sample"

    def budget_bytes(self) -> int | None:
        """The explicit budget, if there is one."""
        if self.memory_budget is None or self.memory_budget == AUTO:
            return None
        return parse_size(self.memory_budget, "memory_budget")

    def asked_by_name(self) -> list[str]:
        """List the options that the user requested explicitly, which must raise an error if they can't work."""
        asked: dict[str, Any] = {
            "memory_budget": self.budget_bytes(),
            "worker_method": self.threaded,
            "cast": self.cast,
        }
        asked |= {"seeding": self.seeded, "on_error": self.on_error != "raise", "sample_timeout": self.sample_timeout}
        return [name for name, value in asked.items() if value]

    def check_against(self, *, iterable: bool) -> None:
        """Raise if these options conflict with each other, or with the kind of dataset."""
        if self.threaded and iterable:
            raise BadValueError(
                'worker_method="thread" serves map-style datasets only: threads have no copy of their own to iterate. '
                'Use worker_method="multiprocessing".'
            )
        if self.seeded and iterable:
            raise BadValueError(
                'seeding="sample" serves map-style datasets only: each worker reads its own copy of an iterable '
                'dataset, so its batches depend on num_workers. Use seeding="worker".'
            )
        if self.seeded and self.threaded:
            raise BadValueError(
                'seeding="sample" needs worker processes: threads share the global RNGs, so one would reseed those '
                'that another is using. Use worker_method="multiprocessing".'
            )
        if self.on_error != "raise" and iterable:
            raise BadValueError(
                f'on_error="{self.on_error}" serves map-style datasets only: an exception ends a generator, so there '
                f"would be no next sample. Catch it inside the dataset's __iter__."
            )
        if self.sample_timeout and self.threaded:
            raise BadValueError(
                "sample_timeout needs worker processes, because a thread that is stuck can't be stopped. Use "
                'worker_method="multiprocessing".'
            )


def own_options(loader: Any) -> dict[str, Any]:
    """Return the options that a flatload loader was given, or has been assigned since."""
    names = LoaderOptions.__dataclass_fields__ if getattr(type(loader), "_has_flatload_options", False) else ()
    given = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    # A subclass may set one as a class attribute or a property.
    return {
        name: value
        for name, value in given.items()
        if name in vars(loader) or value is not getattr(LoaderOptions, name)
    }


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


def forks(context: Any) -> bool:
    """Whether worker processes would be forked. Asking plainly would fix a start method that isn't set yet."""
    if not isinstance(context, str):
        context = (context or multiprocessing).get_start_method(allow_none=True)
    return bool((context or multiprocessing.get_all_start_methods()[0]) == "fork")


@dataclass(frozen=True)
class LoaderSettings:
    spec: FetchSpec
    options: LoaderOptions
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
    def read(cls, loader: DataLoader[Any]) -> Self:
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
            index_sampler=_torch.index_sampler(loader),
            sampler=getattr(loader, "sampler", None),
            batch_size=getattr(loader, "batch_size", None),
            generator=loader.generator,
            num_workers=workers,
            is_auto=isinstance(loader.num_workers, AutoWorkerCount),
            prefetch_factor=prefetch_factor,
            # fastai's loader has the attribute, but builds a new iterator for each epoch regardless.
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
        """How many index batches are drawn ahead of the consumer.

        Under sample seeding it is one at least, so that a sampler begins and ends at the same moments without workers.
        """
        return max(self.num_workers * self.prefetch_factor, self.options.seeded)
