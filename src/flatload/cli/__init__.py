"""The `flatload` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`.

Those modules import what is slow inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from flatload._errors import FlatloadError
from flatload.cli import demo, doctor, run

_COMMANDS = {"demo": demo, "doctor": doctor, "run": run}


class _Version(argparse.Action):
    """Looking up the version takes time and megabytes, which the monitor of `flatload run` would inherit."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import importlib.metadata

        print(importlib.metadata.version("flatload"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flatload", description="PyTorch data loading in flat and bounded memory.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except FlatloadError as error:
        print(f"flatload {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
