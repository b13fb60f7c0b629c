"""Telling the user what `share()` left alone: all of it in the log, and what matters in a warning."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from flatload._errors import warn
from flatload.containers.base import exclude_argument
from flatload.memory.sizes import format_size
from flatload.sharing.in_place.selection import relative

log = logging.getLogger("flatload")

# Less than this is small beside what a worker costs anyway.
_WORTH_A_WARNING = 4 * 1024 * 1024
_MOST_LISTED = 3


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str
    size: int = 0
    """Roughly how many bytes a worker copies by reading it."""
    optional: bool = False
    """`include` can override the reason."""
    asked_for: bool = False
    """`include` names it."""


def report(skipped: Sequence[Skipped], *, has_options: bool) -> None:
    """`has_options` says whether the user's call takes `include` and `exclude`."""
    for part in skipped:
        log.info("Left %s alone: %s.", part.path, part.reason.rstrip("."))
    listed = [part for part in skipped if part.asked_for]
    others = sorted((part for part in skipped if part.size and not part.asked_for), key=lambda part: -part.size)
    total = sum(part.size for part in others)
    if total >= _WORTH_A_WARNING:
        listed += others[:1] + [part for part in others[1:_MOST_LISTED] if 10 * part.size >= total]
    if listed:
        lines = [_describe(part, has_options) for part in listed]
        if total >= _WORTH_A_WARNING and others[-1] not in listed:
            lines.append(f'In all, {format_size(total)} stays unshared. The "flatload" logger lists it at level INFO.')
        warn("\n".join(lines))


def _describe(part: Skipped, has_options: bool) -> str:
    reason = part.reason.rstrip(".")
    if part.asked_for:
        return f"share() left {part.path} alone although include names it: {reason}. Take it out of include."
    text = f"{part.path} stays unshared, so each worker may copy about {format_size(part.size)}: {reason}."
    if not has_options:
        return f"{text} To share it, store its data in a flatload.SharedList or SharedDict."
    remedy = "If the dataset never changes it, name it in include=." if part.optional else "Change that to share it."
    return (
        f"{text} {remedy} To accept the copies, pass {exclude_argument(relative(part.path) or part.path)} to share()."
    )
