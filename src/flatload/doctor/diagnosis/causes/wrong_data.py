"""Diagnosing a job that trains on other data than it means to: repeats, and changes that workers never see."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.fixes import join, loader_at, say
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import WHOLE_ROWS, Draws, Epoch, Reading, RunRecord
from flatload.doctor.report import Finding, WrongData

CAUSES = get_args(WrongData)

_LEAST_DISTINCT = 16
_NEARLY_ALL = 0.9
_SEED_ONCE = (
    "Remove the call that gives it a fixed seed in each worker or epoch, and seed only once, at the start of the "
    "script. The loader then derives a new seed for each worker and epoch."
)

Pass = tuple[Epoch, list[Reading]]
"""An epoch, and what each of its first few workers read."""


def findings(view: RecordView) -> list[Finding]:
    loaders, found = _loaders(view.record), []
    for passes in loaders:
        trained = [one for one in passes if _trains(view.record, one[0])]
        stale, copies = _stale([epoch for epoch, _ in passes]), list(_workers(passes))
        # Each of those would also show as one of the repeats that follow.
        found += [*stale, *copies] or [*_orders(trained), *_augmentations(view, trained)] or [*_shuffles(trained)]
    found += _ranks([one for passes in loaders for one in passes if _trains(view.record, one[0])])
    distinct = {(finding.cause, finding.culprit): finding for finding in found}  # Each rank has the same.
    return sorted(distinct.values(), key=lambda finding: CAUSES.index(finding.cause))


def _loaders(record: RunRecord) -> list[list[Pass]]:
    """Return the epochs of each dataset of each training process."""
    read: dict[tuple[int, int], dict[int, Reading]] = defaultdict(dict)
    for (pid, _), reading in record.readings.items():
        own = (key for key, epoch in record.epochs.items() if pid in epoch.pids and epoch.time <= reading.time)
        keys = [key for key in own if key[0] != pid or record.epochs[key].dataset == reading.dataset]
        if keys:
            read[max(keys)].setdefault(reading.worker, reading)
    loaders: dict[tuple[int, str, int], list[Pass]] = defaultdict(list)
    for key, epoch in sorted(record.epochs.items()):
        loaders[key[0], epoch.site, epoch.dataset].append((epoch, [one for _, one in sorted(read[key].items())]))
    return list(loaders.values())


def _trains(record: RunRecord, epoch: Epoch) -> bool:
    """Validation is meant to repeat. If the job never calls `backward`, the loader's settings have to tell."""
    return epoch.trains or (epoch.may_train and epoch.batches > 1 and not any(e.trains for e in record.epochs.values()))


def _stale(epochs: Sequence[Epoch]) -> list[Finding]:
    if not (stale := [epoch for epoch in epochs if epoch.stale]):
        return []
    changes = {path: values for epoch in stale for path, values in epoch.stale.items()}
    evidence = (
        f"The code that makes batches reads this, but the persistent workers of {loader_at(stale[0])} keep the copy "
        f"that they started with. {len(stale)} of {len(epochs)} epochs ran without the training process's change."
    )
    for path, (old, new) in changes.items():
        evidence += f" {path} has become {new}, and is still {old} in the workers." if old and new else ""
    fix = join(
        say("Start new workers for each epoch, by giving the loader:", "persistent_workers=False"),
        "Or keep the value in a multiprocessing.Value or a tensor in shared memory, and change it in place.",
    )
    return [Finding("stale-dataset", f"{', '.join(sorted(changes))}, of {stale[0].name}", 0, fix, evidence)]


def _same_rows(one: Reading, other: Reading, *, may_shard: bool) -> str:
    """Return a field that shows that two processes read the same rows, or "".

    An augmentation may leave only an id as it was. But parts of a stream may also number their rows alike, so if the
    code may be taking a part, only whole rows count.
    """
    for name in [WHOLE_ROWS, *(() if may_shard else one.hashes)]:
        ours, theirs = one.hashes.get(name, []), other.hashes.get(name, [])
        if min(len(ours), len(theirs)) < _LEAST_DISTINCT:
            continue
        highest = min(ours[-1], theirs[-1])
        fewer, more = sorted(({h for h in hashes if h <= highest} for hashes in (ours, theirs)), key=len)
        starts_alike = one.starts[name] == other.starts[name]
        # Rows that are drawn with replacement, or that the data has many times, repeat within one process too.
        is_distinct = min(one.distinct[name], other.distinct[name]) >= (0.5 if name == WHOLE_ROWS else _NEARLY_ALL)
        is_sure = is_distinct and (starts_alike or (one.ended and other.ended))
        is_sure |= starts_alike and name == WHOLE_ROWS and not may_shard
        if is_sure and len(fewer & more) >= max(len(fewer) * _NEARLY_ALL, 4):
            return name
    return ""


def _repeats(readings: Sequence[Reading], copies: int, field: str) -> str:
    rows, judged = max(one.rows for one in readings), "" if field == WHOLE_ROWS else f", judging by {field}"
    return f"the same samples{judged}. Of {rows * copies:,} that were read, only {rows:,} were different ones."


def _workers(passes: Sequence[Pass]) -> Iterator[Finding]:
    for epoch, readings in passes:
        pairs = itertools.combinations(readings, 2) if epoch.iterable else ()
        same = [(pair, field) for pair in pairs if (field := _same_rows(*pair, may_shard=epoch.knows_workers))]
        if same:
            (pair, field), are_all = same[0], len(same) == len(readings) * (len(readings) - 1) // 2
            who = f"The {epoch.workers} workers" if are_all else f"Workers {pair[0].worker} and {pair[1].worker}"
            evidence = f"{who} of {loader_at(epoch)} gave {_repeats(pair, epoch.workers if are_all else 2, field)}"
            fix = say(
                f"Have each worker take its own part of the files or rows, in {epoch.name}.__iter__:",
                "info = torch.utils.data.get_worker_info()",
                "parts = itertools.islice(parts, info.id, None, info.num_workers) if info else parts",
            )
            yield Finding("repeated-samples", f"{epoch.name}, which isn't split between workers", 0, fix, evidence)
            return


def _ranks(passes: Sequence[Pass]) -> Iterator[Finding]:
    firsts: dict[tuple[str, str], dict[int, tuple[Epoch, Reading]]] = defaultdict(dict)
    for epoch, readings in passes:
        if readings and epoch.ranks > 1 and not epoch.is_one_replica:
            firsts[epoch.site, epoch.name].setdefault(epoch.rank, (epoch, readings[0]))
    for ranks in firsts.values():
        (epoch, lead), *others = ranks.values()
        # With the same indices, one field is enough to show that the ranks haven't each loaded a shard.
        may_shard = epoch.knows_ranks and epoch.iterable
        fields = [_same_rows(lead, other, may_shard=may_shard) * (lead.order == other.order) for _, other in others]
        if fields and all(fields):
            evidence = f"In {len(ranks)} ranks, {loader_at(epoch)} gave {_repeats([lead], len(ranks), fields[0])}"
            evidence += " That is right only if the ranks split the model between them, and not the data."
            fix = say(
                "Give the loader this in place of shuffle=True, and call sampler.set_epoch(epoch) before each epoch:",
                "sampler=torch.utils.data.DistributedSampler(dataset)",
            )
            if epoch.iterable:
                part = "parts = itertools.islice(parts, dist.get_rank(), None, dist.get_world_size())"
                fix = say(f"Have each rank take an equal part of the files or rows, in {epoch.name}.__iter__:", part)
            yield Finding("repeated-samples", f"{epoch.name}, which isn't split between ranks", 0, fix, evidence)


def _orders(passes: Sequence[Pass]) -> Iterator[Finding]:
    leads = [(epoch, one) for epoch, readings in passes for one in readings if epoch.shuffler and not one.worker]
    if len(leads) < 2 or len({(epoch.setting, epoch.is_by_index or reading.order) for epoch, reading in leads}) > 1:
        return
    epoch, lead = leads[0]
    fields = [name for name, share in lead.distinct.items() if share >= _NEARLY_ALL and len(lead.hashes[name]) > 1]
    if not epoch.iterable or any(len({reading.starts.get(name) for _, reading in leads}) == 1 for name in fields):
        alike = "were made with one epoch number" if epoch.is_by_index else "began with the same samples in one order"
        evidence = f"The first {len(leads)} epochs of {loader_at(epoch)} {alike}."
        owner = "dataset" if epoch.iterable or epoch.is_by_index else "sampler"
        fix = say("Before each epoch's loop, call:", f"{owner}.set_epoch(epoch)")
        yield Finding("repeated-samples", f"{epoch.shuffler}, whose set_epoch isn't called", 0, fix, evidence)


def _shuffles(passes: Sequence[Pass]) -> Iterator[Finding]:
    leads = [(epoch, one) for epoch, readings in passes for one in readings if epoch.random_sampler and not one.worker]
    if len(leads) < 2 or len({one.order for _, one in leads}) > 1:
        return
    if (epoch := leads[0][0]).batch_size * len(leads) >= 8:  # A few samples may come again by chance.
        evidence = f"The first {len(leads)} epochs of {loader_at(epoch)} began with the same samples in one order."
        culprit = f"{epoch.random_sampler}, whose RNG gets the same seed before each epoch"
        yield Finding("repeated-samples", culprit, 0, _SEED_ONCE, evidence)


def _same_draws(path: str, one: Reading, other: Reading, *, in_turn: bool = False) -> bool:
    """Whether an RNG gave the same numbers twice, and not because each sample seeds it from its index.

    Args:
        in_turn: Whether one process made both readings. Its RNG may then simply have gone on through its sequence.
    """
    if path not in one.rngs or path not in other.rngs:
        return False
    first, second = Draws(*one.rngs[path]), Draws(*other.rngs[path])
    if first.length is None or second.length is None:
        return first.ends == second.ends and one.order != other.order
    distances = dict(first.landmarks)
    shifts = (distances[number] - distance for number, distance in second.landmarks if number in distances)
    return any(not in_turn or shift < first.length for shift in shifts)


def _has_no_effect(passes: Sequence[Pass]) -> bool:
    """Whether samples are the same wherever they come in an epoch. A transform may draw a number and not need it."""
    made: dict[int, set[tuple[int, int]]] = defaultdict(set)
    for index, place, row in (one for _, readings in passes for reading in readings for one in reading.followed):
        made[index].add((place, row))
    moved = [both for both in made.values() if len(dict(both)) > 1]
    return len(moved) >= 4 and all(len({row for _, row in both}) == 1 for both in moved)


def _augmentations(view: RecordView, passes: Sequence[Pass]) -> Iterator[Finding]:
    seen = [(epoch, readings) for epoch, readings in passes if readings and readings[0].rngs]
    if not seen or _has_no_effect(passes):
        return
    (epoch, readings), later = seen[0], [(one.pids == seen[0][0].pids, theirs[0]) for one, theirs in seen[1:]]
    lead = readings[0]
    by_epoch = [p for p in lead.rngs if later and all(_same_draws(p, lead, one, in_turn=kept) for kept, one in later)]
    by_worker = [path for path in lead.rngs if len(readings) > 1 and _same_draws(path, lead, readings[1])]
    if epoch.iterable and epoch.shuffler:
        # Its workers may be agreeing on one shuffle, to take a part each. `_orders` says if `set_epoch` isn't called.
        if len({one.setting for one, _ in seen}) == 1:
            by_epoch = []
        by_worker = [path for path in by_worker if path in by_epoch]
    if not (paths := list(dict.fromkeys(by_worker + by_epoch))):
        return
    alike = " and ".join([f"each of {epoch.workers} workers"] * bool(by_worker) + ["each epoch"] * bool(by_epoch))
    counts = [one.batches * (one.batch_size or 1) for one, _ in passes]
    distinct = (max if by_epoch else sum)(counts) // (epoch.workers if by_worker else 1)
    evidence = (
        f"It draws the same numbers in {alike} of {loader_at(epoch)}. So {sum(counts):,} "
        f"{'samples' if epoch.batch_size else 'batches'} had only about {distinct:,} distinct draws."
    )
    fix = _SEED_ONCE
    if not all(path.endswith("global RNG") for path in paths):
        fix = say(
            "Seed it anew in each worker, from a seed that differs in each epoch too. Give the loader a worker_init_fn "
            "like this, with the way of seeding that your RNG or library has:",
            "info = torch.utils.data.get_worker_info()",
            "info.dataset.rng = numpy.random.default_rng(info.seed)",
        )
        if not epoch.iterable:  # A stream refuses this option.
            offer = fixes.use_flatload(view, "which can seed every RNG for each sample", seeding="sample")
            fix = fixes.either(offer, fix)
    yield Finding("repeated-augmentations", f"{', '.join(paths[:3])}, of {epoch.name}", 0, fix, evidence)
