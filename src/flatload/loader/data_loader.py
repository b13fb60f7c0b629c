"""The public loader: torch's constructor and attributes, and our engine."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from flatload._errors import BadValueError, FlatloadError
from flatload._stable import public
from flatload.loader.budget.worker_count import choose_workers
from flatload.loader.engine import Engine, why_unserved
from flatload.loader.options import AUTO, OPTIONS, LoaderOptions
from flatload.loader.settings import Cast, forks
from flatload.loader.stats import LoaderStats
from flatload.sharing.source import SharingReport

T_co = TypeVar("T_co", covariant=True)


class _NotGiven:
    """Stands for an option's default in the signature, so that passing that same value still outranks `install()`."""

    def __init__(self, option: str) -> None:
        self._default = getattr(LoaderOptions, option)

    def __repr__(self) -> str:
        return repr(self._default)

    def __eq__(self, other: object) -> bool:
        return bool(self._default == other)

    def __hash__(self) -> int:
        return hash(self._default)


def _default(option: str) -> Any:
    return _NotGiven(option)


@public
class DataLoader(torch.utils.data.DataLoader[T_co]):
    """A drop-in subclass of torch's DataLoader that gives the same batches in flat and bounded memory.

    With the same seeds and arguments, the order, values and random augmentations are torch's. Workers don't copy the
    dataset, one that dies or outgrows the budget is replaced, and `state_dict()` resumes in the middle of an epoch. On
    systems other than Linux, and for DataPipes, it uses torch's iterator and warns once.

    Args:
        dataset: A map-style or iterable dataset.
        batch_size: The number of samples in a batch. None turns batching off.
        shuffle: Whether to draw a new random order for each epoch.
        sampler: Yields the indices to load, in place of `shuffle`.
        batch_sampler: Yields a list of indices per batch, in place of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        num_workers: The number of workers, or 0 to load in this process. "auto" divides the usable cores among the
            ranks on this machine, up to 16 workers and as many as memory has room for. Under
            `seeding="sample"` it then adds and drops workers, by how long the loop waits and by the free memory.
        collate_fn: Merges a list of samples into a batch.
        pin_memory: Whether to copy batches to page-locked memory.
        drop_last: Whether to drop an incomplete last batch.
        timeout: The seconds to wait for a batch from the workers. 0 waits for ever.
        worker_init_fn: Called with the worker's id as each worker starts, including replacements.
        multiprocessing_context: "fork", "spawn", "forkserver" or a multiprocessing context.
        generator: The `torch.Generator` that shuffles and that seeds the workers.
        prefetch_factor: The batches that each worker loads ahead, 2 by default. The budget may hold some back.
        persistent_workers: Whether workers stay alive between epochs.
        pin_memory_device: Deprecated, and ignored.
        in_order: If False, batches are delivered as they become ready.
        memory_budget: The limit on the workers' private memory plus undelivered batches: a number of bytes, a size such
            as "4GiB" or "512 MB", or a share of the machine's or container's memory such as "25%". To stay within it
            the loader first prefetches less, and then replaces workers that have grown, if a replacement gives the same
            batches. Shared data, shared caches and batches that you hold don't count. "auto" acts only when free memory
            runs short, and never raises MemoryBudgetError. None sets no limit.
        auto_share: Whether workers read the dataset's large containers without copying them. The
            objects in this process are not changed.
        worker_method: "multiprocessing", or "thread" for a thread-safe, map-style dataset whose decoding releases the
            GIL. Threads share the global RNGs, so their random augmentations are not reproducible.
        cast: Dtypes for fields of each batch, by key or position: `{"image": torch.float16}` or `{0: torch.float16}`.
            Workers cast after collating, so prefetched batches take less memory.
        seeding: "worker" seeds each worker, as torch does. "sample" seeds each sample of a map-style dataset, so that
            batches are the same for any number of workers. A slow sample then holds up no other worker, and a state
            can be loaded with another `num_workers`, `batch_size` or number of ranks.
        on_error: What to do with a sample of a map-style dataset that raises, kills its worker twice or times out
            twice: "raise", "skip" it, which gives a shorter batch, or "replace" it with another. The number of batches
            doesn't change. `stats().errors` lists such samples.
        max_errors: The most samples that may be skipped or replaced in an epoch.
        sample_timeout: The seconds after which a worker that is still reading one sample is replaced.

    Raises:
        ValueError: If an argument has a bad value or conflicts with another.
        TypeError: If one of flatload's own arguments has the wrong type.
        FlatloadError: If one of those is set where torch's iterator must be used, or during iteration if more than
            `max_errors` samples fail.
        MemoryBudgetError: During iteration, if an explicit budget is too small for new workers and one batch.
        WorkerCrashError: During iteration, if a worker died and replacing it is impossible or doesn't help.

    Example:
        >>> loader = flatload.DataLoader(range(6), batch_size=3, num_workers=2, memory_budget="2GiB")
        >>> list(loader)
        [tensor([0, 1, 2]), tensor([3, 4, 5])]
    """

    _has_flatload_options = True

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
        memory_budget: int | float | str | None = _default("memory_budget"),
        auto_share: bool = _default("auto_share"),
        worker_method: Literal["multiprocessing", "thread"] = _default("worker_method"),
        cast: Cast | None = _default("cast"),
        seeding: Literal["worker", "sample"] = _default("seeding"),
        on_error: Literal["raise", "skip", "replace"] = _default("on_error"),
        max_errors: int = _default("max_errors"),
        sample_timeout: float | None = _default("sample_timeout"),
    ) -> None:
        given = {name: value for name, value in locals().items() if name in OPTIONS and type(value) is not _NotGiven}
        options = LoaderOptions(**given)
        if options.sample_timeout is not None and num_workers == 0:
            raise BadValueError(
                "sample_timeout needs workers, because the training process can't be replaced if it is stuck. Set "
                "num_workers above 0, or sample_timeout to None."
            )
        if isinstance(num_workers, str) and num_workers != AUTO:
            raise BadValueError(f'num_workers must be a number or "auto", not {num_workers!r}.')
        if isinstance(num_workers, str):
            is_light = options.threaded or forks(multiprocessing_context)
            num_workers = choose_workers(options.budget_bytes(), forked=is_light)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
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
        # A framework may rebuild a loader from the plain attributes that are named like its arguments.
        for name, value in given.items():
            setattr(self, name, value)
        why_unserved(self, options)

    def __iter__(self) -> Any:
        Engine.of(self)  # A copy of the loader must not reset the original's workers.
        return super().__iter__()

    def _get_iterator(self) -> Any:
        iterator = Engine.of(self).open(self)
        return super()._get_iterator() if iterator is None else iterator

    def state_dict(self) -> dict[str, Any]:
        """Save the position of the latest iterator, as of its last delivered batch.

        It is cheap enough to call after every batch. It includes the sampler's position, the workers' RNG states, and
        the `state_dict()` of a dataset or sampler that has one.

        Returns:
            A dict for `load_state_dict`, or `{}` where torch's iterator is used. It loads under
                `torch.load(weights_only=True)` if the dataset's and sampler's own states do.

        Raises:
            FlatloadError: If a worker could not take or pickle the state of a map-style dataset.

        Example:
            >>> loader = flatload.DataLoader(range(6), batch_size=2)
            >>> first = next(iter(loader))
            >>> loader.state_dict()["delivered"]
            1
        """
        return {} if why_unserved(self) else Engine.of(self).state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue after the last batch that a saved loader delivered.

        This process's global RNGs are not restored. Save and restore them yourself, as with `torch.get_rng_state()`.

        The restore is checked by making a few batches again, which finds most state that it has missed. Iterating then
        warns where only values would differ, and raises FlatloadError where samples would be lost or repeated.

        Args:
            state_dict: The result of `state_dict()` on a loader built with the same arguments. Under
                `seeding="sample"` the workers, `batch_size` and number of ranks may differ. `{}` starts afresh.

        Raises:
            ValueError: If it is not a loader's state, or the loader was built differently.
            FlatloadError: If its format is unknown to this release, or this loader uses torch's iterator.

        Example:
            >>> loader = flatload.DataLoader(range(6), batch_size=2)
            >>> first = next(iter(loader))
            >>> resumed = flatload.DataLoader(range(6), batch_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        if reason := why_unserved(self):
            if state_dict:
                raise FlatloadError(f"{reason}, so this loader can't resume. Start the epoch afresh.")
        else:
            Engine.of(self).load_state_dict(self, state_dict)

    def stats(self) -> LoaderStats:
        """Measure memory now, and report the loader's counters. It takes milliseconds per GiB, so call it sparingly.

        Returns:
            A LoaderStats, with the `footprint` in bytes and its parts, the counts of `batches`, `replacements` and
                `crashes`, the containers that were `shared`, the `waiting_share` of the time, `errors`, and the
                `peak_added_bytes` of its workers.

        Example:
            >>> loader = flatload.DataLoader(range(6), batch_size=2)
            >>> len(list(loader)), loader.stats().batches
            (3, 3)
        """
        return Engine.of(self).stats()

    def explain(self) -> SharingReport:
        """Say how each large thing that the dataset holds is shared between workers, or why it isn't and what to do.

        Once workers have been measured, it says what they added and copied at their peak. Until then it is a forecast.

        Returns:
            A SharingReport. Print it, or read its `rows`.

        Example:
            >>> records = [{"name": f"row {number}"} for number in range(10_000)]
            >>> print(flatload.DataLoader(records, num_workers=2).explain())
            dataset: 10,000 items, about 2... MiB, ...
        """
        return Engine.of(self).explain(self)

    def close(self) -> None:
        """Stop this loader's workers now. Delivered batches stay valid, and another `iter()` starts new workers.

        An unfinished iterator raises FlatloadError afterwards.

        Example:
            >>> loader = flatload.DataLoader(range(4), num_workers=1, persistent_workers=True)
            >>> batches = list(loader)
            >>> loader.close()
            >>> loader.stats().workers
            0
        """
        Engine.of(self).close(self)


for _name in OPTIONS:  # An instance has only the options that it was given.
    setattr(DataLoader, _name, getattr(LoaderOptions, _name))
