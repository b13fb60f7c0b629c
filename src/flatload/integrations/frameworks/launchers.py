"""Recognising the ranks that Ray Train and Lightning start by themselves. docs/ranks.md has the rules."""

import contextlib
import os
import sys
from typing import Any

from flatload import _launchers

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def register() -> None:
    _launchers.before_schedulers.append(_ray_job)
    _launchers.after_schedulers.append(_lightning_job)
    _launchers.script_picklers.append(_pickle_as_ray_does)


def _ray_job() -> Any:
    from flatload.distributed.job import DistributedJob

    if "RAY_JOB_ID" not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    # Each group of Ray Train's workers meets at an address of its own.
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    return DistributedJob(f"ray {os.environ['RAY_JOB_ID']} {address[0]} {address[1]}")


def _pickle_as_ray_does(value: Any) -> bytes | None:
    """Ray sends a script's classes and functions to its workers by value."""
    by_value = sys.modules.get("ray.cloudpickle") if "RAY_JOB_ID" in os.environ else None
    return by_value.dumps(value) if by_value else None


def _lightning_job() -> Any:
    from flatload.distributed.job import DistributedJob, identity

    if not any(name in sys.modules for name in _LIGHTNING):
        return None
    # Under "ddp" the process that the user started becomes rank 0, and runs its script again for each other rank.
    if os.environ.get("LOCAL_RANK", "0") != "0" and "NODE_RANK" in os.environ and _parent_runs_this_script():
        return DistributedJob(f"lightning {identity(os.getppid())}")
    return DistributedJob(f"lightning {identity(os.getpid())}", certain=False)


def _parent_runs_this_script() -> bool:
    """Whether the parent runs this script with the same arguments, allowing for those that Hydra appends."""
    import psutil

    spec = getattr(sys.modules["__main__"], "__spec__", None)
    names = {os.path.basename(sys.argv[0]), spec and spec.name.removesuffix(".__main__")}
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        for position, word in enumerate(words, 1):
            if os.path.basename(word) in names:
                return words[position:] == sys.argv[1:][: len(words) - position]
    return False
