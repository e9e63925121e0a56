"""The GPT example under `--restarts`, with a rank killed. PXMAP_TEST_KILLS=20 makes 20 runs."""

import functools
import os
import random

import numpy as np
import pytest
from frameworks import assert_same
from jobs import run_job
from scripts import EXAMPLES, TEXT, TINY, curve

import pxmap as px

SETUPS = [
    ("mlx", "--shard"),
    ("torch", "--shard"),
    ("mlx", "--mesh=pp=2"),
    ("mlx", "--mesh=dp=2"),
    ("mlx", "--mesh=tp=2"),
]

# The example as it stands. One rank sets an alarm, whose default action ends a process as SIGKILL
# does, for some moment between the start of one save and the start of the next.
DOOMED = """
import os, runpy, signal, sys, time
import pxmap as px

examples, victim, step, fraction = sys.argv[1], *map(float, sys.argv[2:5])
if os.environ["PXMAP_RESTART"] == "0" and px.Mesh(all=-1).rank == victim:
    save, starts, phase = px.save, [time.perf_counter()], os.open("phase", os.O_CREAT | os.O_WRONLY)

    def watched(path, tree):
        starts.append(time.perf_counter())
        if tree["step"] == step:
            period = starts[-1] - starts[-2] if step > 1 else 0.01
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + fraction * period)
        elif tree["step"] == step + 2:
            signal.pause()  # the run must not end first
        os.pwrite(phase, b"save", 0)
        save(path, tree)
        os.pwrite(phase, b"step", 0)

    px.save = watched
sys.path.insert(0, examples)
del sys.argv[1:5]
runpy.run_path(f"{examples}/train_gpt.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    # Not on the shared ranks: with both frameworks loaded, torch's results round differently.
    @functools.cache
    def run(*options):
        folder = tmp_path_factory.mktemp("unbroken")
        result = run_job(EXAMPLES / "train_gpt.py", *options, cwd=folder, check=True, timeout=180)
        return px.load(folder / "run"), curve(folder, result.stdout)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("PXMAP_TEST_KILLS", "2"))))
def test_a_killed_run_ends_with_the_unbroken_runs_weights(seed, tmp_path, unbroken):
    framework, layout = SETUPS[seed % len(SETUPS)]
    options = [TEXT, *TINY, "--framework", framework, layout, "--dropout=0.2", "--save-every=1"]
    options += ["--checkpoint=run", "--losses=losses.csv"]
    state, losses = unbroken(*options)

    rng = random.Random(seed)
    fate = rng.randrange(2), rng.randint(1, 8), rng.random()
    (tmp_path / "doomed.py").write_text(DOOMED)
    command = ["--restarts=1", "doomed.py", EXAMPLES, *fate, *options]
    result = run_job(*command, cwd=tmp_path, check=True, timeout=180)
    print(f"rank {fate[0]} died in a {(tmp_path / 'phase').read_text()}, near step {fate[1]}")

    assert "restart 1 of 1" in result.stderr
    assert "resuming from run" in result.stdout or fate[1] == 1
    assert_same(px.load(tmp_path / "run"), state)
    np.testing.assert_array_equal(curve(tmp_path, result.stdout), losses)
    assert len(list(tmp_path.glob("run/*"))) == 3
