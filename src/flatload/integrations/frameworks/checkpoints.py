"""Adding loaders' states to a framework's checkpoint. The user never asked for that, so a failure only warns."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from flatload._errors import warn
from flatload._signals import ordinary
from flatload.distributed import ranks
from flatload.integrations import patches, wrappers
from flatload.loader.engine import Engine
from flatload.objects import rngs
from flatload.objects.state import from_portable, to_portable

FORMAT = 1


def is_ours(value: Any) -> bool:
    """Whether this is a loader whose place is for us to save."""
    try:
        loader = wrappers.unwrap(value)
    except TypeError:
        return False
    return patches.resumes and not wrappers.has_its_own_state(loader) and not wrappers.why_not_served(loader)


@contextlib.contextmanager
def saving() -> Iterator[None]:
    try:
        yield
    except ordinary(Exception) as error:
        warn(f"The checkpoint lacks the loader's place, so a resume from it won't be exact. {describe(error)}")


@contextlib.contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except ordinary(Exception) as error:
        warn_unrestored(describe(error))


def warn_unrestored(cause: str) -> None:
    warn(f"The loader's place wasn't restored, so batches will differ from an unbroken run's. {cause}")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def dumps(content: Mapping[str, Any]) -> bytes:
    torch.save({"format": FORMAT, **content}, buffer := io.BytesIO())
    return buffer.getvalue()


def loads(data: bytes) -> dict[str, Any]:
    content: dict[str, Any] = torch.load(io.BytesIO(data), weights_only=True)
    if content["format"] != FORMAT:
        raise ValueError(f"It has format {content['format']!r}. Upgrade flatload to load it.")
    return content


def file_in(folder: str | os.PathLike[str]) -> Path:
    return Path(folder, f"flatload_{ranks.rank()}.pt")


def write(folder: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    path = file_in(folder)
    (partial := path.with_suffix(".partial")).write_bytes(dumps(content))
    partial.replace(path)


def has_only_other_ranks(folder: str | os.PathLike[str]) -> bool:
    return not file_in(folder).exists() and any(Path(folder).glob("flatload_*.pt"))


def read(folder: str | os.PathLike[str]) -> dict[str, Any]:
    if not (path := file_in(folder)).exists():
        cause = "It may have been saved without flatload."
        if has_only_other_ranks(folder):
            cause = "It has other ranks' places, so it was saved by fewer ranks, or on each node's own disk."
        raise FileNotFoundError(f"The checkpoint has no {path.name}. {cause}")
    return loads(path.read_bytes())


def get_rngs() -> dict[str, Any]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"host": to_portable(rngs.get_global_states()), "gpu": on_gpu}


def set_rngs(saved: Mapping[str, Any]) -> None:
    rngs.set_global_states(from_portable(saved["host"]))
    if saved["gpu"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(saved["gpu"])


def load_for_next_epoch(loader: Any, state: Mapping[str, Any]) -> None:
    """Load the state of an epoch that the framework has left, perhaps before the loader's end."""
    Engine.of(loader).load_state_dict(loader, state, otherwise="afresh")
    if (loaded := Engine.of(loader).loaded_state()) and not loaded.finished:
        with rngs.globals_preserved():
            batches = iter(loader)
            for _ in loaded.read_ahead or ():
                next(batches, None)
