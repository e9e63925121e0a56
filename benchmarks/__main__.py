"""Run each chosen suite as a job of its own, under a heading."""

import sys

from benchmarks import footprint, jobs, machine
from benchmarks.options import parse

METHOD = """\
Two ranks, one thread each. A suite's systems are built in one job, warmed up, and given short
turns in rotation. A turn's time is the slower rank's, per call. Times are medians over the rounds.
Ratios are taken within each round, and shown as their median and (quartiles)."""


def main(argv):
    options = parse(argv)
    print(machine.describe(), end="\n\n")
    if not options.check:
        print(METHOD + ("\nThis is a --quick run." if options.quick else ""), end="\n\n")
    failed = []
    for suite in options.suites:
        print(f"## {suite}\n", flush=True)
        if suite == "footprint":
            footprint.main(options)
        elif jobs.run(suite, argv, stock_malloc=options.stock_malloc) != 0:
            failed.append(suite)
    return f"These suites failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
