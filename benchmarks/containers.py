"""Shared containers, direct indexing and ShuffleSampler, beside their peers."""

import itertools
import os
import pickle
import time

import numpy as np
from harness import MIB, case, loader_class, main, medians, own_footprint, run, table
from workloads import generate_records

import flatload
from flatload.memory.heap import trim
from flatload.memory.usage import kernel_fields

READS = 500_000


class PickledBytesList:
    """The usual home-made cure: one buffer of pickles, and one array of where each ends."""

    def __init__(self, items):
        blobs = [pickle.dumps(item, protocol=-1) for item in items]
        self.ends = np.cumsum([0, *map(len, blobs)])
        self.data = np.frombuffer(b"".join(blobs), np.uint8)

    def __getitem__(self, index):
        return pickle.loads(memoryview(self.data[self.ends[index] : self.ends[index + 1]]))


class ArrowList:
    def __init__(self, items):
        import pyarrow

        self.array = pyarrow.array(items)
        pyarrow.default_memory_pool().release_unused()

    def __getitem__(self, index):
        return self.array[index].as_py()


def measure(build, keys):
    """A container's size, and the time to build it and to read one random item."""
    build(10)  # Imports and other one-off costs.
    trim()
    before, started = own_footprint(), time.perf_counter()
    container = build(None)
    built = time.perf_counter() - started
    trim()
    size, rounds = own_footprint() - before, []
    for _ in range(3):
        started = time.perf_counter()
        for key in keys:
            container[key]
        rounds.append((time.perf_counter() - started) / len(keys))
    return {"build": built, "size": size / MIB, "read": min(rounds) * 1e9}


def random_ints(limit, count):
    return np.random.default_rng(0).integers(limit, size=count).tolist()


@case
def record_list(name, count):
    kind = {"flatload": flatload.SharedList, "pickled": PickledBytesList, "pyarrow": ArrowList}[name]
    return measure(lambda few: kind(generate_records(few or count)), random_ints(count, READS))


@case
def int_list(name, count):
    import cstl

    kind, items = flatload.SharedList if name == "flatload" else cstl.VecInt, list(range(count))
    return measure(lambda few: kind(items[:few] if few else items), random_ints(count, READS))


@case
def int_dict(name, count):
    import cstl

    kind = flatload.SharedDict if name == "flatload" else cstl.MapIntInt
    keys = np.random.default_rng(1).choice(2**31 - 1, count, replace=False)
    items = dict(zip(keys.tolist(), range(count), strict=True))
    return measure(lambda few: kind({1: 1} if few else items), keys[random_ints(count, READS)].tolist())


def row(label, name, unit, theirs, ours, most):
    """`most` is the largest ratio of ours to theirs that meets the target."""
    ratio = ours[name] / theirs[name]
    digits = 0 if unit == "ns" else 1
    shown = (f"{result[name]:,.{digits}f} {unit}" for result in (theirs, ours))
    target = f"at most {most:.2f}x" if most else ""
    return label, next(shown), f"{next(shown)}, {ratio:.2f}x", target, ratio <= most if most else None


@table
def records():
    """A list of 2M records"""
    pickled, arrow, ours = medians(
        record_list, *((name, 2_000_000) for name in ("pickled", "pyarrow", "flatload")), repeats=3
    )
    for label, theirs in (("pickled-bytes list", pickled), ("pyarrow", arrow)):
        yield row(f"random read, {label}", "read", "ns", theirs, ours, 1)
        yield row(f"size, {label}", "size", "MiB", theirs, ours, 1)
        yield row(f"build, {label}", "build", "s", theirs, ours, None)


@table
def ints():
    """A list of 24M ints and a dict of 6M, beside cstl"""
    theirs, ours = medians(int_list, ("cstl", 24_000_000), ("flatload", 24_000_000))
    yield row("list: random read", "read", "ns", theirs, ours, 1 / 1.5)
    yield row("list: size", "size", "MiB", theirs, ours, 1.01)
    theirs, ours = medians(int_dict, ("cstl", 6_000_000), ("flatload", 6_000_000), repeats=3)
    yield row("dict: random lookup", "read", "ns", theirs, ours, 1)
    yield row("dict: size", "size", "MiB", theirs, ours, 0.5)
    yield row("dict: build", "build", "s", theirs, ours, 1)


@case
def generated(kind, count):
    build = {
        "records": lambda count: flatload.SharedList(generate_records(count)),
        "ints": lambda count: flatload.SharedList(range(count)),
        "dict": lambda count: flatload.SharedDict((key * 48271 % (2**31 - 1), key) for key in range(count)),
    }[kind]
    return measure(lambda few: build(few or count), [0])


@table
def scaling():
    """Ten times the items, built from a generator: time and size beside the smaller container's"""
    for kind, count in (("records", 2_000_000), ("ints", 24_000_000), ("dict", 6_000_000)):
        small, large = (run(generated, kind, size) for size in (count // 10, count))
        yield row(f"{kind}: build", "build", "s", small, large, None)
        yield row(f"{kind}: size", "size", "MiB", small, large, None)


@case
def tensor_rows(name):
    import torch
    from tensordict import TensorDict

    rows, size = 5_000_000, 2048
    features, labels = torch.ones(rows, 142, dtype=torch.uint8), torch.ones(rows, 3, dtype=torch.uint8)
    dataset, table = torch.utils.data.TensorDataset(features, labels), TensorDict({"x": features, "y": labels}, [rows])

    def by_hand():
        for chosen in torch.randperm(rows).split(size):
            yield features.index_select(0, chosen), labels.index_select(0, chosen)

    epoch = {
        "torch": lambda: itertools.islice(torch.utils.data.DataLoader(dataset, size, shuffle=True), 400),
        "tensordict": lambda: (table[chosen].values() for chosen in torch.randperm(rows).split(size)),
        "by hand": by_hand,
        "flatload": lambda: flatload.DataLoader(dataset, size, shuffle=True),
    }[name]
    rates = []
    for _ in range(1 if name == "torch" else 5):
        started = time.perf_counter()
        rates.append(sum(len(batch) for batch, _ in epoch()) / (time.perf_counter() - started))
    return {"rate": np.median(rates) / 1e6}


@table
def direct_indexing():
    """TensorDataset, 5M rows of 142 + 3 bytes, batch 2048, shuffled: million rows/s"""
    peers = {"torch": 50, "tensordict": None, "by hand": 0.8}
    *results, ours = (result["rate"] for result in medians(tensor_rows, *([name] for name in [*peers, "flatload"])))
    for (name, least), theirs in zip(peers.items(), results, strict=True):
        target, met = (f"at least {least}x", ours >= least * theirs) if least else ("", None)
        yield name, f"{theirs:.2f}", f"{ours:.2f}, {ours / theirs:.2f}x", target, met


@case
def tensor_rows_with_workers(name, rows, split):
    import torch

    dataset = torch.utils.data.TensorDataset(*(torch.ones(rows, width, dtype=torch.uint8) for width in (142, 3)))
    dataset = torch.utils.data.random_split(dataset, [0.9, 0.1])[0] if split else dataset
    loader = loader_class(name)(dataset, 2048, shuffle=True, num_workers=2)
    next(iter(loader_class(name)(range(1), num_workers=1)))  # Imports.
    before, started = own_footprint(), time.perf_counter()
    count = sum(len(batch) for batch, _ in loader)
    rate, steps = count / (time.perf_counter() - started) / 1e6, enumerate(loader if name == "flatload" else ())
    added = max((own_footprint() - before for step, _ in steps if step % (len(loader) // 8) == 1), default=0)
    return {"rate": rate, "added": added / MIB}


@table
def direct_indexing_with_workers():
    """TensorDataset, rows of 142 + 3 bytes, batch 2048, shuffled, 2 workers"""
    for split in (False, True):
        setups = ("torch", 5_000_000, split), ("flatload", 5_000_000, split), ("flatload", 20_000_000, split)
        theirs, ours, larger = medians(tensor_rows_with_workers, *setups)
        label, ratio = "after random_split, " * split, ours["rate"] / theirs["rate"]
        figures = f"{theirs['rate']:.2f}", f"{ours['rate']:.2f}, {ratio:.1f}x"
        yield f"{label}5M rows: million rows/s", *figures, "at least 15x", ratio >= 15
        slope = (larger["added"] - ours["added"]) * MIB / (15_000_000 * (0.9 if split else 1))
        figure = f"{ours['added']:.0f} MiB; {larger['added']:.0f} MiB: {slope:.1f} bytes a row"
        yield f"{label}memory added at 5M rows; 20M", "", figure, "the shuffle's 4 bytes a row", slope < 4.5


@case
def shuffle(name, rows):
    import torch

    list(flatload.DataLoader(range(1)))  # Imports.
    dataset = flatload.ArrayDataset(torch.zeros(1, dtype=torch.uint8).expand(rows))
    before, started = kernel_fields(os.getpid(), "status")["VmRSS"], time.perf_counter()
    if name == "torch":
        next(iter(torch.utils.data.DataLoader(dataset, 2048, shuffle=True)))
    else:
        next(iter(flatload.DataLoader(dataset, 2048, sampler=flatload.ShuffleSampler(rows))))
    first, peak = time.perf_counter() - started, kernel_fields(os.getpid(), "status")["VmHWM"] - before
    started = time.perf_counter()
    count = sum(map(len, itertools.islice(flatload.ShuffleSampler(rows)._batches(2048, False), 10_000)))
    return {"first": first, "memory": peak / MIB, "rate": count / (time.perf_counter() - started) / 1e6}


@table
def shuffle_sampler():
    """shuffle=True under torch over 100M rows, and ShuffleSampler over 1,000M"""
    lengths = 10**9, 2**27 + 1, 2**40 + 1
    theirs, *ours = medians(shuffle, ("torch", 10**8), *(("flatload", rows) for rows in lengths))
    yield (
        "memory",
        f"{theirs['memory']:,.0f} MiB",
        f"{ours[0]['memory']:.1f} MiB",
        "under 32 MiB",
        ours[0]["memory"] < 32,
    )
    yield "first batch", f"{theirs['first']:.1f} s", f"{ours[0]['first']:.3f} s", "under 0.1 s", ours[0]["first"] < 0.1
    for rows, result in zip(lengths, ours, strict=True):
        yield f"index blocks, {rows:,} rows", "", f"{result['rate']:.0f}M rows/s", "at least 15M", result["rate"] >= 15


if __name__ == "__main__":
    main()
