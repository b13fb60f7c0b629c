"""The methods of `flatload.DataLoader`, as functions for loaders that other code has built or wrapped."""

from collections.abc import Mapping
from typing import Any

from flatload._errors import BadValueError
from flatload._stable import public
from flatload.integrations import serving, wrappers
from flatload.integrations.frameworks import accelerate
from flatload.loader.engine import Engine
from flatload.loader.stats import LoaderStats
from flatload.objects.walk import instance_dict
from flatload.sharing.source import SharingReport


@public
def state_dict(loader: Any) -> dict[str, Any]:
    """Save the position of any loader that flatload serves, as `DataLoader.state_dict` does.

    A batch that a wrapper has read ahead, and the training loop hasn't had, is delivered again after a resume.

    Args:
        loader: A flatload loader, or any of torch's under `install()`. It may be inside a wrapper of Accelerate,
            Lightning, Ray Train, timm, PyG or fastai. A StatefulDataLoader gives its own state.

    Returns:
        A dict for `load_state_dict`.

    Raises:
        TypeError: If it is not a loader, or is in an unknown wrapper.
        FlatloadError: If flatload doesn't serve it. The message says why.

    Example:
        >>> flatload.install()
        >>> loader = torch.utils.data.DataLoader(range(6), batch_size=2)
        >>> first = next(iter(loader))
        >>> flatload.state_dict(loader)["delivered"]
        1
        >>> flatload.uninstall()
    """
    if (parts := wrappers.combined(loader)) is not None:
        return {"loaders": list(map(state_dict, parts))}
    if wrappers.has_its_own_state(inner := wrappers.unwrap(loader)):
        return dict((loader if hasattr(loader, "state_dict") else inner).state_dict())
    wrappers.served(inner)
    if accelerate.is_wrapper(loader):
        return accelerate.state_of(loader)
    if wrappers.may_read_ahead(loader):
        return wrappers.state_through_wrapper(inner)
    return Engine.of(inner).state_dict(inner)


@public
def load_state_dict(loader: Any, state: Mapping[str, Any]) -> None:
    """Make any loader that flatload serves continue from a saved position, as `DataLoader.load_state_dict` does.

    It takes effect at the next `iter()`, or at once for a subclass that keeps one endless iterator.

    Args:
        loader: A loader that was built as the saved one was. See `state_dict`.
        state: The result of `state_dict`. `{}` starts afresh.

    Raises:
        TypeError: If it is not a loader, or is in an unknown wrapper.
        ValueError: If the state is not a loader's, or the loader was built differently.
        FlatloadError: If flatload doesn't serve the loader.

    Example:
        >>> flatload.install()
        >>> loader, resumed = (torch.utils.data.DataLoader(range(6), batch_size=2) for _ in range(2))
        >>> first = next(iter(loader))
        >>> flatload.load_state_dict(resumed, flatload.state_dict(loader))
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
        >>> flatload.uninstall()
    """
    if (parts := wrappers.combined(loader)) is not None:
        states = state.get("loaders", ()) if state else [{}] * len(parts)
        if len(states) != len(parts):
            raise BadValueError(
                f"This is not the state of a CombinedLoader of {len(parts)}. Pass what was saved of it."
            )
        for part, its_state in zip(parts, states, strict=True):
            load_state_dict(part, its_state)
    elif wrappers.has_its_own_state(inner := wrappers.unwrap(loader)):
        inner.load_state_dict(state)
    elif accelerate.is_wrapper(loader):
        wrappers.served(loader)
        accelerate.load_into(loader, state)
    else:
        Engine.of(wrappers.served(loader)).load_state_dict(inner, state)
        for name, held in list(instance_dict(inner).items()):
            if name != "_iterator" and serving.is_our_iterator(held):
                held._reset(inner)


@public
def stats(loader: Any) -> LoaderStats:
    """Measure memory now, and report the counters of any loader that flatload serves, as `DataLoader.stats` does.

    Args:
        loader: A loader, as `state_dict` takes it.

    Returns:
        A LoaderStats.

    Raises:
        TypeError: If it is not a loader, or is in an unknown wrapper.
        FlatloadError: If flatload doesn't serve it.

    Example:
        >>> flatload.install()
        >>> loader = torch.utils.data.DataLoader(range(6), batch_size=2)
        >>> len(list(loader)), flatload.stats(loader).batches
        (3, 3)
        >>> flatload.uninstall()
    """
    inner = wrappers.unwrap(loader)
    return Engine.of(inner if wrappers.is_our_class(inner) else wrappers.served(inner)).stats()


@public
def explain(loader: Any) -> SharingReport:
    """Say how any loader's dataset is shared between its workers, or why flatload doesn't serve the loader.

    Args:
        loader: A loader, as `state_dict` takes it.

    Returns:
        A SharingReport. Print it, or read its `rows`.

    Raises:
        TypeError: If it is not a loader, or is in an unknown wrapper.

    Example:
        >>> print(flatload.explain(torch.utils.data.DataLoader(range(6), num_workers=2)))
        flatload.install() hasn't been called, so this loader shares nothing.
    """
    inner = wrappers.unwrap(loader)
    if reason := wrappers.why_not_served(inner):
        return SharingReport(note=f"{reason}, so this loader shares nothing.")
    return Engine.of(inner).explain(inner)
