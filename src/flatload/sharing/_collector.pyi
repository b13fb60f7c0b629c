from typing import Any

def hide(container: Any, /) -> object:
    """Take a container's records and their parts out of the collector's generations, until the result dies."""
