"""`pxmap run`: what a script sees, and how a job ends."""

import json
import math
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from jobs import job_command, run_command, run_job, side_by_side, started

from pxmap.cli import main
from pxmap.launch import environment
from pxmap.launch.blas import mlx_needs_blas
from pxmap.launch.environment import THREAD_VARIABLES, rank_environment
from pxmap.mesh.cores import cpu_quota

PRELUDE = "import json, os, signal, sys, time\nrank = int(os.environ['PMI_RANK'])\n"
JOIN = "from mpi4py import MPI"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def script(tmp_path):
    def write(body, name="job.py"):
        path = tmp_path / name
        path.write_text(PRELUDE + textwrap.dedent(body))
        return path

    return write


def lines(result):
    return sorted(result.stdout.splitlines())


def wait_until_gone(pids, timeout=20):
    """Return those of `pids` that are still running at the deadline."""
    deadline = time.monotonic() + timeout
    while True:
        command = ["ps", "-o", "pid=,stat=", "-p", ",".join(map(str, pids))]
        alive = [line for line in run_command(command).stdout.splitlines() if "Z" not in line]
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.1)


def test_more_ranks_than_cores_form_one_job_without_an_active_environment(script):
    ranks = min(os.cpu_count() + 1, 5)
    path = script(f"{JOIN}\nprint(rank, MPI.COMM_WORLD.allreduce(1))")
    if not (program := Path(sys.executable).with_name("pxmap")).exists():
        pytest.skip("needs pxmap to be installed")
    command = [program, "run", "-n", str(ranks), path]
    result = run_command(command, env={"PATH": os.defpath}, check=True)
    assert lines(result) == [f"{rank} {ranks}" for rank in range(ranks)]
    assert result.stderr == ""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_arguments_arrive_untouched(script, tmp_path, target):
    script("print(json.dumps([__name__, *sys.argv[1:]]))")
    arguments = ["--", "-n", "7", ":", "-h", "-m", "", "a b", "$HOME;`id`", "é\n", "--ranks=3"]
    arguments += map(str, range(2000))  # more than mpiexec takes
    env = {f"VARIABLE_{n}": n for n in range(300)}  # likewise
    result = run_job(*target, *arguments, ranks=1, cwd=tmp_path, env=env, check=True)
    assert json.loads(result.stdout) == ["__main__", *arguments]


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_a_scripts_classes_still_pickle_at_exit(script, tmp_path, target):
    script("""
        import atexit, pickle

        class Settings:
            rate = 3

        atexit.register(lambda: print(pickle.loads(pickle.dumps(Settings())).rate))
    """)
    assert lines(run_job(*target, ranks=1, cwd=tmp_path, check=True)) == ["3"]


def test_a_script_imports_from_its_own_folder_and_only_rank_0_gets_input(script):
    script("value = 5", name="neighbour.py")
    path = script("import neighbour\nprint(rank, neighbour.value, [*sys.stdin])", "a : b.py")
    assert lines(run_job(path, input="hello", check=True)) == ["0 5 ['hello']", "1 5 []"]


@side_by_side(("<&-", True), (">&- 2>&-", True), ("<&- >&- 2>&-", False))
def test_standard_streams_may_be_closed(folder, closing, launched):
    (path := folder / "job.py").write_text(
        "import os, pxmap as px\npx.launch(lambda: os.write(1, os.read(0, 1)), mesh=px.Mesh(dp=2))"
    )
    command = job_command(path, launcher="pxmap" if launched else None)
    run_command(["sh", "-c", f'exec "$@" {closing}', "sh", *command], check=True)


def test_ranks_write_to_the_users_terminal(script):
    path = script("sys.exit(0 if sys.stdout.isatty() and sys.stderr.isatty() else 3)")
    ours, terminal = pty.openpty()
    with started(job_command(path), stdout=terminal, stderr=terminal) as process:
        assert process.wait(timeout=60) == 0
    os.close(ours)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "0", __file__], "1 or more, not '0'"),
        (["-n", "two", __file__], "1 or more, not 'two'"),
        ([__file__], "say how many ranks with -n"),
        ([__file__, "-n", "2"], "before the script"),
        (["-n", "2"], "name a script or a module"),
        (["-n", "2", "-m"], "name a script or a module"),
        (["-n", "2", "absent.py"], "there is no script 'absent.py'"),
    ],
)
def test_a_bad_command_line_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


def test_an_error_that_every_rank_meets_is_shown_once():
    result = run_job("-m", "no_such_module", ranks=3)
    assert result.returncode == 1
    assert result.stderr.count("No module named no_such_module") == 1


@side_by_side(
    (True, "raise ValueError('bad row')", 1, "rank 1 of 2 failed.\nTraceback"),
    (True, "sys.exit(3)", 3, "rank 1 exited with status 3, at job.py:4"),
    (True, "sys.exit('no data')", 1, "no data\npxmap: rank 1 exited with status 1"),
    (True, "sys.exit(0)", 1, "rank 1 ended before joining the job"),
    (True, "os.kill(os.getppid(), signal.SIGKILL)", 1, "the job was ended from outside"),
    (False, "MPI.COMM_WORLD.Abort(7)", 1, "Abort(7)"),
    (True, "os._exit(4)", 4, "rank 1 exited with status 4"),
    (False, "os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
)
def test_one_failing_rank_ends_the_job(folder, before_mpi, action, status, message):
    steps = [f"if rank == 1: {action}", JOIN][:: 1 if before_mpi else -1]
    body = "\n".join(["print(os.getpid())", *steps, "time.sleep(600)"])
    (folder / "job.py").write_text(PRELUDE + body)
    result = run_job(folder / "job.py")
    assert result.returncode == status, action
    assert message in result.stderr
    assert "runpy" not in result.stderr
    assert wait_until_gone(lines(result)) == []


@pytest.mark.parametrize(("restarts", "status"), [(1, 7), (5, 0)])
def test_a_failed_job_is_restarted(script, restarts, status):
    path = script("print(n := int(os.environ['PXMAP_RESTART']))\nsys.exit(7 if n < 2 else 0)")
    result = run_job("--restarts", restarts, path, ranks=1)
    assert (result.returncode, lines(result)) == (status, ["0", "1", "2"][: restarts + 1])
    assert f"restart 1 of {restarts}" in result.stderr


def test_an_exception_reaches_the_scripts_own_hook(script):
    path = script("sys.excepthook = lambda kind, *_: print(kind.__name__)\n1 / 0")
    result = run_job(path, ranks=1)
    assert (result.returncode, result.stdout) == (1, "ZeroDivisionError\n")


def test_a_forked_child_may_exit_without_harming_its_rank(script):
    path = script("""
        import pxmap as px
        with px.Mesh(dp=2):
            if os.fork() == 0:
                sys.exit(3)
            print(px.psum(os.waitstatus_to_exitcode(os.wait()[1]), "dp"))
    """)
    assert lines(run_job(path, check=True)) == ["6", "6"]


def test_ranks_that_never_communicate_may_end_at_different_times(script):
    assert lines(run_job(script("time.sleep(rank / 2)\nprint(rank)"), check=True)) == ["0", "1"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_to_the_launcher_leaves_no_rank(script, name):
    number = signal.Signals[name]
    path = script(f"""
        signal.alarm(60)
        {JOIN}
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            print(os.getpid())
            time.sleep(600)
        finally:
            print("saved")
    """)
    # A test runner in the background ignores SIGINT, and its children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with started(job_command(path), stderr=subprocess.STDOUT) as process:
        signal.signal(signal.SIGINT, previous)
        pids = [int(process.stdout.readline()) for _ in range(2)]
        process.send_signal(number)
        status = process.wait(timeout=30)
        assert wait_until_gone(pids) == []
        if number != signal.SIGKILL:
            assert (status, process.stdout.read()) == (128 + number, "saved\n" * 2)


@linux_only
def test_a_watchdog_removes_files_that_its_dying_rank_no_longer_maps():
    (file := Path(f"/dev/shm/pxmap-test-{os.getpid()}")).touch()
    code = """
        import os, sys
        from pxmap.launch import watchdog

        def maps():
            yield {"/" + os.path.basename(sys.argv[1])}
            os.close(held)  # the job ends
            while True:
                yield set()

        (lifeline, held), rounds = os.pipe(), maps()
        watchdog.HEARTBEAT_SECONDS, watchdog.shared_files.mapped_by = 0, lambda pid: next(rounds)
        rank = os.posix_spawnp("sleep", ["sleep", "60"], os.environ)
        watchdog.watch(rank, lifeline, watchdog.Reporter(2, 0), linger=True)
    """
    result = run_command([sys.executable, "-c", textwrap.dedent(code), file])
    assert (result.returncode, file.exists()) == (-signal.SIGKILL, False), result.stderr


@linux_only
def test_ranks_listen_on_no_port(script):
    path = script(f"""
        def files():
            return {{os.path.realpath(fd).split("/")[-1] for fd in os.scandir("/proc/self/fd")}}
        inherited = files()  # among them the port that mpiexec listens on
        {JOIN}
        MPI.COMM_WORLD.Barrier()
        mine = files() - inherited
        tables = [path for path in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(path)]
        rows = [line.split() for table in tables for line in open(table)]
        print([row[1] for row in rows if row[3] == "0A" and f"socket:[{{row[9]}}]" in mine])
    """)
    assert lines(run_job(path, env={"UCX_TLS": None}, check=True)) == ["[]", "[]"]


@pytest.mark.parametrize(
    ("ranks", "users", "expected"),
    [
        (3, {}, "2"),
        (16, {}, "1"),
        (2, {"OMP_NUM_THREADS": ""}, "4"),
        (2, {"OMP_NUM_THREADS": "7"}, "7"),
        (2, {"MKL_NUM_THREADS": "3"}, "3"),
    ],
)
def test_cores_are_divided_unless_the_user_chose(monkeypatch, ranks, users, expected):
    monkeypatch.setattr(environment, "usable_cores", lambda: 8)
    env = rank_environment(ranks, users)
    assert {env[name] for name in THREAD_VARIABLES} == {expected}


def test_torch_obeys_the_thread_count(script):
    pytest.importorskip("torch")
    path = script("import torch\nprint(torch.get_num_threads())")
    result = run_job(path, env=dict.fromkeys(THREAD_VARIABLES), check=True)
    assert sum(map(int, lines(result))) <= max(2, environment.usable_cores())


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("1:cpu:/x", {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100\n"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, math.inf),
    ],
)
def test_container_quotas_are_read(tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path / "membership", tmp_path) == cores


@pytest.mark.skipif(not mlx_needs_blas(), reason="this MLX brings its own fast BLAS")
class TestBlas:
    MULTIPLY = "import mlx.core as mx\nprint((mx.ones((64, 64)) @ mx.ones((64, 64))).sum().item())"

    def only(self, package):
        return (
            "from pxmap.launch import blas\nblas.SYSTEM_LIBRARY = 'libabsent.so'\n"
            "libraries = blas.BUNDLED_LIBRARIES.items()\n"
            f"blas.BUNDLED_LIBRARIES = {{k: v for k, v in libraries if k == {package!r}}}\n"
        )

    # torch has only the Fortran routine, which the reference library's C wrapper calls.
    @pytest.mark.parametrize(
        ("package", "caller", "symbol"),
        [("scipy_openblas32", "/libmlx.so", "`cblas_sgemm'"), ("torch", "/libblas-", "`sgemm_'")],
    )
    def test_mlx_is_bound_to_the_fast_library(self, script, tmp_path, package, caller, symbol):
        pytest.importorskip(package)
        env = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": tmp_path / "loader"}
        result = run_job(script(self.only(package) + self.MULTIPLY), ranks=1, env=env, check=True)
        assert (result.stdout, result.stderr) == (f"{64.0**3}\n", "")
        log = [line for file in tmp_path.glob("loader.*") for line in file.read_text().split("\n")]
        (binding,) = {line for line in log if caller in line.split(" to ")[0] and symbol in line}
        assert f"/{package}/" in binding.split(" to ")[1]

    def test_finding_none_is_said_once(self, script):
        result = run_job(script(self.only(None) + self.MULTIPLY), check=True)
        assert lines(result) == [str(64.0**3)] * 2
        assert result.stderr.count("no fast BLAS was found") == 1

    def test_a_script_without_mlx_loads_none(self, script):
        path = script("import ctypes\nprint(hasattr(ctypes.CDLL(None), 'sgemm_'))")
        assert run_job(path, ranks=1, check=True).stdout == "False\n"
