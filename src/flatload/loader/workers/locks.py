"""Noticing that a worker has died holding a lock, for which the others would wait for ever."""

import time
from collections.abc import Sequence
from multiprocessing import managers, synchronize, util
from typing import Any

import psutil

from flatload._errors import WorkerCrashError, printable
from flatload._signals import ordinary, suppress
from flatload.loader.settings import FetchSpec
from flatload.memory.usage import read_text
from flatload.objects import rngs
from flatload.objects.code import package_of

_SECONDS = 10.0
_LOCKS = (synchronize.Lock, synchronize.RLock)
_COUNTED = (synchronize.Semaphore, managers.AcquirerProxy)  # type: ignore[attr-defined]


class LockWatch:
    """Watches the locks that were held when a worker died. A lock doesn't say who holds it, so only time can tell."""

    def __init__(self, death: str, spec: FetchSpec) -> None:
        self._death = death
        self._silent_since = time.monotonic()
        # multiprocessing lists every lock that this process has made. The walk gives names to the dataset's.
        self._held: dict[Any, str | None] = {
            lock: None
            for lock in list(util._afterfork_registry.values())  # type: ignore[attr-defined]
            if isinstance(lock, _LOCKS)
        }
        for node in rngs.OwnedRngs({"loader": spec}).nodes.values():
            kind, holders = type(node.value), [type(reference.holder.value) for reference in node.references]
            # Events and queues are built of semaphores that are meant to stay at zero.
            is_inner = any(package_of(holder.__module__) == "multiprocessing" for holder in holders)
            if issubclass(kind, _LOCKS) or (issubclass(kind, _COUNTED) and not is_inner):
                self._held[node.value] = node.path
        self._drop_free()

    def _drop_free(self) -> None:
        for lock in list(self._held):
            with suppress(Exception):  # A manager may have ended.
                if not lock.acquire(False):
                    continue
                lock.release()
            del self._held[lock]

    def heard_from_workers(self) -> None:
        self._silent_since = time.monotonic()

    def check(self, pids: Sequence[int]) -> None:
        """Call it, with the busy workers, while none replies. It raises once all wait for a lock that stays held."""
        self._drop_free()
        if not self._held or not pids or time.monotonic() - self._silent_since < _SECONDS:
            return
        name = next(filter(None, self._held.values()), None)
        # A manager's lock is waited for on a socket. A worker that does anything else may be the lock's holder.
        places = ("futex", "unix_") if any(isinstance(lock, managers.BaseProxy) for lock in self._held) else ("futex",)
        if all(_waits_in(pid, places) for pid in pids):
            raise WorkerCrashError(
                f"{self._death} It can't be replaced, because it seems to have held "
                f"{printable(name or 'a multiprocessing lock')}, for which every worker would wait for ever. Use a "
                f"lock that ends with its holder, such as fcntl.flock on a file."
            )


def _waits_in(pid: int, places: tuple[str, ...]) -> bool:
    """Whether a process is asleep in one of these kernel functions, or in one that the kernel doesn't name."""
    try:
        place, is_asleep = read_text(f"/proc/{pid}/wchan"), psutil.Process(pid).status() == psutil.STATUS_SLEEPING
    except (ordinary(OSError), psutil.Error):
        return True
    return is_asleep and (place in ("", "0") or any(name in place for name in places))
