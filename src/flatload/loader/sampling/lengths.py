"""A sampler's length, where asking for it is known to be harmless.

torch's loader never needs it. Some samplers make a whole pass to find it, which draws from their RNGs or uses them up.
"""

import itertools
import types
from typing import Any

import numpy as np
import torch

from flatload._signals import ordinary
from flatload.loader.sampling.shuffle_sampler import ShuffleSampler
from flatload.objects.code import instructions
from flatload.objects.walk import instance_dict

_DATA = frozenset({type(None), bool, int, float, str, list, tuple, dict, set, range, np.ndarray, torch.Tensor})
_ARITHMETIC = {"abs", "ceil", "divmod", "float", "floor", "int", "math", "max", "min", "np", "round", "sum"}
_PURE = _ARITHMETIC | {"len", "numel", "shape", "size", "values", "items", "isinstance", "Sized"}
_DEEPEST = 6


def safe_length(sampler: Any, dataset: Any) -> int | None:
    try:
        return len(sampler) if _is_harmless(sampler, dataset, _DEEPEST) else None
    except ordinary(Exception):
        return None


def _is_harmless(value: Any, dataset: Any, depth: int) -> bool:
    if type(value) in _DATA or value is dataset or isinstance(value, np.generic | torch.utils.data.Dataset):
        return True
    if getattr(type(value), "__len__", None) is ShuffleSampler.__len__:
        return True
    return depth > 0 and _only_reads(getattr(type(value), "__len__", None), value, dataset, depth - 1)


def _only_reads(function: Any, owner: Any, dataset: Any, depth: int) -> bool:
    """Whether a method does no more than arithmetic on its object's attributes and on their lengths."""
    if type(function) is not types.FunctionType or not function.__code__.co_argcount:
        return False
    steps, own_name = list(instructions(function.__code__)), function.__code__.co_varnames[0]
    loops = any(step.opname == "FOR_ITER" for step in steps)
    for step, following in itertools.pairwise(steps):
        loaded = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
        if step.opname.startswith(("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_")):
            return False
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded == own_name:
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "BUILD_TUPLE"):  # The last makes a closure.
                return False
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and loaded not in _PURE:
            member = getattr(type(owner), loaded, None)
            if type(member) is property or type(member) is types.FunctionType:
                if not (depth and _only_reads(getattr(member, "fget", member), owner, dataset, depth - 1)):
                    return False
            elif (
                step.opname == "LOAD_GLOBAL"
                or not (loaded in instance_dict(owner) or member is not None)
                or (
                    type(value := instance_dict(owner).get(loaded, member)) not in _DATA
                    and (loops or not _is_harmless(value, dataset, depth))
                )
            ):
                return False
    return True
