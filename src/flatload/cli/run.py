"""Run an unchanged script with flatload's engine under every DataLoader, also in the ranks that it launches."""

import argparse
import os
import sys
from typing import Any

from flatload import _startup
from flatload.cli import script
from flatload.loader.defaults import CHOICES, check_limits


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory-budget", metavar="SIZE", help="for each loader, such as 4GiB or 25%% (default: auto)")
    parser.add_argument(
        "--seeding", choices=CHOICES["seeding"], help="sample gives the same batches for any number of workers"
    )
    parser.add_argument("--on-error", choices=CHOICES["on_error"], help="what to do with a sample that can't be read")
    parser.add_argument("--max-errors", type=int, metavar="N", help="the most such samples in an epoch (default: 100)")
    parser.add_argument("--sample-timeout", type=float, metavar="SECONDS", help="replace a worker that is stuck longer")
    parser.add_argument("--verbose", action="store_true", help="say on stderr which loaders the engine serves")
    parser.add_argument("--no-resume", action="store_true", help="leave frameworks' checkpoints alone")
    parser.add_argument("--quiet", action="store_true", help="write no summary on stderr at the end")
    script.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from flatload.memory.sizes import parse_size

    check_limits(arguments.max_errors or 0, arguments.sample_timeout)
    names = ("seeding", "on_error", "max_errors", "sample_timeout")
    options: dict[str, Any] = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.memory_budget not in (None, "auto"):
        options["memory_budget"] = parse_size(arguments.memory_budget, "--memory-budget")
    command = script.python_command(arguments)
    settings = {"options": options, "verbose": arguments.verbose, "resume": not arguments.no_resume}
    if not arguments.quiet and sys.platform == "linux":
        from flatload.cli import run_summary

        settings |= {"summary": run_summary.start_monitor(), "script": os.getpid()}
    # The script replaces this process, and so keeps its signals, terminal and exit status.
    os.execve(command[0], command, _startup.environment("flatload.integrations.install:at_startup", settings))
