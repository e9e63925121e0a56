"""The examples, run as a user runs them."""

import functools
import os
import pty
import re
from contextlib import suppress

import numpy as np
import pytest
from jobs import ROOT, job_command, run_job, started

GPT = ROOT / "examples" / "train_gpt.py"
# 7 rows divide evenly neither between 2 or 3 ranks nor into microbatches.
TINY = ["--width=32", "--depth=1", "--context=16", "--batch=7", "--steps=30", "--sample=20"]


@pytest.fixture(scope="module", params=["torch", "mlx"])
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Return each step's loss, then the held-out loss."""

    @functools.cache
    def train(framework, ranks, *options, launcher="pxmap"):
        file = tmp_path_factory.mktemp("gpt") / "losses.csv"
        options = [*TINY, "--framework", framework, "--losses", file, *options]
        result = run_job(GPT, *options, ranks=ranks, launcher=launcher, check=True, timeout=120)
        assert f"dp={ranks}" in result.stdout
        assert result.stdout.count("tokens/s") == 10
        assert "\x1b" not in result.stdout
        (held_out,) = re.findall(r"held-out loss (\S+)", result.stdout)
        return np.append(np.loadtxt(file, delimiter=",", skiprows=1)[:, 1], float(held_out))

    return train


def test_gpt_learns(train, framework):
    losses = train(framework, 1, launcher=None)
    assert len(losses) == 31
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    ("ranks", "launcher", "options"), [(2, "mpiexec", []), (3, "pxmap", ["--accumulate=2"])]
)
def test_gpt_follows_the_one_rank_curve(train, framework, ranks, launcher, options):
    losses = train(framework, ranks, *options, launcher=launcher)
    np.testing.assert_allclose(losses, train(framework, 1, launcher=None), rtol=1e-4)


def test_gpt_learns_with_dropout(train, framework):
    losses = train(framework, 2, "--dropout=0.2")
    assert abs(losses - train(framework, 1, launcher=None)).max() > 1e-3
    assert losses[-1] < losses[0] - 1


def test_gpt_draws_a_bar_on_a_terminal_and_takes_any_bytes(tmp_path):
    pytest.importorskip("torch")
    text = tmp_path / "shortest text.bin"
    text.write_bytes(b"\x07\xff\x00[/red]\xc3".ljust(34, b"\x07"))
    ours, terminal = pty.openpty()
    command = job_command(GPT, text, *TINY)
    with started(command, stdout=terminal, env={"TERM": "xterm", "COLUMNS": 100}) as process:
        assert process.wait(timeout=120) == 0, process.stderr.read()
    os.set_blocking(ours, False)
    screen = b""
    with suppress(BlockingIOError):
        while True:
            screen += os.read(ours, 4096)
    os.close(ours)
    os.close(terminal)
    assert re.search("━.*30/30.*loss .* tokens/s", screen.decode())
    assert b"[/red]" in screen
    assert b"\x07" not in screen


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "has 0 bytes"), (b"x" * 33, "has 33 bytes.* at least 34")],
)
def test_gpt_explains_a_bad_text(tmp_path, content, message):
    text = tmp_path / "book.txt"
    if content is not None:
        text.write_bytes(content)
    result = run_job(GPT, text, *TINY)
    assert result.returncode == 1
    assert re.search(message, result.stderr)
    assert result.stderr.count("book.txt") == 1
    assert "Traceback" not in result.stderr


def test_quickstart_learns():
    pytest.importorskip("torch")
    result = run_job(ROOT / "examples" / "quickstart.py", check=True, timeout=120)
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 5
