"""Run a Python script or module on several ranks of this host."""

import argparse
import os

from pxmap.launch.mpiexec import find_mpiexec
from pxmap.launch.supervisor import run_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "pxmap run -n N [options] (script.py | -m module) [arguments ...]"
    parser.add_argument(
        "-n", "--ranks", type=_rank_count, required=True, metavar="N", help="how many ranks"
    )
    parser.add_argument(
        "--restarts",
        type=_restart_count,
        default=0,
        metavar="N",
        help="start a failed job again, up to N times",
    )
    # As with python, pxmap's own options end at the script or at the module's name.
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script to run, and its arguments"
    )


def main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    is_module = options.module is not None
    # argparse ends an option's values at "--", and hands what follows to the positional.
    argv = (options.module or []) + options.script
    if argv[:1] == ["--"]:
        argv = argv[1:]
    if not argv:
        parser.error("name a script or a module, as in: pxmap run -n 2 train.py")
    if not is_module and not os.path.exists(argv[0]):
        parser.error(
            f"there is no script {argv[0]!r} (the working folder is {os.getcwd()}). Give the "
            "path of a Python file, without 'python' before it, or -m and a module's name."
        )
    try:
        mpiexec = find_mpiexec()
    except FileNotFoundError as error:
        parser.error(str(error))
    return run_ranks(mpiexec, options.ranks, argv, is_module=is_module, restarts=options.restarts)


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of ranks, 1 or more, not {text!r}")
    return int(text)


def _restart_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, 0 or more, not {text!r}")
    return int(text)
