"""`install()`: every torch DataLoader in the process runs on our engine, and frameworks save its place."""

import logging
from typing import Any

from flatload._errors import BadTypeError
from flatload._stable import public
from flatload._startup import when_imported
from flatload.integrations import frameworks, patches, serving
from flatload.integrations.long_waits import LongWaits
from flatload.loader import events
from flatload.loader.options import OPTIONS, LoaderOptions, installed


@public
def install(*, resume: bool = True, **options: Any) -> None:
    """Make every torch DataLoader in this process, of any subclass, use flatload's engine from its next `iter()`.

    Use it when other code builds the loader. Loaders keep their class, so use `flatload.stats(loader)` and the like.
    One with workers that can't be served warns once. The checkpoints of Lightning, Accelerate and transformers' Trainer
    gain the loaders' places, and resume from them. A second call replaces the options.

    Args:
        resume: False leaves frameworks' checkpoints alone.
        **options: Any of the arguments that `flatload.DataLoader` adds to torch's, from `memory_budget` on. They apply
            to each loader separately, including a flatload loader that wasn't given them itself.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option has a bad value.

    Example:
        >>> flatload.install(memory_budget="2GiB")
        >>> list(torch.utils.data.DataLoader(range(4), batch_size=2))
        [tensor([0, 1]), tensor([2, 3])]
        >>> flatload.uninstall()
    """
    if unknown := sorted(options.keys() - OPTIONS.keys()):
        raise BadTypeError(f"install() has no option {unknown[0]!r}. It takes {', '.join(OPTIONS)}.")
    if not isinstance(resume, bool):
        raise BadTypeError(f"resume must be True or False, not {resume!r}.")
    LoaderOptions(**options).check_against(iterable=False)
    _activate(options, resume)


@public
def uninstall() -> None:
    """Undo `install()`, if it was called. An epoch that is under way finishes on flatload's engine.

    Example:
        >>> flatload.install()
        >>> flatload.uninstall()  # From their next iter(), torch's loaders use torch's iterator again.
    """
    patches.undo.close()
    installed.clear()


def at_startup(settings: dict[str, Any]) -> None:
    """Activate the engine. `flatload run` has each Python process call this at start-up."""
    if settings["verbose"]:
        handler, log = logging.StreamHandler(), logging.getLogger("flatload")
        handler.setFormatter(logging.Formatter("flatload[%(process)d]: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    if address := settings.get("summary"):
        from flatload.integrations.summary import monitor, reporter

        monitor.join(address)
        reporter.report_to(address, explains=settings["explain"])
    events.wait_watchers.append(LongWaits())
    _activate(settings["options"], settings.get("resume", True))


def _activate(options: dict[str, Any], resume: bool) -> None:
    patches.resumes = resume
    installed.clear()
    installed.update(options)
    if patches.are_made:
        return
    patches.are_made = True
    patches.undo.callback(setattr, patches, "are_made", False)
    patches.undo.callback(when_imported("torch", serving.patch))
    frameworks.keep_our_loaders()
    frameworks.resume_through_checkpoints()
