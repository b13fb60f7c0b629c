"""Run an unchanged script with flatload's engine under every DataLoader, also in the ranks that it launches."""

import argparse
import os
import sys

from flatload import _startup
from flatload.cli import script
from flatload.loader.options import OPTIONS, LoaderOptions

_FLAGS = {name: f"--{name.replace('_', '-')}" for name, option in OPTIONS.items() if option.flag}


def configure(parser: argparse.ArgumentParser) -> None:
    for name, flag in _FLAGS.items():
        action = parser.add_argument(flag, **OPTIONS[name].flag)
        action.help = f"{action.help} (default: {getattr(LoaderOptions, name)})"
    parser.add_argument("--verbose", action="store_true", help="say on stderr which loaders the engine serves")
    parser.add_argument("--no-resume", action="store_true", help="leave frameworks' checkpoints alone")
    parser.add_argument("--quiet", action="store_true", help="write no summary on stderr at the end")
    script.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in options.items():
        OPTIONS[name].check(_FLAGS[name], value)
    command = script.python_command(arguments)
    settings = {"options": options, "verbose": arguments.verbose, "resume": not arguments.no_resume}
    if not arguments.quiet and sys.platform == "linux":
        from flatload.cli import run_summary

        settings |= {"summary": run_summary.start_monitor(), "script": os.getpid()}
    # The script replaces this process, and so keeps its signals, terminal and exit status.
    os.execve(command[0], command, _startup.environment("flatload.integrations.install:at_startup", settings))
