"""Keeping the training process's garbage collector off the records that forked workers share with it."""

from typing import Any

from flatload._lifetime import WeakValues

try:
    from flatload.sharing import _collector

    _AVAILABLE = True
except ImportError:  # It wasn't built.
    _AVAILABLE = False


class Hidden:
    """While this lives, a collection writes to none of a container's records, and so copies none of their pages."""

    def __init__(self, holder: Any, columns: list[Any]) -> None:
        self._holder = holder
        items: list[Any] = []
        for column in columns:
            items.extend(column)
        self._ring = _collector.hide(items if columns else holder) if _AVAILABLE else None
        items.clear()


_hidden = WeakValues[int, Hidden]()


def hide_records(holder: Any, columns: list[Any]) -> Hidden:
    """Hide a container's records, or for a table those in its `columns`, which the collector can't look into.

    Hiding writes to them too. So loaders that read the same container share one `Hidden`.
    """
    return _hidden.get(id(holder)) or _hidden.setdefault(id(holder), Hidden(holder, columns))
