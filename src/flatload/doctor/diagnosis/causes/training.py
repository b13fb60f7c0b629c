"""Diagnosing memory that accumulates in a training process. Slices and cycles do so in workers too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.causes import native
from flatload.doctor.diagnosis.fixes import join, say
from flatload.doctor.diagnosis.growth import is_filling, size_when_full
from flatload.doctor.diagnosis.holders import GrowingHolder, growers, main_holders, name
from flatload.doctor.diagnosis.trend import smoothed, trend, value_at
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import MemoryHolder, ProcessRecord
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

_LEAST_GRAPH_NODES = 50
_MOST_EXTENDED = 3


def findings(view: RecordView) -> Iterator[Finding]:
    for key, process in view.record.processes.items():
        if key in view.trainers:
            found = list(_trainer(view, key, process))
            yield from found
            if process.snapshots:
                yield from _lasting_views(view, process.snapshots[-1].holdings, [one.culprit for one in found])
        # Another process, such as a Manager's server. Skip those that start late, whose growth is only imports.
        elif process.role == "other" and process.born <= view.start:
            helper = view.trend(process)
            if helper.growing and view.matters(helper.rise, growing=True):
                yield from native.unexplained(view, key, process, helper.rise)


def _trainer(view: RecordView, key: int, process: ProcessRecord) -> Iterator[Finding]:
    anonymous = view.trend(process)
    mapped = trend(view.series(key, lambda usage: usage.mapped))
    # Estimated sizes are capped at the growth that the kernel reported.
    real = trend(view.curve(process)).rise + mapped.rise
    holders = growers(process.snapshots, lambda h: h.total, lambda t: t.steady and t.rise >= view.least_growth / 8)
    holders = _extrapolated(view, key, process, holders)
    held = sum(holder.trend.rise for holder in holders)
    left = max(anonymous.rise - max(held - mapped.rise, 0), 0)

    garbage_bytes = 0.0
    if process.garbage:
        garbage_bytes = max(min(process.garbage.size, real), process.garbage.share * left)
        left = max(left - garbage_bytes, 0)
        if view.matters(garbage_bytes, growing=anonymous.growing):
            yield cycles(process, garbage_bytes, "the training process", growing=anonymous.growing)

    graphs = growers(process.snapshots, lambda h: h.graph_nodes, lambda t: t.rise >= _LEAST_GRAPH_NODES)
    graphs = [graph for graph in graphs if _keeps_old_steps(graph)]
    nodes, outside = sum(graph.trend.rise for graph in graphs), left
    # A snapshot can't measure a graph's nodes or saved tensors, some of which may be batches in shared memory.
    unseen = max(real - held - garbage_bytes, 0)
    for graph in graphs:
        size = unseen * graph.trend.rise / nodes
        same = [h for h in holders if (h.last.scope, h.last.path) == (graph.last.scope, graph.last.path)]
        if size >= sum(holder.trend.rise for holder in same) / 2:
            holders = [holder for holder in holders if holder not in same]
            size += sum(holder.trend.rise for holder in same)
            left -= outside * graph.trend.rise / nodes
            growing = anonymous.growing or mapped.growing or graph.trend.growing
            if view.matters(size, growing=growing):
                yield _graph(view, graph, size, growing=growing)

    settled = max(anonymous, mapped, key=lambda kind: kind.rise).levelled
    named = [_holder(view, holder, min(holder.trend.rise, real), settled=settled) for holder in holders]
    yield from filter(None, named)
    if any(named):  # Kept objects pin the freed memory around them, so don't report that separately.
        left -= native.idle_gain(process)

    kept = trend([(snapshot.time, snapshot.kept) for snapshot in process.snapshots]) if view.record.probed else mapped
    size = min(kept.rise, real)
    if kept.steady and not graphs and held + garbage_bytes < size / 3 and view.matters(size, growing=not settled):
        left -= max(size - mapped.rise, 0)
        yield _unnamed_batches(view, process, size, growing=not settled)
    if anonymous.growing and left >= anonymous.rise * 0.6 and view.matters(left, growing=True):
        yield from native.unexplained(view, key, process, left)
    elif view.matters(left - native.idle_gain(process), growing=False) and anonymous.steady:
        yield from filter(None, [native.reader_caches(view, process, left, workers=0, growing=False)])


def _extrapolated(
    view: RecordView, key: int, process: ProcessRecord, holders: list[GrowingHolder]
) -> list[GrowingHolder]:
    """Extrapolate growing holders from the last snapshot to the end of the run, in step with the process."""
    if not holders:
        return []
    curves = smoothed(view.curve(process)), view.series(key, lambda usage: usage.mapped)
    times = process.snapshots[0].time, process.snapshots[-1].time, view.end
    first, last, end = (sum(value_at(curve, time) for curve in curves) for time in times)
    factor = min(max((end - first) / (last - first), 1), _MOST_EXTENDED) if last > first else 1
    return [replace(h, trend=replace(h.trend, rise=h.trend.rise * factor)) if h.trend.growing else h for h in holders]


def _keeps_old_steps(graph: GrowingHolder) -> bool:
    """Whether a graph spans many steps. The node count is capped, so fast growth may look like a single jump."""
    return graph.trend.steady or graph.last.graph_nodes > (20 * graph.first.graph_nodes if graph.first else 10_000)


def _graph(view: RecordView, graph: GrowingHolder, size: float, *, growing: bool) -> Finding:
    evidence = (
        f"Its autograd graph grew by at least {graph.trend.rise:,.0f} nodes, and the process by {format_size(size)} "
        "that nothing else accounts for."
    )
    sentence = "Detach each tensor as you keep it or add it to a sum, and evaluate under torch.no_grad()."
    fix = fixes.call_on_each(view, graph.last, sentence, "detach")
    return Finding("autograd-graph", name(graph.last), int(size), fix, evidence, growing)


def _holder(view: RecordView, holder: GrowingHolder, size: float, *, settled: bool) -> Finding | None:
    last, growing = holder.last, holder.trend.growing and not settled and size_when_full(view, holder.last) is None
    if is_filling(holder) or not view.matters(size, growing=growing):
        return None
    if is_mostly_unused(last):
        return kept_views(view, last, size, "the training process", growing=growing)
    evidence = f"It grew by about {format_size(size)}" + (f", to {last.length:,} items." if last.length else ".")
    if last.batches >= last.total / 2:
        evidence += " Its tensors are the very ones that the loader delivered."
        fix = fixes.keep_less(view, last, "Keep only the numbers that you need, with .item() or .tolist().")
        return Finding("kept-batches", name(last), int(size), fix, evidence, growing)
    if growing or holder.trend.recurring:
        fix = fixes.keep_less(view, last, "Keep a running total in place of every value, or write the values to disk.")
        return Finding("main-growth", name(last), int(size), fix, evidence, growing)
    return None


def _unnamed_batches(view: RecordView, process: ProcessRecord, size: float, *, growing: bool) -> Finding:
    fix = "Look for list(loader), a list of batches or of slices of them, or an itertools.cycle over the loader."
    if view.record.probed:
        evidence = f"{format_size(size)} of delivered batches are still alive, though no variable leads to them."
    else:
        evidence = f"It has mapped {format_size(size)} more of shared memory, which is how workers send batches."
        fix = join(fix, fixes.LOOK_INSIDE)
    return Finding("kept-batches", f"something in {process.title}", int(size), fix, evidence, growing, True)


def cycles(process: ProcessRecord, size: float, where: str, *, growing: bool) -> Finding:
    assert process.garbage is not None
    evidence = (
        f"Unreachable objects that refer to each other held {format_size(size)} in {where}. The collector runs by "
        "counts of objects, not by bytes."
    )
    weak = "Make the reference that points back a weak one, so that each object is freed with its last user:"
    collect = "Or, if the classes aren't yours, call gc.collect(1) at the start of each __getitem__ or step."
    fix = join(say(weak, "self.owner = weakref.proxy(owner)"), collect)
    return Finding("uncollected-cycles", ", ".join(process.garbage.types), int(size), fix, evidence, growing)


def is_mostly_unused(holder: MemoryHolder) -> bool:
    return holder.unused >= holder.total * 0.6 > 0


def kept_views(view: RecordView, holder: MemoryHolder, size: float, where: str, *, growing: bool) -> Finding:
    """`size` is what the holder keeps, which may be in several workers, or more than its last snapshot showed."""
    used = size * holder.viewed / max(holder.total, 1)
    evidence = (
        f"It keeps {format_size(size)} alive in {where}, and uses {format_size(used)} of that. A slice keeps the whole "
        "tensor or array that it was taken from."
    )
    return Finding("kept-views", name(holder), int(size), fixes.kept_views(view, holder), evidence, growing)


def _lasting_views(view: RecordView, holdings: Sequence[MemoryHolder], known: Sequence[str]) -> Iterator[Finding]:
    """Yield the views that aren't growing, apart from the culprits that are `known` already."""
    roots = [holder for holder in holdings if holder.parent is None]
    # Slices in several places may cover one array between them, as the parts of a split do.
    unused = sum(holder.backing - holder.viewed for holder in roots)
    for holder in main_holders(holdings, lambda holder: holder.unused, least=view.least_waste):
        if is_mostly_unused(holder) and view.matters(unused, growing=False) and name(holder) not in known:
            yield kept_views(view, holder, holder.total, "the training process", growing=False)
