"""torchdata's StatefulDataLoader under `install()`: its batches, its states, and its order after a resume."""

import copy
import itertools
import os

import pytest
import torch
from support.datasets import Computed, OwnGenerators, StatefulStream, Stream, worker_id
from support.oracle import assert_same, global_draws, seed_all
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, TensorDataset

import flatload

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


class Counting(Computed):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index, self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Cursor:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 7 + 4 * worker_id():
            raise StopIteration
        return self.at, worker_id()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


CASES = {
    "shuffled": lambda: (OwnGenerators(15), {"batch_size": 2, "shuffle": True}),
    "tensors": lambda: (TensorDataset(torch.arange(15)), {"batch_size": 2, "shuffle": True}),
    "stateful map": lambda: (Counting(15, None), {"batch_size": 2}),
    "torch's sampler": lambda: (
        Counting(15, None),
        {"batch_sampler": BatchSampler(RandomSampler(range(15)), 2, False)},
    ),
    "unbatched": lambda: (Counting(8, None), {"batch_size": None, "shuffle": True}),
    "stateful stream": lambda: (StatefulStream(7), {"batch_size": 2}),
    "stateful iterator": lambda: (WithCursor(), {"batch_size": 2}),
    "stream": lambda: (Stream(7), {"batch_size": 2}),
}


def make(case, **options):
    seed_all()
    dataset, more = CASES[case]()
    return StatefulDataLoader(dataset, num_workers=2, **more, **options)


def run(loader):
    seen, states = [], [loader.state_dict()]
    for _ in range(2):
        for batch in loader:
            seen.append((copy.deepcopy(batch), global_draws()))
            states.append(copy.deepcopy(loader.state_dict()))
        states.append(copy.deepcopy(loader.state_dict()))
    return seen, states


def resumed(case, state, **options):
    loader = make(case, **options)
    loader.load_state_dict(copy.deepcopy(state))
    return copy.deepcopy([*loader, global_draws(), *loader])


def in_key_order(value):
    return {key: in_key_order(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


@pytest.mark.filterwarnings("ignore:The iterable dataset can't save its place")
@pytest.mark.parametrize(
    ("case", "persistent"),
    [*zip(CASES, itertools.cycle([True, False])), ("shuffled", False), ("stateful stream", True)],
)
def test_the_same_batches_and_states_which_either_engine_loads(case, persistent):
    options = {"persistent_workers": True, "snapshot_every_n_steps": 3} if persistent else {}
    theirs, their_states = run(make(case, **options))
    places = [0, 4, len(their_states) // 2]
    expected = [resumed(case, their_states[place], **options) for place in places]
    flatload.install()
    ours, our_states = run(loader := make(case, **options))
    assert_same(ours, theirs)
    assert flatload.stats(loader).batches == len(ours)
    assert_same([resumed(case, their_states[place], **options) for place in places], expected)
    if isinstance(loader.dataset, IterableDataset):  # For a stream, torchdata's count of draws depends on timing.
        flatload.uninstall()
        assert_same([resumed(case, our_states[place], **options) for place in places], expected)
    else:
        assert_same(list(map(in_key_order, our_states)), list(map(in_key_order, their_states)))


def test_a_worker_that_dies_after_a_resume_is_replaced(tmp_path):
    class Fragile(Counting):
        def __getitem__(self, index):
            if index == 11 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return super().__getitem__(index)

    flatload.install()
    first, second = (StatefulDataLoader(kind(15, None), 2, num_workers=2) for kind in (Counting, Fragile))
    batches = iter(first)
    list(itertools.islice(batches, 2))
    flatload.load_state_dict(second, flatload.state_dict(first))
    with pytest.warns(flatload.FlatloadWarning, match="replaced"):
        assert_same(list(second), list(batches))
    assert_same(second.state_dict(), first.state_dict())


def test_failures_are_raised():
    class Secretive(Counting):
        def state_dict(self):
            raise LookupError("no state")

    flatload.install()
    with pytest.raises(LookupError, match="no state"):
        iter(StatefulDataLoader(Secretive(4, None), num_workers=1))
    loader = StatefulDataLoader(range(4), num_workers=1)
    loader.load_state_dict(make("tensors").state_dict())
    with pytest.raises(ValueError, match="num_workers was 2 and is 1"):
        iter(loader)


def test_sample_seeding_is_declined_aloud():
    flatload.install(seeding="sample")
    with pytest.warns(flatload.FlatloadWarning, match="without seeding"):
        assert len(list(make("tensors"))) == 8
