"""Tracking memory holders across heap snapshots, and naming them in findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from flatload.doctor.diagnosis.trend import Trend, trend
from flatload.doctor.record import HeapSnapshot, MemoryHolder

_MOST_NAMED = 3
_MOST_LISTED = 6
_POSITION = re.compile(r"\[\d+\]")


@dataclass(frozen=True)
class GrowingHolder:
    first: MemoryHolder | None
    """The holder in the first snapshot, or None if it was too small to be listed there."""
    last: MemoryHolder
    trend: Trend


def growers(
    snapshots: Sequence[HeapSnapshot], measure: Callable[[MemoryHolder], int], accept: Callable[[Trend], bool]
) -> list[GrowingHolder]:
    """Return the innermost holders whose `measure` rose with a trend that `accept` approves."""
    if len(snapshots) < 2:
        return []
    by_name = [{(holding.scope, holding.path): holding for holding in snapshot.holdings} for snapshot in snapshots]
    by_identity = [{(h.identity, h.kind): h for h in snapshot.holdings} for snapshot in snapshots]
    fullest = max(reversed(snapshots), key=lambda snapshot: snapshot.total(measure))
    children: dict[int | None, list[int]] = defaultdict(list)
    for position, holding in enumerate(fullest.holdings):
        children[holding.parent].append(position)

    def within(position: int) -> list[GrowingHolder]:
        holding = fullest.holdings[position]
        inner = [grower for child in children[position] for grower in within(child)]
        # Also match by identity, because the shortest path to an object changes as functions start and return.
        history = [
            names.get((holding.scope, holding.path)) or identities.get((holding.identity, holding.kind))
            for names, identities in zip(by_name, by_identity, strict=True)
        ]
        points = [(snapshot.time, measure(h) if h else 0) for snapshot, h in zip(snapshots, history, strict=True)]
        # If a container keeps gaining items, accept fewer rises: a few snapshots can't show them all.
        lengths = [h.length for h in history if h and h.length is not None]
        gaining = len(lengths) > 1 and lengths == sorted(lengths) and lengths[-1] >= lengths[0] + 2
        own = trend(points, least_rises=2 if gaining else 3)
        explained = len(inner) <= _MOST_NAMED and sum(grower.trend.rise for grower in inner) >= own.rise * 0.6
        if explained or not accept(own):
            return inner
        latest = max(filter(None, reversed(history)), key=measure)
        return [GrowingHolder(history[0], latest, own)]

    return [grower for root in children[None] for grower in within(root)]


def name(holding: MemoryHolder) -> str:
    """Describe a holder, as in `trainer.outputs (list, in main() in train.py)`."""
    details = [holding.kind]
    if holding.alias and holding.alias != holding.path:
        details.append(f"also the global {holding.alias}")
    if holding.scope.startswith("module "):
        module = holding.scope.removeprefix("module ")
        details.append("global" if module == "__main__" else f"global in {module}")
    elif holding.scope:
        details.append(f"in {holding.scope}")
    return f"{holding.path} ({', '.join(details)})"


def names(holders: Sequence[MemoryHolder]) -> str:
    more = f", and {len(holders) - _MOST_LISTED} more" if len(holders) > _MOST_LISTED else ""
    return ", ".join(map(name, holders[:_MOST_LISTED])) + more


def largest(shares: Iterable[tuple[MemoryHolder, float]]) -> list[MemoryHolder]:
    """Return every holder that has a notable part in a total, largest first."""
    sizes: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], MemoryHolder] = {}
    for holding, size in sorted(shares, key=lambda share: -share[1]):
        # The same attribute of each dataset in a list is one culprit.
        key = holding.scope, _POSITION.sub("[]", holding.path)
        sizes[key] += int(size)
        examples.setdefault(key, holding)
    ranked = sizes.most_common()
    return [examples[key] for key, size in ranked if size >= ranked[0][1] / 12]


def main_holders(
    holdings: Sequence[MemoryHolder], measure: Callable[[MemoryHolder], int], *, least: int
) -> list[MemoryHolder]:
    """Return the innermost variables and attributes that have at least so much of something, largest first."""

    def within(parent: int | None) -> list[MemoryHolder]:
        found = []
        for position, holding in enumerate(holdings):
            if holding.parent == parent and measure(holding) >= least:
                inner = within(position)
                # A container of files is the culprit, not each file. But a list of datasets isn't, if they hold them.
                is_named = bool(inner) and (not inner[0].path.endswith("]") or inner[0].length is not None)
                found += inner if is_named and sum(map(measure, inner)) >= measure(holding) * 0.6 else [holding]
        return found

    return largest((holding, measure(holding)) for holding in within(None))


def attribute(holding: MemoryHolder) -> str:
    """Return the holder's name as the code that owns it would write it, such as `self.outputs`."""
    if holding.path.endswith(">"):  # A closure's variable is written `function.<name>`.
        return holding.path.rpartition(".<")[2].removesuffix(">")
    if holding.owner:
        last = holding.path.rpartition(".")[2]
        return f"self.{last}" if last.isidentifier() else f"vars(self)[{last!r}]"
    return holding.path if holding.path.isprintable() else f"globals()[{holding.path!r}]"
