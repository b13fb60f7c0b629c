"""Choosing how each large container that a dataset holds is shared."""

import enum
import pickle
from dataclasses import dataclass
from typing import Any

from flatload.ipc.pickler import compact_dumps
from flatload.objects import walk
from flatload.packing import plain
from flatload.packing.discovery import PACKABLE, ItemShape, LargeContainer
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


def choose(found: LargeContainer, exposure: Exposure, *, workers: int, forked: bool) -> Choice:
    """Copy on read prepares nothing and stores nothing twice, so it comes first wherever it covers the records."""
    if not forked:
        return _packed_unless(_packing_obstacle(found, workers, forked=False))
    if obstacle := copy_on_read.obstacle(found.container):
        packing = _packing_obstacle(found, workers, forked=True)
        return _packed_unless(packing and f"{obstacle}, and it can't be packed because {packing}")
    uncovered = exposure.by_reference
    if found.held_elsewhere or found.shape is ItemShape.GROUPS:
        packing = _packing_obstacle(found, workers, forked=True)
        return _packed_unless(
            packing and f"something else holds its items too, and it can't be packed because {packing}"
        )
    if uncovered.total() < exposure.size / 10:
        return Choice(Means.COPY_ON_READ)
    kind = uncovered.most_common(1)[0][0]
    reason = (
        f"{kind} objects can't be copied on read" if kind else "objects with several holders can't be copied on read"
    )
    return Choice(Means.NONE if uncovered.total() > 0.9 * exposure.size else Means.COPY_ON_READ, reason)


def _packed_unless(obstacle: str | None) -> Choice:
    return Choice(Means.NONE, obstacle) if obstacle else Choice(Means.PACKED)


def _packing_obstacle(found: LargeContainer, workers: int, *, forked: bool) -> str | None:
    container = found.container
    if type(container) not in PACKABLE or walk.instance_dict(container):
        return f"a {type(container).__name__} may behave differently from the builtin container"
    factory: Any = getattr(container, "default_factory", None)
    if factory is not None and not (type(factory) is type and factory.__module__ == "builtins"):
        return "its default_factory may depend on the container itself"
    if forked and not walk.replaceable(found.node):
        return "a class attribute, a bound method or a partial refers to it"
    # torch pickles the dataset for a spawned worker too, so there whatever pickles is as exact as under torch.
    if forked and (obstacle := plain.obstacle(found.sample)):
        return obstacle
    if forked and not found.entangled:
        try:
            packed = len(compact_dumps()(found.sample)) * len(container) / len(found.sample)
        except (pickle.PicklingError, AttributeError, TypeError):  # Such as a dataclass defined inside a function.
            return "its items can't be pickled"
        if packed >= 0.75 * workers * found.touched:
            return "a packed copy would take more memory than it saves"
    return None
