"""`install()`: every torch DataLoader in the process, and fastai's, runs on our engine.

The patches are made as torch and fastai are imported, which may be from one of our own modules. So they import the
engine only when a loader is iterated.
"""

import functools
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from flatload._errors import BadTypeError
from flatload._stable import public
from flatload._startup import when_imported
from flatload.loader import defaults

_undo = ExitStack()
_served: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@public
def install(**options: Any) -> None:
    """Make every torch DataLoader in this process, and fastai's, use flatload's engine from its next `iter()`.

    Use it when other code builds the loader, as Accelerate and transformers do. Loaders keep their class, so they gain
    no methods. A subclass that builds its own iterator is left alone. A second call replaces the options.

    Args:
        **options: Any of the arguments that `flatload.DataLoader` adds to torch's, from `memory_budget` on. They apply
            to each loader separately, including a flatload loader that leaves them at their defaults.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option has a bad value.

    Example:
        >>> flatload.install(memory_budget="2GiB")
        >>> list(torch.utils.data.DataLoader(range(4), batch_size=2))
        [tensor([0, 1]), tensor([2, 3])]
        >>> flatload.uninstall()
    """
    from flatload.loader.settings import LoaderOptions

    if unknown := sorted(options.keys() - LoaderOptions.__dataclass_fields__.keys()):
        raise BadTypeError(
            f"install() has no option {unknown[0]!r}. It takes {', '.join(LoaderOptions.__dataclass_fields__)}."
        )
    LoaderOptions(**options).check_against(iterable=False)
    _activate(options)


@public
def uninstall() -> None:
    """Undo `install()`, if it was called. An epoch that is under way finishes on flatload's engine.

    Example:
        >>> flatload.install()
        >>> flatload.uninstall()  # From their next iter(), torch's loaders use torch's iterator again.
    """
    _undo.close()
    defaults.installed.clear()
    for loader in list(_served.values()):
        from flatload.loader.engine import Engine

        Engine.release(loader)
    _served.clear()


def at_startup(settings: dict[str, Any]) -> None:
    """Activate the engine. `flatload run` has each Python process call this at start-up."""
    if settings["verbose"]:
        handler, log = logging.StreamHandler(), logging.getLogger("flatload")
        handler.setFormatter(logging.Formatter("flatload[%(process)d]: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    _activate(settings["options"])


def _activate(options: dict[str, Any]) -> None:
    _undo.close()
    defaults.installed.clear()
    defaults.installed.update(options)
    _undo.callback(when_imported("torch", _patch_torch))
    _undo.callback(when_imported("fastai.data.load", _patch_fastai))


def _replace(holder: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def _patch_torch(torch: Any) -> None:
    original = torch.utils.data.DataLoader.__iter__

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        from flatload import _torch

        return original(loader) if _torch.has_own_iterator(loader) else _serve(original, loader)

    _replace(torch.utils.data.DataLoader, "__iter__", iterate)


def _patch_fastai(module: Any) -> None:
    """Replace the table from which fastai picks one of torch's two iterator classes for its own loader."""
    _replace(module, "_loaders", tuple(functools.partial(_serve, original) for original in module._loaders))


def _serve(original: Callable[[Any], Any], loader: Any) -> Any:
    from flatload.loader.engine import Engine
    from flatload.loader.settings import LoaderOptions

    _served[id(loader)] = loader
    return Engine.of(loader).iterate(loader, LoaderOptions().with_installed(), functools.partial(original, loader))
