"""The benchmark's torch systems all train as one device does, so comparing their times is fair."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

WORKLOADS = ("gpt", "wide", "deep")


@pytest.fixture(scope="module")
def losses():
    """The losses of a few steps on tiny models, by workload and system."""
    command = [sys.executable, "-m", "benchmarks", "torch", "--check"]
    root = Path(__file__).parent.parent
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    found = {workload: {} for workload in WORKLOADS}
    for line in result.stdout.splitlines():
        match [cell.strip() for cell in line.strip("|").split("|")]:
            case [workload, system, *curve] if workload in found:
                found[workload][system] = [float(loss) for loss in curve]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_system_trains_as_one_device_does(losses, workload):
    curves = losses[workload]
    assert {"pmap", "pmap-no-donate", "ddp", "fsdp2", "1f1b"} <= curves.keys()
    assert {"bare", "bare-sharded", "shard-step-no-donate"} <= curves.keys()
    assert ("dtensor" in curves) == (workload == "gpt")
    for system in curves.keys() - {"floor"}:
        assert curves[system] == pytest.approx(curves["one device"], rel=2e-6), system


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_system_that_skips_communication_would_be_noticed(losses, workload):
    floor, expected = losses[workload]["floor"], losses[workload]["one device"]
    assert floor[0] == pytest.approx(expected[0], rel=2e-6)
    assert floor != pytest.approx(expected, rel=1e-5)
