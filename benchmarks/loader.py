"""The loader beside torch's, on unchanged datasets."""

import hashlib
import itertools
import multiprocessing
import tempfile
import time

import torch
from harness import MIB, case, chart, loader_class, main, medians, own_footprint, run, table
from workloads import (
    COCO_SAMPLE,
    Constant,
    Records,
    augmented_folder,
    coco_dataset,
    coco_file,
    keep_as_list,
    write_jpegs,
)

import flatload

RECORDS = 2_000_000
BOTH = ("torch", "flatload")


@case
def records_epoch(name, workers):
    dataset = flatload.share(Records(RECORDS)) if name == "shared" else Records(RECORDS)
    loader = loader_class(name)(dataset, 256, shuffle=True, num_workers=workers)
    started = time.monotonic()
    batches = iter(loader)
    next(batches)
    first = time.monotonic()
    for _ in batches:
        pass
    ended = time.monotonic()
    return {"started": started, "ended": ended, "first": first - started, "rate": RECORDS / (ended - started)}


@case
def short_epochs(name):
    loader = loader_class(name)(Records(RECORDS), 8, shuffle=True, num_workers=4)
    for _ in range(2):
        started = time.monotonic()
        batches = iter(loader)
        next(batches)
        first = time.monotonic() - started
        for _ in itertools.islice(batches, 99):
            pass
        del batches
    return {"first": first}


@table
def records_memory():
    """2M dict records, shuffled, batch 256: peak footprint"""
    setups = ("torch", 0), ("torch", 4), ("flatload", 4), ("flatload", 8), ("shared", 4)
    outcomes = [run(records_epoch, *setup, watch=0.7) for setup in setups]
    drawn = {"torch's loader": outcomes[1], "flatload's loader": outcomes[2], "flatload, after share()": outcomes[4]}
    chart("One epoch over 2M records, 4 workers", drawn)
    alone, theirs, ours, more, shared = (outcome.peak() for outcome in outcomes)
    yield "torch, 0 workers", f"{alone / MIB:,.0f} MiB", "", "", None
    yield (
        "4 workers, over that",
        f"{theirs / alone:.2f}x",
        f"{ours / alone:.2f}x",
        "at most 1.25x",
        ours <= 1.25 * alone,
    )
    yield "the same after share()", "", f"{shared / alone:.2f}x", "at most 0.35x", shared <= 0.35 * alone
    further = (more - ours) / 4 / MIB
    yield (
        "a further worker",
        f"{(theirs - alone) / 4 / MIB:.0f} MiB",
        f"{further:.0f} MiB",
        "at most 25 MiB",
        further <= 25,
    )


@table
def records_speed():
    """2M dict records, shuffled, batch 256, 4 workers: time"""
    theirs, ours = medians(records_epoch, *((name, 4) for name in BOTH))
    yield speed_row("samples/s", theirs, ours, 2)
    extra = (ours["first"] - theirs["first"]) / RECORDS * 1e6
    yield (
        "first batch",
        f"{theirs['first']:.2f} s",
        f"{ours['first']:.2f} s, {extra:+.2f} µs a record",
        "at most +2.5 µs",
        extra <= 2.5,
    )
    theirs, ours = (result["first"] for result in medians(short_epochs, *zip(BOTH, strict=True)))
    yield (
        "first batch of a second short epoch",
        f"{theirs:.2f} s",
        f"{ours:.2f} s",
        "at most +0.3 s",
        ours - theirs <= 0.3,
    )


def speed_row(label, theirs, ours, target):
    ratio = ours["rate"] / theirs["rate"]
    return label, f"{theirs['rate']:,.0f}", f"{ours['rate']:,.0f}, {ratio:.2f}x", f"at least {target}x", ratio >= target


@case
def coco_epoch(name, workers, path):
    dataset = flatload.share(coco_dataset(path)) if name == "shared" else coco_dataset(path)
    loader = loader_class(name)(dataset, 16, shuffle=True, num_workers=workers, collate_fn=keep_as_list)
    started, sizes = time.monotonic(), []
    for step, _ in enumerate(loader, 1):
        if step % (len(loader) // 5) == 0:
            sizes.append(own_footprint())
    return {"started": started, "sampled": max(sizes)}


@table
def coco():
    """CocoDetection over 400,000 real annotations: peak footprint"""
    if not COCO_SAMPLE.exists():
        yield f"skipped: needs {COCO_SAMPLE}", "", "", "", None
        return
    with coco_file() as path:
        setups = ("torch", 0), ("torch", 4), ("flatload", 4), ("shared", 4)
        outcomes = [run(coco_epoch, *setup, path, watch=0.5) for setup in setups]
    alone, theirs, ours, shared = (max(outcome.peak(), outcome["sampled"]) for outcome in outcomes)
    yield "torch, 0 workers", f"{alone / MIB:,.0f} MiB", "", "", None
    yield (
        "4 workers, over that",
        f"{theirs / alone:.2f}x",
        f"{ours / alone:.2f}x",
        "at most 1.35x",
        ours <= 1.35 * alone,
    )
    yield "the same after share()", "", f"{shared / alone:.2f}x", "at most 0.6x", shared <= 0.6 * alone


def stack_in_place(dataset, size, batches, moments):
    """The least that a worker could do: make the samples, and stack them into the same two buffers each time."""
    torch.set_num_threads(1)
    buffers = torch.empty(size, *dataset[0][0].shape), torch.empty(size, dtype=torch.int64)
    for batch in batches:
        pictures, labels = zip(*(dataset[index] for index in range(batch * size, (batch + 1) * size)), strict=True)
        torch.stack(pictures, out=buffers[0])
        buffers[1].numpy()[:] = labels
        moments[batch] = time.monotonic()


@case
def cheap_samples(name, kind):
    dataset, size = (Constant(64 * 1000), 64) if kind == "large" else (range(32 * 20_000), 32)
    count = len(dataset) // size
    moments = multiprocessing.RawArray("d", count)
    if name == "bare":
        shares = [(dataset, size, range(worker, count, 2), moments) for worker in range(2)]
        workers = [multiprocessing.get_context("fork").Process(target=stack_in_place, args=share) for share in shares]
        started = time.monotonic()
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
    else:
        loader, started = loader_class(name)(dataset, size, num_workers=2), time.monotonic()
        moments = [time.monotonic() for _ in loader]
    seconds, (early, *_, late) = time.monotonic() - started, sorted(moments)[count // 10 : -count // 10 + 1]
    return {"rate": len(moments) / seconds, "running": 0.8 * count / (late - early)}


@table
def transport():
    """Nearly free samples, 2 workers: batches/s over a whole epoch"""
    theirs, bare, ours = medians(cheap_samples, *((name, "large") for name in ("torch", "bare", "flatload")), repeats=3)
    yield speed_row("3x224x224 float32, batch 64, beside torch", theirs, ours, 3)
    yield speed_row("the same, beside a bare loop in two processes", bare, ours, 0.9)
    running = ({"rate": one["running"]} for one in (bare, ours))
    yield speed_row("the same, without the epoch's first and last tenth", *running, 0.9)
    yield speed_row("ints, batch 32", *medians(cheap_samples, *((name, "ints") for name in BOTH), repeats=3), 8)


@case
def image_folder(name, root):
    dataset = augmented_folder(root)
    torch.manual_seed(0)
    digest, started = hashlib.sha256(), time.monotonic()
    for pictures, labels in loader_class(name)(dataset, 64, shuffle=True, num_workers=2):
        digest.update(pictures.numpy()[:, :, ::16, ::16].tobytes() + labels.numpy().tobytes())
    return {"rate": len(dataset) / (time.monotonic() - started), "digest": digest.hexdigest()}


@table
def jpegs():
    """ImageFolder of 3,200 JPEGs of 500x375, RandomResizedCrop, flip and Normalize, batch 64, 2 workers"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 3200)
        theirs, ours = medians(image_folder, *((name, root) for name in BOTH), repeats=3)
    yield speed_row("samples/s", theirs, ours, 1.1)
    same = theirs["digest"] == ours["digest"]
    yield "batches", "", "identical" if same else "different", "identical", same


if __name__ == "__main__":
    main()
