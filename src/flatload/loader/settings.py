"""The settings that the engine reads from a torch DataLoader each time that an iterator is created."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from flatload import _torch
from flatload._errors import BadTypeError, BadValueError
from flatload.loader import defaults
from flatload.memory.sizes import parse_size

AUTO = "auto"
Cast = Mapping[Any, torch.dtype]


@dataclass(frozen=True)
class LoaderOptions:
    """The arguments that flatload adds to torch's. They are validated on construction."""

    memory_budget: int | float | str | None = AUTO
    auto_share: bool = True
    worker_method: str = "multiprocessing"
    cast: Cast | None = None

    def __post_init__(self) -> None:
        self.budget_bytes()
        if self.worker_method not in ("multiprocessing", "thread"):
            raise BadValueError(f'worker_method must be "multiprocessing" or "thread", not {self.worker_method!r}.')
        if not isinstance(self.auto_share, bool):
            raise BadTypeError(f"auto_share must be True or False, not {self.auto_share!r}.")
        cast = self.cast
        if cast is not None and not (isinstance(cast, Mapping) and all(type(t) is torch.dtype for t in cast.values())):
            raise BadTypeError(
                f"cast must map a batch's keys or positions to torch dtypes, as in "
                f'{{"image": torch.float16}} or {{0: torch.float16}}, not {cast!r}.'
            )

    def with_installed(self) -> Self:
        """Return these options, with each one that is at its default replaced by what `install()` was given."""
        wanted = {
            name: value
            for name, value in defaults.installed.items()
            if getattr(self, name) == getattr(LoaderOptions, name)
        }
        return replace(self, **wanted) if wanted else self

    @property
    def threaded(self) -> bool:
        return self.worker_method == "thread"

    def budget_bytes(self) -> int | None:
        """The explicit budget, if there is one."""
        if self.memory_budget is None or self.memory_budget == AUTO:
            return None
        return parse_size(self.memory_budget, "memory_budget")

    def asked_by_name(self) -> list[str]:
        """List the options that the user requested explicitly, which must raise an error if they can't work."""
        asked = {"memory_budget": self.budget_bytes(), "worker_method": self.threaded, "cast": self.cast}
        return [name for name, value in asked.items() if value]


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


@dataclass(frozen=True)
class LoaderSettings:
    spec: FetchSpec
    options: LoaderOptions
    index_sampler: Iterable[Any]
    sampler: Any
    batch_size: int | None
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    pin_memory_device: str
    context: Any

    @classmethod
    def read(cls, loader: DataLoader[Any], options: LoaderOptions) -> Self:
        workers = int(loader.num_workers)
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
            raise AssertionError("timeout needs workers: set num_workers above 0, or timeout to 0")
        if workers and prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        return cls(
            spec,
            options,
            index_sampler=_torch.index_sampler(loader),
            sampler=getattr(loader, "sampler", None),
            batch_size=getattr(loader, "batch_size", None),
            generator=loader.generator,
            num_workers=workers,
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
        """Whether worker processes would be forked. Asking plainly would fix a start method that isn't set yet."""
        method = self.context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return bool(method == "fork")

    @property
    def depth(self) -> int:
        """How many index batches torch draws ahead of the consumer."""
        return self.num_workers * self.prefetch_factor
