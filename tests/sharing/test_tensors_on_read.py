"""A tensor that is copied on read answers as its original would. A list that doesn't lend is the oracle."""

import copy
import pickle

import numpy as np
import pytest
import torch
from native.native_support import in_a_fork

from flatload import _torch
from flatload.sharing import copy_on_read

pytest.importorskip("flatload.sharing._copy_on_read")


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


COPIED = {
    "plain": lambda: torch.arange(6.0).reshape(2, 3).clone(),
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.empty(0, 3),
    "transposed": lambda: torch.arange(6.0).reshape(2, 3).clone().t_(),
    "from numpy": lambda: torch.from_numpy(np.arange(12.0)[::2]),
    "unpickled": lambda: pickle.loads(pickle.dumps(torch.arange(6.0))),
    "view": lambda: torch.arange(24.0).reshape(4, 6)[2, 1:],
    "shared": lambda: torch.arange(6.0).share_memory_(),
}
BY_REFERENCE = {
    "parameter": lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    "with a gradient": lambda: torch.ones(2, requires_grad=True),
    "conjugate": lambda: torch.ones(2, dtype=torch.complex64).conj(),
    "six dimensions": lambda: torch.ones(1, 1, 2, 1, 1, 2),
    "meta": lambda: torch.ones(2, device="meta"),
    "attribute": lambda: with_attribute(torch.ones(2)),
}
USES = [
    lambda t: t.sum().item(),
    lambda t: t.add_(1),
    lambda t: t.view(-1)[:1].mul_(3),
    lambda t: t.numpy().fill(7),
    lambda t: t.unsqueeze_(0),
    lambda t: t.resize_(1).zero_(),
    lambda t: t.resize_(100).fill_(1),
    lambda t: t.set_(torch.ones(5, dtype=t.dtype)),
    lambda t: setattr(t, "data", torch.zeros(3, dtype=t.dtype)),
    lambda t: t.requires_grad_(),
    lambda t: t.share_memory_(),
    with_attribute,
    copy.deepcopy,
    lambda t: t.detach(),
]


def describe(value):
    if not isinstance(value, torch.Tensor):
        return value
    layout = value.shape, value.stride(), value.storage_offset(), value.untyped_storage().nbytes()
    return repr(value), type(value), layout, value.is_contiguous(), value.is_shared(), vars(value)


def story(make, use, keep, lending):
    rows = [{"t": make()}, {"t": torch.full((3,), 9)}]
    if lending:
        copy_on_read.start(rows, 1 << 30)
    try:
        result = use(rows[0]["t"])
    except (RuntimeError, TypeError) as error:
        result = str(error)
    result = result if keep else describe(result)
    for _ in range(2):  # The other record takes the blank, if that was given up.
        copy_on_read.end_batch(8)
        assert rows[1]["t"].tolist() == [9, 9, 9]
    return describe(result), describe(rows[0]["t"]), result is rows[0]["t"]


def test_the_layout_of_this_torch_is_known():
    assert _torch.tensor_layout() is not None


@in_a_fork
def test_every_use_gives_what_the_original_would():
    copy_on_read.use_tensor_layout(_torch.tensor_layout())
    for name, make in (COPIED | BY_REFERENCE).items():
        for number, use in enumerate(USES):
            for keep in (False, True):
                if number != 6 or name not in ("from numpy", "shared"):  # torch itself can't grow those safely.
                    assert story(make, use, keep, True) == story(make, use, keep, False), (name, number, keep)


@in_a_fork
def test_an_interrupt_while_blanks_are_made_is_raised():
    def interrupt(count):
        raise KeyboardInterrupt

    copy_on_read.use_tensor_layout(
        tuple(interrupt if part is _torch._blank_tensors else part for part in _torch.tensor_layout())
    )
    rows, table = [torch.ones(1)], {1: torch.ones(1)}
    copy_on_read.start(rows), copy_on_read.start(table)
    for read in (lambda: rows[0], lambda: rows[:1], lambda: [*rows], lambda: table[1], lambda: table.get(1)):
        with pytest.raises(KeyboardInterrupt):
            read()


@in_a_fork
def test_which_tensors_are_copied_and_that_their_loans_end():
    copy_on_read.use_tensor_layout(_torch.tensor_layout())
    rows = [make() for make in (COPIED | BY_REFERENCE).values()]
    addresses = [object.__repr__(tensor) for tensor in rows]
    copy_on_read.start(rows)
    copied = [object.__repr__(tensor) != address for tensor, address in zip(rows, addresses, strict=True)]
    assert copied == [True] * len(COPIED) + [False] * len(BY_REFERENCE)
    rows[0].resize_(50), rows[1].unsqueeze_(0), rows[3].numpy()
    assert copy_on_read.end_batch(8) == 0
