"""A job ends, and says why, when one of its ranks fails."""

import os
import shutil
import subprocess
import textwrap

import pytest
from jobs import job_command, run_command, run_job
from meshes import each_transport

each_launcher = pytest.mark.parametrize("launcher", ["pxmap", "mpiexec"])

SCRIPT = """
import os, pathlib, sys, time
import numpy as np
import pxmap as px
from pxmap.mesh.group import group_of

pathlib.Path(__file__).with_name(f"{{os.getpid()}}.pid").touch()
with px.Mesh(dp=2, config=px.Config(transport={transport!r}, timeout={timeout})) as mesh:
    px.barrier()
{body}
"""


def write(folder, body, transport="auto", timeout=600):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    script = folder / "job.py"
    script.write_text(SCRIPT.format(transport=transport, timeout=timeout, body=body))
    return script


def running(pid):
    if not os.path.isdir("/proc"):
        return subprocess.run(["ps", "-p", pid], capture_output=True).returncode == 0
    return os.path.exists(f"/proc/{pid}/exe")  # a zombie has none


def fail(folder, action, transport, launcher, timeout=600):
    """Rank 1 does `action` before a sum. Returns the job's error output."""
    body = f'if mesh.rank == 1:\n    {action}\npx.psum(1, "dp")\nprint("summed")'
    job = run_job(write(folder, body, transport, timeout), launcher=launcher, timeout=40)
    assert job.returncode != 0
    assert "summed" not in job.stdout
    pids = [file.stem for file in folder.glob("*.pid")]
    assert [running(pid) for pid in pids] == [False, False]
    return job.stderr


@each_launcher
@each_transport
def test_one_rank_raises(tmp_path, transport, launcher):
    errors = fail(tmp_path, 'raise KeyError("no such shard")', transport, launcher)
    assert "rank 1 of 2 failed" in errors
    assert "KeyError: 'no such shard'" in errors
    assert errors.count("Traceback") == 1


@each_launcher
@each_transport
@pytest.mark.parametrize("status", [0, 3])
def test_one_rank_exits(tmp_path, transport, launcher, status):
    assert "rank 1 exited" in fail(tmp_path, f"sys.exit({status})", transport, launcher)


@each_launcher
@each_transport
def test_one_rank_stalls(tmp_path, transport, launcher):
    errors = fail(tmp_path, "time.sleep(60)", transport, launcher, timeout=2)
    assert 'rank 1 did not reach psum along "dp" within 2 s' in errors


def test_no_collective_runs_after_a_stall(tmp_path):
    body = """
        if mesh.rank == 0:
            try:
                px.recv(0, "dp", 1)
            except px.PxmapError:
                px.psum(1, "dp")
    """
    job = run_job(write(tmp_path, body))
    assert job.returncode != 0
    assert "psum cannot run after an earlier failure: rank 1 exited" in job.stderr


def test_lone_ranks_are_an_error(tmp_path):
    job = run_job(write(tmp_path, ""), launcher=None, env={"WORLD_SIZE": 2, "RANK": 0})
    assert job.returncode != 0
    assert "MPI sees 1" in job.stderr
    assert "pxmap run -n 2" in job.stderr


def test_too_little_shared_memory_falls_back_to_mpi(tmp_path):
    mount = 'mount -t tmpfs -o size=5m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare"):
        pytest.skip("a small /dev/shm needs Linux's unshare")
    if (probe := run_command([*private, "true"])).returncode:
        pytest.skip(f"a private mount namespace is not allowed here: {probe.stderr}")
    body = """
        assert (px.psum(np.ones(2**21), "dp") == 2).all()
        print(group_of(mesh, ("dp",)).transport.name)
    """
    job = run_command([*private, *job_command(write(tmp_path, body))], check=True)
    assert job.stdout.split() == ["mpi", "mpi"]
    assert job.stderr.count('plain MPI along "dp": shared memory has no room') == 1
