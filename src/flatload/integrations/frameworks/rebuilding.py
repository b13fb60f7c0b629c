"""Giving a loader that Lightning or Accelerate has rebuilt the options of the one that it was made from."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils import data

from flatload.integrations import patches, wrappers
from flatload.loader.data_loader import DataLoader
from flatload.loader.options import own_options
from flatload.objects.walk import instance_dict


def keep_options(module: Any, name: str) -> None:
    """Wrap a function that makes a loader from its first argument, wherever it has been imported to."""
    if (original := vars(module).get(name)) is None or hasattr(original, "_keeps_options"):
        return
    patches.wrap(module, name, _rebuild, lasting=True)
    wrapped = vars(module)[name]
    wrapped._keeps_options = True
    for namespace in map(instance_dict, list(sys.modules.values())):
        if namespace.get(name) is original:
            namespace[name] = wrapped


def _rebuild(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    old, new = arguments[0] if arguments else keywords.get("dataloader"), original(*arguments, **keywords)
    if wrappers.has_our_options(old):
        if type(new) is data.DataLoader:
            new.__class__ = DataLoader
        if wrappers.has_our_options(new):
            vars(new).update(own_options(old) | own_options(new))
    return new
