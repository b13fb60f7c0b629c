"""What `DataLoader.explain()` returns."""

import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

from flatload._errors import printable
from flatload._stable import stable
from flatload.memory.sizes import format_size
from flatload.sharing.plan import READ_ONLY_ADVICE

_MOST_SHOWN = 12
# A shared container is said to be copied all the same from this share of it on, and this many bytes.
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 8 << 20
_ANY_WORKER = 32 << 20  # What a worker may take by running Python, whatever the dataset holds.
_SLOT_BYTES = 16


@stable
@dataclass(frozen=True)
class HeldData:
    """One large thing that a dataset holds, as a row of `DataLoader.explain()`.

    Attributes:
        path: Where the loader found it, such as "dataset.records".
        items: Its length.
        size: An estimate of the bytes of its Python objects, which a worker copies by reading them.
        how: "copied on read", "packed" or "not shared".
        reason: Why it isn't shared, or why only in part. Empty if all of it is shared.
        advice: What to do about that.
        copied: The bytes of it that all workers together have copied, from a sample of its items. If the report
            isn't `measured`, it is a forecast of the most that they may copy by reading.

    Example:
        >>> loader = flatload.DataLoader([{number} for number in range(10_000)], num_workers=2)
        >>> row = loader.explain().rows[0]
        >>> row.path, row.items
        ('dataset', 10000)
    """

    path: str
    items: int
    size: int
    how: str
    reason: str = ""
    advice: str = ""
    copied: int = 0


@stable
@dataclass(frozen=True, repr=False)
class SharingReport:
    """How a loader shares its dataset between workers. Print it.

    Attributes:
        rows: A `HeldData` for each large thing that the dataset holds, largest first.
        note: What holds for the loader as a whole, such as that it has no workers, or what they added.
        measured: Whether the figures come from running workers. Otherwise they are a forecast.
        added: The most bytes that workers were measured to add, as `stats().peak_added_bytes` gives it.
        advice: What to do, if workers took much memory that none of the rows explains. Otherwise it is empty.

    Example:
        >>> print(flatload.DataLoader(range(10)).explain())
        This loader has no worker processes, so nothing is copied.
    """

    rows: tuple[HeldData, ...] = ()
    note: str = ""
    measured: bool = False
    added: int = 0
    advice: str = ""

    def __repr__(self) -> str:
        lines = []
        for row in self.rows[:_MOST_SHOWN]:
            lines.append(f"{printable(row.path)}: {row.items:,} items, about {format_size(row.size)}, {row.how}")
            if row.reason:
                text = (
                    f"{'Because' if row.how == 'not shared' else 'But'} {printable(row.reason)}. Workers "
                    f"{'copied about' if self.measured else 'may copy up to'} {format_size(row.copied)}. {row.advice}"
                )
                lines += textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="    ")
        if rest := self.rows[_MOST_SHOWN:]:
            size, copied = format_size(sum(row.size for row in rest)), format_size(sum(row.copied for row in rest))
            shared = sum(row.how != "not shared" for row in rest)
            lines.append(f"And {len(rest):,} smaller ones ({shared:,} shared), of about {size}. Copies: {copied}.")
        return "\n".join([*lines, *textwrap.wrap(f"{self.note} {self.advice}", 100)])


UNSHARED = SharingReport(note="Sharing is off, so each worker may copy all the Python objects that the dataset holds.")


class Reading(NamedTuple):
    """What some worker `processes` have added at one time, in bytes. `LoaderStats` explains the first four."""

    workers: int = 0
    main: int = 0
    sharing: int = 0
    batches: int = 0
    processes: int = 0
    doubt: int = 0
    """How far sampling may have put the total out."""
    interpreters: int = 0
    """What workers that aren't forked had at their first batches, with all that they were sent."""
    copied: dict[str, int] = {}  # noqa: RUF012
    trainer: int = 0
    """The training process's own memory at that time."""

    @property
    def total(self) -> int:
        return self.workers + self.main + self.sharing + self.batches

    @property
    def least_total(self) -> int:
        return self.total - self.doubt


def judged(plan: SharingReport, reading: Reading | None) -> SharingReport:
    """Put what was measured in the place of a plan's forecast, or else say that it is one."""
    if reading is None:
        return replace(plan, note=f"{plan.note} This is a forecast: no workers have been measured yet.".lstrip())
    rows = [replace(row, copied=reading.copied.get(row.path, row.copied)) for row in plan.rows]
    for place, row in enumerate(rows):
        if not row.reason and row.copied > max(_NOTABLE_SHARE * reading.processes * row.size, _NOTABLE_BYTES):
            reason = "the dataset changes, keeps or scans its records, or reads something that lies among them"
            rows[place] = replace(row, reason=reason, advice=READ_ONLY_ADVICE)
    workers, main, sharing, batches = map(format_size, reading[:4])
    note = (
        f"{plan.note * (plan is UNSHARED)} Measured: at their peak, the workers added {format_size(reading.total)}. "
        f"That is {workers} of their own, {main} that the training process had to copy, {sharing} for sharing, and "
        f"{batches} of batches."
    )
    # A worker holds a batch's samples as it collates them, and copies the slots of a container that it reads.
    usual = (
        reading.interpreters
        + reading.batches
        + reading.processes * (_ANY_WORKER + _SLOT_BYTES * sum(row.items for row in rows))
    )
    rest = reading.workers - sum(row.copied for row in rows) - usual
    advice = (
        f"At least {format_size(rest)} of the workers' memory isn't explained by copies of any container that was "
        f"found. It may be other data, buffers, a cache or a leak: flatload doctor tells which."
    )
    return SharingReport(tuple(rows), note.lstrip(), True, reading.total, advice * (rest > reading.workers / 4))
