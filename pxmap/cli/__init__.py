"""The `pxmap` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
from collections.abc import Sequence

from pxmap.cli import bench, doctor, run

COMMANDS = {"run": run, "doctor": doctor, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    parser = argparse.ArgumentParser(prog="pxmap", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, command in COMMANDS.items():
        about = command.__doc__
        command.add_arguments(
            subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    options = parser.parse_args(argv)
    return COMMANDS[options.subcommand].main(options, subparsers.choices[options.subcommand])
