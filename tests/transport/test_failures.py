"""A job ends, says why once, and leaves nothing behind, when one of its ranks fails.

These jobs mostly wait, so they run side by side.
"""

import functools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import faults
import pytest
from faults import left_behind, line, with_own_shm
from jobs import (
    in_namespace,
    job_command,
    loopback_only,
    run_command,
    run_job,
    side_by_side,
    started,
)

from pxmap.launch.environment import rank_environment
from pxmap.transport.diagnostics import Answer, Wait, explain_stall, find_cycle

IN_PSUM = 'in psum along "dp"'
LEAF = 'tree["w"] (float64[3])'
AT_PSUM = 'faults.py", line ' + line("psum").split(":")[1]
WAITED = f"rank 0 was waiting for rank 1 {IN_PSUM}, at {line('psum')}"
GONE = f"while rank 0 was waiting for it {IN_PSUM}"
LATE = 'rank 1 did not reach psum along "dp" within 1 s'

REPORTS = {
    "raises": ["rank 1 of 2 failed", "KeyError: 'no such shard'", "in go_wrong"],
    "exits_0": [f"rank 1 exited {GONE}", LEAF, AT_PSUM],
    "exits_3": [f"rank 1 exited {GONE}", LEAF, AT_PSUM],
    "vanishes": [f"rank 1 died or lost its link {GONE}", AT_PSUM],
    "is_killed": [f"rank 1 died or lost its link {GONE}", AT_PSUM],
    "stalls": [LATE, LEAF, AT_PSUM, f"Rank 1 is at {line('stalls')}", "in load_batch"],
    "other_collective": ['"dp", rank 0 is in psum but rank 1 is in pmax', line("pmax")],
    "other_shape": ['psum along "dp": tree["w"] is float64[3] on rank 0', line("shape")],
    "deadlocks": [
        f"rank 0 waits for rank 1 {IN_PSUM}, at {line('psum')}",
        f'rank 1 waits for rank 0 in recv along "dp", at {line("recv")}',
    ],
}
# `pxmap run` sees the ranks from outside, so it knows more.
SUPERVISED = REPORTS | {
    "raises": [*REPORTS["raises"], WAITED],
    "exits_3": [f"rank 1 exited with status 3, at {line('exits')}", WAITED],
    "vanishes": ["rank 1 exited abruptly, with status 0", WAITED],
    "is_killed": ["rank 1 was killed by SIGKILL", WAITED],
    "is_stopped": [LATE, "Rank 1 does not answer"],
}
JOBS = {
    ("pxmap", "shm"): SUPERVISED,
    ("pxmap", "mpi"): SUPERVISED,
    ("mpiexec", "shm"): {name: REPORTS[name] for name in ("raises", "exits_3", "stalls")}
    | {"is_killed": ["signal 9"]},
    ("openmpi", "shm"): {name: REPORTS[name] for name in ("raises", "stalls")},
    ("torchrun", "gloo"): {"raises": REPORTS["raises"]},
    ("ring", "auto"): {name: REPORTS[name] for name in ("other_shape", "deadlocks")},
    (None, "gloo"): REPORTS,
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Gives each fault's folder, exit status and output, for a launcher and a transport."""

    @functools.cache
    def run_all(launcher, transport):
        if transport == "gloo":
            pytest.importorskip("torch")
        root, env = tmp_path_factory.mktemp("faults"), rank_environment(2, os.environ)
        folders = {fault: root / fault for fault in JOBS[launcher, transport]}
        for folder in folders.values():
            folder.mkdir()
        if launcher is None:
            command = [*loopback_only(), sys.executable, faults.__file__, "--gloo", *folders]
            run_command(command, cwd=root, env=env, timeout=150, check=True)
            return {
                fault: (folder, int((folder / "status").read_text()), (folder / "log").read_text())
                for fault, folder in folders.items()
            }

        def run(fault, command):
            job = run_command(command, cwd=folders[fault], env=env, timeout=150)
            return folders[fault], job.returncode, job.stdout + job.stderr

        commands = [
            with_own_shm(folder) + job_command(faults.__file__, fault, transport, launcher=launcher)
            for fault, folder in folders.items()
        ]
        with ThreadPoolExecutor(len(folders)) as threads:
            return dict(zip(folders, threads.map(run, folders, commands), strict=True))

    return run_all


@pytest.mark.parametrize(
    ("launcher", "transport", "fault"), [(*job, fault) for job in JOBS for fault in JOBS[job]]
)
def test_a_fault_ends_the_job_with_one_report(outcomes, launcher, transport, fault):
    folder, status, output = outcomes(launcher, transport)[fault]
    assert status != 0
    assert "summed" not in output
    for part in JOBS[launcher, transport][fault]:
        assert output.count(part) == 1, output
    if launcher != "torchrun":  # which adds a traceback of its own
        assert output.count("Traceback") <= 1, output
    assert left_behind(folder) == []


def write(folder, body):
    script = folder / "job.py"
    script.write_text("import os, sys, time\nimport pxmap as px\n" + textwrap.dedent(body))
    return script


def test_the_rank_at_the_end_of_a_chain_of_waits_is_blamed(tmp_path):
    body = """
        with px.Mesh(pp=3) as mesh:
            px.barrier()
            if mesh.rank == 1:
                px.recv(0, "pp", 2)
        with px.Mesh(pp=3, config=px.Config(timeout=2)):
            px.recv(0, "pp", 1) if mesh.rank == 0 else time.sleep(100)
    """
    errors = run_job(write(tmp_path, body), ranks=3).stderr
    assert 'rank 2 did not reach recv along "pp", where rank 1 waits for it (at job.py:7)' in errors
    assert "Rank 2 is at job.py:9" in errors


def test_ranks_that_wait_in_turn_are_not_deadlocked_and_sleep(tmp_path):
    body = """
        with px.Mesh(dp=2) as mesh:
            px.barrier()
            before = time.process_time()
            if mesh.rank == 0:
                handle = px.psum(1, "dp", wait=False)  # waits for rank 1, which waits for the send
                time.sleep(3)
                px.send(0, "dp", 1)
                print(handle.wait())
            else:
                px.recv(0, "dp", 0)
                print(px.psum(1, "dp"))
            assert time.process_time() - before < 1, "spinning would take 3 s"
    """
    assert run_job(write(tmp_path, body), check=True).stdout.split() == ["2", "2"]


def test_only_ranks_that_are_all_stuck_form_a_deadlock():
    def waits_for(*late, stuck_in=1):
        return Answer("job.py:1", "", "psum", late, stuck_in)

    ring = {0: waits_for(3, 1), 1: waits_for(2), 2: waits_for(0), 3: Answer("job.py:2", "")}
    assert find_cycle(ring, 0) == [0, 1, 2]
    assert find_cycle(ring | {2: waits_for(0, stuck_in=None)}, 0) == []
    assert find_cycle(ring | {2: waits_for(1)}, 0) == []  # theirs to report
    slow = explain_stall(0, Wait(0, [1], False, "psum"), {1: waits_for(0, stuck_in=None)}, 5)
    assert slow.startswith("psum with rank 1 did not finish within 5 s")


def test_no_collective_runs_after_a_stall(tmp_path):
    body = """
        with px.Mesh(dp=2) as mesh:
            if mesh.rank == 0:
                try:
                    px.recv(0, "dp", 1)
                except px.PxmapError:
                    px.psum(1, "dp")
    """
    job = run_job(write(tmp_path, body))
    assert job.returncode != 0
    assert "psum cannot run after an earlier failure: rank 1 exited" in job.stderr


@side_by_side(
    ("pxmap", "sys.exit()", 600, "rank 1 ended before joining the job"),
    ("pxmap", "time.sleep(100)", 1, "rank 1 did not join the job within 1 s"),
    ("mpiexec", "sys.exit()", 600, "rank 1 ended before joining the job"),
    ("mpiexec", "time.sleep(100)", 1, "not every rank joined the job within 1 s"),
)
def test_a_rank_that_never_joins(tmp_path, launcher, action, seconds, message):
    if (launcher, seconds) == ("mpiexec", 600) and sys.platform != "linux":
        pytest.skip("reads /proc")
    script = write(tmp_path, f"if os.environ['PMI_RANK'] == '1': {action}\npx.Mesh(dp=2).rank")
    command = with_own_shm(tmp_path) + job_command(script, launcher=launcher)
    job = run_command(command, cwd=tmp_path, env={"PXMAP_START_TIMEOUT": seconds})
    assert job.returncode != 0
    assert job.stderr.count(message) == 1, job.stderr
    assert left_behind(tmp_path) == []


@side_by_side(("pxmap", False), ("pxmap", True), ("mpiexec", True), ("torchrun", True))
def test_killing_the_launcher_leaves_nothing(tmp_path, launcher, joined):
    if launcher == "torchrun":
        pytest.importorskip("torch")
    body = f"""
        import ctypes, subprocess
        subprocess.Popen(["sleep", "100"])
        if {joined} or os.environ["PMI_RANK"] == "0":
            px.Mesh(dp=2).rank
        time.sleep({not joined})  # until rank 0 is well inside MPI's start
        os.write(1, b"ready\\n")
        ctypes.PyDLL(None).sleep(100) if {launcher != "torchrun"} else time.sleep(100)
    """
    command = with_own_shm(tmp_path) + job_command(write(tmp_path, body), launcher=launcher)
    with started(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        for _ in range(1 + joined):
            assert process.stdout.readline() == "ready\n"
        process.kill()
        assert left_behind(tmp_path) == []


def test_too_little_shared_memory_falls_back_to_mpi(tmp_path):
    if not (private := in_namespace("--mount", "mount -t tmpfs -o size=5m tmpfs /dev/shm")):
        pytest.skip("a small /dev/shm needs a private mount namespace")
    body = """
        import numpy as np
        from pxmap.mesh.group import group_of

        with px.Mesh(dp=2) as mesh:
            assert (px.psum(np.ones(2**21), "dp") == 2).all()
            print(group_of(mesh, ("dp",)).transport.name)
    """
    job = run_command([*private, *job_command(write(tmp_path, body))], check=True)
    assert job.stdout.split() == ["mpi", "mpi"]
    assert job.stderr.count('plain MPI along "dp": shared memory has no room') == 1
