"""Signals to a job: `px.should_stop`, what is reported afterwards, and pausing."""

import contextlib
import os
import random
import signal
import sys
import textwrap
import time

import pytest
from faults import left_behind, state, wait_for
from jobs import job_command, side_by_side, started
from optional import needs_mlx
from scripts import EXAMPLES, TEXT, TINY

import pxmap as px
from benchmarks import preemption
from pxmap.transport import diagnostics

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc")

PRELUDE = """
import os, signal, subprocess, sys, time
import pxmap as px

signal.signal(signal.SIGINT, signal.default_int_handler)

def ready():
    os.write(1, f"{os.getpid()}\\n".encode())

def loop():
    steps = px.should_stop()
    ready()
    while not px.should_stop():
        steps += 1
        time.sleep(0.01)
    return steps
"""


@contextlib.contextmanager
def running(folder, body, *options, launcher="pxmap", timeout=600):
    """The launcher's process and the ranks' ids, once each rank has called `ready`."""
    enter = f"with px.Mesh(dp=-1, config=px.Config(timeout={timeout})) as mesh:\n"
    (folder / "job.py").write_text(PRELUDE + enter + textwrap.indent(textwrap.dedent(body), "    "))
    # A test runner in the background ignores SIGINT, and its children would inherit that.
    command = ["env", "--default-signal", *job_command(*options, "job.py", launcher=launcher)]
    with started(command, cwd=folder) as process:
        yield process, [int(process.stdout.readline()) for _ in range(2 if launcher else 1)]
    assert left_behind(folder) == []


def ended(process):
    output, errors = process.communicate(timeout=60)
    return process.returncode, output, errors


def everyone(process, ranks):
    guards = [state(pid)[1] for pid in ranks]
    return [process.pid, state(guards[0])[1], *guards, *ranks]


@side_by_side(
    ("pxmap", "launcher", signal.SIGINT, 130),
    ("pxmap", "launcher", signal.SIGHUP, 129),
    ("pxmap", "everyone", signal.SIGUSR1, 0),
    ("pxmap", "everyone", signal.SIGINT, 130),
    ("mpiexec", "launcher", signal.SIGTERM, None),
    (None, "launcher", signal.SIGTERM, 0),
)
def test_a_signal_ends_in_a_save(folder, launcher, target, number, expected):
    body = 'px.save("run", {"steps": loop()})  # refused unless all ranks took as many'
    with running(folder, body, launcher=launcher) as (process, ranks):
        for pid in everyone(process, ranks) if target == "everyone" else [process.pid]:
            os.kill(pid, number)
        status, _, errors = ended(process)
    assert expected in (status, None)
    assert errors == ""
    assert list(px.load(folder / "run")) == ["steps"]


def test_a_rank_gets_one_sigterm_when_the_scheduler_signals_every_process(tmp_path):
    body = """
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        loop(), time.sleep(0.5), px.barrier()
        print(len(got))
    """
    with running(tmp_path, body) as (process, ranks):
        for pid in everyone(process, ranks):
            os.kill(pid, signal.SIGTERM)
        assert ended(process) == (143, "1\n" * 2, "")


def test_only_the_sender_sets_a_deadline_and_children_outlast_the_save(tmp_path):
    body = """
        child = subprocess.Popen(["sleep", "100"])  # like a loader's worker
        loop()
        ready()
        while not os.path.exists("go on"):
            time.sleep(0.01)
        print(child.poll())
    """
    with running(tmp_path, body) as (process, _):
        process.terminate()
        assert all(process.stdout.readline() for _ in range(2))
        process.terminate()  # Slurm's second, at the time limit
        time.sleep(0.5)
        (tmp_path / "go on").touch()
        assert ended(process) == (143, "None\n" * 2, "")


@side_by_side(
    ('loop(), px.save("run", {"rank": mesh.rank})', 1, 'tree["rank"] is 0 on rank 0 but 1'),
    ('loop(), mesh.rank and sys.exit("no disk"), px.barrier()', 1, "no disk"),
    ("loop(), mesh.rank and os.kill(os.getpid(), 9), px.barrier()", 137, "killed by SIGKILL"),
    ("loop(), mesh.rank and os.kill(os.getpid(), 9)", 137, "rank 1 was killed by SIGKILL"),
    (
        "mesh.rank or signal.signal(15, lambda *_: px.barrier()), ready(), time.sleep(100)",
        143,
        "rank 1 was killed by SIGTERM.\npxmap: rank 0 was waiting for rank 1 in barrier",
    ),
)
def test_a_failure_after_the_signal_is_reported(folder, body, expected, message):
    with running(folder, body, "--restarts=1") as (process, _):
        process.terminate()
        status, _, errors = ended(process)
    assert (status, errors.count(message)) == (expected, 1), errors
    assert "restart" not in errors


@side_by_side(
    ("pxmap", 130, "a second interrupt killed ranks 0, 1"), (None, -2, "KeyboardInterrupt")
)
def test_a_second_interrupt_does_not_wait(folder, launcher, expected, message):
    with running(folder, "loop(), ready(), time.sleep(100)", launcher=launcher) as (process, ranks):
        process.send_signal(signal.SIGINT)
        assert all(process.stdout.readline() for _ in ranks)
        process.send_signal(signal.SIGINT)
        status, _, errors = ended(process)
    assert (status, message in errors) == (expected, True), errors


def test_handlers_of_the_scripts_own_go_on_working(tmp_path):
    body = """
        import multiprocessing

        seen = []
        for number in signal.SIGINT, signal.SIGUSR1:
            signal.signal(number, lambda number, _: seen.append(number))
        answers = [px.should_stop()]
        for number in signal.SIGUSR1, signal.SIGINT:
            signal.raise_signal(number)
            answers.append(px.should_stop())
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook's next cell does
        answers.append(px.should_stop())
        assert (seen, answers) == ([signal.SIGUSR1, signal.SIGINT], [False, False, True, False])

        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[15])
        child.start(), child.join()
        assert child.exitcode == -signal.SIGTERM
        ready()
    """
    with running(tmp_path, body, launcher=None) as (process, _):
        assert ended(process) == (0, "", "")


def test_a_request_to_the_caller_reaches_the_pool(tmp_path):
    body = """
        pair = px.Mesh(dp=2)
        px.launch(loop, mesh=pair)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook's next cell does
        assert not px.launch(px.should_stop, mesh=pair)
    """
    with running(tmp_path, body, launcher=None) as (process, _):
        process.stdout.readline()  # the second rank's
        process.send_signal(signal.SIGINT)
        assert ended(process) == (0, "", "")


def test_a_loaders_killed_workers_do_not_break_the_save(tmp_path):
    body = """
        import multiprocessing, torch

        for batch in torch.utils.data.DataLoader(range(100), num_workers=1):
            steps = loop()
            while multiprocessing.active_children():
                time.sleep(0.01)
            px.save("run", {"steps": steps})
            break
    """
    with running(tmp_path, body, launcher=None) as (process, _):
        os.killpg(process.pid, signal.SIGTERM)
        assert ended(process) == (0, "", "")
    assert list(px.load(tmp_path / "run")) == ["steps"]


def test_a_paused_job_goes_on_and_the_pause_is_no_stall(tmp_path):
    body = """
        px.barrier()
        ready()
        while mesh.rank and not os.path.exists("go on"):
            time.sleep(0.01)
        px.barrier()
    """
    with running(tmp_path, body, timeout=4) as (process, ranks):
        process.send_signal(signal.SIGTSTP)
        wait_for(lambda: {state(pid)[0] for pid in [process.pid, *ranks]} == {"T"})
        time.sleep(6)
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: "T" not in {state(pid)[0] for pid in ranks})
        time.sleep(0.3)
        (tmp_path / "go on").touch()
        assert ended(process) == (0, "", "")


def test_a_stopwatch_leaves_out_a_suspension(monkeypatch):
    with monkeypatch.context() as patch:
        clock = type("Clock", (), {"monotonic": iter([10, 10.5, 5000, 5000.25]).__next__})
        patch.setattr(diagnostics, "time", clock)
        seconds = diagnostics.Stopwatch()
        assert [seconds() for _ in range(3)] == [0.5, 1.5, 1.75]


@pytest.mark.slow
@needs_mlx
@side_by_side(("pmap",), ("shard",))
def test_interrupted_runs_end_with_the_unbroken_runs_bits(folder, transform):
    counts = preemption.torture(("mlx", transform), 1, random.Random(transform), folder)
    assert counts["ended in a save"] == counts["SIGKILL"] == 1


@needs_mlx
def test_the_gpt_example_saves_when_it_is_asked_to_stop(tmp_path):
    options = [TEXT, *TINY, "--framework=mlx", "--steps=100000", "--save-every=100000"]
    command = job_command(EXAMPLES / "train_gpt.py", *options, "--checkpoint=run")
    with started(command, cwd=tmp_path) as process:
        assert "parameters" in process.stdout.readline()
        process.terminate()
        status, output, errors = ended(process)
    assert (status, errors) == (143, "")
    assert f"saved run after step {px.load(tmp_path / 'run')['step']}\n" in output
