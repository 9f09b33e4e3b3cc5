"""The command line."""

from __future__ import annotations

import argparse

from pyloader.cli.doctor import doctor


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pyloader")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="say what this installation has, and how to get what it lacks").set_defaults(
        run=doctor
    )
    return int(parser.parse_args(arguments).run())
