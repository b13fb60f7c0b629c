import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "flatload", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("flatload")

# Python 3.14 defaults to forkserver, which can't send a test's local functions. The fixture covers each method.
multiprocessing.set_start_method("fork", force=True)
# Each worker would otherwise spend seconds importing these.
multiprocessing.set_forkserver_preload(
    [
        "hypothesis",
        "pytest",
        "torch",
        "flatload.loader.workers.worker",
        "flatload.sharing.spawned",
    ]
)
# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# torch's idle threads would spin, on cores that other tests need. It reads this as it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for its latest version.


def pytest_xdist_auto_num_workers(config):
    """More processes than cores, as tests spend much of their time waiting, and the slow ones most of it."""
    if any("::" in argument for argument in config.args):
        return 0
    cores = len(os.sched_getaffinity(0))
    per_core = 1.5 if config.option.markexpr == "not slow" else 2
    # A slow test and its process can take 3 GiB together.
    return max(min(int(cores * per_core), psutil.virtual_memory().available // (3 << 30), 8), 1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The cycle collector would slow down the imports of the test modules."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def quick_imports():
    """Give the processes that tests start our sitecustomize."""
    site = str(Path(__file__).parent / "support" / "site")
    sys.path.append(site)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), site]))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A full collection would otherwise go through torch, pandas and pytest each time, for a third of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["fork", "forkserver"])
def start_method(request):
    """Workers that inherit the dataset, and workers that are sent it. Spawned ones take seconds to import torch."""
    return request.param


@pytest.fixture(params=["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def any_start_method(request):
    return request.param
