"""Python imports this at start-up in a script that a flatload command runs, and in the processes that it launches."""

import importlib
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [path for path in sys.path if path != _here]

# This module hides the installation's own sitecustomize, so import that too.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this

# The script may launch a Python from another environment, which has no flatload.
if importlib.util.find_spec("flatload"):
    importlib.import_module("flatload._startup").call_requested()
