"""Measure collectives on this host, or on the hosts that you name."""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pxmap as px
from pxmap import backends
from pxmap.backends import Array, devices
from pxmap.cli.run import add_placement, run_program
from pxmap.mesh.group import group_of
from pxmap.mesh.options import TRANSPORTS

OPERATIONS = ("psum", "psum_scatter", "all_gather", "all_to_all", "broadcast", "ppermute")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_ROUNDS = 7
_TURN_SECONDS = 0.02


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
    program = ["module", "pxmap.cli.bench", json.dumps(settings)]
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


def prepare(operation: str, count: int, device: str) -> tuple[Callable[[], Array], float]:
    """A call on `count` float32 numbers in all, and the last number of its result."""
    rank, size = px.axis_index("dp"), px.axis_size("dp")
    own = count // size if operation == "all_gather" else count
    x = px.convert(np.full(own, rank + 1, np.float32), device)
    ring = [(i, (i + 1) % size) for i in range(size)]
    return {
        "psum": (lambda: px.psum(x, "dp"), sum(range(size + 1))),
        "psum_scatter": (lambda: px.psum_scatter(x, "dp", tiled=True), sum(range(size + 1))),
        "all_gather": (lambda: px.all_gather(x, "dp", tiled=True), size),
        "all_to_all": (lambda: px.all_to_all(x, "dp", tiled=True), size),
        "broadcast": (lambda: px.broadcast(x, "dp"), 1),
        "ppermute": (lambda: px.ppermute(x, "dp", ring), (rank - 1) % size + 1),
    }[operation]


def turn(mesh: px.Mesh, call: Callable[[], Array], expected: float, calls: int) -> float:
    """Seconds per call, on the slowest rank."""
    with mesh:
        px.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        last = backends.number(result[-1])  # also waits for a GPU
        seconds = (time.perf_counter() - start) / calls
        if last != expected:
            raise px.PxmapError(f"a collective gave {last} instead of {expected} on {mesh}")
        return px.pmax(seconds, "dp")


def measure(meshes: Sequence[px.Mesh], operation: str, count: int, device: str) -> list[float]:
    """Each mesh's median. A machine's speed drifts, so they take short turns."""
    with meshes[0]:
        call, expected = prepare(operation, count, device)
    warm = [min(turn(mesh, call, expected, 1) for _ in range(2)) for mesh in meshes]
    turns = [(mesh, max(1, int(_TURN_SECONDS / s))) for mesh, s in zip(meshes, warm, strict=True)]
    rounds = [[turn(mesh, call, expected, n) for mesh, n in turns] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_all(settings: dict[str, Any]) -> None:
    """What each rank runs."""
    device, kinds = settings["device"], list(dict.fromkeys(settings["transports"]))
    px.convert(np.zeros(1, np.float32), device)  # its framework must be loaded before joining
    meshes = [px.Mesh(dp=-1, config=px.Config(transport=kind)) for kind in kinds]
    size, rows = meshes[0].size, []
    if size == 1:
        sys.exit("pxmap bench needs at least 2 ranks.")
    for operation in settings["ops"]:
        for nbytes in settings["sizes"]:
            count = -(-nbytes // (4 * size)) * size
            times = measure(meshes, operation, count, device)
            rows.append({"operation": operation, "bytes": 4 * count})
            rows[-1]["seconds"] = dict(zip(kinds, times, strict=True))
    used = {k: group_of(m, ("dp",)).transport.name for k, m in zip(kinds, meshes, strict=True)}
    results = {"ranks": size, "device": device, "host_transports": used, "results": rows}
    if meshes[0].rank == 0:
        print(json.dumps(results, indent=2)) if settings["json"] else show(results)


def show(results: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    headers = ["size"]
    for kind, used in results["host_transports"].items():
        on_host = used != kind and not devices.is_async(results["device"])
        headers += [f"{kind}{f' ({used})' * on_host}\nus a call", "\nGB/s"]
    table = Table("", *(Column(text, justify="right") for text in headers), box=box.SIMPLE_HEAD)
    for row in results["results"]:
        figures = [
            (f"{s * 1e6:,.0f}", f"{row['bytes'] / s / 1e9:.2f}") for s in row["seconds"].values()
        ]
        table.add_row(row["operation"], _size(row["bytes"]), *(x for pair in figures for x in pair))
    print(f"{results['ranks']} ranks, float32 on {results['device']}; medians on the slowest rank")
    Console().print(table)


def _size(nbytes: int) -> str:
    power = min((nbytes.bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


if __name__ == "__main__":
    measure_all(json.loads(sys.argv[1]))
