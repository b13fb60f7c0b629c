"""The shared cache, beside zarr's own cache, `functools.lru_cache` and a `multiprocessing.Manager`'s dict.

The array is 1 GiB of float32 in blosc chunks of 1 MiB. Four workers read random rows of 4 KiB, in batches of 256.
It needs zarr 3, 5 GiB of free memory and 1 GiB of temporary disk space.
"""

import atexit
import functools
import io
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time

import numpy as np
from harness import MIB, case, main, medians, own_footprint, run, table

import flatload

GIB = 1024 * MIB
ROWS, COLUMNS, CHUNK_ROWS = 262_144, 1024, 256
CHUNKS = ROWS // CHUNK_ROWS


@functools.cache
def stored_array():
    import zarr

    path = tempfile.mkdtemp(suffix=".zarr")
    atexit.register(shutil.rmtree, path)
    array = zarr.create_array(
        path,
        shape=(ROWS, COLUMNS),
        chunks=(CHUNK_ROWS, COLUMNS),
        dtype="float32",
        compressors=zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
    )
    rng, step = np.random.default_rng(0), 32 * CHUNK_ROWS
    for start in range(0, ROWS, step):
        block = rng.integers(0, 4096, (step, COLUMNS), np.int16).astype(np.float32)  # A 12-bit sensor.
        block[:, 0] = np.arange(start, start + step)
        array[start : start + step] = block
    return path


class Rows:
    def __init__(self, path, kind, max_bytes):
        import zarr
        from zarr.experimental.cache_store import CacheStore

        store = zarr.storage.LocalStore(path)
        if kind == "zarr":
            store = CacheStore(store, cache_store=zarr.storage.MemoryStore(), max_size=2 * GIB)
        self.array = zarr.open_array(store)
        if kind == "flatload":
            self.array = flatload.CachedArray(self.array, max_bytes=max_bytes)
        self.chunk = functools.lru_cache(CHUNKS)(self.read_chunk) if kind == "lru_cache" else None

    def read_chunk(self, number):
        return self.array[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS]

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.chunk(index // CHUNK_ROWS)[index % CHUNK_ROWS] if self.chunk else self.array[index]


def epochs_over(dataset, rows):
    """A function that reads this many random rows through the same four workers, and checks each."""
    rng, order = np.random.default_rng(1), [0] * rows
    loader = flatload.DataLoader(dataset, batch_size=256, sampler=order, num_workers=4, persistent_workers=True)

    def epoch():
        wanted = rng.integers(0, ROWS, rows)
        order[:] = wanted.tolist()
        started = time.perf_counter()
        got = np.concatenate([batch[:, 0].numpy().copy() for batch in loader])
        seconds = time.perf_counter() - started
        np.testing.assert_array_equal(got, wanted)
        return rows / seconds

    return epoch


@case
def warm_rate(path, kind, rows):
    dataset = Rows(path, kind, "auto")
    for index in range(0, ROWS, CHUNK_ROWS):  # Before the fork, so that every worker's copy of zarr's cache is full.
        dataset[index]
    epoch = epochs_over(dataset, rows)
    epoch()
    return {"rate": epoch()}


@case
def fill(path, kind, max_bytes, rows):
    import zarr

    dataset = Rows(path, kind, max_bytes)
    with tempfile.TemporaryFile("ab") as decodes:
        read = zarr.Array.__getitem__

        def counted(array, index):
            os.write(decodes.fileno(), b".")
            return read(array, index)

        zarr.Array.__getitem__ = counted
        epoch = epochs_over(dataset, rows)
        before, started = own_footprint(), time.monotonic()
        epoch()
        count = os.fstat(decodes.fileno()).st_size
    return {"started": started, "before": before, "after": own_footprint(), "decodes": count / CHUNKS}


def added(outcome):
    return max(outcome.peak(), outcome["after"]) - outcome["before"]


@table
def speed():
    """The cache holds the whole array: warm rows/s"""
    path = stored_array()
    bare, theirs, ours = medians(warm_rate, (path, "none", 4096), (path, "zarr", 4096), (path, "flatload", ROWS))
    ratio = ours["rate"] / theirs["rate"]
    shown = f"{ours['rate']:,.0f}"
    yield "Beside no cache", f"{bare['rate']:,.0f}", f"{shown} ({ours['rate'] / bare['rate']:.0f}x)", "", None
    yield "Beside zarr's CacheStore", f"{theirs['rate']:,.0f}", f"{shown} ({ratio:.0f}x)", "at least 40x", ratio >= 40


@table
def memory():
    """The peak footprint that loading adds, workers included"""
    path = stored_array()
    theirs, ours = (run(fill, path, kind, "auto", 65_536, watch=0.2) for kind in ("lru_cache", "flatload"))
    yield (
        "It holds the whole array",
        f"lru_cache in each worker: {added(theirs) / GIB:.2f} GiB",
        f"{added(ours) / GIB:.2f} GiB",
        "at most 1.15 GiB",
        added(ours) <= 1.15 * GIB,
    )
    yield "Decodes per chunk", f"{theirs['decodes']:.2f}", f"{ours['decodes']:.2f}", "1", ours["decodes"] == 1

    limit = GIB // 4
    bare, ours = (added(run(fill, path, kind, limit, 8192, watch=0.2)) for kind in ("none", "flatload"))
    yield (
        "max_bytes is 256 MiB",
        f"workers with no cache: {bare / MIB:.0f} MiB",
        f"{ours / MIB:.0f} MiB",
        f"at most {(1.1 * limit + bare) / MIB:.0f} MiB",
        ours <= 1.1 * limit + bare,
    )


class Noise:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return np.random.default_rng(index).integers(0, 256, (3, 96, 96), np.uint8), index


@case
def shuffled_epochs():
    samples = Noise()
    dataset = flatload.CachedDataset(samples, max_bytes=len(samples) * samples[0][0].nbytes // 2)
    loader = flatload.DataLoader(dataset, batch_size=256, shuffle=True, num_workers=4)
    lru = functools.lru_cache(len(samples) // 2)(int)
    hits = []
    for _ in range(8):
        for _, indices in loader:
            for index in indices.tolist():
                lru(index)
        hits.append((dataset.cache_info().hits, lru.cache_info().hits))
    ours, theirs = np.diff(hits, axis=0).T / len(samples)
    return {"ours": ours.mean(), "worst": ours.min(), "lru": theirs.mean()}


@table
def eviction():
    """CachedDataset with max_bytes at half of 4,000 shuffled images: hits in epochs 2 to 8"""
    rates = run(shuffled_epochs)
    ours = f"{rates['ours']:.1%} (worst epoch {rates['worst']:.1%})"
    yield "Hits", f"LRU, on the same order: {rates['lru']:.1%}", ours, "at least 45%", rates["worst"] >= 0.45


class Photos:
    def __init__(self):
        from PIL import Image

        coarse = np.random.default_rng(0).integers(0, 256, (47, 63, 3), np.uint8)
        self.file = io.BytesIO()
        Image.fromarray(coarse).resize((500, 375)).save(self.file, "JPEG", quality=90)

    def __getitem__(self, index):
        import torch
        from PIL import Image

        return torch.from_numpy(np.array(Image.open(self.file))), index


def managed_numbers():
    return multiprocessing.Manager().dict({number: number for number in range(500)})


@case
def read_time(kind):
    read = {
        "lru_cache": lambda: functools.lru_cache(None)(abs),
        "Manager": lambda: managed_numbers().__getitem__,
        "shared_cache": lambda: flatload.shared_cache(abs),
        "decode": lambda: Photos().__getitem__,
        "CachedDataset": lambda: flatload.CachedDataset(Photos()).__getitem__,
    }[kind]()
    rounds = []
    for _ in range(6):
        started = time.perf_counter()
        for index in range(500):
            read(index)
        rounds.append(time.perf_counter() - started)
    return {"us": statistics.median(rounds[1:]) / 500 * 1e6}  # The first round fills the cache.


@table
def hit():
    """The cost of a hit in one process, in microseconds"""
    kinds = "lru_cache", "Manager", "shared_cache", "decode", "CachedDataset"
    lru, manager, number, decode, photo = (one["us"] for one in medians(read_time, *([kind] for kind in kinds)))
    ratio = number / manager
    yield "A number", f"Manager().dict(): {manager:.1f}", f"{number:.1f} ({ratio:.2f}x)", "at most 0.2x", ratio <= 0.2
    yield "A number", f"lru_cache, unshared: {lru:.2f}", f"{number:.1f} ({number / lru:.0f}x)", "", None
    yield "A 500x375 photo", f"decoding the JPEG: {decode:,.0f}", f"{photo:.0f} ({photo / decode:.2f}x)", "", None


if __name__ == "__main__":
    main()
