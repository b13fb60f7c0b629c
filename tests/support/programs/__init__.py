"""A generator of programs. A seed picks one entry from each table, and the result runs under either loader.

To add a kind of record, a container or a way of reading or writing, enter it in its table. A program must yield the
same each time under torch's loader, so an entry has to avoid the traits with which it wouldn't.
"""

import dataclasses
import gc
import random
import warnings
import zlib

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from support.programs import datasets
from support.programs.datasets import CHANGES, CONTAINERS, HOLDERS, READS, WRITES, Rows, Stream
from support.programs.records import choose_shape, describe, make_records, parts, spell, weigh
from support.programs.tables import Table

START_METHODS, STYLES, EXTRAS = Table(), Table(), Table()
START_METHODS.add("fork", None, 80, gives="fork")
START_METHODS.add("forkserver", None, 15)
START_METHODS.add("spawn", None, 0.3)  # Each worker takes seconds to import torch.

STYLES.add("map", lambda rows, order: rows, 8)
STYLES.add("Subset", lambda rows, order: Subset(rows, range(len(rows))))
STYLES.add("ConcatDataset", lambda rows, order: ConcatDataset([rows, rows]))
STYLES.add("stream", Stream, 2, needs="iterable", gives="stream")

EXTRAS.add("nothing", None, 4)
EXTRAS.add("a collection in the trainer", None)
EXTRAS.add("writes in the trainer", None, 2, needs="writes")
EXTRAS.add("writes in worker_init_fn", None, needs="writes")

_HOT = 12
"""The first records are read again and again, so that samples show earlier writes."""


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    traits: frozenset
    shape: str | tuple
    count: int
    container: str
    holder: str
    style: str
    read: str
    write: str
    change: str | None
    write_period: int
    extra: str
    start_method: str
    workers: int
    persistent: bool
    epochs: int
    samples: int
    batch_size: int

    def __str__(self):
        write = " ".join(filter(None, [self.write, self.change, self.write_period > 1 and "(some samples)"]))
        return (
            f"seed {self.seed}: {self.count:,} x {spell(self.shape)} in {self.container}; other holder: {self.holder}; "
            f"style: {self.style}; read: {self.read}; write: {write}; besides: {self.extra}; {self.start_method}, "
            f"{self.workers} {'persistent ' * self.persistent}workers, {self.epochs} x {self.samples:,} samples"
        )


def generate(seed, mib=None):
    """The program of a seed. Its records take about `mib` MiB, or by default just enough to be shared."""
    rng, traits = random.Random(seed), set() if mib else {"small"}
    method = START_METHODS.choose(rng, traits)
    shape = choose_shape(rng, traits)
    examples, _ = make_records(shape, 28, "fork" in traits)
    traits |= _traits_of(examples[0])
    container, holder, style, read, write = (
        t.choose(rng, traits) for t in (CONTAINERS, HOLDERS, STYLES, READS, WRITES)
    )
    change = CHANGES.choose(rng, traits) if "changes" in traits else None
    traits |= {"writes"} if WRITES[write].make else set()
    extra = EXTRAS.choose(rng, traits)

    workers = rng.choice((2, 3, 4, 4, 6, 8) if mib else (1, 1, 2, 2, 2, 3))
    persistent = rng.random() < 0.5
    epochs = rng.choice((2, 3) if persistent else (1, 1, 1, 2))
    if method != "fork":
        # These workers share the memory of tensors, so several that wrote to it would race.
        workers = 1 if method == "spawn" or "writes_tensors" in traits else min(workers, 3 if mib else 2)
        epochs = 1 if not persistent and (mib or method == "spawn") else epochs

    size, tensors, objects = weigh(examples)
    is_copied = method != "fork" or "slow_to_make" in traits  # That takes long, and most of all for tensors.
    count = (mib or 3) * 2**20 / size / (4 if mib and is_copied else 1)
    count = min(count, 10_000 * (mib or 3))
    if tensors and is_copied:
        count = min(count, 100 * (mib or 5) / tensors)
    count = max(int(count), 400) // 10 * 10
    microseconds = (15 + 3 * objects + tensors * (600 if "sent" in traits or read == "copies" else 10)) * epochs
    samples = min(int(6000 * mib / microseconds / (2 if "writes" in traits else 1)), count) if mib else 48
    return Program(
        *(seed, frozenset(traits), shape, count, container, holder, style, read, write, change),
        write_period=rng.choice((1, 1, 5)) if "writes" in traits else 1,
        extra=extra,
        start_method=method,
        workers=workers,
        persistent=persistent,
        epochs=epochs,
        samples=samples,
        batch_size=rng.choice((16, 64) if mib else (3, 8)),
    )


def _traits_of(record):
    inside = list(parts(record))
    changes = {name for name, one in CHANGES.items() if any(isinstance(part, one.make.kinds) for part in inside)}
    flags = {"changeable": changes, "weakly_referable": type(record).__weakrefoffset__}
    return changes | {type(part).__name__ for part in inside} | {name for name, flag in flags.items() if flag}


def _build(program):
    """The dataset, and what the training process holds besides."""
    records, pixels = make_records(program.shape, program.count, "fork" in program.traits)
    count = program.count * 4 // 5 if "split" in program.traits else program.count
    rows, locate = CONTAINERS[program.container].make(records[:count])
    other = HOLDERS[program.holder].make(records)
    dataset = Rows(
        rows=rows,
        locate=locate,
        count=count,
        pixels=pixels,
        other=other if "other" in program.traits else None,
        read=READS[program.read].make,
        write=WRITES[program.write].make,
        change=program.change and CHANGES[program.change].make,
        write_period=program.write_period,
        scan_period=max(program.samples // 2, 16),
    )
    return dataset, other


def _write_to_the_first(dataset):
    for j in range(0, _HOT, 2):
        dataset.step += 1
        dataset.write(dataset, j)


def _initialise(worker):
    dataset = get_worker_info().dataset
    while not isinstance(dataset, Rows):
        dataset = getattr(dataset, "source", None) or getattr(dataset, "dataset", None) or dataset.datasets[0]
    _write_to_the_first(dataset)


def _collate_records(samples):
    seen = {}
    return [[j, describe(record, seen=seen), *rest] for j, record, *rest in samples]


def run(program, loader_class, at_peak=lambda: None):
    """Return what the program yields from fresh data, as lines of text, and whether the loader shared any.

    `at_peak` is called once the data is built, and at the last batch of each epoch. For a stream it is also called
    in each of the last rounds of batches.
    """
    rows, _held = _build(program)
    rng, small = random.Random(program.seed), "small" in program.traits
    hot = 0.7 if small else 0.02
    order = [rng.randrange(_HOT if rng.random() < hot else len(rows)) for _ in range(program.samples)]
    lines = []
    at_peak()
    with warnings.catch_warnings(action="ignore"):
        loader = loader_class(
            STYLES[program.style].make(rows, order),
            program.batch_size,
            sampler=None if "stream" in program.traits else order,
            num_workers=program.workers,
            collate_fn=_collate_records if "collated" in program.traits else list,
            worker_init_fn=_initialise if program.extra == "writes in worker_init_fn" else None,
            multiprocessing_context=program.start_method,
            persistent_workers=program.persistent,
        )
        for epoch in range(program.epochs):
            left = program.samples
            if "stream" in program.traits:  # It goes through one container, which may be a short partition.
                left = min(left, len(rows.locate(rows, 0)[0]))
            for number, batch in enumerate(loader):
                if "sent" in program.traits:  # How a batch's arrays lie in memory is up to the loader.
                    seen = {}
                    batch = [[j, describe(record, False, seen), *rest] for j, record, *rest in batch]
                shown = batch if small else [f"{batch[0]!r:.200} {zlib.crc32(repr(batch).encode())}"]
                lines += [f"epoch {epoch}, batch {number}: {sample}" for sample in shown]
                if number == 1 and program.extra == "a collection in the trainer":
                    gc.collect()
                left -= len(batch)
                # torch ends each worker of a stream when it runs dry, which may be two rounds before the last batch.
                is_late = "stream" in program.traits and left <= 3 * program.workers * program.batch_size
                if left == 0 or (is_late and number % program.workers == 0):
                    at_peak()
            if program.extra == "writes in the trainer":
                _write_to_the_first(rows)
    lines += [f"record {j} in the trainer: {describe(rows.row(j))}" for j in range(_HOT)]
    datasets.ROWS = None
    return lines, hasattr(loader, "stats") and bool(loader.stats().shared)


def difference(theirs, ours):
    """Say where the lines of two runs first differ, or return None."""
    for their_line, our_line in zip([*theirs, "nothing more"], [*ours, "nothing more"], strict=False):
        if their_line != our_line:
            same = next((n for n, (a, b) in enumerate(zip(their_line, our_line, strict=False)) if a != b), 0)
            start = max(same - 100, 0)
            where = their_line.partition(":")[0]
            return f"{where}\n  torch:    {their_line[start : same + 100]}\n  flatload: {our_line[start : same + 100]}"
    return None
