"""Runs every benchmark but the soak, and prints the tables as Markdown, with the hardware and the versions.

Its options, such as --repeats 1 or --chart FILE, go to each benchmark.
"""

import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from flatload.memory.limits import headroom, usable_cores
from flatload.memory.sizes import format_size

SCRIPTS = ("loader", "shapes", "containers", "budget", "restores", "seeding", "cache", "doctor", "ranks", "peers")
PACKAGES = (
    "flatload",
    "torch",
    "torchvision",
    "numpy",
    "torchdata",
    "grain",
    "spdl",
    "cstl",
    "pyarrow",
    "tensordict",
    "zarr",
)

if __name__ == "__main__":
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{usable_cores()} cores ({processor[1] if processor else platform.machine()}), {format_size(headroom().limit)}"
    )
    print(f"Linux {platform.release()}, Python {platform.python_version()}")
    print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
    failed = []
    for name in SCRIPTS:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[1:]]).returncode:
            failed.append(name)
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
