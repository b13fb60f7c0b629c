"""Random rows of a compressed zarr array. Each chunk is decoded once, for all workers and epochs.

python examples/zarr_cache.py
"""

import tempfile
import time

import numpy as np
import zarr

import flatload


class Rows:
    def __init__(self, path):
        self.array = flatload.CachedArray(zarr.open(path, mode="r"), max_bytes="256MiB")

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        store = zarr.open(path, mode="w", shape=(16_384, 1024), chunks=(256, 1024), dtype="float32")
        store[:] = np.random.default_rng(0).integers(100, size=store.shape)

        dataset = Rows(path)
        loader = flatload.DataLoader(dataset, batch_size=256, shuffle=True, num_workers=2)
        for epoch in range(2):
            started = time.monotonic()
            rate = sum(len(rows) for rows in loader) / (time.monotonic() - started)
            print(f"epoch {epoch}: {rate:,.0f} rows/s, {dataset.array.cache_info().misses} chunks decoded so far")
