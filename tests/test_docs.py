"""The README and the manual: their Python blocks run, in order, and their links lead somewhere."""

import logging
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import Holder, records

import flatload
from flatload.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
# CI doesn't install these pages' libraries, so suites/stacks runs their blocks.
FOR_THE_SUITE = {"docs/stacks/monai.md": "monai.data", "docs/stacks/pyg.md": "torch_geometric.loader"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """A diff counts as the code that it leaves."""
    diffs = (re.sub(r"^-.*\n|^[+ ] ", "", diff, flags=re.MULTILINE) for diff in blocks(page, "diff"))
    return [*diffs, *blocks(page, "python")]


def run_page(page, names):
    for block in python_blocks(page):
        exec(compile(block, page, "exec"), names)
    return names


def read(dataset, index):
    return torch.rand(3, 8, 8), dataset.records[index]["label"]


def build_dataset():
    return Holder(100, read, records=records(100))


@pytest.fixture
def readers_own(tmp_path, monkeypatch):
    """The names and files that the pages take their reader to have."""
    import zarr
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # Its choice of device lasts for the process.
    monkeypatch.setattr(logging.getLogger("flatload"), "level", logging.NOTSET)
    zarr.open("frames.zarr", mode="w", shape=(200, 4, 3), chunks=(10, 4, 3), dtype="u1")[:] = 1
    Path("train/cat").mkdir(parents=True)
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save("train/cat/0.jpg")
    loader = torch.utils.data.DataLoader(build_dataset(), 10)
    names = {"dataset": build_dataset(), "build_dataset": build_dataset, "loader": loader, "model": torch.nn.Flatten()}
    names["train"] = lambda model, loader: [model(images) for images, _ in loader]
    names |= {"__name__": __name__, "torch": torch, "ImageFolder": ImageFolder, "v2": v2}
    yield names
    names.clear()  # A page's functions refer to these, so its loaders would last until some later test's collection.
    flatload.uninstall()


@pytest.mark.parametrize("page", sorted(page for page in PAGES if python_blocks(page) and page not in FOR_THE_SUITE))
def test_python_blocks_run(page, readers_own):
    if page == "docs/stacks/accelerate.md":
        pytest.importorskip("accelerate")
    assert "flatload" in run_page(page, readers_own)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_no_python_block_escapes(page):
    fences = re.findall(r"^[ >]*(?:```|~~~).*", PAGES[page].read_text(), re.MULTILINE)
    assert set(fences[::2]) <= {"```python", "```diff", "```sh", "```text"} and set(fences[1::2]) <= {"```"}
    for block in blocks(page, "sh") + blocks(page, "text"):
        assert not re.search(r"^(import \w|from \S+ import |>>> )", block, re.MULTILINE), block


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["flatload"]]
    assert {build_parser().parse_args(words).command for words in commands} >= {"doctor", "run"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    assert [name for name in flatload.__all__ if not re.search(rf"`{name}[(`]", PAGES["docs/api.md"].read_text())] == []
