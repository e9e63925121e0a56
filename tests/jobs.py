"""Running jobs in subprocesses, with a deadline, so that a hang fails one test."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from pxmap.launch.environment import rank_environment
from pxmap.launch.mpiexec import find_mpiexec, local_command

ROOT = Path(__file__).resolve().parent.parent


def job_command(*argv, ranks=2, launcher="pxmap"):
    """The command that runs `python ARGV` under "pxmap" or "mpiexec", or alone for None."""
    argv = [str(argument) for argument in argv]
    return {
        "pxmap": [sys.executable, "-m", "pxmap", "run", "-n", str(ranks), *argv],
        "mpiexec": local_command(find_mpiexec(), ranks, [sys.executable, *argv]),
        None: [sys.executable, *argv],
    }[launcher]


def run_job(*argv, ranks=2, launcher="pxmap", env=None, **options):
    """Run a script (or "-m", module) with its arguments. Options are those of `run_command`."""
    if launcher != "pxmap":
        env = rank_environment(ranks, os.environ) | (env or {})
    return run_command(job_command(*argv, ranks=ranks, launcher=launcher), env=env, **options)


def run_command(command, *, timeout=60, check=False, input="", env=None, cwd=None):
    """Return the finished process, with its output as text. `check` demands exit status 0."""
    with started(command, env=env, cwd=cwd) as process:
        try:
            stdout, stderr = process.communicate(input, timeout=timeout)
        except subprocess.TimeoutExpired as late:
            output = ((late.stdout or b"") + (late.stderr or b"")).decode(errors="replace")
            pytest.fail(f"{command} was still running after {timeout} s:\n{output}")
    if check and process.returncode != 0:
        pytest.fail(f"{command} exited with status {process.returncode}:\n{stdout}{stderr}")
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextmanager
def started(command, *, env=None, **options):
    """Start a process, and end it on the way out. `env` adds variables; None removes one."""
    merged = os.environ | (env or {})
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command,
        env={name: str(value) for name, value in merged.items() if value is not None},
        text=True,
        errors="replace",
        start_new_session=True,
        **(pipes | options),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # ranks do not outlive their launcher
