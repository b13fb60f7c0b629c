"""Finding the loader inside what a framework has wrapped around it."""

from typing import Any

from torch.utils.data import DataLoader

from flatload._errors import BadTypeError, FlatloadError
from flatload.integrations import serving
from flatload.loader import data_loader
from flatload.loader.engine import Engine, why_unserved
from flatload.objects.code import package_of
from flatload.objects.state import is_stateful
from flatload.objects.walk import instance_dict

# Where each library's wrappers keep what they wrap.
_INNER = {
    "accelerate": "base_dataloader",
    "fastai": "fake_l",
    "lightning": "_dataloader",
    "lightning_fabric": "_dataloader",
    "ray": "_dataloader",
    "timm": "loader",
    "torch_geometric": "loader",
}
_READ_AHEAD = {"ray", "timm", "torch_geometric"}


def libraries_of(value: Any) -> set[str]:
    return {package_of(kind.__module__) for kind in type(value).__mro__}


def combined(value: Any) -> list[Any] | None:
    """Return the loaders of Lightning's CombinedLoader, or None for anything else."""
    is_lightnings = libraries_of(value) & {"lightning", "pytorch_lightning"}
    return list(value.flattened) if is_lightnings and hasattr(type(value), "flattened") else None


def unwrap(value: Any) -> Any:
    """Return the innermost loader."""
    if (parts := combined(value)) is not None:
        if len(parts) != 1:
            raise BadTypeError(f"This CombinedLoader has {len(parts)} loaders. Pass one of its `flattened`.")
        return unwrap(parts[0])
    held = instance_dict(value)
    for library in libraries_of(value) & _INNER.keys():
        if _INNER[library] in held:
            return unwrap(held[_INNER[library]])
    if not isinstance(value, DataLoader) and type(value).__name__ != "_FakeLoader":
        raise BadTypeError(
            f"A {type(value).__name__} is neither a DataLoader nor a wrapper that flatload knows. Pass the DataLoader "
            f"that it reads from."
        )
    return value


def may_read_ahead(value: Any) -> bool:
    return value is not unwrap(value) and bool(libraries_of(value) & _READ_AHEAD)


def state_through_wrapper(loader: Any) -> dict[str, Any]:
    """Return the state of a loader that a wrapper reads ahead of the training loop, or raise if that wasn't counted."""
    if not (engine := Engine.of(loader)).is_read_by_a_wrapper:
        raise FlatloadError(
            "The loader's place can't be saved through this wrapper, since flatload didn't see it read the current "
            "epoch. Either the loader was iterated a second time, or the wrapper has an __iter__ that flatload doesn't "
            "know."
        )
    return engine.state_dict(loader)


def is_our_class(loader: Any) -> bool:
    return isinstance(loader, data_loader.DataLoader)


def has_our_options(loader: Any) -> bool:
    """Whether a loader's class takes flatload's options, and runs on the engine without `install()`."""
    return hasattr(type(loader), "_has_flatload_options")


def has_its_own_state(loader: Any) -> bool:
    """Whether it saves its place by itself, as torchdata's loader does."""
    return is_stateful(loader) and not is_our_class(loader)


def why_not_served(loader: Any) -> str | None:
    engine = instance_dict(loader).get("_engine")
    if isinstance(engine, Engine) and engine.unserved:
        return engine.unserved
    if not serving.is_on() and not has_our_options(loader):
        return "flatload.install() hasn't been called"
    return why_unserved(loader)


def served(value: Any) -> Any:
    """Return the innermost loader, or raise if it doesn't run on our engine."""
    loader = unwrap(value)
    if reason := why_not_served(loader):
        remedy = "" if serving.is_on() else " Call it first, or use flatload run or flatload.DataLoader."
        raise FlatloadError(f"{reason}, so this loader doesn't run on flatload's engine.{remedy}")
    return loader
