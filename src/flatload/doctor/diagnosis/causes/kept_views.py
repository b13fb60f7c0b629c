"""Diagnosing small slices that keep large tensors or arrays alive."""

from collections.abc import Iterator, Sequence

from flatload.doctor.diagnosis.fixes import keeping
from flatload.doctor.diagnosis.holders import main_holders, name
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import MemoryHolder
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size


def is_mostly_unused(holder: MemoryHolder) -> bool:
    return holder.unused >= holder.total * 0.6 > 0


def finding(view: RecordView, holder: MemoryHolder, size: float, where: str, *, growing: bool) -> Finding:
    """`size` is what the holder keeps, which may be in several workers, or more than its last snapshot showed."""
    used = size * holder.viewed / max(holder.total, 1)
    evidence = (
        f"It keeps {format_size(size)} alive in {where}, and uses {format_size(used)} of that. A slice keeps the whole "
        "tensor or array that it was taken from."
    )
    return Finding("kept-views", name(holder), int(size), keeping.kept_views(view, holder), evidence, growing)


def lasting(view: RecordView, holdings: Sequence[MemoryHolder], known: Sequence[str]) -> Iterator[Finding]:
    """Yield the views that aren't growing, apart from the culprits that are `known` already."""
    roots = [holder for holder in holdings if holder.parent is None]
    # Slices in several places may cover one array between them, as the parts of a split do.
    unused = sum(holder.backing - holder.viewed for holder in roots)
    for holder in main_holders(holdings, lambda holder: holder.unused, least=view.least_waste):
        if is_mostly_unused(holder) and view.matters(unused, growing=False) and name(holder) not in known:
            yield finding(view, holder, holder.total, "the training process", growing=False)
