"""torch's private names still mean what flatload takes them to mean."""

import numpy as np
import pytest
import torch
from support.datasets import Stream
from torch.utils import data

from flatload import _torch


def test_loader_attributes():
    batched, stream = data.DataLoader(range(3), 2), data.DataLoader(data.ChainDataset([]), None)
    assert list(_torch.index_sampler(batched)) == [[0, 1], [2]]
    assert (_torch.is_batched(batched), _torch.is_iterable(batched)) == (True, False)
    assert (_torch.is_batched(stream), _torch.is_iterable(stream)) == (False, True)
    assert (_torch.reported_length(stream), len(stream), _torch.reported_length(stream)) == (None, 0, 0)


def test_where_torch_keeps_persistent_workers():
    loader = data.DataLoader(range(1), num_workers=1, persistent_workers=True)
    assert iter(loader) is _torch.kept_iterator(loader)


def test_default_collate_stacks_through_the_table(monkeypatch):
    assert _torch.collate_functions[torch.Tensor] is _torch.stack_tensors
    assert _torch.collate_functions[np.ndarray] is _torch.stack_arrays
    assert _torch.collate_functions[int] is _torch.collate_ints
    assert _torch.collate_functions[float] is _torch.collate_floats
    assert _torch.collate_stacking_with(lambda batch, **options: "given", [{"a": torch.ones(1)}]) == {"a": "given"}
    monkeypatch.setitem(_torch.collate_functions, torch.Tensor, lambda batch, **options: "ours")
    assert data.default_collate([torch.zeros(1).numpy()]) == "ours"


def test_worker_info(monkeypatch):
    monkeypatch.setattr(data._utils.worker, "_worker_info", None)
    _torch.become_worker(1, 2, 3, "dataset")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")


def test_captured_errors():
    try:
        raise LookupError("inner")
    except LookupError:
        captured = _torch.capture_error("somewhere")
    with pytest.raises(LookupError, match=r"(?s)Caught LookupError somewhere.*inner"):
        raise _torch.rebuild_error(captured)


def test_what_the_doctor_wraps():
    iterator = iter(data.DataLoader(range(3), 2))
    assert type(iterator) in _torch.ITERATORS and type(iterator._dataset_fetcher) in _torch.FETCHERS
    assert all("__next__" not in vars(kind) and issubclass(kind, _torch.BaseIterator) for kind in _torch.ITERATORS)
    assert list(_torch.index_source(iterator)) == [[0, 1], [2]]
    assert _torch.fetcher_parts(iterator._dataset_fetcher) == (data.default_collate, None)
    assert list(_torch.fetcher_parts(iter(data.DataLoader(Stream(0)))._dataset_fetcher)[1]) == []


def test_what_the_doctor_reads_of_tensors():
    tensor = torch.ones(4, requires_grad=True)
    users = _torch.storage_users(tensor.untyped_storage())
    view = tensor[:2]
    assert _torch.storage_users(tensor.untyped_storage()) == users + 1
    assert _torch.is_view(view) and not _torch.is_view(tensor)
    assert _torch.graph_order(view.grad_fn) < _torch.graph_order(view.sum().grad_fn)

    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **options):
            raise LookupError

    touchy = torch.ones(4).as_subclass(Touchy)
    with _torch.plain_tensors():
        assert touchy.is_cpu


def test_storages_over_one_memory_are_told_apart():
    tensor = torch.zeros(2)
    view, other = tensor[1:], torch.from_numpy(tensor.numpy())
    own, its_views, others = (_torch.storage_identity(one.untyped_storage()) for one in (tensor, view, other))
    assert own == its_views != others


def test_profiler_flag():
    with torch.autograd.profiler.profile():
        assert _torch.is_profiling()
    assert not _torch.is_profiling()


def test_the_holders_of_a_tensors_memory_are_counted():
    new, (viewed, stored, owner) = _torch.count_holders(torch.ones(2)), (torch.ones(2) for _ in range(3))
    others = viewed[0], stored.untyped_storage()
    owner.grad = torch.ones(2)
    tensors = viewed, stored, others[0], owner.grad, torch.from_numpy(np.ones(2))
    assert _torch.count_holders(torch.ones(3)) == new and new not in map(_torch.count_holders, tensors)
