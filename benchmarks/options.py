"""The command line, which the ranks parse again."""

import argparse

from benchmarks.workloads import LARGE, RANKS, WORKLOADS

# The ranks that each suite starts on. One with none starts its own jobs.
SUITES = {
    "torch": RANKS,
    "smollm": RANKS,
    "mlx": RANKS,
    "ring": RANKS,
    "jax": RANKS,
    "single": 1,
    "check": RANKS,
    "calls": RANKS,
    "collectives": RANKS,
    "hosts": RANKS,
    "growth": RANKS,
    "traffic": 16,
    "pool": 0,
    "memory": 1,
    "footprint": 0,
    "pipeline": RANKS,
    "checkpoints": RANKS,
    "batches": RANKS,
    "pretrained": RANKS,
    "generate": RANKS,
    "context": RANKS,
    "experts": RANKS,
    "starting": 0,
    "large": 0,
}
#: These answer a question during tuning. They run only by name, and are not on the page.
BY_NAME = ("jax", "check", "calls", "growth", "traffic", "memory", "footprint", "pipeline")


def parse(argv):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time pxmap beside its peers on two ranks, and print Markdown tables.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    add("--workloads", nargs="+", choices=WORKLOADS | LARGE, default=list(WORKLOADS))
    add("--systems", nargs="+", help="names from the tables' first column (default: all)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="for the torch and single suites")
    add("--quick", action="store_true", help="fewer and shorter turns, for tuning")
    add("--check", action="store_true", help="time nothing; compare losses on tiny models")
    add("--write", action="store_true", help="replace the suites' sections of docs/performance.md")
    options = parser.parse_args(argv)

    if options.write:
        for name, value in vars(options).items():
            if name not in ("suites", "write") and value != parser.get_default(name):
                parser.error(f"--write records full runs only; drop --{name.replace('_', '-')}")
    valid = ("torch", "mlx", "jax") if options.check else SUITES
    for suite in options.suites:
        if suite not in valid:
            parser.error(f"no suite {suite!r} here; choose from {', '.join(valid)}")
        if options.write and suite in BY_NAME:
            parser.error(f"the page has no section for {suite}; drop --write")
    options.suites = options.suites or [x for x in valid if options.check or x not in BY_NAME]
    return options
