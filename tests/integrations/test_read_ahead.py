"""A state is as of the batch that the training loop has, however far its wrappers have read ahead."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import flatload

CPU = torch.device("cpu")
SAMPLES = [(torch.zeros(3, 1, 1), number) for number in range(5)]


def pygs(loader):
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyG can't be imported with this torch")
    return pytest.importorskip("torch_geometric.loader").PrefetchLoader(loader, CPU)


def timms(loader):
    return pytest.importorskip("timm.data.loader").PrefetchLoader(loader, device=CPU)


def rays(loader):
    return pytest.importorskip("ray.train.torch.train_loop_utils")._WrappedDataLoader(loader, CPU, False)


def four_deep(loader):
    return pygs(pygs(pygs(pygs(loader))))


def numbers(batches, most=None):
    """Ray's wrapper begins again at each `iter()`, which `islice` would call."""
    return [batch[1].item() for batch in itertools.islice(iter(batches.__next__, None), most)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [pygs, four_deep, timms, rays])
def test_after_a_peek_and_at_every_step_of_two_epochs(wrap, workers):
    def build():
        return flatload.DataLoader(SAMPLES, num_workers=workers, persistent_workers=bool(workers))

    wrapper, resumed = wrap(loader := build()), wrap(build())
    for _ in range(2):
        next(iter(loader))
        for taken, _ in enumerate(wrapper, 1):
            flatload.load_state_dict(resumed, state := flatload.state_dict(wrapper))
            assert state["delivered"] == taken
            assert numbers(iter(resumed)) == list(range(taken % 5, 5))


def test_an_endless_iterator_that_was_begun_before_its_wrapper():
    class Endless(DataLoader):
        def __iter__(self):
            self.batches = vars(self).get("batches") or super().__iter__()
            return itertools.islice(self.batches, 3)

    flatload.install()
    wrapper = pygs(loader := Endless(range(100)))
    next(iter(loader))
    steps = [(batch.item() + 1, flatload.state_dict(wrapper)["delivered"]) for _ in range(2) for batch in wrapper]
    assert steps == [(taken, taken) for taken in range(2, 8)]


def test_a_wrapper_whose_reads_were_not_counted_is_refused():
    class Eager(type(pygs(None))):
        def __iter__(self):
            return iter(list(self.loader))

    next(iter(wrapper := Eager(flatload.DataLoader(SAMPLES), CPU)))
    with pytest.raises(flatload.FlatloadError, match="an __iter__ that flatload doesn't know"):
        flatload.state_dict(wrapper)


def test_the_state_of_a_loader_that_skips_is_that_of_its_source(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    flatload.install()
    batches = iter(loader := accelerator.prepare(DataLoader(SAMPLES)))
    assert numbers(batches, 2) == [0, 1]
    accelerator.save_state(tmp_path)
    batches.close()
    accelerator.load_state(tmp_path)
    batches = iter(skipping := accelerator.skip_first_batches(loader, 2))
    assert numbers(batches, 1) == [2] and flatload.state_dict(skipping)["delivered"] == 3
