"""Ranks on two hosts: network namespaces of this machine, whose link counts its bytes."""

import json
import os
import sys
from pathlib import Path

from jobs import run_command

from pxmap.launch.environment import rank_environment

SCRIPT = Path(__file__).parents[1] / "scripts" / "two_hosts.py"


def run(hosts, counts, *arguments):
    command = hosts.mpiexec(counts, sys.executable, SCRIPT, *arguments)
    env = rank_environment(sum(counts), os.environ) | hosts.env
    return json.loads(run_command(command, env=env, check=True, timeout=150).stdout)


def test_each_gradient_byte_crosses_the_link_once_each_way(hosts):
    report = run(hosts, (2, 2), "gradients")
    assert report["transport"] == "shm+mpi"
    expected = {"overlap": 1, "no overlap": 1, "psum": 1, "shard": 1, "bf16": 0.5, "int8": 0.258}
    for name, share in expected.items():
        for sent in report[name]:  # by host, over the gradient's size
            assert share <= sent < 1.08 * share, name
    assert min(report["plain MPI"]) >= 2


def test_hosts_may_have_different_numbers_of_ranks(hosts):
    report = run(hosts, (2, 1), "pipeline")
    assert report["transport"] == "shm+mpi"
    assert all(1 <= sent < 1.08 for sent in report["psum"])
    # An activation goes one way, and its gradient the other.
    assert all(1 <= sent < 1.08 for sent in report["pipeline"])
