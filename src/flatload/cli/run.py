"""Run an unchanged script with flatload's engine under every DataLoader, also in the ranks that it launches."""

import argparse
import os
from typing import Any

from flatload import _startup
from flatload.cli import script


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory-budget", metavar="SIZE", help="for each loader, such as 4GiB or 25%% (default: auto)")
    parser.add_argument("--verbose", action="store_true", help="say on stderr which loaders the engine serves")
    script.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from flatload.memory.sizes import parse_size

    options: dict[str, Any] = {}
    if arguments.memory_budget not in (None, "auto"):
        options["memory_budget"] = parse_size(arguments.memory_budget, "--memory-budget")
    command = script.python_command(arguments)
    settings = {"options": options, "verbose": arguments.verbose}
    # The script replaces this process, and so keeps its signals, terminal and exit status.
    os.execve(command[0], command, _startup.environment("flatload.integrations.install:at_startup", settings))
