"""Jobs on a full machine, ranks that stop while they join, and the children of ranks."""

import os
import sys
import textwrap

import pytest
from faults import left_behind, with_own_shm
from jobs import in_namespace, job_command, run_command, run_job, side_by_side

from pxmap.launch.environment import rank_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these need /proc and /dev/full")


def write(folder, body):
    prelude = "import os, signal, subprocess, sys, warnings\nimport pxmap as px\n"
    (folder / "job.py").write_text(prelude + textwrap.dedent(body))
    return folder / "job.py"


@side_by_side(("2>/dev/full",), ("2>&1 | true",))
def test_a_log_that_takes_nothing_changes_nothing(folder, redirection):
    body = """
        warnings.warn("this stays in the buffer")
        sys.exit(7 if os.environ["PXMAP_RESTART"] == "0" else 0)
    """
    command = job_command("--restarts=1", write(folder, body), ranks=1)
    run_command(
        ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash", *command], check=True
    )


@side_by_side(("pxmap",), ("mpiexec",), (None,))
def test_full_shared_memory_is_named(folder, launcher):
    if not (private := in_namespace("--mount", "mount -t tmpfs -o size=1m tmpfs /dev/shm")):
        pytest.skip("a small /dev/shm needs a private mount namespace")
    command = job_command(write(folder, "px.launch(int, mesh=px.Mesh(dp=2))"), launcher=launcher)
    job = run_command([*private, "sh", "-c", '"$@" || ls /dev/shm', "sh", *command])
    assert "/dev/shm has only 1.0 MiB free" in job.stderr
    assert "mpich_" not in job.stdout


STOP = "os.kill(os.getpid(), signal.SIGSTOP)"
NOT_JOINED, NOT_THERE = "rank 1 did not join the job", 'rank 1 did not reach psum along "dp"'


@side_by_side(
    ("mesh.launchers", "_start_mpi", STOP, NOT_JOINED),
    ("transport.base_world", "BaseWorld.__init__", STOP, "rank 1 did not"),
    ("transport.mpi", "_communicator", STOP, NOT_THERE),
    ("transport.mpi", "World.__init__", "sys.exit()", "rank 1 ended before joining the job"),
    ("transport.mpi", "_communicator", "sys.exit()", "rank 1 exited while rank 0 was waiting"),
)
def test_a_rank_that_stops_or_exits_while_it_connects_is_named(
    folder, module, function, action, message
):
    body = f"""
        def trace(frame, event, _):
            name = frame.f_globals["__name__"], frame.f_code.co_qualname
            if name == {f"pxmap.{module}", function}:
                {action}

        if os.environ["PMI_RANK"] == "1":
            import threading
            sys.settrace(trace), threading.settrace(trace)
        with px.Mesh(dp=2, config=px.Config(timeout=2)):
            px.psum(1, "dp")
    """
    env = {"PXMAP_START_TIMEOUT": 600 if message == NOT_THERE or action != STOP else 2}
    job = run_command(with_own_shm(folder) + job_command(write(folder, body)), cwd=folder, env=env)
    assert (job.returncode, message in job.stderr) == (1, True), job.stderr
    assert left_behind(folder) == []


def test_a_rank_that_starts_mpi_itself_and_leaves_is_named(tmp_path):
    body = """
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            px.Mesh(dp=2).rank
    """
    job = run_job(write(tmp_path, body))
    assert (job.returncode, job.stderr) == (1, "pxmap: rank 1 ended before joining the job.\n")


def test_ranks_that_die_as_soon_as_mpi_starts_leave_no_file(tmp_path):
    script = write(tmp_path, "from mpi4py import MPI\nos.kill(os.getpid(), signal.SIGKILL)")
    assert run_command(with_own_shm(tmp_path) + job_command(script), cwd=tmp_path).returncode == 137
    assert left_behind(tmp_path) == []


CHILDREN = """
    import multiprocessing

    mesh = px.Mesh(dp=-1)
    ALONE = "import pxmap as px\\nwith px.Mesh(dp=-1) as m: print(m.rank, px.psum(1, 'dp'))"

    def attempt(call):
        try:
            return call()
        except px.PxmapError as error:
            return str(error)

    def look():
        calls = lambda: px.axis_index("dp"), lambda: px.axis_size("dp"), lambda: px.psum(1, "dp")
        return mesh.rank, mesh.size, *map(attempt, calls)

    def in_worker(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(look)

    if __name__ == "__main__":
        early = in_worker("fork")  # before the rank has joined
        with mesh:
            px.psum(1, "dp")
            rank = mesh.rank
            assert early[:4] == (rank, 2, rank, 2), early
            for method in ["fork", "spawn"] if rank else ["forkserver"]:
                *place, refusal = in_worker(method)
                assert place == [rank, 2, rank, 2], (method, place)
                assert f"is a worker process of rank {rank}" in refusal, refusal
            if rank == 0:
                assert subprocess.check_output([sys.executable, "-c", ALONE]) == b"0 1\\n"
            assert px.psum(1, "dp") == 2
"""


@side_by_side(("pxmap",), ("mpiexec",))
def test_a_ranks_children_never_join_its_job(folder, launcher):
    run_job(write(folder, CHILDREN), launcher=launcher, check=True, timeout=120)


def test_a_job_that_a_rank_starts_has_its_own_ranks():
    assert "PXMAP_RANK_OWNER" not in rank_environment(2, os.environ | {"PXMAP_RANK_OWNER": "1:2"})
