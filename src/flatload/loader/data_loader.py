"""The public loader: torch's constructor and attributes, and our engine."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from flatload._errors import BadValueError, FlatloadError
from flatload._stable import public
from flatload.loader.budget.worker_count import choose_workers
from flatload.loader.engine import Engine, why_unserved
from flatload.loader.settings import AUTO, Cast, LoaderOptions
from flatload.loader.stats import LoaderStats

T_co = TypeVar("T_co", covariant=True)


@public
class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with the same arguments and the same batches, in flat and bounded memory.

    Args:
        num_workers: As torch's, or "auto" to choose from the usable cores, the ranks on this machine and the budget.
        memory_budget: The most that workers and undelivered batches may take: bytes, "4GiB", "512 MB" or "25%".
            "auto" acts only when the machine or container runs short, and None sets no bound.
        auto_share: Whether workers read the dataset's large containers from shared memory.
        worker_method: "multiprocessing", or "thread" for map-style datasets whose decoding releases the GIL.
        cast: Dtypes for some fields of each batch, by key or position, such as `{"image": torch.float16}`.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory_budget: int | float | str | None = AUTO,
        auto_share: bool = True,
        worker_method: Literal["multiprocessing", "thread"] = "multiprocessing",
        cast: Cast | None = None,
    ) -> None:
        options = LoaderOptions(memory_budget, auto_share, worker_method, cast)
        if isinstance(num_workers, str) and num_workers != AUTO:
            raise BadValueError(f'num_workers must be a number or "auto", not {num_workers!r}.')
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=choose_workers(options.budget_bytes()) if isinstance(num_workers, str) else num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Lightning rebuilds a loader from the plain attributes that are named like its arguments.
        self.memory_budget = memory_budget
        self.auto_share = auto_share
        self.worker_method = worker_method
        self.cast = cast
        why_unserved(self, options)

    def _options(self) -> LoaderOptions:
        return LoaderOptions(self.memory_budget, self.auto_share, self.worker_method, self.cast).with_installed()

    def __iter__(self) -> Any:
        return Engine.of(self).iterate(self, self._options(), super().__iter__)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator is, as of its last delivered batch. Cheap enough to take after every batch."""
        options = self._options()
        return {} if why_unserved(self, options) else Engine.of(self).state_dict(self, options)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved state. Restoring the global generators is up to the caller."""
        options = self._options()
        if reason := why_unserved(self, options):
            if state_dict:
                raise FlatloadError(f"{reason}, so this loader can't resume. Start the epoch afresh.")
        else:
            Engine.of(self).load_state_dict(self, options, state_dict)

    def stats(self) -> LoaderStats:
        """Memory by part, replacements, what was shared, and time spent waiting. It takes milliseconds per GiB."""
        return Engine.of(self).stats()

    def close(self) -> None:
        """Stop this loader's workers now. Batches stay valid, and another `iter()` starts new workers."""
        Engine.of(self).close(self)
