"""PyTorch data loading in flat and bounded memory.

The names in `__all__` are the public interface; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flatload._errors import FlatloadError, FlatloadWarning, MemoryBudgetError, WorkerCrashError

if TYPE_CHECKING:
    from flatload.cache.array import CachedArray
    from flatload.cache.dataset import CachedDataset
    from flatload.cache.decorator import shared_cache
    from flatload.containers.shared_dict import SharedDict
    from flatload.containers.shared_list import SharedList
    from flatload.containers.shared_set import SharedSet
    from flatload.distributed.once import once_per_node
    from flatload.doctor.watch import watch
    from flatload.integrations.any_loader import explain, load_state_dict, state_dict, stats
    from flatload.integrations.install import install, uninstall
    from flatload.loader.data_loader import DataLoader
    from flatload.loader.fetch.array_dataset import ArrayDataset
    from flatload.loader.sampling.shuffle_sampler import ShuffleSampler
    from flatload.sharing.in_place.share import share

__all__ = [
    "ArrayDataset",
    "CachedArray",
    "CachedDataset",
    "DataLoader",
    "FlatloadError",
    "FlatloadWarning",
    "MemoryBudgetError",
    "SharedDict",
    "SharedList",
    "SharedSet",
    "ShuffleSampler",
    "WorkerCrashError",
    "explain",
    "install",
    "load_state_dict",
    "once_per_node",
    "share",
    "shared_cache",
    "state_dict",
    "stats",
    "uninstall",
    "watch",
]

# Imported on first use, because importing torch takes seconds.
_MODULES = {
    "CachedDataset": "cache.dataset",
    "CachedArray": "cache.array",
    "shared_cache": "cache.decorator",
    "watch": "doctor.watch",
    "ArrayDataset": "loader.fetch.array_dataset",
    "DataLoader": "loader.data_loader",
    "SharedDict": "containers.shared_dict",
    "SharedList": "containers.shared_list",
    "SharedSet": "containers.shared_set",
    "ShuffleSampler": "loader.sampling.shuffle_sampler",
    "explain": "integrations.any_loader",
    "load_state_dict": "integrations.any_loader",
    "state_dict": "integrations.any_loader",
    "stats": "integrations.any_loader",
    "install": "integrations.install",
    "once_per_node": "distributed.once",
    "share": "sharing.in_place.share",
    "uninstall": "integrations.install",
}

# Where each `@stable` name is defined. It is imported only when a pickle asks for it.
_STABLE = {
    "AutoWorkerCount": "loader.settings",
    "BadTypeError": "_errors",
    "BadValueError": "_errors",
    "Cache": "cache.handle",
    "CachedFunction": "cache.decorator",
    "CacheInfo": "cache.pool",
    "DictItemsView": "containers.shared_dict",
    "DictKeysView": "containers.shared_dict",
    "DictValuesView": "containers.shared_dict",
    "Engine": "loader.engine",
    "Finding": "doctor.report",
    "Hdf5Source": "cache.sources",
    "HeldData": "sharing.report",
    "LoaderStats": "loader.stats",
    "Report": "doctor.report",
    "SampleError": "loader.tasks",
    "SharedColumn": "sharing.in_place.frames",
    "SharedDtype": "sharing.in_place.frames",
    "SharedObjectArray": "containers.object_array",
    "SharedPart": "sharing.automatic",
    "SharedTextColumn": "sharing.in_place.frames",
    "SharedTextDtype": "sharing.in_place.frames",
    "SharedTuple": "containers.shared_list",
    "SharingReport": "sharing.report",
    "StatefulLoader": "integrations.frameworks.torchdata",
    "ThreadStack": "doctor.report",
    "Timeline": "doctor.report",
    "WatchReport": "doctor.watch",
    "ZarrSource": "cache.sources",
    "rebuild_tensor": "ipc.pickler",
    "restore": "containers.base",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'flatload' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"flatload.{_MODULES[name]}"), name)
        if name == "DataLoader":
            importlib.import_module("flatload.integrations.frameworks").keep_our_loaders()
        elif name in ("ShuffleSampler", "once_per_node"):
            importlib.import_module("flatload.integrations.frameworks.telling").start()
        return value


def __dir__() -> list[str]:
    return list(__all__)
