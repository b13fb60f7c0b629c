"""Other loaders, on the nearly free samples of loader.py, all with the same number of workers."""

import time

from harness import MIB, case, main, medians, run, table
from loaders import LOADERS, one_thread_each
from workloads import Constant, Records

WORKLOADS = {
    "records": lambda: (Records(500_000), 256, 4),
    "large": lambda: (Constant(64 * 300), 64, 2),
}


@case
def epoch(name, workload):
    one_thread_each()
    dataset, size, workers = WORKLOADS[workload]()
    loader, first = LOADERS[name](dataset, size, None, workers, 2), None
    started = time.monotonic()
    for _ in loader:
        first = first or time.monotonic() - started
    return {"started": started, "first": first, "rate": len(dataset) / (time.monotonic() - started)}


def compare(workload, *, memory=False):
    results = medians(epoch, *((name, workload) for name in LOADERS))
    for name, result in zip(LOADERS, results, strict=True):
        shown = f"{result['rate']:,.0f}/s, first batch {result['first']:.2f} s"
        if memory:
            shown += f", {run(epoch, name, workload, watch=0.3).peak() / MIB:,.0f} MiB"
        cells = ("", shown) if name.startswith("flatload") else (shown, f"{results[0]['rate'] / result['rate']:.2f}x")
        yield name, *cells, "", None


@table
def records():
    """500,000 dict records, batch 256, 4 workers: samples/s over an epoch, and peak footprint"""
    yield from compare("records", memory=True)


@table
def large():
    """Nearly free 3x224x224 float32 samples, 300 batches of 64, 2 workers: samples/s over an epoch"""
    yield from compare("large")


if __name__ == "__main__":
    main()
