"""The C extensions. They are optional: if one fails to build, flatload installs and works without it."""

import sys

import numpy
from setuptools import Extension, setup

EXTENSIONS = [
    Extension(f"flatload.{name}", [f"src/flatload/{name.replace('.', '/')}.c"], [numpy.get_include()], optional=True)
    for name in ("sharing._copy_on_read", "memory._give_back", "memory._stream", "containers._lookup")
]

setup(ext_modules=EXTENSIONS if sys.platform == "linux" else [])
