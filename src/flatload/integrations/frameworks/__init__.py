"""What each framework needs beyond the engine. A module here is imported when its framework is."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from flatload._errors import printable, warn
from flatload._signals import ordinary
from flatload._startup import when_imported
from flatload.integrations import patches


@dataclass(eq=False)
class Integration:
    """Our code for one framework. It relies on private names, so it switches itself off sooner than end a run."""

    name: str
    versions: str
    loss: str
    """What is different without it, as the end of a sentence."""
    is_off: bool = False

    def why_unknown(self, module: str) -> str | None:
        """Return why this isn't for the version that a module belongs to, or None if it is."""
        from packaging.specifiers import SpecifierSet
        from packaging.version import InvalidVersion

        version = str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", "of an unknown version"))
        with contextlib.suppress(InvalidVersion):
            if SpecifierSet(self.versions).contains(version, prereleases=True):
                return None
        return f"flatload serves {self.name}{self.versions}, and this is {self.name} {printable(version)}"

    def switch_off(self, cause: str) -> None:
        if not self.is_off:
            self.is_off = True
            warn(f"{cause}, so {self.loss}. Training goes on. To get that back, upgrade flatload or {self.name}.")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Run code that looks inside the framework."""
        try:
            yield
        except ordinary(Exception) as error:
            if isinstance(error, Warning):  # The program has asked for warnings to be raised.
                raise
            self.switch_off(f"{self.name} isn't as flatload knows it ({printable(f'{type(error).__name__}: {error}')})")

    def hook(self, method: Callable[..., None]) -> Callable[..., None]:
        """Guard a callback's method, and skip it once this is off."""

        @functools.wraps(method)
        def guarded(*arguments: Any, **keywords: Any) -> None:
            if not self.is_off:
                with self.guard():
                    method(*arguments, **keywords)

        return guarded

    def hooks(self, callback: type) -> dict[str, Any]:
        """Return a callback class's methods for events, guarded, as attributes for a subclass."""
        return {name: self.hook(method) for name, method in vars(callback).items() if name.startswith("on_")}

    def wrap(self, holder: Any, name: str, wrapper: Callable[..., Any], *, lasting: bool = False) -> None:
        """Do as `patches.wrap` does, but call the original alone once this is off."""

        def unless_off(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            return original(*arguments, **keywords) if self.is_off else wrapper(original, *arguments, **keywords)

        patches.wrap(holder, name, unless_off, lasting=lasting)

    def when_imported(self, module: str, function: str) -> Callable[[], None]:
        """Have "module:name" in this package called with a framework's module. Returns a function that cancels."""

        def apply(imported: ModuleType) -> None:
            if cause := self.why_unknown(module):
                self.switch_off(cause)
            elif not self.is_off:
                ours, name = function.split(":")
                with self.guard():
                    getattr(importlib.import_module(f"{__name__}.{ours}"), name)(imported)

        return when_imported(module, apply)


_INEXACT = "its checkpoints don't gain the loaders' places, and it resumes as it would alone"
_REBUILT = "a flatload.DataLoader that it prepares loses its class and options"

ACCELERATE = Integration("accelerate", ">=1.0,<2", f"{_REBUILT}, and {_INEXACT}")
LIGHTNING = Integration("lightning", ">=2.0,<3", _INEXACT)
PYTORCH_LIGHTNING = Integration("pytorch_lightning", LIGHTNING.versions, _INEXACT)
RAY = Integration("ray", ">=2.0,<3", _REBUILT)
TORCHDATA = Integration("torchdata", ">=0.11,<0.12", "its loaders run on its own engine")
TRANSFORMERS = Integration("transformers", ">=4.46,<6", _INEXACT)


@functools.cache
def keep_our_loaders() -> None:
    """Keep a `flatload.DataLoader` through the frameworks that rebuild any loader as torch's. It is never undone."""
    importlib.import_module(f"{__name__}.telling").start()
    ACCELERATE.when_imported("accelerate.data_loader", "accelerate:patch_loaders")
    RAY.when_imported("ray.train.torch.train_loop_utils", "ray:patch")
    RAY.when_imported("ray.train.v2.torch.train_loop_utils", "ray:patch")
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.utilities.data", _keep_options_of_subclasses)


def _keep_options_of_subclasses(module: ModuleType) -> None:
    """Lightning finds a loader's options in its class's signature, where a subclass may have only `**kwargs`."""
    from flatload.integrations.frameworks.rebuilding import keep_options

    keep_options(module, "_reinstantiate_wrapped_cls")


def resume_through_checkpoints() -> None:
    """Have frameworks' checkpoints gain the loaders' places, until `uninstall()`."""
    for integration, module, function in (
        (ACCELERATE, "accelerate.accelerator", "accelerate:patch_accelerator"),
        (LIGHTNING, "lightning.pytorch.trainer.trainer", "lightning:patch"),
        (PYTORCH_LIGHTNING, "pytorch_lightning.trainer.trainer", "lightning:patch"),
        (TRANSFORMERS, "transformers.trainer", "transformers:patch"),
    ):
        patches.undo.callback(setattr, integration, "is_off", integration.is_off)
        patches.undo.callback(integration.when_imported(module, function))
