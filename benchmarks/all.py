"""Makes the main figures of docs/performance.md. It prints tables in Markdown, with the hardware and the versions.

The training stacks take about 35 minutes more, so run stacks.py by itself.
Other options, such as --repeats 5 or --chart FILE, go to each benchmark.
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

SCRIPTS = ["loader", "shapes", "budget", "seeding slow_samples", "ranks records", "doctor"]
SCRIPTS += ["containers records direct_indexing", "cache speed memory"]
PEERS = "torch", "torchvision", "numpy", "pyarrow", "tensordict", "zarr"


def run(script, options):
    print(f"\n## {script}\n", flush=True)
    started = time.monotonic()
    name, *tables = script.split()
    status = subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *tables, *options]).returncode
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
