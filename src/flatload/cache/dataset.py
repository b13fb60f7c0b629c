"""`CachedDataset`: a map-style dataset whose samples are cached for all workers."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from flatload._errors import BadTypeError, warn
from flatload._stable import public
from flatload.cache import values
from flatload.cache.handle import Cache, MaxBytes
from flatload.cache.pool import CacheInfo
from flatload.objects import rngs


@public
class CachedDataset(Dataset[Any]):
    """A map-style dataset whose samples are loaded once, and then read from a cache that all workers share.

    Create it before the workers start. It warns if loading a sample draws random numbers, since the cache would repeat
    that augmentation in every epoch.

    Args:
        dataset: The map-style dataset to wrap. It should do the slow, deterministic work, such as reading and decoding.
            Its samples must be picklable.
        max_bytes: The cache's limit: a number of bytes, a size such as "4GiB", or a share of memory such as "25%". All
            "auto" caches share one limit, which leaves a quarter of the memory free.
        transform: Called on every read with a fresh copy of the whole sample. Put random augmentations here.

    Raises:
        TypeError: If `dataset` is not map-style, or `transform` is not callable.
        ValueError: If `max_bytes` is not a size of at least 64 KiB.

    Example:
        >>> dataset = flatload.CachedDataset(["cat", "dog"], transform=str.upper)
        >>> dataset[1]
        'DOG'
    """

    def __init__(
        self, dataset: Any, *, max_bytes: MaxBytes = "auto", transform: Callable[[Any], Any] | None = None
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__getitem__"):
            raise BadTypeError(
                f"CachedDataset needs a dataset that is read by index, and a {type(dataset).__name__} isn't. "
                f"In a stream, put @shared_cache on the function that loads one item."
            )
        if transform is not None and not callable(transform):
            raise BadTypeError(
                f"transform must be callable, not a {type(transform).__name__}. Chain several with Compose."
            )
        vars(self)["dataset"] = dataset
        self.transform = transform
        self._cache = Cache.for_user(max_bytes)

    @property
    def dataset(self) -> Any:
        """The wrapped dataset. It can't be replaced, since the cache holds its samples."""
        return vars(self)["dataset"]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        number = index.item() if isinstance(index, np.integer | torch.Tensor) and not index.ndim else index
        sample = self._cache.fetch(self._cache.key((number,)), lambda: self._load(index), always_copy=True)
        return sample if self.transform is None else self.transform(sample)

    def _load(self, index: Any) -> Any:
        cache, dataset = self._cache, self.dataset
        if "watched" not in cache.local:
            cache.local["watched"] = rngs.OwnedRngs({"dataset": dataset})
        if (owned := cache.local["watched"]) is None:  # The use of an RNG was detected already.
            return dataset[index]
        sample, moved = rngs.watch(owned, lambda: dataset[index])
        if moved is None:
            return sample
        cache.local["watched"] = None
        # Another worker thread may have used the RNG, so in a thread warn only if a second load differs.
        alone = threading.current_thread() is threading.main_thread()
        if (alone or _packed(sample) != _packed(dataset[index])) and cache.pool.first_to_ask(cache.owner):
            warn(
                f"Loading a sample of this {type(dataset).__name__} drew random numbers from {moved}. CachedDataset "
                f"keeps the first result, so an augmentation would be the same in every epoch. Move the random steps "
                f"from the dataset to CachedDataset's transform=."
            )
        return sample

    def cache_info(self) -> CacheInfo:
        """Return the cache's statistics, summed over all processes.

        Returns:
            A named tuple `(hits, misses, maxsize, currsize, nbytes)`. It counts samples, and `maxsize` is in bytes.

        Example:
            >>> dataset = flatload.CachedDataset(["cat", "dog"])
            >>> _ = dataset[0], dataset[0]
            >>> dataset.cache_info()
            CacheInfo(hits=1, misses=1, maxsize=..., currsize=1, nbytes=...)
        """
        return self._cache.pool.info(self._cache.owner)

    def cache_clear(self) -> None:
        """Drop the cached samples and reset the statistics, in all processes.

        Example:
            >>> dataset = flatload.CachedDataset(["cat", "dog"])
            >>> _ = dataset[0]
            >>> dataset.cache_clear()
            >>> dataset.cache_info().currsize
            0
        """
        self._cache.pool.clear(self._cache.owner)


def _packed(sample: Any) -> bytes:
    return values.PickledValue(sample).data().tobytes()
