"""The names that pickles refer to, which stay the same wherever the code moves.

A pickle names a class or function by its `__module__`. So one that can end up in a user's file is marked `@public`,
and saved as `flatload.NAME`, or `@stable`, and saved as a name in this module. No such name may ever be removed.
"""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

T = TypeVar("T")

# Format 1 pickles may name the module that defined an object in the first release. This maps each such module that no
# longer exists to the current names of its contents.
_REMOVED_MODULES = {
    "flatload.containers.codec": {"rebuild_tensor": "rebuild_tensor"},
    "flatload.loader.array_dataset": {"ArrayDataset": "ArrayDataset"},
    "flatload.loader.ranks": {"ChosenCount": "AutoWorkerCount"},
    "flatload.loader.shuffle_sampler": {"ShuffleSampler": "ShuffleSampler"},
    "flatload.sharing.explicit": {"share": "share"},
    "flatload.sharing.frames": {
        "SharedColumn": "SharedColumn",
        "SharedDtype": "SharedDtype",
        "SharedTextColumn": "SharedTextColumn",
        "SharedTextDtype": "SharedTextDtype",
    },
    "flatload.sharing.once": {"once_per_node": "once_per_node"},
}

_real_modules: dict[Any, str] = {}


def public(definition: T) -> T:
    """Mark a name of `flatload.__all__`."""
    return _saved_under("flatload", definition)


def stable(definition: T) -> T:
    """Mark a private class or function that users' pickles may refer to. It needs a row in the package's `_STABLE`."""
    # If pickle had to call `__getattr__`, it would turn a Ctrl-C there into a PicklingError.
    globals()[definition.__name__] = definition  # type: ignore[attr-defined]
    return _saved_under(__name__, definition)


def _saved_under(module: str, definition: T) -> T:
    _real_modules[definition], definition.__module__ = definition.__module__, module
    return definition


def defining_module(kind: type) -> str:
    """Return the module that defines a class, even if `@public` or `@stable` has changed its `__module__`."""
    return _real_modules.get(kind) or str(kind.__module__)


def allow_first_path(kind: type, module: str) -> None:
    """Let `torch.load(weights_only=True)` open a class of plain data that was saved as a member of `module`.

    A program that allows the class itself allows only its present path, and would be refused its older checkpoints.
    """
    sys.modules["torch"].serialization.add_safe_globals([(kind, f"{module}.{kind.__name__}")])


def __getattr__(name: str) -> Any:
    if name not in (places := sys.modules["flatload"]._STABLE):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"flatload.{places[name]}"), name)


def _moved(module: str, old_name: str) -> Any:
    name = _REMOVED_MODULES[module].get(old_name)
    if name is None:
        raise AttributeError(f"module {module!r} has no attribute {old_name!r}")
    return getattr(sys.modules[__name__ if name in sys.modules["flatload"]._STABLE else "flatload"], name)


# Importing any of our modules imports the package first, so this runs before pickle looks for a removed module.
for _module in _REMOVED_MODULES:
    sys.modules[_module] = importlib.util.module_from_spec(ModuleSpec(_module, None))
    vars(sys.modules[_module])["__getattr__"] = functools.partial(_moved, _module)
