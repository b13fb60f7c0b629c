"""Starting the loader's threads, and ending them at exit: one that left torch any later would abort the process."""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable

from flatload._signals import deferred

_EXIT_SECONDS = 5.0
_stops: dict[object, tuple[int, Callable[[], object]]] = {}
"""Each running thread's id, and how to stop it. Nothing keeps a Thread, whose death would run Python code."""


def start_thread(name: str, work: Callable[[], None], stop: Callable[[], object]) -> None:
    """Call `work` in a thread that neither holds up the exit nor ends with the main thread. `stop` tells it to end."""
    key, is_listed = object(), threading.Lock()

    def run() -> None:
        _stops[key] = threading.get_ident(), stop
        is_listed.release()
        try:
            work()
        finally:
            _stops.pop(key, None)

    with deferred():  # An interrupted `start` raises an error of its own.
        is_listed.acquire()
        threading.Thread(target=run, name=f"flatload-{name}", daemon=True).start()
        is_listed.acquire()


@atexit.register
def _end_threads() -> None:
    stops, deadline = dict(_stops.copy().values()), time.monotonic() + _EXIT_SECONDS
    for stop in stops.values():
        stop()
    running = [thread for thread in threading.enumerate() if thread.ident in stops]
    for thread in running:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stops.clear)
