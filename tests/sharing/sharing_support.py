from support.datasets import as_list
from support.oracle import same_as_torch

N = 6000


def shared_paths(loader):
    return sorted(part.path for part in loader.stats().shared)


def compare(dataset, shared=("dataset.records",), **options):
    """Two passes over each of 150 samples, in each of two epochs."""
    order = [*range(0, 600, 4)] * 2
    options = {"sampler": order, "batch_size": 25, "num_workers": 2, "collate_fn": as_list, **options}
    assert shared_paths(same_as_torch(dataset, copies=False, **options)) == sorted(shared)
