"""Run each chosen suite as a job of its own, under a heading."""

import sys
import tempfile
import time

from benchmarks import jobs, machine, page
from benchmarks.options import parse

METHOD = """\
Two ranks, one thread each, and the stock allocator. A suite's systems are built in one job, warmed
up, and given short turns in rotation. A turn's time is the slower rank's, per call. Times are
medians over the rounds. Ratios are taken within each round, and shown as median (quartiles)."""


def run_and_record(suite, argv):
    """Run `suite`, and put its tables on the page. A failed or skipped one keeps its old ones."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        status = jobs.run(suite, argv, stdout=output)
        output.seek(0)
        text = output.read()
    print(text, end="", flush=True)
    if status == 0 and "| ---" in text:
        page.record(suite, text, time.monotonic() - start)
    return status


def main(argv):
    options = parse(argv)
    print(machine.describe(), end="\n\n")
    if not options.check:
        print(METHOD + ("\nThis is a --quick run." if options.quick else ""), end="\n\n")
    failed = []
    for suite in options.suites:
        print(f"## {suite}\n", flush=True)
        status = run_and_record(suite, argv) if options.write else jobs.run(suite, argv)
        if status != 0:
            failed.append(suite)
    return f"These suites failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
