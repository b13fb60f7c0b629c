"""`once_per_node()`: one rank on each machine builds, and all of them read the result from shared memory."""

import enum
import gc
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from flatload._errors import BadTypeError, FlatloadError
from flatload._signals import ordinary
from flatload._stable import public
from flatload.distributed import job
from flatload.distributed.rendezvous import BuildOutcome, Rendezvous
from flatload.memory import heap, segment
from flatload.objects import walk
from flatload.sharing import transfer
from flatload.sharing.in_place.share import convert_in_place

T = TypeVar("T")
_MOST_ENTERED = 4096
_calls: Counter[str] = Counter()
_being_built: set[str] = set()
_is_building = ContextVar("is_building", default=False)


@public
def once_per_node(build: Callable[[], T], *, name: str | None = None) -> T:
    """Call `build()` in one rank on each machine, and give every rank there the result, in shared memory.

    The first rank to call builds. The others wait without a timeout, or attach later. No process group is needed: jobs
    of torchrun, `torch.multiprocessing.spawn`, srun, mpirun and common trainers are recognised. Under another
    launcher, set the environment variable FLATLOAD_JOB to a name that is unique to the job.

    Args:
        build: A function of no arguments. It must not wait for other ranks, and its result must be picklable.
        name: Identifies the call across ranks: each rank's nth call with one name gets the same result. The default is
            the caller's file and line.

    Returns:
        The result, converted as by `share()`. Its arrays and tensors are shared too, and a rank that writes to one
            changes only its own copy.

    Raises:
        TypeError: If `build` is not callable, or its result can't be pickled for other ranks.
        FlatloadError: In the other ranks, if `build()` raised or its process died.

    Example:
        >>> paths = flatload.once_per_node(lambda: [f"{i}.jpg" for i in range(100)])
        >>> paths[7]
        '7.jpg'
    """
    if not callable(build):
        raise BadTypeError(
            f"once_per_node takes a function that builds the data, and got a {type(build).__name__}. "
            f"Write once_per_node(lambda: MyDataset(...))."
        )
    if name is None:
        caller = sys._getframe(1)
        name = f"{os.path.realpath(caller.f_code.co_filename)}:{caller.f_lineno}"
    # No other rank makes a call from inside a build, so counting it would pair later ones wrongly. A thread that a
    # build has started doesn't inherit its context, but gives itself away if it uses the same name.
    if _is_building.get() or name in _being_built:
        return _shared(build)
    _calls[name] += 1
    ranks = job.current() if segment.SUPPORTED else None
    if ranks is None:
        return _shared(build)
    rendezvous = Rendezvous(ranks, f"{name} {_calls[name]}")
    if (outcome := rendezvous.join()) is None:
        try:
            _being_built.add(name)
            return _build_for_all(build, rendezvous, certain=ranks.certain)
        finally:
            _being_built.discard(name)
    if outcome.parcel is None:
        raise FlatloadError(f"once_per_node has no result for {name}: the rank that was chosen {outcome.failure}")
    return cast(T, transfer.unwrap(outcome.parcel))


def _shared(build: Callable[[], T]) -> T:
    token = _is_building.set(True)
    try:
        holder = SimpleNamespace(result=build())  # Wrapped, since the result may itself be a container to convert.
    finally:
        _is_building.reset(token)
    convert_in_place(holder, "once_per_node", None, [])
    return cast(T, holder.result)


def _build_for_all(build: Callable[[], T], rendezvous: Rendezvous, *, certain: bool) -> T:
    built = []
    try:
        built.append(_shared(build))
        parcel = _wrap(built[0])
    except BaseException as error:
        rendezvous.publish(BuildOutcome(failure=f"(pid {os.getpid()}) failed:\n\n{traceback.format_exc()}"))
        if built and not certain and isinstance(error, BadTypeError):
            return built[0]  # A process that stays alone needs no pickle.
        raise
    rendezvous.publish(BuildOutcome(parcel))
    # This rank reads the shared copy too, and frees its own arrays.
    built.clear()
    gc.collect()
    heap.trim()
    result: T = transfer.unwrap(parcel)
    held = (node.value for node in walk.walk({"result": result}, lambda node: len(node.value) < _MOST_ENTERED).values())
    rendezvous.serve_while_alive([part for part in held if type(part).__weakrefoffset__ and _has_rows(part)])
    return result


def _has_rows(value: Any) -> bool:
    """Whether a value is a dataset, container, array or table, as opposed to a function or class."""
    return hasattr(type(value), "__getitem__") and not isinstance(value, type | enum.Enum)


def _wrap(result: Any) -> transfer.Parcel:
    try:
        return transfer.wrap(result, transfer.SharedBuffers.BUFFERS)
    except (MemoryError, OSError):
        raise
    except ordinary(Exception) as error:  # Pickling runs the user's code, which may raise anything.
        raise BadTypeError(
            f"What build() returned can't be sent to other ranks, because it can't be pickled: {error}. "
            f"Attach lambdas, open files and the like after once_per_node returns."
        ) from error
