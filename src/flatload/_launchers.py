"""How to deal with the frameworks that may have launched this process. Lower layers ask here, and name none."""

from collections.abc import Callable
from typing import Any

Recogniser = Callable[[], Any]
"""Returns the `DistributedJob` that its framework has made this process a rank of, or None."""

before_schedulers: list[Recogniser] = []
after_schedulers: list[Recogniser] = []

script_picklers: list[Callable[[Any], bytes | None]] = []
"""Each pickles a class or function of the script by value, if its framework has left that no name to be found by."""
