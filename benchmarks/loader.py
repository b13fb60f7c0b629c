"""The loader beside torch's, on unchanged datasets."""

import hashlib
import multiprocessing
import tempfile
import time

import torch
from harness import MIB, case, chart, loader_class, main, medians, run, table, timing
from workloads import Constant, Records, augmented_folder, write_jpegs

import flatload
from flatload.distributed.cores import rank_cores

BOTH = ("torch", "flatload")


def pairs(function, *arguments, watch=0.0):
    return medians(function, *((name, *arguments) for name in BOTH), repeats=5, watch=watch, forked=not watch)


def time_rows(label, theirs, ours, most):
    """`most` is the largest share of torch's time that meets the target."""
    for name, words, limit in (("seconds", "wall time", most), ("processor", "processor time", 1)):
        ratio = ours.over(theirs, name)
        cells = f"{theirs[name]:.2f} s", f"{ours[name]:.2f} s, {ratio}"
        yield f"{label}: {words}", *cells, f"at most {limit:.2f}x", ratio <= limit


@case
def records_epoch(name, workers, count):
    dataset = flatload.share(Records(count)) if name == "shared" else Records(count)
    with timing() as times:
        for _ in loader_class(name)(dataset, 256, shuffle=True, num_workers=workers):
            pass
    return times


@table
def records():
    """2M dict records, shuffled, batch 256, 4 workers: peak footprint, in single runs. The time is for 1M."""
    setups = ("torch", 0), ("torch", 4), ("flatload", 4), ("flatload", 8), ("shared", 4)
    outcomes = [run(records_epoch, *setup, 2_000_000, watch=0.5) for setup in setups]
    drawn = {"torch's loader": outcomes[1], "flatload's loader": outcomes[2], "flatload, after share()": outcomes[4]}
    chart("One epoch over 2M records, 4 workers", drawn)
    alone, theirs, ours, more, shared = (outcome.peak() / MIB for outcome in outcomes)
    yield "torch, 0 workers", f"{alone:,.0f} MiB", "", "", None
    yield "4 workers, over that", f"{theirs / alone:.2f}x", f"{ours / alone:.2f}x", "1.25x", ours <= 1.25 * alone
    yield "the same after share()", "", f"{shared / alone:.2f}x", "0.35x", shared <= 0.35 * alone
    further = (more - ours) / 4
    yield "a further worker", f"{(theirs - alone) / 4:.0f} MiB", f"{further:.0f} MiB", "25 MiB", further <= 25
    yield from time_rows("an epoch", *pairs(records_epoch, 4, 1_000_000), 0.5)


@case
def many_epochs(name):
    loader = loader_class(name)(Records(20 * 32), 32, shuffle=True, num_workers=2)
    with timing() as times:
        for _ in range(200):
            for _ in loader:
                pass
    return times


@table
def short_epochs():
    """200 epochs of 20 batches of 32 records, each with 2 new workers"""
    yield from time_rows("200 epochs", *pairs(many_epochs), 1)


@case
def cheap_samples(name, kind):
    dataset, size = (Constant(64 * 300), 64) if kind == "large" else (range(32 * 5000), 32)
    with timing() as times:
        for _ in loader_class(name)(dataset, size, num_workers=2):
            pass
    return times


@table
def transport():
    """Nearly free samples, 2 workers: one epoch"""
    yield from time_rows("300 batches of 64x3x224x224 float32", *pairs(cheap_samples, "large"), 1 / 3.5)
    yield from time_rows("5,000 batches of 32 ints", *pairs(cheap_samples, "ints"), 1 / 4)


class Clips:
    def __len__(self):
        return 32 * 32

    def __getitem__(self, index):
        time.sleep(0.008)
        return torch.full((4, 3, 128, 128), float(index))


@case
def clips_epoch(name, step, has_own_collate):
    with timing() as times:
        for _ in loader_class(name)(Clips(), 32, num_workers=4, collate_fn=torch.stack if has_own_collate else None):
            time.sleep(step)
    return times


@table
def large_batches():
    """Batches of 24 MiB whose samples take 8 ms to read, 4 workers: peak footprint"""
    for label, *arguments in (("no model", 0, False), ("a step of 0.1 s", 0.1, False), ("own collate_fn", 0, True)):
        theirs, ours = pairs(clips_epoch, *arguments, watch=0.01)
        ratio = ours.over(theirs, "peak")
        yield label, f"{theirs['peak'] / MIB:.0f} MiB", f"{ours['peak'] / MIB:.0f} MiB, {ratio}", "1.00x", ratio <= 1


def train_briefly(name):
    torch.set_num_threads(1)
    weights = torch.rand(160, 160)
    for _ in loader_class(name)(range(32 * 2000), 32, num_workers=2):
        weights @ weights


@case
def ranks_on_all_cores(name):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=train_briefly, args=(name,)) for _ in range(rank_cores())]
    with timing() as times:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    return times


@table
def busy_cores():
    """A rank on each core, each with 2 workers and steps of a fraction of a millisecond, at which waiting spins"""
    yield from time_rows("2,000 steps", *pairs(ranks_on_all_cores), 1)


@case
def image_folder(name, root):
    dataset, digest = augmented_folder(root), hashlib.sha256()
    torch.manual_seed(0)
    with timing() as times:
        for pictures, labels in loader_class(name)(dataset, 64, shuffle=True, num_workers=2):
            digest.update(pictures.numpy()[:, :, ::16, ::16].tobytes() + labels.numpy().tobytes())
    return times | {"digest": digest.hexdigest()}


@table
def jpegs():
    """ImageFolder of 1,920 JPEGs of 500x375, RandomResizedCrop, flip and Normalize, batch 64, 2 workers"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 1920)
        theirs, ours = pairs(image_folder, root)
    yield from time_rows("an epoch", theirs, ours, 1)
    same = theirs["digest"] == ours["digest"]
    yield "batches", "", "identical" if same else "different", "identical", same


if __name__ == "__main__":
    main()
