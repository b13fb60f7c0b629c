"""The words of the summary. It calls nothing a saving, since torch's workers never ran: what they take is estimated."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from flatload._errors import printable
from flatload.integrations.summary import rank_copies
from flatload.memory.sizes import format_size

_UNSEEN = "A job is missed if the command leaves it in the background, or replaces PYTHONPATH instead of adding to it."
NO_PYTHON = (
    "flatload: no Python with flatload in it started on this machine before the command ended, so no loader was seen.\n"
    f"  Install flatload in the Python that the command uses.\n  {_UNSEEN}"
)
_MOST_LOADERS = 12
_MOST_PARTS = 3
_WORTH_ADVICE = 8 << 20
_WIDTH = 116

Note = dict[str, Any]


def summary(notes: Iterable[Note], peak: int, *, was_abrupt: bool) -> str:
    """`notes` has each process's latest note on each kind of loader."""
    alike: dict[tuple[Any, ...], list[Note]] = {}
    for note in notes:
        alike.setdefault((note["name"], note["length"], note["workers"], note["unserved"]), []).append(note)
    lines = [f"flatload: the sampled peak footprint was {format_size(peak)}."]
    if was_abrupt:
        lines[0] += " The job ended abruptly: if that was for lack of memory, try flatload doctor."
    if not alike:
        lines += ["  No torch DataLoader was seen to be iterated, so none was served.", f"  {_UNSEEN}"]
    elif all(unserved for *_, unserved in alike):
        lines.append("  No loader was served.")
    # Those that we didn't serve come first, so that they are never among those left out.
    groups = sorted(alike.values(), key=lambda group: (group[0]["unserved"] is None, not group[0]["workers"]))
    for group in groups[:_MOST_LOADERS]:
        lines += _loader(group)
    if len(groups) > _MOST_LOADERS:
        lines.append(f"  And {_count(len(groups) - _MOST_LOADERS, 'other kind')} of loader.")
    return "\n".join(map(printable, lines))


def _loader(notes: list[Note]) -> Iterator[str]:
    """Describe one kind of loader, from the note of each process that had it."""
    first, counts = notes[0], Counter[str]()
    for note in notes:
        counts.update(note["counts"])
    length = "" if first["length"] is None else f" ({_count(first['length'], 'sample')})"
    times = f", {counts['loaders']:,} of them" * (counts["loaders"] > len(notes))
    times += f", in {len(notes)} processes" * (len(notes) > 1)
    outcome = f"not served. {first['unserved']}." if first["unserved"] else "served."
    yield f"  {first['name']}{length} with {_count(first['workers'], 'worker')}{times}: {outcome}"
    report = max((note["report"] for note in notes if note["report"]), key=lambda one: one["added"], default=None)
    paragraphs = [] if first["unserved"] else [*_memory(report, first["workers"], len(notes)), *_run(counts)]
    for paragraph in [*paragraphs, *rank_copies.advice([note["holds"] for note in notes])]:
        is_code = paragraph.startswith(" ")
        yield from (f"    {line}" for line in ([paragraph] if is_code else textwrap.wrap(paragraph, _WIDTH)))
    if report and report["whole"]:
        yield "    The full report:"
        yield from (f"      {line}" for line in report["whole"].splitlines())


def _memory(report: Note | None, workers: int, processes: int) -> Iterator[str]:
    if report is None:
        yield "It started no worker processes, so there was no memory to save."
        return
    measured, rows = report["measured"], report["rows"]
    if measured:
        where = f", in the largest of the {processes}" * (processes > 1)
        yield f"Its workers added {format_size(report['added'])} at their peak{where}."
    else:
        yield "Its workers weren't measured: they ran too briefly, or this kernel doesn't show which pages are shared."
    if shared := [row for row in rows if row["how"] != "not shared"]:
        size, copied = (sum(row[name] for row in shared) for name in ("size", "copied"))
        yield (
            f"They shared {_listed([row['path'] for row in shared])}"
            + f", and copied about {format_size(copied)} of that" * measured
            + f". By estimate, torch's workers would copy up to {format_size(size * workers)} of it."
        )
    elif not report["advice"]:
        yield f"The loader itself shared nothing{'' if rows else ', so expect little saving from it'}."
    copies = [row for row in rows if row["reason"] and row["copied"] >= _WORTH_ADVICE]
    for row in sorted(copies, key=lambda row: -row["copied"])[:_MOST_PARTS]:
        opening = "Still copied: about" if measured else "By forecast, they may copy"
        yield f"{opening} {format_size(row['copied'])} of {row['path']}, because {row['reason']}. {row['advice']}"
    if len(copies) > _MOST_PARTS:
        yield f"--explain lists {len(copies) - _MOST_PARTS} more."
    if report["advice"]:
        yield report["advice"]


def _run(counts: Counter[str]) -> Iterator[str]:
    if counts["batches"]:
        share = counts["waited"] / counts["elapsed"]
        yield f"The loop waited for it {share:.0%} of the time, over {_count(counts['batches'], 'batch', 'es')}."
    if replaced := counts["recycled"] + counts["crashes"]:
        causes = f"{counts['recycled']} outgrew the budget, and {counts['crashes']} died or hung"
        yield f"{_count(replaced, 'worker')} replaced: {causes}."
    if counts["errors"]:
        yield f"{_count(counts['errors'], 'bad sample')} skipped or replaced."


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}" if number else f"no {noun}{plural}"


def _listed(parts: list[str]) -> str:
    *others, last = parts[:_MOST_PARTS] + [f"{len(parts) - _MOST_PARTS} more"] * (len(parts) > _MOST_PARTS)
    return f"{', '.join(others)} and {last}" if others else last
