"""What the first release saved still opens, and what is saved now names nothing that may move."""

import io
import json
import lzma
import math
import pickle
import pickletools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import saveable
import torch
from support.oracle import assert_same
from support.processes import output_of, python

import flatload
from flatload import _stable

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = pickle.loads((FIXTURES / "objects-1.pickle").read_bytes())


def rest_of(sampler):
    resumed = flatload.ShuffleSampler(30, seed=5)
    resumed.load_state_dict(sampler if isinstance(sampler, dict) else sampler.state_dict())
    return list(resumed)


def twice(cached, read):
    """What two reads give, and the cache's hits and misses after them."""
    return read(cached), read(cached), *cached.cache_info()[:2]


def numbers_of(loader):
    return loader.num_workers, loader.memory_budget, [(b["x"].dtype, b["x"].tolist()) for b in loader]


ORDER = list(flatload.ShuffleSampler(30, seed=5))
ROW = saveable.FRAMES[3].tolist()
# For each kind: how to look at it, and what that must show.
CONTENTS = {
    "nested containers": (lambda it: (type(it[0]["a"]), set(it[0]["a"])), (flatload.SharedSet, {1})),
    "tensors in a container": (lambda it: it[0].tolist(), [0, 1, 2]),
    "a container's subclass": (lambda it: (type(it), it.name, list(it)), (saveable.Named, "ids", [1, 2])),
    "a tuple": (lambda it: it[:], tuple(range(70))),
    "a dict's views": (lambda it: [list(reversed(view)) for view in it], [[1], [2], [(1, 2)]]),
    "an object array": (lambda it: it[:].tolist(), [str(i) for i in range(70)]),
    "a text column": (lambda it: (it.dtype.name, list(it)), ("shared[str]", [str(i) for i in range(0, 70, 2)])),
    "an object column": (lambda it: (it.dtype.name, list(it)), ("shared[object]", [[i] for i in range(70)])),
    "dtypes": (lambda it: [dtype.name for dtype in it], ["shared[str]", "shared[object]"]),
    "a loader": (numbers_of, (1, "300MiB", [(torch.uint8, list(range(20))), (torch.uint8, list(range(20, 40)))])),
    "a loader with a loaded state": (list, list(range(4, 10))),
    "torch's loader under install()": (list, [0, 1, 2]),
    "an ArrayDataset": (lambda it: [int(row["x"]) for row in it], list(range(40))),
    "a ShuffleSampler": (rest_of, ORDER[7:]),
    "a ShuffleSampler's state": (rest_of, ORDER[7:]),
    "stats": (lambda it: (it.batches, [(p.path, p.items) for p in it.shared]), (2, [("dataset.records", 5000)])),
    "a CachedDataset": (lambda it: twice(it, lambda it: it[3]), ("3", "3", 1, 1)),
    "a CachedArray over zarr": (lambda it: twice(it, lambda it: it[3].tolist()), (ROW, ROW, 1, 1)),
    "a CachedArray over HDF5": (lambda it: twice(it, lambda it: it[3].tolist()), (ROW, ROW, 1, 1)),
    "a cached function": (lambda it: twice(it, lambda it: it(2)), (math.sqrt(2), math.sqrt(2), 1, 1)),
    "cache_info": (lambda it: (it.hits, it.misses, it.maxsize), (2, 1, 2**20)),
    "errors": (
        lambda it: list(map(isinstance, it, (ValueError, TypeError, flatload.MemoryBudgetError))),
        [True, True, True],
    ),
    "public names": (lambda it: [name for name, value in it.items() if value is not getattr(flatload, name)], []),
    "a watch() report": (
        lambda it: (it.verdict, it.findings[0].cause, "kept" in repr(it), "<svg" in it._repr_html_()),
        ("growing", "main-growth", True, True),
    ),
}


@pytest.fixture
def hdf5_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saveable.hdf5_dataset().file.close()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_pickle_opens_whole(name, hdf5_file):
    look, expected = CONTENTS[name]
    assert look(saveable.loads(RELEASED[name])) == expected


def modules_named_in(saved):
    """Those of flatload, also in the pickles that a container holds as bytes."""
    values = [value for _, value, _ in pickletools.genops(saved)]
    inner = [value for value in values if isinstance(value, bytes) and value.startswith(b"\x80\x05")]
    named = {value for value in values if isinstance(value, str) and re.fullmatch(r"flatload[\w.]*", value)}
    return named.union(*map(modules_named_in, inner))


@pytest.mark.parametrize("name", RELEASED)
def test_a_new_pickle_opens_whole_and_names_only_stable_modules(name, hdf5_file):
    look, expected = CONTENTS[name]
    # Saving the released report again spares making one, which takes seconds.
    made = saveable.loads(RELEASED[name]) if name == "a watch() report" else saveable.OBJECTS[name]()
    saved = saveable.dumps(made)
    del made  # HDF5 lets a file be opened in only one mode at a time.
    assert modules_named_in(saved) <= {"flatload", "flatload._stable", "flatload.numpy"}
    assert look(saveable.loads(saved)) == expected


def test_every_stable_name_leads_to_what_is_saved_under_it():
    for name in flatload._STABLE:
        assert (getattr(_stable, name).__module__, getattr(_stable, name).__name__) == ("flatload._stable", name)


def test_a_removed_module_is_found_before_flatload_has_been_imported():
    code = "import pickle, sys; print(len(pickle.loads(bytes.fromhex(sys.argv[1]))))"
    assert output_of(python("-c", code, RELEASED["a ShuffleSampler"].hex()))[0] == "30\n"


def test_a_released_report_gives_the_same_json():
    written = json.dumps(saveable.loads(RELEASED["a watch() report"]).to_dict())
    assert json.loads(written) == json.loads((FIXTURES / "watch-report-1.json").read_text())


def test_a_released_checkpoint_opens_with_the_same_safe_globals():
    with torch.serialization.safe_globals([flatload.ShuffleSampler, flatload.ArrayDataset]):
        saved = torch.load(FIXTURES / "checkpoint-1.pt", weights_only=True)
    assert rest_of(saved["sampler"]) == ORDER[7:] and [int(row) for (row,) in saved["rows"]] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:The iterable dataset can't save")
@pytest.mark.parametrize("name", saveable.LOADERS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_released_loader_state_resumes(version, name):
    states = lzma.decompress((FIXTURES / f"more-loader-states-{version}.pt.xz").read_bytes())
    released = torch.load(io.BytesIO(states), weights_only=True)[name]
    _, (pythons, numpys, torchs), expected = saveable.interrupted(name)
    resumed = saveable.new_loader(name)
    resumed.load_state_dict(released)
    random.setstate(pythons), np.random.set_state(numpys), torch.set_rng_state(torchs)
    assert_same(list(resumed), expected)
    assert released["format"] == version


def test_released_signatures_are_only_ever_extended():
    now = saveable.signatures()
    for name, released in json.loads((FIXTURES / "signatures-1.json").read_text()).items():
        names = [parameter[0] for parameter in released]
        assert [parameter for parameter in now[name] if parameter[0] in names] == released, name
        positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
