"""Finding what `share()` must leave alone because a library's compiled code may read it.

Such code accepts only real lists, dicts and arrays, and nothing tells which attributes it reads. So all that an object
of such a library holds stays as it is, unless the object is a dataset or sampler, which torch reads through Python.
"""

import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES

from torch.utils.data import Dataset, Sampler

from flatload._stable import defining_module
from flatload.objects.code import package_of
from flatload.objects.walk import ObjectNode, children_of, instance_dict

# Their compiled code reads none of the containers that their objects hold.
_HARMLESS = sys.stdlib_module_names | {"flatload", "numpy", "pycocotools", "torch", "torchvision"}


def held_by_native_code(nodes: Iterable[ObjectNode]) -> dict[ObjectNode, str]:
    """Return why each object inside one of a compiled library's can't be converted."""
    children, reasons = children_of(nodes), {}
    compiled = _compiled({package_of(defining_module(base)) for one in children for base in type(one.value).__mro__})
    for owner in children:
        kind = type(owner.value)
        packages = compiled.intersection(package_of(defining_module(base)) for base in kind.__mro__)
        if packages and not issubclass(kind, Dataset | Sampler):
            reason = f"it is inside a {kind.__name__}, and {min(packages)}'s compiled code may need it as it is"
            inside = list(children[owner])
            for _, node in inside:
                if node not in reasons and not issubclass(type(node.value), Dataset | Sampler):
                    reasons[node] = reason
                    inside += children.get(node, ())
    return reasons


def _compiled(packages: set[str]) -> set[str]:
    """Those of these packages that have compiled modules."""
    packages, suffixes = packages - _HARMLESS, tuple(EXTENSION_SUFFIXES)
    modules = ((package, one) for name, one in sys.modules.copy().items() if (package := package_of(name)) in packages)
    return {package for package, one in modules if str(instance_dict(one).get("__file__")).endswith(suffixes)}
