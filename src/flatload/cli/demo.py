"""Train a small model with torch's loader and with flatload's, and compare their memory and speed."""

import argparse

from flatload._errors import FlatloadError

_LEAST_RECORDS = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--records", type=int, default=800_000, help="samples to generate (default: %(default)s)")
    parser.add_argument("--workers", type=int, default=4, help="workers of each loader (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from flatload.cli.demo_report import compare
    from flatload.memory.segment import SUPPORTED

    if not SUPPORTED:
        raise FlatloadError("The demo needs Linux, as flatload's engine does.")
    if arguments.records < _LEAST_RECORDS or arguments.workers < 1:
        raise FlatloadError(f"The demo needs --records of at least {_LEAST_RECORDS} and --workers of at least 1.")
    return compare(arguments.records, arguments.workers)
