"""Keeping the training process's garbage collector off the records that forked workers share with it."""

import gc
from itertools import chain
from typing import Any

from flatload._lifetime import WeakValues

try:
    from flatload.sharing import _collector

    _AVAILABLE = True
except ImportError:  # It wasn't built.
    _AVAILABLE = False


class Hidden:
    """While this lives, a collection writes to none of some containers' records, and so copies none of their pages."""

    def __init__(self, holders: list[tuple[Any, list[Any]]]) -> None:
        self._holders = [holder for holder, _ in holders]
        containers = [holder for holder, columns in holders if not columns and gc.is_tracked(holder)]
        items = list(chain(containers, *(column for _, columns in holders for column in columns)))
        self._ring = _collector.hide(containers[0] if containers else items, items) if _AVAILABLE else None
        items.clear()


_hidden = WeakValues[int, Hidden]()


def hide_records(holders: list[tuple[Any, list[Any]]]) -> list[Hidden]:
    """Hide what these hold. Each comes with its columns if it is a table, which the collector can't look into.

    Hiding writes to the records too. So loaders that read the same container share one `Hidden`.
    """
    known = [_hidden.get(id(holder)) for holder, _ in holders]
    new = [one for one, hidden in zip(holders, known, strict=True) if hidden is None]
    hidden = Hidden(new)
    for holder, _ in new:
        _hidden[id(holder)] = hidden
    return [hidden, *filter(None, known)]
