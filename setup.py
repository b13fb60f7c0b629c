"""The C extensions. They are optional: if one fails to build, flatload installs and works without it."""

import glob
import sys

import numpy
from setuptools import Extension, setup

NAMES = (
    "sharing._copy_on_read",
    "sharing._collector",
    "memory._give_back",
    "memory._stream",
    "containers._lookup",
    "objects._peek",
)
EXTENSIONS = [
    Extension(
        f"flatload.{name}",
        [f"src/flatload/{name.replace('.', '/')}.c"],
        [numpy.get_include()],
        depends=sorted(glob.glob(f"src/flatload/{name.partition('.')[0]}/csrc/*.h")),
        optional=True,
    )
    for name in NAMES
]

setup(ext_modules=EXTENSIONS if sys.platform == "linux" else [])
