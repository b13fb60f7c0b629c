"""What the suite runs on each platform. Usage: JOB [ARGUMENTS]. A job prints its result as a line of JSON."""

import contextlib
import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import flatload

MIB = 1 << 20
LEAKED = []


class Leaking:
    def __init__(self, length, seconds=0.0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        LEAKED.append(np.ones(MIB, np.uint8))
        time.sleep(self.seconds)
        return index


class Records:
    def __init__(self, length):
        self.rows = [{"path": f"images/{i:07d}.jpg", "label": i} for i in range(length)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]["label"], noise(index % 40)[0]


@flatload.shared_cache(max_bytes="4MiB")
def noise(seed):
    return np.random.default_rng(seed).integers(256, size=150_000, dtype=np.uint8)


def leak(name, seconds="0"):
    """1.2 GiB, with default options."""
    kind = flatload.DataLoader if name == "flatload" else torch.utils.data.DataLoader
    loader = kind(Leaking(1230, float(seconds)), 8, num_workers=2)
    assert torch.cat(list(loader)).tolist() == list(range(1230))
    return {"replaced": loader.stats().replacements if name == "flatload" else 0}


def large_batch(index):
    return torch.full((3, 1024, 1024), float(index))


def features():
    """Each feature once, against what it must give."""
    expected = [int(np.random.default_rng(i).integers(256, size=150_000, dtype=np.uint8)[0]) for i in range(40)]
    for dataset in (Records(8000), flatload.share(Records(8000))):
        loader = flatload.DataLoader(dataset, 100, sampler=range(0, 8000, 7), num_workers="auto")
        labels, values = (torch.cat(column).tolist() for column in zip(*loader, strict=True))
        assert labels == list(range(0, 8000, 7)) and values == [expected[label % 40] for label in labels]
    cache = noise.cache_info()
    assert cache.hits > cache.misses > 40 and 2 * MIB < cache.nbytes < 4 * MIB

    assert flatload.SharedDict({str(i): i for i in range(50_000)})["777"] == 777
    assert flatload.once_per_node(lambda: list(range(50_000)))[777] == 777

    loader = flatload.DataLoader(range(32), 8, num_workers=2, collate_fn=stack_large)
    assert [batch[:, 0, 0, 0].tolist() for batch in loader] == np.arange(32.0).reshape(4, 8).tolist()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", flatload.FlatloadWarning)
        loader, peak = flatload.DataLoader(Leaking(1600), 4, num_workers=2, memory_budget="200MiB"), 0
        before = loader.stats().footprint
        for step, batch in enumerate(loader):
            assert batch.tolist() == list(range(4 * step, 4 * step + 4))
            peak = max(peak, 0 if step % 45 else loader.stats().footprint)
    assert loader.stats().replacements and 50 * MIB < before < 1024 * MIB

    loader = flatload.DataLoader(Stuck(), 4, num_workers=2, seeding="sample", on_error="skip", sample_timeout=2)
    with warnings.catch_warnings(action="ignore"):
        assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7]
    assert "in __getitem__" in loader.stats().errors[0].message
    return {
        "warnings": [str(warning.message) for warning in caught],
        "user": os.geteuid(),
        "before": before / MIB,
        "added": (peak - before) / MIB,
    }


def stack_large(indices):
    return torch.utils.data.default_collate(list(map(large_batch, indices)))


class Stuck:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(999 * (index == 5))
        return index


def torchs_large_batches():
    with contextlib.suppress(RuntimeError):
        list(torch.utils.data.DataLoader(range(32), 8, num_workers=2, collate_fn=stack_large, timeout=30))
        return {"finished": True}
    return {"finished": False}


def rank(folder):
    """With no process group."""

    def build():
        time.sleep(1)
        return [os.getpid(), *range(50_000)]

    result = {
        "builder": flatload.once_per_node(build)[0],
        "shard": list(flatload.ShuffleSampler(100)),
        "workers": flatload.DataLoader(range(1), num_workers="auto").num_workers,
        "cores": sorted(os.sched_getaffinity(0)),
    }
    Path(folder, f"rank-{os.getpid()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
