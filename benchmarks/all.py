"""Measures the loader and the training stacks beside torch's loader, and prints Markdown for docs/performance.md.

These are the figures that decide whether to leave flatload switched on. Each other section names its own script.
Options, such as --repeats 9 or --chart FILE, go to each benchmark.
"""

import argparse
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from flatload.distributed.cores import rank_cores
from flatload.memory.sizes import format_size

SCRIPTS = "loader", "stacks"
PEERS = "torch", "torchvision", "numpy"


def run(script, options):
    print(f"\n## {script}\n", flush=True)
    started = time.monotonic()
    status = subprocess.run([sys.executable, Path(__file__).with_name(f"{script}.py"), *options]).returncode
    print(f"That took {(time.monotonic() - started) / 60:.0f} minutes.", flush=True)
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    _, options = parser.parse_known_args()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = format_size(psutil.virtual_memory().total)
    print(f"{rank_cores()} cores ({processor[1] if processor else platform.machine()}), {memory}")
    print(f"Linux {platform.release()}, Python {platform.python_version()}")
    print(", ".join(f"{package} {version(package)}" for package in ("flatload", *PEERS)))
    failed = [script for script in SCRIPTS if not run(script, options)]
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
