"""What batches may contain, and that they stay valid."""

import collections
import dataclasses
import gc
import io
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import Computed, as_list, image
from support.oracle import assert_same, same_as_torch
from support.processes import MIB, in_fresh_process
from torch.utils.data import default_collate

import flatload
from flatload.memory.usage import footprint

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.bool,
    torch.uint8,
    torch.int64,
    torch.cfloat,
]
SHAPES = [(), (0,), (3, 0), (5,), (4, 6), (130, 131), (2, 200, 90)]
LAYOUTS = {
    "dense": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.transpose(0, -1),
    "strided": lambda tensor: tensor[..., ::2] if tensor.ndim else tensor,
    "expanded": lambda tensor: tensor.expand(2, *tensor.shape),
}


@dataclasses.dataclass
class Leaf:
    kind: str
    dtype: torch.dtype
    shape: tuple
    layout: str

    def make(self, index, ragged):
        if self.kind in ("int", "float", "str", "bool", "scalar"):
            return {"int": int, "float": float, "str": str, "bool": bool, "scalar": np.float32}[self.kind](index)
        shape = tuple(side + 37 * (index % 3) * (ragged and side > 0) for side in self.shape)
        as_array = self.kind == "array" and self.dtype is not torch.bfloat16
        tensor = LAYOUTS[self.layout](((torch.rand(shape) - 0.2).clamp(0) * 100).to(self.dtype))
        return tensor.numpy() if as_array else tensor


def build(structure, index, ragged):
    if isinstance(structure, Leaf):
        return structure.make(index, ragged)
    if isinstance(structure, dict):
        return type(structure)((key, build(part, index, ragged)) for key, part in structure.items())
    parts = [build(part, index, ragged) for part in structure]
    return Pair(*parts) if isinstance(structure, Pair) else type(structure)(parts)


kinds = ["tensor", "tensor", "tensor", "array", "array", "int", "float", "str", "bool", "scalar"]
leaves = st.builds(Leaf, *map(st.sampled_from, (kinds, DTYPES, SHAPES, list(LAYOUTS))))
structures = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.builds(Pair, parts, parts),
        st.dictionaries(st.sampled_from("abc"), parts),
        st.dictionaries(st.sampled_from("abc"), parts).map(collections.OrderedDict),
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=40)
@given(structures, st.sampled_from(["default", "unbatched", "ragged"]))
def test_any_structure(structure, mode):
    dataset = Computed(7, lambda index: build(structure, index, mode == "ragged"))
    options = {"default": {"batch_size": 3}, "unbatched": {"batch_size": None}}
    same_as_torch(dataset, consume=list, num_workers=1, **options.get(mode, {"batch_size": 2, "collate_fn": as_list}))


@dataclasses.dataclass
class Graph:
    edges: torch.Tensor
    name: str


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: Graph(torch.cat([picture for picture, _ in samples]), "g"),
        lambda samples: default_collate(samples)[0].flip(0),
        lambda samples: samples[0][0].to_sparse(),
        lambda samples: samples[0][0].clone().share_memory_(),
        lambda samples: torch.nn.Parameter(samples[0][0]),
        lambda samples: samples[0][0].requires_grad_(),
        lambda samples: torch.complex(samples[0][0], samples[1][0]).conj(),
        lambda samples: ["x" * 200_000, bytes(100_000)],
        lambda samples: np.array([None, "a"] * 10_000, dtype=object),
        lambda samples: np.asfortranarray(np.arange(40_000).reshape(200, 200)),
        lambda samples: [torch.full((20_000,), float(i)) for i in range(100)],
    ],
)
def test_what_a_collate_function_returns(collate):
    same_as_torch(Computed(4, image), consume=list, batch_size=2, num_workers=1, collate_fn=collate)


def layouts_and_aliases(loader):
    (batch,) = loader
    tensors = [batch] if isinstance(batch, torch.Tensor) else list(batch.values() if isinstance(batch, dict) else batch)
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return batch, [(one.stride(), one.storage_offset()) for one in tensors], list(map(storages.index, storages))


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t,
        lambda t: t.T,
        lambda t: t[1:],
        lambda t: t.sum(),
        lambda t: [],
        lambda t: {},
        lambda t: (t, t > 3, t.bfloat16()),
        lambda t: [t, t],
        lambda t: [t, t.view(-1)],
        lambda t: [t, t[1]],
        lambda t: [t[1], t],
        lambda t: [t, t.view(torch.uint8), t.T],
        lambda t: [t := t.float(), torch.nn.Parameter(t)],
        lambda t: [torch.nn.Parameter(t := t.float()), t],
        lambda t: [t + step for step in range(500)],
        lambda t: [t, torch.empty(0, 2)],
        lambda t: [t.clone().as_strided((12, 1), (1, 5))],
        lambda t: [t.repeat(200, 1) for _ in range(8)],
        lambda t: {"b": t, "a": t + 1},
        lambda t: {0: t, "a": t + 1},
        lambda t: collections.OrderedDict(a=t),
        lambda t: Pair(t, t + 1),
        lambda t: [t, t.float().requires_grad_()],
    ],
)
def test_a_batch_of_small_tensors_keeps_its_types_strides_and_aliases(make):
    def collate(_):
        return make(torch.arange(12).reshape(3, 4))

    same_as_torch([0], consume=layouts_and_aliases, num_workers=1, collate_fn=collate)


def outcome_of_collating(numbers):
    try:
        with torch.device("meta"):
            device = default_collate(numbers).device.type
        batch = default_collate(numbers)
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:
        return repr(error)
    return device, str(batch.dtype), batch.numpy().tobytes()


def test_numbers_collate_as_under_torch():
    nan, inf = float("nan"), float("inf")
    ints = [1, -(2**63), 2**63 - 1], [1, 2**63], [1, True], [True, False], [1, 2.5], [1, None], [7]
    floats = [0.1, -0.0, nan, inf, 5e-324], [0.5, 1], [0.5, np.float32(0.1)], [np.float64(2), 0.5]
    cases = [*ints, *floats, [np.arange(3), np.arange(3)]]
    same_as_torch(cases, consume=list, batch_size=None, num_workers=1, collate_fn=outcome_of_collating)


def picture(index):
    """An odd size, so that most rows of a batch start in the middle of a cache line."""
    return torch.rand(513, 1025) + index


LARGE_SAMPLES = {
    "tensors": picture,
    "arrays": lambda index: (picture(index) * 9).numpy().astype(np.float64),
    "views with an offset": lambda index: picture(index).flatten()[1:],
    "one transposed": lambda index: picture(index).view(1025, 513).t() if index == 2 else picture(index),
    "one of another dtype": lambda index: picture(index).to(torch.int32 if index == 2 else torch.float32),
    "one conjugated": lambda index: (picture(index) * 1j).conj() if index == 2 else picture(index) * 1j,
    "one negated": lambda index: torch._neg_view(picture(index)) if index == 2 else picture(index),
}


@pytest.mark.parametrize("make", LARGE_SAMPLES.values(), ids=LARGE_SAMPLES)
def test_batches_that_are_too_large_for_the_caches(make):
    same_as_torch(Computed(8, make), batch_size=4, num_workers=1)


class MadeOnDemand(collections.abc.Sequence):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return picture(range(4)[index])


def test_large_samples_in_a_sequence_that_does_not_keep_them_are_refused_as_under_torch():
    for loader in (torch.utils.data.DataLoader, flatload.DataLoader):
        with pytest.raises(TypeError, match="stack"):
            list(loader([0], num_workers=1, collate_fn=lambda _: default_collate(MadeOnDemand())))


def test_a_large_sample_of_another_shape_is_refused():
    dataset = Computed(4, lambda index: picture(index).view(1025, 513) if index == 2 else picture(index))
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(flatload.DataLoader(dataset, 4, num_workers=1))


def test_a_datasets_own_threads_may_collate():
    def clip(index):
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda part: default_collate([image(index * 16 + part)[0]] * 2), range(16)))

    same_as_torch(Computed(30, clip), consume=lambda loader: [torch.stack(b) for b in loader], num_workers=1)


def send_700_tensors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
    tensors = [torch.full((4,), i) for i in range(700)]
    loader = flatload.DataLoader(tensors, 700, num_workers=1, multiprocessing_context="spawn")
    return next(iter(loader))[:, 0].tolist()


@pytest.mark.slow
def test_spawned_workers_get_as_many_tensors_as_the_limit_on_open_files_allows_torch():
    assert in_fresh_process(send_700_tensors) == list(range(700))


def test_more_large_tensors_than_one_message_has_descriptors():
    loader = flatload.DataLoader(Computed(1800, image), 600, num_workers=1, collate_fn=as_list)
    assert all(picture.eq(index).all() for batch in loader for picture, index in batch)


@pytest.mark.parametrize("side", [4, 400])
def test_views_of_one_storage_stay_views(side):
    def collate(samples):
        whole = torch.arange(side * side).view(side, side)
        return whole, whole[1:, 1], whole.t()

    whole, column, transposed = next(iter(flatload.DataLoader(range(1), num_workers=1, collate_fn=collate)))
    whole[1, 1] = -1
    assert column[0] == transposed[1, 1] == -1
    assert (column.stride(), transposed.stride()) == ((side,), (1, side))


def test_rows_of_a_large_tensor_travel_without_the_rest():
    table = torch.arange(4_000_000.0).view(-1, 100)
    loader = flatload.DataLoader(Computed(50, lambda i: table[i * 700]), 5, num_workers=1, collate_fn=as_list)
    rows = [row for batch in loader for row in batch]
    assert_same(rows, list(table[:35_000:700]))
    assert max(row.untyped_storage().nbytes() for row in rows) < 1000


def test_any_view_keeps_its_batch_valid_and_writable():
    views = [lambda t: t[0], lambda t: t.numpy()[0], lambda t: t.detach()[0], torch.from_dlpack, lambda t: t.data[0]]
    loader = flatload.DataLoader(Computed(200, image), batch_size=2, num_workers=2)
    kept = [(views[step // 3 % 5](pictures), step) for step, (pictures, _) in enumerate(loader) if step % 3 == 0]
    del loader
    gc.collect()
    for view, step in kept:
        view += 0.5
        assert view.reshape(-1)[0] == 2 * step + 0.5


def file_behind(tensor):
    """The inode of what it lies in. Its address wouldn't do: a new block is mapped where the last one was."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return int(inode)
    return 0


@pytest.mark.parametrize(("held", "most"), [(0, 8), (24, 60)])
def test_blocks_are_reused_while_the_loop_holds_its_last_few_batches(held, most):
    loader, window = flatload.DataLoader(Computed(800, image), 4, num_workers=1), collections.deque(maxlen=held)
    files = {window.append(pictures) or file_behind(pictures) for pictures, _ in loader}
    assert 0 not in files and len(files) <= most


def test_saving_a_batch_writes_only_its_own_bytes():
    pictures, _ = next(iter(flatload.DataLoader(Computed(4, image), batch_size=4, num_workers=1)))
    torch.save(pictures, file := io.BytesIO())
    assert pictures.nbytes < file.tell() < pictures.nbytes + 4096


def test_a_collate_function_may_keep_what_it_made():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples)[0])
        return kept[-1], kept[0].sum()

    same_as_torch(
        Computed(60, image),
        consume=lambda loader: [total for _, total in loader],
        batch_size=2,
        num_workers=1,
        collate_fn=collate,
    )


def test_a_batch_is_valid_in_a_process_forked_while_it_was_held():
    batches = iter(flatload.DataLoader(Computed(100, image), batch_size=2, num_workers=1))
    first, (reader, writer) = next(batches)[0], os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(int(first.numpy().max()))
    del first
    collections.deque(batches, maxlen=0)
    os.write(writer, b"x")
    os.close(reader), os.close(writer)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def keep_5000_batches():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    dataset = Computed(5000, lambda i: (torch.full((17_000,), i, dtype=torch.int32), i))
    kept = list(flatload.DataLoader(dataset, num_workers=2))
    intact = sum(bool(values.eq(step).all() and label == step) for step, (values, label) in enumerate(kept))
    try:
        list(torch.utils.data.DataLoader(dataset, num_workers=2, timeout=5))
    except (RuntimeError, OSError):
        return intact, "torch failed"
    return intact, "torch coped"


@pytest.mark.slow
def test_keeping_5000_batches_under_a_limit_of_1024_files():
    assert in_fresh_process(keep_5000_batches) == [5000, "torch failed"]


def test_keeping_labels_does_not_keep_images():
    dataset = Computed(200, lambda i: (torch.zeros(1024, 1024), torch.full((20_000,), i)))
    before = footprint().shared
    labels = [label for _, label in flatload.DataLoader(dataset, num_workers=1)]
    assert footprint().shared - before < sum(label.nbytes for label in labels) + 16 * MIB


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_method": "thread"}])
def test_cast_by_position_and_by_key(options):
    def first(function, cast):
        return next(iter(flatload.DataLoader(Computed(8, function), 8, cast=cast, **options)))

    pictures, labels = default_collate([image(i) for i in range(8)])
    assert_same(first(image, {0: torch.float16}), [pictures.half(), labels])
    assert_same(first(lambda i: {"x": image(i)[0], "y": i}, {"y": torch.uint8}), {"x": pictures, "y": labels.byte()})
    with pytest.raises(flatload.FlatloadError, match=r"cast names the field 'picture'.*\['x'\]"):
        first(lambda i: {"x": i}, {"picture": torch.float16})


def test_what_a_worker_keeps_survives_the_consumer_dropping_it():
    kept = {}

    def collate(samples):
        return kept.setdefault(samples[0][1], default_collate(samples)[0])

    def consume(loader):
        return [[batch.sum() for batch in list(loader)] for _ in range(3)]

    same_as_torch(
        Computed(120, image), consume=consume, batch_size=2, num_workers=1, collate_fn=collate, persistent_workers=True
    )


@pytest.mark.parametrize("view", [np.asarray, torch.from_numpy], ids=["an array", "another storage"])
def test_a_write_to_a_batch_does_not_reach_what_the_worker_keeps_of_a_collated_tensor(view):
    kept = {}

    def collate(samples):
        return view(kept.setdefault(samples[0][1], default_collate(samples)[0].numpy()))

    def consume(loader):
        return [(float(batch.sum()), batch.__imul__(0).shape) for _ in range(2) for batch in loader]

    options = {"num_workers": 1, "collate_fn": collate, "persistent_workers": True}
    same_as_torch(Computed(8, image), consume=consume, batch_size=2, **options)


def test_kept_batches_are_freed_as_they_are_dropped_while_the_workers_live():
    loader = flatload.DataLoader(Computed(100, lambda _: torch.ones(MIB // 4)), num_workers=1, persistent_workers=True)
    before = footprint().shared
    for _ in range(2):
        kept = list(loader)
        assert footprint().shared - before >= 100 * MIB
        kept.clear()
        assert footprint().shared - before < 24 * MIB


def as_another_user():
    """Root may have any number of descriptors in transit."""
    loader = flatload.DataLoader(
        Computed(800, lambda i: torch.full((20_000,), i)), 50, num_workers=2, prefetch_factor=8, collate_fn=as_list
    )
    list(loader)  # It imports what another user may be unable to read.
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
    if os.geteuid() == 0:
        os.setuid(65534)
    batches = iter(loader)
    first = next(batches)
    time.sleep(1)
    return [int(sample[0]) for batch in (first, *batches) for sample in batch], loader.stats().crashes


@pytest.mark.slow
def test_more_descriptors_in_transit_than_the_limit_on_open_files():
    assert in_fresh_process(as_another_user) == [list(range(800)), 0]
