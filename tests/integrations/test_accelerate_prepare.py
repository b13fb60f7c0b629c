"""A flatload.DataLoader keeps its class and its options through Accelerate's prepare(), without install()."""

import itertools
import pickle

import pytest
import torch
from support.datasets import Computed, Stream
from support.oracle import assert_same, global_draws, seed_all

import flatload

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:The sample at index")


def noisy(index):
    return index, torch.rand(())


def corrupt(index):
    return index if index != 5 else 1 // 0


def accelerator(**configuration):
    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**configuration))


CONFIGURATIONS = [{}, {"dispatch_batches": True}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
def test_options_are_kept(configuration, workers):
    ours = flatload.DataLoader(Computed(12, corrupt), 4, num_workers=workers, on_error="skip", cast={0: torch.int8})
    loader = accelerator(**configuration).prepare(ours)
    assert [(len(batch), batch.dtype) for batch in loader] == [(4, torch.int8), (3, torch.int8), (4, torch.int8)]
    assert [error.index for error in flatload.stats(loader).errors] == [5]
    assert [len(batch) for batch in accelerate.skip_first_batches(loader, 1)] == [3, 4]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
def test_the_batches_are_those_of_torchs_prepared_loader(configuration, workers):
    def run(kind):
        seed_all()
        loader = accelerator(**configuration).prepare(kind(Computed(12, noisy), 4, True, num_workers=workers))
        return [(batch, global_draws()) for _ in range(2) for batch in loader]

    assert_same(run(flatload.DataLoader), run(torch.utils.data.DataLoader))


def test_skipping_batches_of_a_loader_that_was_not_prepared():
    loader = flatload.DataLoader(Computed(12, corrupt), 4, on_error="skip")
    assert [len(batch) for batch in accelerator().skip_first_batches(loader, 1)] == [3, 4]


def test_torchs_loader_stays_torchs_and_a_stream_stays_ours():
    kinds = torch.utils.data.DataLoader, flatload.DataLoader
    assert [type(accelerator().prepare(kind(Stream(4), 2)).base_dataloader) for kind in kinds] == list(kinds)


def test_the_wrappers_own_methods_save_and_load_its_place():
    first, second = (accelerator().prepare(flatload.DataLoader(range(12), 2, True, num_workers=1)) for _ in range(2))
    list(itertools.islice(batches := iter(first), 2))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))
    assert type(pickle.loads(pickle.dumps(second)).base_dataloader) is flatload.DataLoader


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("options", [{"memory_budget": "1GiB"}, {"seeding": "sample"}], ids=str)
def test_a_stateful_loader_resumes_from_accelerates_checkpoint(tmp_path, options, installed):
    def prepared():
        owner = accelerator(use_stateful_dataloader=True)
        return owner, owner.prepare(flatload.DataLoader(range(12), 2, num_workers=2, **options))

    if installed:
        flatload.install()
    owner, loader = prepared()
    list(itertools.islice(batches := iter(loader), 2))
    owner.save_state(tmp_path)
    owner, loader = prepared()
    owner.load_state(tmp_path)
    assert_same(list(loader), list(batches))
