"""Keeping a flatload.DataLoader through Ray Train's `prepare_data_loader`, which rebuilds any loader as torch's."""

import functools
import sys
from typing import Any

from flatload._startup import when_imported


@functools.cache
def watch() -> None:
    """Call it when `flatload.DataLoader` is first used in a process that has Ray. It needs no `install()`."""
    for name in ("ray.train.torch.train_loop_utils", "ray.train.v2.torch.train_loop_utils"):
        when_imported(name, lambda module: setattr(module, "DataLoader", _rebuild))


def _rebuild(**arguments: Any) -> Any:
    """Stand in for the class that Ray's module calls, in a function whose one argument is the old loader."""
    from torch.utils import data

    from flatload.loader.data_loader import DataLoader
    from flatload.loader.settings import LoaderOptions

    old = sys._getframe(1).f_locals.get("loader")
    if not isinstance(old, DataLoader):
        return data.DataLoader(**arguments)
    options = {name: getattr(old, name) for name in LoaderOptions.__dataclass_fields__ if hasattr(old, name)}
    return DataLoader(**arguments, **options)
