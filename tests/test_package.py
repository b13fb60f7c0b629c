import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import pytest
from support.processes import in_fresh_process, output_of, python

import flatload


def test_every_public_name_exists():
    assert all(getattr(flatload, name).__doc__ for name in flatload.__all__)


def test_no_folder_has_more_than_16_modules():
    package = Path(flatload.__file__).parent
    counts = Counter(path.parent.relative_to(package) for path in package.rglob("*.py"))
    assert not {folder: count for folder, count in counts.items() if count > 16}


def test_only_the_top_layers_name_a_framework():
    package = Path(flatload.__file__).parent
    names = "accelerate|deepspeed|fastai|lightning|monai|ray|timm|torch_geometric|torchdata|transformers|ultralytics"
    top = {"cli", "integrations", "__init__.py", "__main__.py"}
    lower = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in top]
    pattern = re.compile(rf"(?i)(?<![a-z])({names}|integrations)(?![a-z])")
    found = {path: pattern.findall(path.read_text()) for path in lower}
    assert len(found) > 100 and not {name: words for name, words in found.items() if words}


def test_help_does_not_wait_for_torch():
    output, imported = output_of(python("-X", "importtime", "-m", "flatload", "--help"))
    assert "demo" in output and "flatload.cli" in imported and " torch\n" not in imported


def imported_by_a_forked_loader():
    list(flatload.DataLoader([{"name": str(number)} for number in range(10_000)], 10_000, num_workers=1))
    return [name for name in sys.modules if name.startswith("flatload.")]


def test_a_forked_loader_imports_only_what_it_needs():
    imported = set(in_fresh_process(imported_by_a_forked_loader))
    unused = {"containers.shared_list", "packing.pack", "sharing.transfer", "cache", "doctor"}
    assert "flatload.sharing.forked" in imported and not imported & {f"flatload.{name}" for name in unused}


def test_demo_refuses_bad_arguments():
    demo = python("-m", "flatload", "demo", "--workers", "0")
    assert "--workers of at least 1" in demo.communicate()[1] and demo.returncode == 2


@pytest.mark.slow
def test_demo():
    output, _ = output_of(python("-m", "flatload", "demo", "--records", "20000", "--workers", "2"))
    assert all(words in output for words in ("Footprint in", "Peak footprint", "identical at all 79 steps: yes"))


def on_another_system():
    import warnings

    import bitmath  # noqa: F401  It imports fcntl by os.name, which this test leaves as it is.
    import torch

    from flatload.memory import segment

    segment.SUPPORTED = False
    sys.modules.update(fcntl=None, resource=None)
    loader = flatload.DataLoader(flatload.SharedList(map(str, range(100_000))), 50_000, collate_fn=len)
    with warnings.catch_warnings(record=True) as caught:
        batches = [*loader, *loader]
    with pytest.raises(flatload.FlatloadError, match="needs Linux, so memory_budget"):
        flatload.DataLoader(torch.arange(3), memory_budget="1GiB")
    return batches, [str(warning.message) for warning in caught], loader.state_dict()


def test_where_the_engine_cannot_serve():
    said = "flatload's engine needs Linux, so this loader runs on torch's own."
    assert in_fresh_process(on_another_system) == [[50_000] * 4, [said], {}]


def is_gil_on_after_loading():
    list(flatload.DataLoader(flatload.SharedDict({0: 1, 1: 2}), 2, num_workers=2, worker_method="thread"))
    return sys._is_gil_enabled()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_a_free_threaded_python_stays_free_threaded():
    assert in_fresh_process(is_gil_on_after_loading) is False
