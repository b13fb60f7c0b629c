from collections.abc import Callable
from typing import Any

class Finder:
    """Gives a key's position in a KeyIndex, or -1. It trusts its buffers, which must be those of one index."""

    def __init__(
        self,
        table: memoryview,
        keys: memoryview,
        bounds: memoryview,
        read_next: memoryview,
        spare_bits: int,
        general: Callable[[Any], int],
        /,
    ) -> None:
        """`keys` has signed integers and `bounds` is empty, or it has UTF-8 text, and `bounds` where each key starts.

        `read_next` is empty, or has an item for each key that the caller will read. `general` is called for a key that
        isn't exactly of the stored type.
        """

    def __call__(self, key: Any, /) -> int: ...
