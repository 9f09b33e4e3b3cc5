"""Run `pyloader COMMAND`, or `python -m pyloader COMMAND`.

The exit status is 0 on success, 1 for bad data and 2 for bad usage. Control codes in data are shown escaped.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings

from pyloader.cli import bench, convert, doctor, index, inspect, verify
from pyloader.cli.common import say
from pyloader.errors import PyloaderError, UsageError

COMMANDS = {"convert": convert, "index": index, "inspect": inspect, "verify": verify, "bench": bench, "doctor": doctor}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pyloader")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=str(module.__doc__).partition("\n")[0], description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", sys.stderr)
            status = int(options.run(options))
        sys.stdout.flush()
    except BrokenPipeError:  # As under `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (PyloaderError, OSError, MemoryError) as error:
        for number, line in enumerate(f"pyloader: {str(error) or 'out of memory'}".split("\n  ")):
            say("  " * bool(number) + line, sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status
