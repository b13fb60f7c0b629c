"""Run an unchanged script or any command, with flatload's engine under every DataLoader in it."""

import argparse
import os
import signal
import sys

from flatload import _startup
from flatload._errors import starting
from flatload.cli import command
from flatload.loader.options import OPTIONS, LoaderOptions

_FLAGS = {name: f"--{name.replace('_', '-')}" for name, option in OPTIONS.items() if option.flag}
_ENTRY = "flatload.integrations.install:at_startup"


def configure(parser: argparse.ArgumentParser) -> None:
    for name, flag in _FLAGS.items():
        action = parser.add_argument(flag, **OPTIONS[name].flag)
        action.help = f"{action.help} (default: {getattr(LoaderOptions, name)})"
    parser.add_argument("--verbose", action="store_true", help="say on stderr which loaders the engine serves")
    parser.add_argument("--no-resume", action="store_true", help="leave frameworks' checkpoints alone")
    summary = parser.add_mutually_exclusive_group()
    summary.add_argument("--explain", action="store_true", help="add each loader's explain() to the summary")
    summary.add_argument("--quiet", action="store_true", help="write no summary on stderr at the end")
    command.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in options.items():
        OPTIONS[name].check(_FLAGS[name], value)
    words = command.resolve(arguments)
    settings = {"options": options, "verbose": arguments.verbose, "resume": not arguments.no_resume}
    if not arguments.quiet and sys.platform == "linux":
        from flatload.integrations.summary import monitor

        settings["explain"] = arguments.explain
        settings["summary"] = monitor.watch_command(_startup.requested().get(_ENTRY, {}).get("summary"))
    if os.name == "posix":  # Python ignores these, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # The command replaces this process, and so keeps its signals, terminal and exit status.
    with starting(words[0]):
        os.execvpe(words[0], words, _startup.environment(_ENTRY, settings))
