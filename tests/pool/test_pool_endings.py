"""Failing ranks, dying callers and long runs. Each is a plain script that needs only numpy."""

import os
import signal
import stat
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest
from jobs import job_command, run_job, started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc")

PRELUDE = """
import os, signal, sys, time, warnings
import numpy as np
import pxmap as px

mesh = px.Mesh(dp=2)

def pids():
    return px.launch(lambda: px.all_gather(np.array(os.getpid()), "dp").tolist(), mesh=mesh)

def failure(fn, *args, **options):
    try:
        fn(*args, **options)
    except BaseException as error:
        return f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"

def expect(text, *parts):
    assert text and all(part in text for part in parts), text
"""


@pytest.fixture
def script(tmp_path):
    """Writes a script. Afterwards no process that it started may be left, nor any file of one."""

    def write(body):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "script.py"

    yield write
    deadline = time.monotonic() + 10
    while (left := processes_in(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def processes_in(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (entry / "cwd").readlink() == folder:
                found.append(int(entry.name))
    return found


def run(path, **options):
    return run_job(
        path, **{"launcher": None, "timeout": 150} | options, cwd=path.parent, check=True
    )


def test_the_caller_outlives_every_fault_and_lost_values_say_so(script):
    path = script("""
        def kill():
            os.kill(os.getpid(), signal.SIGKILL)

        def interrupt():
            os.kill(caller, signal.SIGINT)
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        caller = os.getpid()
        for fault, *said in [
            (kill, "RankError: rank 1 was killed by SIGKILL"),
            (lambda: os._exit(0), "RankError: rank 1 exited with status 0"),
            (interrupt, "KeyboardInterrupt"),
            (lambda: time.sleep(600), "rank 1 did not reach psum", '"dp"', "script.py"),
        ]:
            def work():
                if mesh.rank == 1:
                    fault()
                px.psum(1, "dp")

            old, value = pids(), px.scatter(np.ones(3), mesh=mesh)
            quick = px.Mesh(dp=2, config=px.Config(timeout=1 if "psum" in said[0] else 600))
            expect(failure(px.launch, work, mesh=quick), *said)
            assert not any(os.path.exists(f"/proc/{pid}/cwd") for pid in old)
            expect(failure(px.gather, value), "was lost", "px.load")
            assert "lost" in repr(value)

        os.kill(pids()[0], signal.SIGKILL)  # between calls
        time.sleep(1)
        assert px.launch(px.psum, 1, "dp", mesh=mesh) == 2
    """)
    run(path)


def test_a_rank_that_leaves_early_or_leaves_a_message_is_noticed(script):
    path = script("""
        def early():
            return mesh.rank or px.psum(1, "dp")

        def unread():
            if mesh.rank == 0:
                px.send(np.zeros(1), "dp", 1)
            raise KeyError

        def relay():
            if mesh.rank == 0:
                return px.send(np.ones(10**6), "dp", 1)
            assert px.recv(np.empty(10**6), "dp", 0).all()

        import resource  # select() refuses descriptors from 1,024 up
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2048), most))
        files = [os.dup(0) for _ in range(min(most - 100, 1024))]

        expect(failure(px.launch, early, mesh=mesh), "rank 1 left the call", "psum")
        expect(failure(px.launch, unread, mesh=mesh), "KeyError")
        px.launch(relay, mesh=mesh)
    """)
    run(path)


def test_sizes_forks_and_advice(script):
    path = script("""
        two, value = pids(), px.scatter(np.ones(3), mesh=mesh)
        three = px.Mesh(dp=3)
        assert px.pmap(np.sum, out_axes="sum", mesh=three)(np.ones(4)) == 4
        expect(failure(px.launch, px.gather, value, mesh=three), "lives on the 2 ranks")

        if (child := os.fork()) == 0:
            expect(failure(px.gather, value), "forked")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert (pids(), value.sum()) == (two, 3)

        step, big = px.pmap(lambda w, x: None, mesh=mesh), np.ones(2**22)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(40):
                step(big, np.ones(2))
        assert [w.filename for w in said] == [__file__], said
        expect(str(said[0].message), "32.0 MiB", "px.launch")
    """)
    run(path)


def test_nothing_is_exposed_and_nothing_outlives_a_killed_caller(script):
    path = script("""
        import ctypes, subprocess

        def stuck():
            px.psum(np.ones(10**6), "dp")
            subprocess.Popen(["sleep", "600"])
            print(os.getpid())
            ctypes.PyDLL(None).sleep(600)  # it holds the GIL

        pids()
        if os.fork() == 0:  # like a data loader's worker, which would inherit the pool
            sys.stdin.read()
            os._exit(0)
        px.launch(stuck, mesh=mesh)
    """)
    with started(job_command(path, launcher=None), cwd=path.parent) as caller:
        ranks = [int(caller.stdout.readline()) for _ in range(2)]
        listening = {
            f"socket:[{fields[9]}]"
            for table in Path("/proc/net").glob("tcp*")
            for fields in map(str.split, table.read_text().splitlines())
            if fields[3] == "0A"
        }
        files = [
            fd for pid in processes_in(path.parent) for fd in Path(f"/proc/{pid}/fd").iterdir()
        ]
        assert not listening & {os.readlink(fd) for fd in files}
        ours = [fd for fd in files if "memfd:pxmap" in os.readlink(fd)]
        assert {stat.S_IMODE(fd.stat().st_mode) for fd in ours} == {0o600}
        for pid in ranks:
            mapped = Path(f"/proc/{pid}/maps").read_text().splitlines()
            assert not [line for line in mapped if "/dev/shm" in line and "(deleted)" not in line]

        caller.kill()
        deadline = time.monotonic() + 10
        while len(processes_in(path.parent)) > 1:  # the forked child is the script's own
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["pxmap", None])
def test_many_steps_with_changing_shapes_stay_flat(script, launcher):
    """PXMAP_TEST_STEPS=10000 makes the long run."""
    path = script("""
        import gc

        def usage():
            gc.collect()
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            kib = [int(status[name].split()[0]) for name in ("RssAnon", "RssShmem")]
            return [*kib, len(os.listdir("/proc/self/fd")), sys.getallocatedblocks()]

        def everywhere():
            return np.array([usage(), *px.launch(lambda: px.all_gather(np.array(usage()), "dp"))])

        with mesh:
            @px.shard(out_axes=(None, 0))
            def step(w, x):
                return w * 0.5 + px.pmean(x.mean(), "dp"), x

            w, rng = np.zeros(3), np.random.default_rng(0)
            steps = int(os.environ.get("PXMAP_TEST_STEPS", 2500))
            for n in range(steps):
                x = np.ones(rng.integers(1, 40, size=2))
                w, same = step(w, x)
                assert same.shape == x.shape
                if n == steps // 5:
                    before = everywhere()
            growth = (everywhere() - before).max(axis=0)
            assert px.gather(w).tolist() == [2, 2, 2]
        # One object that was kept for each step would be twice as many blocks.
        assert (growth <= [2048, 256, 0, 0.4 * steps]).all(), growth
        print(growth)
    """)
    print(run(path, launcher=launcher).stdout)


TWO_LAZY_GPUS = """
import simulated_device, torch

gpu, get_rng_state = torch.sim, torch.sim.get_rng_state
gpu.started, gpu.index = False, None
gpu.is_initialized = lambda: gpu.started
gpu.get_rng_state = lambda: setattr(gpu, "started", True) or get_rng_state()
torch.accelerator.device_count = lambda: 2
torch.accelerator.set_device_index = lambda index: setattr(gpu, "index", index)
"""


def test_ranks_take_their_own_gpus_whose_draws_follow_the_callers_seed(script, tmp_path):
    (tmp_path / "two_lazy_gpus.py").write_text(TWO_LAZY_GPUS)
    body = f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        import torch, two_lazy_gpus

        def draw():
            assert two_lazy_gpus
            torch.sim.started = True
            return torch.rand(3, device="sim").tolist()

        def draws(call):
            torch.manual_seed(5)
            return [call() for _ in range(3)]

        found = draws(lambda: px.launch(draw, mesh=mesh))
        assert found == draws(draw), found
        taken = px.launch(lambda: px.all_gather(np.array(torch.sim.index), "dp"), mesh=mesh)
        assert taken.tolist() == [0, 1], taken
    """
    run(script(body))
