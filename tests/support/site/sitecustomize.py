"""Python imports this in each process that a test starts. It keeps the cycle collector away from large libraries.

Collections take a third of the CPU time of a process that imports torch and exits, and the tests start hundreds.
What a process makes after its imports is collected as usual.
"""

import builtins
import gc
import os
import sys

LARGE = {"accelerate", "datasets", "fastai", "lightning", "torch", "torchvision", "transformers"}
_import = builtins.__import__

if sys.version_info >= (3, 14) and "TESTS_KEEP_START_METHOD" not in os.environ:
    # Most of the tests' scripts are written for fork, and have no `if __name__ == "__main__"`.
    import multiprocessing.context

    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")


def import_without_collections(name, globals=None, locals=None, fromlist=(), level=0):
    # A library may import more of itself at any time, when the program has objects that must not be frozen.
    importer = str((globals or {}).get("__name__")).partition(".")[0]
    package = name.partition(".")[0]
    if package not in LARGE or (importer in LARGE and package in sys.modules) or not gc.isenabled():
        return _import(name, globals, locals, fromlist, level)
    modules = len(sys.modules)
    gc.disable()
    try:
        return _import(name, globals, locals, fromlist, level)
    finally:
        if len(sys.modules) > modules + 200:
            gc.freeze()
        gc.enable()


import_without_collections.__wrapped__ = _import
builtins.__import__ = import_without_collections
