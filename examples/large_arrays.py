"""Arrays that are already in memory: no copies, no workers, and a shuffle that takes no memory.

python examples/large_arrays.py
"""

import time

import numpy as np

import flatload

if __name__ == "__main__":
    features = np.random.default_rng(0).integers(256, size=(2_000_000, 64), dtype=np.uint8)
    dataset = flatload.ArrayDataset(features=features, label=features[:, 0] > 127)
    loader = flatload.DataLoader(dataset, batch_size=2048, sampler=flatload.ShuffleSampler(dataset, seed=1))

    for epoch in range(2):
        started = time.monotonic()
        rows = sum(len(batch["label"]) for batch in loader)
        print(f"epoch {epoch}: {rows:,} rows at {rows / (time.monotonic() - started):,.0f} a second")
