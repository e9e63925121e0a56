"""Other launchers: each is recognised, and is given an MPI that matches it, or is refused."""

import os
import pty
import shlex
import sys
from pathlib import Path

import pytest
from jobs import loopback_only, open_mpi, run_command, run_job, side_by_side, started

from pxmap.errors import UsageError
from pxmap.launch.environment import rank_environment
from pxmap.mesh import launchers
from pxmap.mesh.launchers import Launch, detect, join_mpi

HYDRA = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
OPEN_MPI = {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in OPEN_MPI.items()}
BY_HAND = {"RANK": 3, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
TORCHRUN = BY_HAND | {"TORCHELASTIC_RUN_ID": "x", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
ALLOCATION = {"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
STEP = {
    "PROCID": 4,
    "STEP_NUM_TASKS": 7,
    "LOCALID": 1,
    "NODEID": 1,
    "STEP_TASKS_PER_NODE": "3,2(x2)",
}
STEP = {f"SLURM_{name}": value for name, value in STEP.items()}

SUM = """
import os
import pxmap as px

with px.Mesh(dp=2):
    total = px.psum(1, "dp")
from mpi4py import MPI

mine = {os.path.realpath(f"/proc/self/fd/{fd}").split("/")[-1] for fd in range(256)}
tables = [open(path) for path in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(path)]
rows = [row.split() for table in tables for row in table]
ports = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine]
os.write(1, f"{total} {MPI.get_vendor()[0]} {len(ports)}\\n".encode())
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SUM)
    return tmp_path / "job.py"


def as_text(env):
    return {name: str(value) for name, value in env.items()}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, Launch()),
        (ALLOCATION, Launch()),
        ({"RANK": "captain", "WORLD_SIZE": ""}, Launch()),
        (HYDRA, Launch("hydra", 3, 4, 1, 2)),
        (OPEN_MPI, Launch("openmpi", 3, 4, 1, 2)),
        (TORCHRUN, Launch("torchrun", 3, 4, 1, 2)),
        (BY_HAND, Launch("torchrun", 3, 4, 3, 4)),
        (STEP, Launch("slurm", 4, 7, 1, 2)),
        (STEP | {"PMI_RANK": 4, "PMI_SIZE": 7}, Launch("slurm", 4, 7, 1, 2)),
        (STEP | HYDRA, Launch("hydra", 3, 4, 1, 2)),
        (STEP | OPEN_MPI, Launch("openmpi", 3, 4, 1, 2)),
        (STEP | HYDRA | TORCHRUN, Launch("torchrun", 3, 4, 1, 2)),
        (BY_HAND | HYDRA, Launch("hydra", 3, 4, 1, 2)),
        ({"MLX_RANK": 1, "MLX_WORLD_SIZE": 2}, Launch("mlx", 1, 2, 1, 2)),
        ({"WORLD_SIZE": 2}, Launch("unknown", 0, 2, 0, 2)),
    ],
)
def test_the_launcher_is_recognised(env, expected):
    assert detect(as_text(env)) == expected


def test_pxmap_run_wins_inside_another_launchers_job():
    inherited = rank_environment(2, as_text(STEP | OPEN_MPI | TORCHRUN))
    assert detect(inherited | as_text(HYDRA)).name == "hydra"


@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid")
@side_by_side(
    (["setsid", "-wc", "bash", "--norc", "-ic"], 1),  # srun --pty bash, then python
    (["setsid", "-wc", "bash", "-c"], 7),  # srun --pty job.sh
    (["sh", "-c", 'bash -mc "$0" </dev/null 2>&1'], 7),  # srun job.sh, typed at that prompt
)
def test_only_a_command_at_an_interactive_steps_prompt_runs_alone(folder, task, size):
    code = "from pxmap.mesh import job; print(job.size(), file=open('size', 'w'))"
    command = f"{shlex.join([sys.executable, '-c', code])}; true"
    env = STEP | {"SLURM_PROCID": 0, "SLURM_PTY_PORT": 1, "PMI_RANK": 0, "PMI_SIZE": 7}
    ours, terminal = pty.openpty()
    with started([*task, command], env=env, cwd=folder, stdin=terminal, stderr=terminal) as shell:
        shell.wait(60)
    os.close(ours)
    os.close(terminal)
    assert (folder / "size").read_text() == f"{size}\n"


PLACED = """
import os, sys
from unittest import mock
import pxmap as px
from pxmap import backends
from pxmap.mesh import job

# As on two hosts with a cyclic layout, where the ranks of one are bound and of the other are not.
rank = int(os.environ["RANK"])
for name in "LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS", "MKL_NUM_THREADS":
    os.environ.pop(name, None)
os.sched_getaffinity = lambda _: set(range(8, 16) if rank == 2 else range(8))
job.usable_cores = lambda: 8
host, backend = mock.Mock(nodename="ab"[rank % 2]), backends.named("torch")
backend.limit_threads, backend.take_gpu = threads, gpu = mock.Mock(), mock.Mock()
with mock.patch("os.uname", return_value=host):
    assert px.Mesh(dp=4, device="cpu").device == "cpu"
[(gpu,)] = {call.args for call in gpu.call_args_list}
os.write(1, f"{rank} {gpu} {threads.call_args.args[0]}\\n".encode())
"""


def test_ranks_find_their_place_on_the_host_and_divide_only_the_cores_that_they_share(script):
    script.write_text(PLACED)
    job = run_job(script, ranks=4, launcher="torchrun", check=True, timeout=120)
    assert sorted(job.stdout.splitlines()) == ["0 0 8", "1 0 4", "2 1 8", "3 1 4"]


def test_open_mpi_gets_its_own_library_and_its_ranks_open_no_port(script):
    job = run_job(script, launcher="openmpi", check=True)
    assert (job.stdout, job.stderr) == ("2 Open MPI 0\n" * 2, "")


def test_mpichs_launcher_gets_mpich_although_open_mpi_was_chosen(script):
    library = open_mpi().parent / "lib" / launchers._OPEN_MPI
    job = run_job(script, env={"MPI4PY_LIBMPI": library}, check=True)
    assert job.stdout == "2 MPICH 0\n" * 2


def test_a_script_may_start_and_end_mpi_itself_with_one_thread(script):
    start = "import mpi4py\nmpi4py.rc.thread_level = 'single'\nfrom mpi4py import MPI\n"
    script.write_text(f"{start}{SUM}MPI.Finalize()")
    job = run_job(script, check=True)
    assert (job.stdout, job.stderr) == ("2 MPICH 0\n" * 2, "")


def mlx_launch(backend, script, **options):
    if not (program := Path(sys.executable).with_name("mlx.launch")).exists():
        pytest.skip("needs MLX")
    command = [*loopback_only(), program, "--backend", backend, "-n", "2"]
    return run_command([*command, "--", sys.executable, script], **options)


def test_mlx_launch_works_with_its_mpi_backend(script):
    as_root = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], 1)
    job = mlx_launch("mpi", script, env=as_root | {"PATH": f"{open_mpi()}:{os.environ['PATH']}"})
    assert job.stdout == "2 Open MPI 0\n" * 2, job.stderr


def test_an_mlx_rank_that_is_not_told_its_links_is_refused(script):
    job = run_job(script, launcher=None, env={"MLX_RANK": 1})
    assert (job.returncode, job.stdout) == (1, "")
    assert "the launcher started 2 ranks, but MLX's links cannot be read" in job.stderr


def test_a_rank_that_mpi_leaves_alone_is_refused(script):
    job = run_job(script, launcher=None, env={"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0})
    assert (job.returncode, job.stdout) == (1, "")
    assert "started 2 ranks, but MPI sees 1 (MPICH)" in job.stderr
    assert "srun --mpi=pmi2" in job.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("openmpi", "Open MPI's library was not found.*MPI4PY_LIBMPI"),
        ("slurm", "cannot use PMIx.*srun --mpi=pmi2"),
        ("unknown", "set RANK, MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_launcher_with_no_matching_library_is_refused_before_mpi_aborts(
    monkeypatch, name, message
):
    monkeypatch.setattr(launchers, "_open_mpi_paths", lambda: ["libabsent.so"])
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setenv("PMIX_RANK", "0")
    with pytest.raises(UsageError, match=message):
        join_mpi(Launch(name, 0, 2, 0, 1))
