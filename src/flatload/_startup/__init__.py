"""Running our code at the start of an unchanged script, and of every Python process that it launches.

PYTHONPATH is pointed at our `sitecustomize` module, which calls the functions named in FLATLOAD_STARTUP.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_VARIABLE = "FLATLOAD_STARTUP"
_SITE = os.path.join(os.path.dirname(__file__), "site")


def requested() -> dict[str, Any]:
    """Return the argument of each function that this process's environment has Python call."""
    calls: dict[str, Any] = json.loads(os.environ.get(_VARIABLE, "{}"))
    return calls


def environment(function: str, argument: Any) -> dict[str, str]:
    """Return this process's environment, changed so that Python calls "module:name"(argument) at start-up."""
    calls = requested() | {function: argument}
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    return {**os.environ, _VARIABLE: json.dumps(calls), "PYTHONPATH": os.pathsep.join([_SITE, *paths])}


@contextlib.contextmanager
def for_children(function: str, argument: Any) -> Iterator[None]:
    """Apply `environment` to the Python processes that this one launches inside the block."""
    before = {name: os.environ.get(name) for name in (_VARIABLE, "PYTHONPATH")}
    changed = environment(function, argument)
    os.environ.update({name: changed[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def call_requested() -> None:
    for function, argument in requested().items():
        module, name = function.split(":")
        getattr(importlib.import_module(module), name)(argument)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Call back now if the module is imported, and otherwise right after it is. Returns a function that cancels.

    Importing it ourselves would come before the script's own settings, such as thread counts and visible devices.
    """
    watcher = _ImportWatcher(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _ImportWatcher:
    """A finder for `sys.meta_path`. Their base class would import a megabyte of modules into every process."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        # A caller may want the spec only to see whether the module exists, so keep watching until it is executed.
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._name and self in sys.meta_path:
                    self.cancel()
                    self._callback(module)

            loader.exec_module = execute_and_call_back
        return spec
