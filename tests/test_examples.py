import importlib.util
import re
from pathlib import Path

import pytest
from support.processes import DEFAULT_START_METHOD, output_of, python, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "image_folder_ddp": r"epoch 2: loss 0\.[012]",
    "large_arrays": r"epoch 1: 2,000,000 rows",
    "lightning_ddp": r"price = 3\.0 x area",
    "resume_after_kill": r"exit code -9;.*identical: True",
    "zarr_cache": r"epoch 1: .* 64 chunks decoded",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(tmp_path, name):
    if name == "lightning_ddp" and importlib.util.find_spec("lightning") is None:
        pytest.skip("needs lightning")
    launcher = torchrun(2) if name == "image_folder_ddp" else []
    output, errors = output_of(python(*launcher, EXAMPLES / f"{name}.py", cwd=tmp_path, env=DEFAULT_START_METHOD))
    assert re.search(PRINTS[name], output) and "FlatloadWarning" not in errors
