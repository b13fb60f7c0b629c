"""help() is enough: every public name documents its parameters, and has an example that runs."""

import dataclasses
import doctest
import inspect
import re

import pytest
import torch

import flatload
from flatload import _stable

# `@public` and `@stable` change `__module__`, so doctest's own finder would pass over these.
NAMES = {name: getattr(flatload, name) for name in flatload.__all__}
RESULTS = {
    name: getattr(_stable, name)
    for name in ("CacheInfo", "Finding", "LoaderStats", "SampleError", "SharedPart", "WatchReport")
}
METHODS = {
    f"{owner.__name__}.{name}": member
    for owner in (
        flatload.DataLoader,
        flatload.ShuffleSampler,
        flatload.CachedArray,
        flatload.CachedDataset,
        _stable.CachedFunction,
    )
    for name, member in vars(owner).items()
    if inspect.isfunction(member) and not name.startswith("_")
}
DOCUMENTED = NAMES | METHODS | RESULTS


def section(name, heading):
    found = re.search(rf"^{heading}:\n((?: .*\n?)+)", inspect.cleandoc(DOCUMENTED[name].__doc__ or ""), re.MULTILINE)
    return found[1] if found else ""


def entries(name, heading):
    return re.findall(r"^    \**(\w+):", section(name, heading), re.MULTILINE)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_example_runs(name):
    assert ">>>" in section(name, "Example")
    names = {"__name__": __name__, "flatload": flatload, "torch": torch}
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, 0)
    output = []
    try:
        result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    finally:
        flatload.uninstall()
    assert not result.failed, "".join(output)


@pytest.mark.parametrize("name", NAMES | METHODS)
def test_args_lists_every_parameter(name):
    value = DOCUMENTED[name]
    function = value.__init__ if inspect.isclass(value) else value
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    assert entries(name, "Args") == [parameter for parameter in parameters if parameter != "self"]


@pytest.mark.parametrize("name", ["CacheInfo", "Finding", "LoaderStats"])
def test_attributes_lists_every_field(name):
    kind = RESULTS[name]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    assert entries(name, "Attributes") == list(fields)
