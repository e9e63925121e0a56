"""The `pxmap` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import importlib
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    parser = argparse.ArgumentParser(prog="pxmap", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    # Imported only now: two of them run themselves with -m, which warns if they are loaded already.
    commands = {x: importlib.import_module(f"{__name__}.{x}") for x in ("run", "doctor", "bench")}
    for name, command in commands.items():
        about = command.__doc__
        command.add_arguments(
            subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    options = parser.parse_args(argv)
    return commands[options.subcommand].main(options, subparsers.choices[options.subcommand])
