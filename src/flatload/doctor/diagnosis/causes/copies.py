"""Diagnosing duplicated data: copies in forked workers, in spawned workers, and in ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.fixes import join, say
from flatload.doctor.diagnosis.holders import attribute, largest, names
from flatload.doctor.diagnosis.trend import trend
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import IteratorRecord, MemoryHolder, ProcessRecord
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

# A full collection in any worker copies about this much of torch's own objects.
_USUAL_COPYING = 64 * MIB


def findings(view: RecordView) -> Iterator[Finding]:
    for iterator, workers in view.worker_groups:
        if iterator and iterator.start_method != "fork":
            yield from _pickled(view, iterator, workers)
        else:
            named = iterator and _named_copying(view, iterator, workers)
            yield from filter(None, [named or _unnamed_copying(view, iterator, workers)])
    yield from _ranks(view)


def _named_copying(view: RecordView, iterator: IteratorRecord, workers: dict[int, ProcessRecord]) -> Finding | None:
    copied: Counter[int] = Counter()
    for worker in workers.values():
        copied.update(worker.copied)
    if not iterator.holdings or not (size := copied.total()):
        return None
    shares = [(iterator.holdings[position], amount) for position, amount in copied.items() if amount]
    exposed = sum(holding.size for holding, amount in shares if amount >= max(copied.values()) / 20)
    lead = max(workers.values(), key=lambda worker: sum(worker.copied.values()))
    growing = not trend([(lead.born, 0), *lead.copying]).levelled
    # Copying stops once every worker has copied everything, so a small dataset is harmless.
    is_large = view.matters(exposed * len(workers), growing=False)
    if not is_large or not view.matters(size, growing=growing and not view.is_renewed(iterator)):
        return None
    holders = largest(shares)
    evidence = (
        f"Of about {format_size(exposed)} that each of {len(workers)} forked workers inherited, pages holding "
        f"{min(size / len(workers) / exposed, 1):.0%} are now its own copies."
    )
    written = [h for h, n in shares if h in holders and h.buffers and n > 1.5 * (h.size - h.buffers) * len(workers)]
    lines = [f"row = {attribute(h)}[index].{'clone' if h.kind == 'torch.Tensor' else 'copy'}()" for h in written]
    writing = "Reading an array copies nothing, so the workers write to it, as `x -= mean` does. Work on a copy:"
    fix = say(writing, *lines) if written else ""
    if read := [holder for holder in holders if holder not in written]:
        evidence += " Reading an object writes its reference count."
        fix = join(fix, fixes.share(view, iterator, read))
    return Finding("copy-on-write", names(holders), size, fix, evidence, growing)


def _copying(view: RecordView, key: int, worker: ProcessRecord) -> list[tuple[float, int]]:
    """Return the worker's copied memory over time: the part of its private memory that it didn't allocate."""
    samples = [sample for sample in view.samples if key in sample.usage]
    if not samples or not worker.forked:
        return []
    first = samples[0].usage
    base = worker.base or min(first[key].anonymous, first[worker.parent if worker.parent in first else key].anonymous)
    return [(s.time, s.usage[key].private - max(s.usage[key].anonymous - base, 0)) for s in samples]


def _unnamed_copying(
    view: RecordView, iterator: IteratorRecord | None, workers: dict[int, ProcessRecord]
) -> Finding | None:
    curves = [curve for key, worker in workers.items() if (curve := _copying(view, key, worker))]
    # With one worker, pages that the parent writes to also become private to the worker, and look like its copies.
    if not view.record.sharing_visible or len(curves) < (2 if view.record.probed else 1):
        return None
    size = sum(max(amount for _, amount in curve) for curve in curves)
    trends = [trend(curve) for curve in curves]
    growing = any(one.growing for one in trends)
    rising = growing and not view.record.probed and sum(one.rise for one in trends) >= len(curves) * 24 * MIB
    if not view.matters(size if rising else size - len(curves) * _USUAL_COPYING, growing=growing):
        return None
    evidence = f"The private memory of {len(curves)} forked workers is {format_size(size)} more than they allocated."
    freeze = "Or, if it is the garbage collector that touches them, call this before the loader starts:"
    last = say(freeze, "import gc", "gc.freeze()") if view.record.probed else fixes.LOOK_INSIDE
    fix = join(fixes.share(view, iterator, []), last)
    return Finding("copy-on-write", "objects that the workers inherit", size, fix, evidence, growing, True)


def _private(holding: MemoryHolder) -> int:
    return holding.size - holding.shared


def _pickled(view: RecordView, iterator: IteratorRecord, workers: dict[int, ProcessRecord]) -> Iterator[Finding]:
    firsts = [worker.snapshots[0] for worker in workers.values() if worker.snapshots]
    shares = [(holding, _private(holding)) for snapshot in firsts for holding in snapshot.holdings]
    size = min(sum(amount for _, amount in shares), sum(snapshot.anonymous for snapshot in firsts))
    if view.matters(size, growing=False) or (size >= 160 * MIB and size >= view.peak / 25):
        holders = largest(shares)
        evidence = (
            f"Under {iterator.start_method}, each of {len(firsts)} workers started with its own copy, of about "
            f"{format_size(size / len(firsts))}."
        )
        held = [holder for holder in holders if not holder.scope]
        fix = fixes.share(view, iterator, held) if held else ""
        if built := [holder for holder in holders if holder.scope]:
            again = f"Each worker imports the module again, and so builds {names(built)} again."
            fix = join(fix, say(f"{again} Build that in the dataset's __init__, where flatload's loader shares it."))
        yield Finding("pickled-dataset", names(holders), size, fix, evidence)


def _ranks(view: RecordView) -> Iterator[Finding]:
    moment = max((one.usage for one in view.samples), key=lambda usage: len(view.trainers.keys() & usage), default={})
    copies: dict[tuple[str, str, int | None, int], dict[int, MemoryHolder]] = defaultdict(dict)
    for iterator in view.record.iterators.values():
        for holding in (iterator.holdings or ()) if iterator.trainer in moment else ():
            # Skip data that a forked rank shares with its parent. Compare contents, since shards may match in size.
            if (holding.fingerprint or iterator.partial) and MIB <= _private(holding) <= iterator.private * 1.25:
                content = 0 if iterator.partial and not holding.scope else holding.fingerprint
                copies[holding.scope, holding.path, holding.length, content][iterator.trainer] = holding
    repeated = [list(ranks.values()) for ranks in copies.values() if len(ranks) > 1]
    shares = [(holding, _private(holding)) for holdings in repeated for holding in holdings[1:]]
    size = sum(amount for _, amount in shares)
    if view.matters(size, growing=False):
        ranks = max(map(len, repeated))
        evidence = f"Each of {ranks} training processes holds its own copy, of about {format_size(size / (ranks - 1))}."
        once = "dataset = flatload.once_per_node(build_dataset)"
        fix = say("Build the data in one rank of each machine, and share it with the others:", once)
        yield Finding("rank-copies", names(largest(shares)), size, fix, evidence)
