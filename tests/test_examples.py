"""The GPT example."""

import functools
import math
import os
import pty
import re
from contextlib import suppress

import numpy as np
import pytest
from frameworks import assert_close
from jobs import job_command, run_job, started
from scripts import EXAMPLES, TEXT, TINY, curve, example, run_main

import pxmap as px

GPT = EXAMPLES / "train_gpt.py"
MESHES = [
    "dp=2 --shard",
    "dp=3 --accumulate=2",
    "dp=3 --shard --gather=layer",
    "tp=2",
    "pp=3",
    "dp=2,tp=2 --shard --gather=layer",
    "dp=2,pp=2 --shard --accumulate=2",
    "pp=2,tp=2 --microbatches=3",
]


@pytest.fixture
def train(fw, on_ranks, tmp_path):
    """Return each step's loss, then the held-out loss."""

    def train(mesh, *more):
        options = [TEXT, *TINY, "--framework", fw.name, "--mesh", *mesh.split(), *more]
        ranks = math.prod(example("gpt_options").sizes(mesh.split()[0]).values())
        run = functools.partial(on_ranks, ranks, run_main, 120) if ranks > 1 else run_main
        run(name="train_gpt", options=options, folder=tmp_path)
        return curve(tmp_path)

    return train


@pytest.fixture(scope="session")
def alone(fw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run_main("train_gpt", [TEXT, *TINY, "--framework", fw.name], folder)
    return curve(folder)


def test_gpt_learns_its_default_text(fw, tmp_path):
    run_main("train_gpt", [*TINY, "--framework", fw.name, "--batch=32", "--steps=20"], tmp_path)
    first, *_, held_out = curve(tmp_path)
    assert held_out < first - 2


@pytest.mark.parametrize("mesh", MESHES)
def test_gpt_follows_the_one_rank_curve(train, alone, mesh):
    np.testing.assert_allclose(train(mesh), alone, rtol=1e-4)


@pytest.mark.slow
def test_gpt_follows_it_under_mpiexec_and_prints_once(fw, alone, tmp_path):
    options = ["--framework", fw.name, "--losses", tmp_path / "losses.csv"]
    result = run_job(GPT, TEXT, *TINY, *options, launcher="mpiexec", check=True, timeout=120)
    assert result.stdout.count("dp=2") == result.stdout.count("sample:") == 1
    assert result.stdout.count("tokens/s") == 10
    assert "\x1b" not in result.stdout
    np.testing.assert_allclose(curve(tmp_path, result.stdout), alone, rtol=1e-4)


@pytest.mark.slow
def test_gpt_moves_from_mesh_to_mesh_through_its_checkpoint(train, alone, tmp_path):
    options = ["--checkpoint", tmp_path / "run", "--export", tmp_path / "gpt.safetensors"]
    meshes = {
        2: "dp=2 --shard",
        4: "dp=3 --shard",
        6: "pp=2,tp=2",
        8: "dp=2,tp=2 --shard",
        10: "dp=1",
    }
    for stop, mesh in meshes.items():
        losses = train(mesh, *options, f"--stop={stop}")
        assert (f"after step {stop - 2}" in (tmp_path / "output").read_text()) == (stop > 2)
    np.testing.assert_allclose(losses, alone, rtol=1e-4)
    assert_close(px.load(tmp_path / "gpt.safetensors"), px.load(tmp_path / "run")["params"], 0)
    np.testing.assert_array_equal(train("dp=1", *options), losses)  # nothing is left to do


@pytest.mark.parametrize(("option", "off"), [("--dropout=0.2", 0.1), ("--compression=int8", 0.02)])
def test_gpt_learns_with_noise(train, alone, option, off):
    losses = train("dp=2", option)
    assert abs(losses - alone).max() > 1e-5
    assert losses[-1] == pytest.approx(alone[-1], rel=off)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_gpt_reads_a_text_however_it_was_saved(tmp_path, encoding, line_end):
    text = "Déjà vu,\nonce more.\n" * 3
    (tmp_path / "book.txt").write_bytes(
        text.replace("\n", line_end).replace("é", "e\u0301").encode(encoding)
    )
    parts = example("corpus").load(tmp_path / "book.txt", 16)
    assert b"".join(map(bytes, parts)) == text.encode()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--mesh=dp=2,dp=2", "is not like dp=2,pp=2,tp=2"),
        ("--mesh=ep=2", "is not like"),
        ("--mesh=2", "is not like"),
        ("--mesh=dp=0", 'axis "dp"'),
        ("--device=mlx", "not a device of --framework torch"),
        ("--save-every=0", "--save-every must be above 0"),
        ("--export=weights.pt", "ends in .safetensors"),
    ],
)
def test_gpt_explains_a_bad_option(capsys, option, message):
    with pytest.raises(SystemExit):
        example("gpt_options").parse_arguments([option])
    assert message in capsys.readouterr().err


def test_gpt_draws_a_bar_on_a_terminal_and_takes_any_bytes(tmp_path):
    text = tmp_path / "shortest text.bin"
    text.write_bytes(b"\x07\xff\x00[/red]\xc3".ljust(34, b"\x07"))
    ours, terminal = pty.openpty()
    command = job_command(GPT, text, *TINY, "--framework=mlx")
    with started(command, stdout=terminal, env={"TERM": "xterm", "COLUMNS": 100}) as process:
        assert process.wait(timeout=120) == 0, process.stderr.read()
    os.set_blocking(ours, False)
    screen = b""
    with suppress(BlockingIOError):
        while True:
            screen += os.read(ours, 4096)
    os.close(ours)
    os.close(terminal)
    assert re.search("━.*10/10.*loss .* tokens/s", screen.decode())
    assert b"[/red]" in screen
    assert b"\x07" not in screen


@pytest.mark.parametrize("size", [0, 33])
def test_gpt_explains_a_short_text(tmp_path, size):
    (tmp_path / "book.txt").write_bytes(b"x" * size)
    with pytest.raises(ValueError, match=rf"book\.txt has {size} bytes.* at least 34"):
        example("corpus").load(tmp_path / "book.txt", 16)


def test_gpt_reports_a_bad_text_once(tmp_path):
    result = run_job(GPT, tmp_path / "book.txt", *TINY, "--framework=mlx")
    assert result.returncode == 1
    assert "No such file" in result.stderr
    assert result.stderr.count("book.txt") == 1
    assert "Traceback" not in result.stderr
