"""Every use of torch's private names. tests/test_torch_names.py checks each against the installed version."""

import ctypes
import functools
import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.multiprocessing import reductions
from torch.utils.data import DataLoader, _utils, dataloader

from flatload._signals import is_from_handler

collate_functions: dict[Any, Callable[..., Any]] = _utils.collate.default_collate_fn_map
stack_tensors: Callable[..., Any] = _utils.collate.collate_tensor_fn
stack_arrays: Callable[..., Any] = _utils.collate.collate_numpy_array_fn
collate_ints: Callable[..., Any] = _utils.collate.collate_int_fn
collate_floats: Callable[..., Any] = _utils.collate.collate_float_fn
pin: Callable[[Any], Any] = _utils.pin_memory.pin_memory
EndlessSampler = dataloader._InfiniteConstantSampler
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def collate_stacking_with(stack: Callable[..., Any], samples: Any) -> Any:
    """Collate by the rules that `default_collate` has now, but with `stack` in place of torch's own for tensors."""
    functions = _utils.collate.default_collate_fn_map
    if functions.get(torch.Tensor) is stack_tensors:
        functions = {**functions, torch.Tensor: stack}
    return _utils.collate.collate(samples, collate_fn_map=functions)


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """Read the attribute that torch's iterators read, since subclasses and imitations override it."""
    return loader._index_sampler  # type: ignore[no-any-return]


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def is_iterable(loader: DataLoader[Any]) -> bool:
    return bool(loader._dataset_kind == torch.utils.data._DatasetKind.Iterable)


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The length that an iterable dataset reported when `len(loader)` was last called."""
    return loader._IterableDataset_len_called


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that owns the persistent workers. A trainer may clear this attribute to stop them."""
    return getattr(loader, "_iterator", None)


def keep_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    vars(loader)["_iterator"] = iterator  # A trainer may replay ordinary assignments on its copy of the loader.


def warn(message: str) -> None:
    """Warn as torch's loader does, from its module, so that users' filters apply."""
    registry = vars(dataloader).setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, dataloader.__file__, 1, dataloader.__name__, registry)


def rendezvous_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def launched_as() -> tuple[int, int] | None:
    """In a child of `torch.multiprocessing.start_processes`: its index, and its number among all the children."""
    process: Any = multiprocessing.current_process()
    if getattr(process, "_target", None) is not sys.modules["torch.multiprocessing.spawn"]._wrap:
        return None
    return process._args[1], process._identity[-1]


def forked_together() -> int | None:
    """In a forked child of `start_processes`: how many it starts. Such a child has its parent's stack."""
    code = sys.modules["torch.multiprocessing.spawn"].start_processes.__code__
    return next((frame.f_locals["nprocs"] for frame, _ in traceback.walk_stack(None) if frame.f_code is code), None)


def become_worker(id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Set what `get_worker_info()` returns in this process."""
    _utils.worker._worker_info = _utils.worker.WorkerInfo(id=id, num_workers=num_workers, seed=seed, dataset=dataset)


def capture_error(where: str) -> Any:
    """Wrap the exception being handled, so that it can be sent to another process."""
    return ExceptionWrapper(where=where)


def rebuild_error(captured: Any) -> BaseException:
    """Return the exception that torch would raise for a result of `capture_error`."""
    try:
        captured.reraise()
    except BaseException as error:
        if type(error) not in (captured.exc_type, RuntimeError) or is_from_handler(error):
            raise
        # The traceback would form a cycle, and keep the caller's frames and batches alive until the next collection.
        return error.with_traceback(None)
    raise AssertionError("reraise() returned")


# The classes whose methods are wrapped to watch torch's loader.
BaseIterator = dataloader._BaseDataLoaderIter
ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
FETCHERS = (_utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher)
plain_tensors: Callable[[], Any] = torch._C.DisableTorchFunction
"""A context in which reading a tensor's attributes runs no subclass's code."""


def fetcher_parts(fetcher: Any) -> tuple[Any, Any]:
    """The collate function of one of torch's fetchers, and its iterable dataset's iterator if it has one."""
    return getattr(fetcher, "collate_fn", None), getattr(fetcher, "dataset_iter", None)


def index_source(iterator: Any) -> Any:
    """Return the sampler iterator inside one of torch's iterators, or the iterator itself if it has none."""
    return getattr(iterator, "_sampler_iter", iterator)


def storage_users(storage: Any) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def count_holders(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return numbers that are those of a new tensor only if it owns its memory, and nothing else can reach that."""
    storage = tensor.untyped_storage()
    holders = tensor._use_count()  # type: ignore[attr-defined]
    return holders, storage_users(storage), sys.getrefcount(storage), storage.resizable()


def storage_identity(storage: Any) -> int:
    """A number that no other living storage has, even one over the same memory."""
    return int(storage._cdata)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def graph_order(node: Any) -> int:
    """Return an autograd node's sequence number, which rises in order of creation."""
    return int(node._sequence_nr())


def reduce_for_any_loads(storage: Any, kept: list[Any]) -> tuple[Any, ...]:
    """Reduce a storage as torch does for another process, but so that it can be loaded any number of times.

    Under the file_system strategy torch counts each pickle as a holder of the file, until its one load. Here the
    storage is added to `kept` instead, which must outlive the pickle.
    """
    rebuild, arguments = reductions.reduce_storage(storage)
    if rebuild is not reductions.rebuild_storage_filename:
        return rebuild, arguments
    kept.append(storage._shared_decref())
    return _open_named_storage, arguments


def _open_named_storage(*arguments: Any) -> Any:
    storage = reductions.rebuild_storage_filename(*arguments)
    storage._shared_incref()
    _opened_by_name.append(os.getpid())
    return storage


_opened_by_name: list[int] = []


def release_named_storages() -> None:
    """As a worker ends: free its dataset if that holds named files, which would otherwise never be removed."""
    if os.getpid() in _opened_by_name:
        _utils.worker._worker_info = None
        gc.collect()


def _blank_tensors(count: int) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        return [torch.empty(0, device="cpu") for _ in range(count)]


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


@functools.cache
def tensor_layout() -> tuple[Any, ...] | None:
    """What sharing/csrc/tensors.h needs to know of tensors. None if this torch's C++ objects aren't as it describes."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        plain, borrowing = torch.empty(200, dtype=torch.int16, device="cpu"), torch.from_numpy(np.zeros(3))
        if type(plain) is not torch.Tensor or ctypes.sizeof(ctypes.c_void_p) != 8 or sys.byteorder != "little":
            return None
        view = plain.as_strided((2, 3, 4, 5, 1), (61, 19, 6, 1, 7), 11)
        fields, impl = _words(id(plain), 5), _words(plain._cdata, 6)
        inside, expected = _words(view._cdata, 23), [5, *view.shape, *view.stride(), 11, 120]
        shape = next((start for start in range(6, 9) if inside[start : start + 13] == expected), None)
        storage, fixed = plain.untyped_storage(), borrowing.untyped_storage()
        if plain._cdata not in fields or shape is None or impl[2:5] != [storage._cdata, 0, 0]:
            return None
        held = _words(storage._cdata, 12)
        checks = [
            ((impl[1] & 0xFFFFFFFF, inside[1] & 0xFFFFFFFF), (2, 1)),
            (inside[shape + 14], torch._C._dispatch_keys(view).raw_repr()),
            ((inside[3] != 0, inside[5]), (True, impl[5])),
            (_words(impl[5], 2)[1] & 0xFFFFFFFF, 2),
            (held[1] & 0xFFFFFFFF, storage_users(storage)),
            ((held[2], held[4], held[6]), (plain.data_ptr(), plain.data_ptr(), 400)),
            ((held[7] & 0xFFFF, _words(fixed._cdata, 8)[7] & 0xFFFF), (0x100, 0)),
        ]
    if any(found != wanted for found, wanted in checks):
        return None
    storage_object = held.index(id(storage)) if id(storage) in held else 0
    offsets = 8 * fields.index(plain._cdata), 8 * shape, 8 * storage_object
    getters = (getattr(torch.Tensor, name) for name in ("requires_grad", "grad"))
    return *offsets, plain, borrowing, _blank_tensors, torch._C._is_torch_function_mode_enabled, *getters
