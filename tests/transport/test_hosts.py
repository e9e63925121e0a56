"""Ranks on two hosts: network namespaces of this machine, whose link counts its bytes."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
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


def on_a_host_with_an_unknown_name(*command):
    """Nobody can resolve the name, so Gloo would fall back to loopback."""
    return ["unshare", "--uts", "sh", "-c", 'hostname unknown-$$ && exec "$@"', "sh", *command]


SUM = """
import pxmap as px
with px.Mesh(dp=2, config=px.Config(transport="gloo", timeout=20)):
    print("sum", px.psum(1, "dp"))
"""


def test_gloo_connects_hosts_that_are_given_by_address(hosts):
    command = hosts.mpiexec((1, 1), *on_a_host_with_an_unknown_name(sys.executable, "-c", SUM))
    env = rank_environment(2, os.environ) | hosts.env | {"GLOO_SOCKET_IFNAME": None}
    assert run_command(command, env=env, check=True, timeout=100).stdout.count("2") == 2


def test_without_mpi_gloo_takes_the_way_to_the_master_even_on_the_masters_host(hosts):
    def rank(number, master):
        env = {"RANK": number, "WORLD_SIZE": 2, "MASTER_ADDR": master, "MASTER_PORT": 29500}
        command = hosts.on(number, *on_a_host_with_an_unknown_name(sys.executable, "-c", SUM))
        return run_command(command, env=env, check=True, timeout=100).stdout

    with ThreadPoolExecutor(2) as threads:  # Debian maps a host's own name to 127.0.1.1
        assert list(threads.map(rank, [0, 1], ["127.0.1.1", hosts.addresses[0]])) == ["sum 2\n"] * 2
