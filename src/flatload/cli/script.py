"""The arguments that name a script to run as `python` would."""

import argparse
import os
import sys

from flatload._errors import FlatloadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Otherwise a script's `--h` is refused as an ambiguous abbreviation.
    # Both take all that follows, so that the script's own options are never read as ours.
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGS...]: run it as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="the script to run")


def python_command(arguments: argparse.Namespace) -> list[str]:
    if arguments.module:
        return [sys.executable, "-m", *arguments.module, *arguments.script]
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise FlatloadError("Name a script to run, or a module after -m.")
    if not os.path.exists(words[0]):
        raise FlatloadError(f"There is no script {words[0]!r}. Check the path, or put -m before a module's name.")
    return [sys.executable, *words]
