"""Measure collectives on this host, or on the hosts that you name."""

import argparse
import json
import re

from pxmap.cli.run import add_placement, run_program
from pxmap.mesh.options import TRANSPORTS

OPERATIONS = ("psum", "psum_scatter", "all_gather", "all_to_all", "broadcast", "ppermute")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_placement(parser)
    parser.add_argument(
        "--ops", nargs="+", choices=OPERATIONS, default=OPERATIONS[:3], help="what to measure"
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[2**10, 2**16, 2**20, 2**24],
        metavar="SIZE",
        help="bytes in the whole array, as in 4K or 64MiB (default: 1K 64K 1M 16M)",
    )
    parser.add_argument(
        "--transports", nargs="+", choices=TRANSPORTS, default=["auto"], help="what to compare"
    )
    parser.add_argument("--device", default="numpy", help="where the arrays lie, such as cuda")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    settings = {n: getattr(options, n) for n in ("ops", "sizes", "transports", "device", "json")}
    program = ["module", "pxmap.cli.measuring", json.dumps(settings)]
    return run_program(program, options, parser, default_ranks=2)


def parse_size(text: str) -> int:
    """
    >>> parse_size("4K"), parse_size("1.5 MiB"), parse_size("100")
    (4096, 1572864, 100)
    """
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmg]?)i?b?", text.lower())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"needs a size such as 512, 4K or 64MiB, not {text!r}")
    return size
