"""The table of flatload's options, by which the constructor, `install()` and `flatload run` check what they are given.

The commands need it before torch is imported, which this module must not do.
"""

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from flatload._errors import BadTypeError, BadValueError

AUTO = "auto"

installed: dict[str, Any] = {}
"""The options that `install()` was given."""


def _size(name: str, value: Any) -> int | None:
    if value is None or value == AUTO:
        return None
    from flatload.memory.sizes import parse_size

    return parse_size(value, name)


def _truth(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise BadTypeError(f"{name} must be True or False, not {value!r}.")


def _dtypes(name: str, value: Any) -> None:
    dtype = getattr(sys.modules.get("torch"), "dtype", None)
    if value is not None and not (isinstance(value, Mapping) and all(type(one) is dtype for one in value.values())):
        raise BadTypeError(
            f"{name} must map a batch's keys or positions to torch dtypes, as in "
            f'{{"image": torch.float16}} or {{0: torch.float16}}, not {value!r}.'
        )


def _count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadTypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < 0:
        raise BadValueError(f"{name} must be 0 or more, not {value}.")


def _seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not (value is None or isinstance(value, numbers.Real)):
        raise BadTypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    if value is not None and not 0 < float(value) < math.inf:
        raise BadValueError(f"{name} must be above 0 seconds, or None, not {value}.")


class Option(NamedTuple):
    check: Callable[[str, Any], object]
    """Raises for a bad value, and blames the name that it is given."""
    is_demand: Callable[[Any], object]
    """Whether a value asks for something by name, so that a loader which can't give it has to raise."""
    flag: dict[str, Any]
    """The arguments of `add_argument`, if `flatload run` has a flag for it."""


def _option(default: Any, check: Any, is_demand: Any = lambda value: False, **flag: Any) -> Any:
    return dataclasses.field(default=default, metadata={Option: Option(check, is_demand, flag)})


def _choice(*choices: str, **flag: Any) -> Any:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, str) or value not in choices:
            *others, last = (f'"{choice}"' for choice in choices)
            raise BadValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")

    return _option(choices[0], check, choices[0].__ne__, **(flag and {**flag, "choices": choices}))


@dataclasses.dataclass(frozen=True)
class LoaderOptions:
    """The arguments that flatload adds to torch's. They are checked on construction."""

    memory_budget: int | float | str | None = _option(
        AUTO, _size, lambda size: size not in (None, AUTO), metavar="SIZE", help="for each loader, such as 4GiB or 25%%"
    )
    auto_share: bool = _option(True, _truth)
    worker_method: str = _choice("multiprocessing", "thread")
    cast: Mapping[Any, Any] | None = _option(None, _dtypes, bool)
    seeding: str = _choice("worker", "sample", help="sample gives the same batches for any number of workers")
    on_error: str = _choice("raise", "skip", "replace", help="what to do with a sample that can't be read")
    max_errors: int = _option(100, _count, type=int, metavar="N", help="the most such samples in an epoch")
    sample_timeout: float | None = _option(
        None, _seconds, bool, type=float, metavar="SECONDS", help="replace a worker that is stuck longer"
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            option.check(name, getattr(self, name))

    @classmethod
    def of(cls, loader: Any) -> Self:
        """Return a loader's options. Those that it wasn't given come from `install()`."""
        return cls(**(installed | own_options(loader)))

    @property
    def threaded(self) -> bool:
        return self.worker_method == "thread"

    @property
    def seeded(self) -> bool:
        """Whether each sample is seeded, so that any worker may read it."""
        return self.seeding == "sample"

    def budget_bytes(self) -> int | None:
        """The explicit budget, if there is one."""
        return _size("memory_budget", self.memory_budget)

    def asked_by_name(self) -> list[str]:
        """List the options that must raise an error if they can't work."""
        return [name for name, option in OPTIONS.items() if option.is_demand(getattr(self, name))]

    def check_against(self, *, iterable: bool) -> None:
        """Raise if these options conflict with each other, or with the kind of dataset."""
        if self.threaded and iterable:
            raise BadValueError(
                'worker_method="thread" serves map-style datasets only: threads have no copy of their own to iterate. '
                'Use worker_method="multiprocessing".'
            )
        if self.seeded and iterable:
            raise BadValueError(
                'seeding="sample" serves map-style datasets only: each worker reads its own copy of an iterable '
                'dataset, so its batches depend on num_workers. Use seeding="worker".'
            )
        if self.seeded and self.threaded:
            raise BadValueError(
                'seeding="sample" needs worker processes: threads share the global RNGs, so one would reseed those '
                'that another is using. Use worker_method="multiprocessing".'
            )
        if self.on_error != "raise" and iterable:
            raise BadValueError(
                f'on_error="{self.on_error}" serves map-style datasets only: an exception ends a generator, so there '
                f"would be no next sample. Catch it inside the dataset's __iter__."
            )
        if self.sample_timeout and self.threaded:
            raise BadValueError(
                "sample_timeout needs worker processes, because a thread that is stuck can't be stopped. Use "
                'worker_method="multiprocessing".'
            )


OPTIONS: dict[str, Option] = {field.name: field.metadata[Option] for field in dataclasses.fields(LoaderOptions)}


def own_options(loader: Any) -> dict[str, Any]:
    """Return the options that a flatload loader was given, or has been assigned since."""
    names = OPTIONS if getattr(type(loader), "_has_flatload_options", False) else ()
    given = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    # A subclass may set one as a class attribute or a property.
    return {
        name: value
        for name, value in given.items()
        if name in vars(loader) or value is not getattr(LoaderOptions, name)
    }
