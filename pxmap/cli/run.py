"""Run a Python script or module on several ranks, of this host or of several."""

import argparse
import functools
import os
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager

from pxmap.errors import UsageError
from pxmap.launch import libraries
from pxmap.launch.hosts import Host, is_here, links_of, parse_hosts, place, read_hostfile
from pxmap.launch.sites import Survey
from pxmap.launch.starting import Job, start_here, start_on
from pxmap.launch.supervisor import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "pxmap run [-n N] [options] (script.py | -m module) [arguments ...]"
    add_placement(parser)
    about = "start a failed job again, up to N times"
    parser.add_argument("--restarts", type=_count, default=0, metavar="N", help=about)
    # As with python, pxmap's own options end at the script or at the module's name.
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script to run, and its arguments"
    )


def add_placement(parser: argparse.ArgumentParser) -> None:
    """The options that say how many ranks run, and where."""
    count = functools.partial(_count, least=1, of=" of ranks")
    parser.add_argument(
        "-n", dest="ranks", type=count, metavar="N", help="how many ranks, over all hosts"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", metavar="A:2,B:2", help="hosts to reach by ssh, and their ranks")
    where.add_argument("--hostfile", metavar="FILE", help="the same, in MPI's format or MLX's JSON")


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
    program = ["module" if is_module else "script", *argv]
    return run_program(program, options, parser, options.restarts)


def run_program(
    program: Sequence[str],
    options: argparse.Namespace,
    parser: argparse.ArgumentParser,
    restarts: int = 0,
    default_ranks: int | None = None,
) -> int:
    """Run "script" or "module", with its name and arguments, where the options say."""
    try:
        return run_on(*placement(options, default_ranks), program, restarts)
    except (UsageError, FileNotFoundError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:  # before any rank has started
        return 128 + signal.SIGINT


def run_on(
    hosts: Sequence[Host], settings: dict[str, str], program: Sequence[str], restarts: int = 0
) -> int:
    survey = None if all(map(is_here, hosts)) else Survey(hosts, settings)

    def start(restart: int) -> AbstractContextManager[Job]:
        env = os.environ | settings | libraries.variable(hosts) | {"PXMAP_RESTART": str(restart)}
        if survey:
            return start_on(survey, program, env, links_of(survey.hosts))
        return start_here(sum(host.ranks or 1 for host in hosts), program, env, links_of(hosts))

    return supervise(start, restarts)


def placement(
    options: argparse.Namespace, default_ranks: int | None
) -> tuple[list[Host], dict[str, str]]:
    """The hosts with their counts, and the variables that a host file sets."""
    if options.hostfile is not None:
        hosts, settings = read_hostfile(options.hostfile)
        return place(hosts, options.ranks), settings
    if options.hosts is not None:
        return place(parse_hosts(options.hosts), options.ranks), {}
    if (ranks := options.ranks or default_ranks) is None:
        raise UsageError(
            "say how many ranks with -n, or where with --hosts or --hostfile, before the script"
        )
    return [Host("localhost", ranks)], {}


def _count(text: str, least: int = 0, of: str = "") -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"needs a whole number{of}, {least} or more, not {text!r}")
    return int(text)
