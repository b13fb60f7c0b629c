"""Keeping a flatload.DataLoader through Ray Train's `prepare_data_loader`, which rebuilds any loader as torch's."""

import sys
from typing import Any

from torch.utils import data

from flatload.loader.data_loader import DataLoader
from flatload.loader.options import own_options


def patch(module: Any) -> None:
    if module.DataLoader is data.DataLoader:
        module.DataLoader = _rebuild


def _rebuild(**arguments: Any) -> Any:
    """Stand in for the class that Ray's module calls, in a function whose one argument is the old loader."""
    old = sys._getframe(1).f_locals.get("loader")
    return DataLoader(**arguments, **own_options(old)) if isinstance(old, DataLoader) else data.DataLoader(**arguments)
