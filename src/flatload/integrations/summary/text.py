"""The words of the summary."""

from collections.abc import Iterable, Iterator
from typing import Any

import humanize

from flatload._errors import printable
from flatload.memory.sizes import format_size

NO_PYTHON = (
    "flatload: no Python with flatload in it started on this machine, so no loader was served here.\n"
    "  Install flatload in the Python that the command uses. A script that sets PYTHONPATH has to keep what is in it."
)
_MOST_LOADERS = 12
_MOST_PARTS = 3


def summary(loaders: dict[tuple[int, int], Any], peak: int, *, was_abrupt: bool) -> str:
    return "\n".join(_lines(loaders, peak, not was_abrupt))


def _lines(loaders: dict[tuple[int, int], Any], peak: int, exited: bool) -> Iterator[str]:
    alike: dict[tuple[Any, ...], list[tuple[int, Any]]] = {}
    for (pid, _), note in loaders.items():
        alike.setdefault((note["name"], note["workers"], note["unserved"]), []).append((pid, note))
    ending = "" if exited else " The script ended abruptly: if that was for lack of memory, try flatload doctor."
    yield f"flatload: the peak footprint was {format_size(peak)}.{ending}"
    if not alike:
        yield "  No torch DataLoader was iterated, so none was served."
    # Those that we didn't serve come first, so that they are never among those left out.
    groups = sorted(alike.items(), key=lambda group: (group[0][2] is None, not group[0][1]))
    for (name, workers, unserved), members in groups[:_MOST_LOADERS]:
        processes = len({pid for pid, _ in members})
        times = f", in {processes} processes" if processes > 1 else f", {len(members)} of them" * (len(members) > 1)
        sentences = [f"not served. {unserved}."] if unserved else _outcome([note for _, note in members], workers)
        yield printable(f"  {name} with {_count(workers, 'worker')}{times}: {' '.join(sentences)}")
    if len(groups) > _MOST_LOADERS:
        yield f"  And {_count(len(groups) - _MOST_LOADERS, 'other loader')}."


def _outcome(notes: list[Any], workers: int) -> Iterator[str]:
    yield "served."
    held = {path: (size, reason) for note in notes for path, size, reason in note["held"]}
    if shared := [f"{path} ({format_size(size)})" for path, (size, reason) in held.items() if not reason]:
        yield f"Shared {_listed(shared)}."
    if copied := [f"{path} ({format_size(size)})" for path, (size, reason) in held.items() if reason]:
        yield f"Couldn't share {_listed(copied)}: flatload.explain(loader) says why."
    if workers and not held:
        yield "Nothing needed sharing."
    grown, died, errors = (sum(note[name] for note in notes) for name in ("grown", "died", "errors"))
    if workers:
        causes = f": {grown} outgrew the budget, and {died} died or hung" if grown or died else ""
        yield f"{_count(grown + died, 'worker').capitalize()} replaced{causes}."
    if errors:
        yield f"{_count(errors, 'bad sample').capitalize()} skipped or replaced."


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"


def _listed(parts: Iterable[str]) -> str:
    parts = list(parts)
    rest = [f"{len(parts) - _MOST_PARTS} more"] if len(parts) > _MOST_PARTS else []
    return humanize.natural_list([*parts[:_MOST_PARTS], *rest])
