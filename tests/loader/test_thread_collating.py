"""Threads stack large batches in huge pages, and get what `default_collate` would give."""

import re
from pathlib import Path

import pytest
import torch
from support.datasets import Computed
from support.oracle import assert_same
from torch.autograd import forward_ad
from torch.utils.data import default_collate

import flatload
from flatload import _torch


def large(index):
    return torch.full((3, 1201, 1201), float(index))


def first_batch(sample):
    return next(iter(flatload.DataLoader(Computed(2, sample), 2, num_workers=1, worker_method="thread")))


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, stop, flags in mappings if int(start, 16) <= middle < int(stop, 16))
    return "hg" in flags.split()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="The kernel has no huge pages.")
def test_a_large_batch_asks_for_huge_pages():
    assert asks_for_huge_pages(first_batch(lambda index: {"picture": large(index)})["picture"])
    assert _torch.collate_functions[torch.Tensor] is _torch.stack_tensors


@pytest.mark.parametrize(
    "sample",
    [
        lambda index: (large(index), index, "name"),
        lambda index: large(index).numpy(),
        lambda index: large(index).double() if index else large(index),
        lambda index: large(index).permute(2, 1, 0),
        lambda index: large(index).requires_grad_(),
    ],
)
def test_a_large_batch_is_torchs(sample):
    assert_same(first_batch(sample), default_collate([sample(0), sample(1)]))


def test_a_large_batch_keeps_its_tangents():
    with forward_ad.dual_level():
        batch = first_batch(lambda index: forward_ad.make_dual(large(index), large(7)))
        assert torch.equal(forward_ad.unpack_dual(batch).tangent, torch.stack([large(7)] * 2))


def test_a_table_of_rules_that_the_user_replaced_is_followed(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils.collate, "default_collate_fn_map", {int: lambda batch, **_: sum(batch)})
    assert first_batch(lambda index: index + 3) == 7


def test_a_rule_that_the_user_registered_is_followed(monkeypatch):
    monkeypatch.setitem(_torch.collate_functions, torch.Tensor, lambda batch, **options: len(batch))
    assert first_batch(large) == 2
