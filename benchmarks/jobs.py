"""Start a suite's ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import hosts, openmpi
from benchmarks.options import SUITES
from benchmarks.workloads import RANKS
from pxmap.launch.environment import THREAD_VARIABLES

ROOT = Path(__file__).resolve().parent.parent


def run(suite, argv, *, stdout=None):
    """Run `suite` with the user's arguments, and return its exit status."""
    program = ["-m", "benchmarks.rank", suite, *argv]
    env = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    if suite == "mlx":
        launcher, variables = openmpi.launcher(ROOT / ".venv-openmpi", RANKS)
        command = [*launcher, sys.executable, *program]
        env |= variables
    elif suite == "ring":
        hostfile = ROOT / "benchmarks" / "ring.json"
        command = [sys.executable, "-m", "pxmap", "run", "--hostfile", hostfile, *program]
    elif SUITES[suite]:
        command = [sys.executable, "-m", "pxmap", "run", "-n", str(SUITES[suite]), *program]
    else:
        command = [sys.executable, *program]
    with tempfile.TemporaryDirectory(prefix="pxmap-benchmark-") as scratch:
        env["BENCHMARK_SCRATCH"] = scratch
        options = {"env": env, "cwd": ROOT, "stdin": subprocess.DEVNULL, "stdout": stdout}
        if suite == "hosts":
            return hosts.run_benchmark([sys.executable, *program], **options)
        return subprocess.run(command, **options).returncode
