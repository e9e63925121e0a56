"""Start a suite's ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import openmpi
from benchmarks.workloads import RANKS
from pxmap.launch.environment import THREAD_VARIABLES

ROOT = Path(__file__).resolve().parent.parent


def run(suite, argv):
    """Run `suite` with the user's arguments, and return its exit status."""
    program = ["-m", "benchmarks.rank", suite, *argv]
    env = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    if suite == "mlx":
        launcher, variables = openmpi.launcher(ROOT / ".venv-openmpi", RANKS)
        command = [*launcher, sys.executable, *program]
        env |= variables
    else:
        ranks = 1 if suite == "memory" else RANKS
        command = [sys.executable, "-m", "pxmap", "run", "-n", str(ranks), *program]
    with tempfile.TemporaryDirectory(prefix="pxmap-benchmark-") as scratch:
        env["BENCHMARK_SCRATCH"] = scratch
        return subprocess.run(command, env=env, cwd=ROOT, stdin=subprocess.DEVNULL).returncode
