"""Choosing whether forked workers copy a large container on read."""

import enum
from dataclasses import dataclass

from flatload.packing.discovery import LargeContainer
from flatload.sharing import copy_on_read
from flatload.sharing.exposure import Exposure


class Means(enum.Enum):
    COPY_ON_READ = "copied on read"
    PACKED = "packed"
    NONE = "not shared"


@dataclass(frozen=True)
class Choice:
    means: Means
    reason: str = ""
    """Why it isn't shared, or why only in part."""


def choose(found: LargeContainer, exposure: Exposure) -> Choice:
    if obstacle := copy_on_read.obstacle(found.container):
        return Choice(Means.NONE, obstacle)
    uncovered = exposure.by_reference
    if uncovered.total() < exposure.size / 10:
        return Choice(Means.COPY_ON_READ)
    kind = uncovered.most_common(1)[0][0]
    reason = (
        f"{kind} objects can't be copied on read" if kind else "objects with several holders can't be copied on read"
    )
    return Choice(Means.NONE if uncovered.total() > 0.9 * exposure.size else Means.COPY_ON_READ, reason)
