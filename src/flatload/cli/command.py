"""The arguments that name what to run: any command, or a script or module for this Python."""

import argparse
import os
import shutil
import sys

from flatload._errors import FlatloadError, starting

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")
_PROGRAM_STARTS = (b"#!", b"\x7fELF")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Otherwise a script's `--h` is refused as an ambiguous abbreviation.
    # Both take all that follows, so that the command's own options are never read as ours.
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGS...]: run it as python -m does"
    )
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND [ARGS...]",
        help="a Python script, or any command, such as torchrun or a shell script",
    )


def resolve(arguments: argparse.Namespace) -> list[str]:
    """Return the words to execute. The first is a path, or a name that is on the PATH."""
    if arguments.module:
        return [sys.executable, "-m", *arguments.module, *arguments.words]
    words: list[str] = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise FlatloadError("Name a script or a command to run, or a module after -m.")
    name, *rest = words
    # A folder that happens to have a command's name, such as `yolo`, doesn't hide the command.
    if not os.path.exists(name) or (os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py"))):
        if shutil.which(name):
            return words
        raise FlatloadError(
            f"There is no script {name!r}, and no such command. Check the path, or put -m before a module's name."
        )
    if name.endswith(_PYTHON_SUFFIXES) or not os.path.isfile(name):
        return [sys.executable, *words]
    with starting(name), open(name, "rb") as file:
        line = file.readline(256)
    if line.startswith(_PROGRAM_STARTS) and os.access(name, os.X_OK):
        return [os.path.join(os.path.dirname(name) or os.curdir, os.path.basename(name)), *rest]
    if name.endswith(".sh") or (line.startswith(_PROGRAM_STARTS) and b"python" not in line):
        raise FlatloadError(
            f"{name!r} isn't executable, or has no #! line. Put its interpreter before it, as in `bash {name}`."
        )
    return [sys.executable, *words]
