from typing import Any

def hide(container: Any, others: list[Any], /) -> object:
    """Take what both hold out of the collector's generations. When the result dies, it joins the container's."""
