def copy(to: int, source: int, size: int, /) -> None:
    """Copy bytes between two addresses, as `ctypes.memmove` does, but past the caches. The ranges must not overlap."""
