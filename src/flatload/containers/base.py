"""The base of the public containers: they refuse writes, are sent to workers as handles, and are saved by value."""

import json
import reprlib
from collections.abc import Callable, Iterable, Sized
from itertools import islice
from multiprocessing import reduction
from typing import Any, NoReturn, Self

from flatload._errors import BadTypeError, FlatloadError
from flatload._stable import stable
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import Column
from flatload.containers.writer import write_column
from flatload.memory.arena import Arena

FORMAT = 1
_SHOWN = 4


def refuse(operation: str, builtin: str) -> Callable[..., NoReturn]:
    """Make a method that raises an error saying that the container is read-only."""

    def method(self: Any, *args: object, **kwargs: object) -> NoReturn:
        raise BadTypeError(read_only_message(self, operation, builtin))

    return method


def read_only_message(container: Any, operation: str, builtin: str) -> str:
    """Say why a write is refused, and what to do about it. That depends on whether `share()` made the container."""
    name, path = type(container).__name__, container._shared_as
    if path is None:
        return (
            f"A {name} is read-only, so it doesn't support {operation}. Change the data before sharing it, or take "
            f"an ordinary copy with {builtin}(shared), change that, and build a new {name} from it."
        )
    return (
        f"dataset{'' if path.startswith('[') else '.'}{path} is read-only since share() converted it, so it doesn't "
        f"support {operation}. To keep it writable, share the dataset with {exclude_argument(path)}. Or change the "
        f"data before sharing it, or take an ordinary copy with {builtin}(shared)."
    )


def exclude_argument(path: str) -> str:
    """The argument of `share()` that leaves this attribute alone, as it would be typed."""
    return f"exclude={json.dumps(path, ensure_ascii=False)}"


def preview(container: Sized, shown: Iterable[str], brackets: str) -> str:
    items = ", ".join(islice(shown, _SHOWN))
    rest = f", ... {len(container):,} in all" if len(container) > _SHOWN else ""
    return f"{type(container).__name__}({brackets[0]}{items}{rest}{brackets[1]})"


brief = reprlib.repr


class SharedContainer:
    """Subclasses keep their packed storage in `_parts`, which `_attach` takes."""

    _parts: tuple[Any, ...]
    _shared_as: str | None = None
    """Where in its dataset `share()` put it, such as "coco.anns"."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reduction.register(cls, lambda container: (container._over, container._parts, container._own_attributes()))

    @classmethod
    def _over(cls, *parts: Any) -> Self:
        container = cls.__new__(cls)
        container._attach(*parts)
        return container

    def _attach(self, *parts: Any) -> None:
        raise NotImplementedError

    def _saved(self) -> tuple[list[Column], tuple[Any, ...]]:
        """The columns and other values that `_restored` takes."""
        raise NotImplementedError

    @classmethod
    def _restored(cls, *columns_and_values: Any) -> Self:
        raise NotImplementedError

    def _own_attributes(self) -> dict[str, Any] | None:
        """The attributes that a user's subclass or `share()` has added."""
        return {name: value for name, value in vars(self).items() if name not in _STORAGE} or None

    def __reduce__(self) -> tuple[Any, ...]:
        columns, values = self._saved()
        chunks = [[tuple(chunk) for chunk in column.chunks()] for column in columns]
        return restore, (FORMAT, type(self), chunks, values), self._own_attributes()

    def __copy__(self) -> Self:
        twin = self._over(*self._parts)
        vars(twin).update(self._own_attributes() or {})
        return twin


_STORAGE = frozenset({"_parts", "_column", "_index", "_read", "_find", "_default"})


@stable
def restore(version: int, cls: type[SharedContainer], *contents: Any) -> SharedContainer:
    """Open a saved container."""
    if version != FORMAT:
        raise FlatloadError(
            f"This {cls.__name__} was saved in format {version}, and this flatload reads format {FORMAT}. "
            f"Upgrade flatload to open it."
        )
    saved_columns, values = contents
    arena = Arena()
    return cls._restored(*(write_column(map(ColumnChunk._make, chunks), arena) for chunks in saved_columns), *values)
