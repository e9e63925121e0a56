"""`pxmap doctor` and `pxmap bench`."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
from jobs import run_command
from optional import needs_mlx

from pxmap.cli import bench, doctor, main

PXMAP = [sys.executable, "-m", "pxmap"]
TORCH = {"version": "2.13.0+cpu", "devices": ["cpu"], "gpus": 0, "gloo": True, "nccl": False}
MLX = {"version": "0.32.5", "devices": ["mlx:cpu"], "blas": None, "needs_blas": False}


@needs_mlx
def test_doctor_finds_this_installation_healthy():
    command = [*PXMAP, "doctor", "--json", "--hostfile", "/dev/stdin"]  # it can be read only once
    job = run_command(command, input="localhost:2", timeout=150, check=True)
    texts = {finding["topic"]: finding["text"] for finding in json.loads(job.stdout)}
    assert texts["sum"] == 'right, with 2 rank(s) on 1 host(s), transport "shm"'
    assert "MPICH" in texts["MPI"]
    assert "devices: cpu" in texts["torch"]
    assert "devices: mlx:cpu" in texts["mlx"]
    assert {"BLAS", "shared memory", "launcher"} < texts.keys()


def test_doctor_survives_broken_libraries(tmp_path):
    (tmp_path / "torch.py").write_text("import os\nos.abort()")
    (tmp_path / "mlx.py").write_text("raise ImportError('libmlx.so: no [such] file')")
    env = {"MPI4PY_LIBMPI": tmp_path / "absent.so", "COLUMNS": 200}
    job = run_command([*PXMAP, "doctor"], cwd=tmp_path, env=env)
    assert (job.returncode, job.stderr) == (1, "")
    for part in "status -6", "no [such] file", "cannot load MPI library", "Unset any MPI4PY_":
        assert part in job.stdout


@pytest.mark.parametrize(
    ("probed", "topic", "status", "remedy"),
    [
        ({}, "torch", "problem", "pip install torch"),
        ({"torch": TORCH}, "mlx", "note", "To use it"),
        ({"torch": TORCH | {"version": "2.9.1"}}, "torch", "problem", "--upgrade torch"),
        ({"torch": TORCH | {"gpus": 2}}, "NCCL", "note", "Linux wheels"),
        ({"torch": TORCH | {"gloo": False}}, "Gloo", "note", "pxmap run"),
        ({"mlx": MLX | {"needs_blas": True}}, "BLAS", "problem", "OpenBLAS"),
    ],
)
def test_each_problem_has_a_remedy(probed, topic, status, remedy):
    (finding,) = (f for f in doctor.check_frameworks(probed) if f.topic == topic)
    assert finding.status == status
    assert remedy in finding.remedy


@pytest.mark.ranks(2, simulated=True)
def test_doctor_tries_a_sum_on_the_gpus():
    if facts := doctor.probe_gpus():  # on rank 0
        finding = doctor.check_gpu_sum(facts)
        assert finding.status == "ok"
        assert finding.text.endswith('transport "nccl"')
        assert doctor.check_gpu_sum(facts | {"transport": "shm"}).status == "note"
        assert doctor.check_gpu_sum(facts | {"right": False}).status == "problem"
    assert "NCCL_DEBUG" in doctor.check_gpu_sum("it ended with status 1").remedy


def test_doctor_notes_small_shared_memory_and_stale_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**26, free=2**26))
    for name in "mpich_shm_1_0", "mpich_; reboot", "other":
        (tmp_path / name).touch()
    small, stale = doctor.check_shared_memory(tmp_path)
    assert "only 64 MiB free" in small.text
    assert "--shm-size" in small.remedy
    assert stale.remedy == f"rm {tmp_path}/mpich_shm_1_0"


def test_bench_measures_every_collective_on_each_transport():
    options = ["--ops", *bench.OPERATIONS, "--sizes", "1K", "--transports", "auto", "mpi"]
    job = run_command([*PXMAP, "bench", "-n", "3", *options, "--json"], timeout=150, check=True)
    report = json.loads(job.stdout)
    assert (report["ranks"], report["host_transports"]) == (3, {"auto": "shm", "mpi": "mpi"})
    rows = report["results"]
    assert [(r["operation"], r["bytes"]) for r in rows] == [(op, 1032) for op in bench.OPERATIONS]
    assert all(row["seconds"]["auto"] > 0 < row["seconds"]["mpi"] for row in rows)


def test_bench_prints_a_table_for_a_frameworks_arrays():
    options = ["--ops", "psum", "--sizes", "2k", "--device", "mlx:cpu"]
    lines = run_command([*PXMAP, "bench", *options], check=True).stdout.splitlines()
    assert lines[0].startswith("2 ranks, float32 on mlx:cpu")
    assert ["psum", "2", "KiB"] in [line.split()[:3] for line in lines]


@pytest.mark.parametrize("size", ["0", "big", "-1M", "1e3"])
def test_bench_explains_a_bad_size(capsys, size):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", f"--sizes={size}"])
    assert "needs a size such as" in capsys.readouterr().err
