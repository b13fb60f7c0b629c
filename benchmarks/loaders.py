"""flatload and its peers behind one signature. Each shuffles, and gives batches of torch tensors."""

import functools
import importlib.util
import os

import numpy as np
import torch
from harness import loader_class


def one_thread_each():
    """torch's loader does this for its workers. Without it their thread pools fight over the cores."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def torch_style(name, dataset, size, collate, workers, prefetch, **options):
    options = options or {"multiprocessing_context": "fork"}
    return loader_class(name)(
        dataset, size, True, num_workers=workers, collate_fn=collate, prefetch_factor=prefetch, **options
    )


def torchdata_loader(dataset, size, collate, workers, prefetch):
    from torchdata.stateful_dataloader import StatefulDataLoader

    options = {"collate_fn": collate, "prefetch_factor": prefetch, "snapshot_every_n_steps": 64}
    return StatefulDataLoader(dataset, size, shuffle=True, num_workers=workers, **options)


def as_arrays(collate, samples):
    """Grain sends numpy arrays through shared memory."""
    if collate is None:
        return [
            np.stack(field) if hasattr(field[0], "shape") else np.array(field) for field in zip(*samples, strict=True)
        ]
    return [field.numpy() for field in collate(samples)]


def grain_loader(dataset, size, collate, workers, prefetch, *, threads):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(dataset).shuffle(0).batch(size, batch_fn=functools.partial(as_arrays, collate))
    if threads:
        batches = batches.to_iter_dataset(grain.ReadOptions(workers, prefetch * workers))
    else:
        batches = batches.to_iter_dataset(grain.ReadOptions(0, 0))
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, prefetch))
    return batches.map(lambda batch: list(map(torch.from_numpy, batch)))


def spdl_loader(dataset, size, collate, workers, prefetch, *, threads):
    from spdl import dataloader

    if not threads:
        options = {"collate_fn": collate, "prefetch_factor": prefetch, "multiprocessing_context": "fork"}
        return dataloader.get_pytorch_dataloader(dataset, size, True, num_workers=workers, **options)

    def fetch(indices):
        return (collate or torch.utils.data.default_collate)([dataset[index] for index in indices])

    indices = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), size, drop_last=False)
    return dataloader.DataLoader(indices, preprocessor=fetch, num_threads=workers, buffer_size=prefetch)


_ALL = {
    "flatload, processes": functools.partial(torch_style, "flatload"),
    "torch, processes": functools.partial(torch_style, "torch"),
    "torchdata, processes": torchdata_loader,
    "Grain, processes": functools.partial(grain_loader, threads=False),
    "SPDL, processes": functools.partial(spdl_loader, threads=False),
    "flatload, threads": functools.partial(torch_style, "flatload", worker_method="thread"),
    "Grain, threads": functools.partial(grain_loader, threads=True),
    "SPDL, threads": functools.partial(spdl_loader, threads=True),
}
# Not every peer can be installed on a free-threaded Python.
LOADERS = {name: make for name, make in _ALL.items() if importlib.util.find_spec(name.partition(",")[0].lower())}
