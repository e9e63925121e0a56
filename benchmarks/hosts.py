"""Two hosts on one machine: network namespaces joined by a link, for benchmarks and tests.

A process that ends with its parent holds each namespace, so nothing is left behind.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pxmap.launch.sites import find_mpiexec

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "e0"

# It stands in for ssh: options, a host, then words for that host's shell.
_SHELL = """#!/bin/sh
while :; do case $1 in -o) shift 2;; -*) shift;; *) break;; esac; done
case $1 in {}) pid={};; {}) pid={};; *) echo "no such host: $1" >&2; exit 255;; esac
shift
exec nsenter --target $pid --net --uts {} sh -c "$*"
"""
# UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
_OWN_SYS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


class Unavailable(Exception):
    """This machine does not allow namespaces. The message says why."""


class Hosts:
    """Each host's name is its address. `shell` is a program that reaches them as ssh would."""

    addresses = ADDRESSES

    def __init__(self, pids, folder):
        self._pids, self.shell = pids, Path(folder) / "ssh"
        first, second = zip(ADDRESSES, pids, strict=True)
        self.shell.write_text(_SHELL.format(*first, *second, shlex.join(_OWN_SYS)))
        self.shell.chmod(0o755)
        # Left to itself, UCX notices that the hosts share memory, and avoids the link.
        self.env = {"UCX_TLS": "tcp,self", "GLOO_SOCKET_IFNAME": LINK}

    def on(self, host, *command):
        """The command line that runs `command` on host 0 or 1."""
        enter = ["nsenter", "--target", str(self._pids[host]), "--net", "--uts"]
        return [*enter, *_OWN_SYS, *map(str, command)]

    def mpiexec(self, counts, *program):
        """The command line that runs `program` on `counts[h]` ranks of each host. Add `env`."""
        slots = ",".join(f"{a}:{n}" for a, n in zip(ADDRESSES, counts, strict=True))
        remote = ["-launcher", "rsh", "-launcher-exec", self.shell, "-localhost", ADDRESSES[0]]
        return self.on(0, find_mpiexec(), *remote, "-hosts", slots, "-n", sum(counts), *program)

    def sent(self):
        """The bytes that each host has put on the link so far."""
        return [link_bytes(pid) for pid in self._pids]


def link_bytes(pid="self"):
    """The bytes that this process's host has put on the link so far."""
    return int(Path(f"/proc/{pid}/net/dev").read_text().split(f" {LINK}:")[1].split()[8])


@contextmanager
def two_hosts(rate=None):
    """Give a `Hosts`, or raise `Unavailable`. `rate`, such as "1gbit", limits each direction."""
    for tool in "unshare", "nsenter", "ip", *(["tc"] if rate else []):
        if not shutil.which(tool):
            raise Unavailable(f"two hosts on one machine need Linux's `{tool}`")
    _run("unshare", "--net", "--uts", "true")
    with ExitStack() as stack:
        pids = []
        for address in ADDRESSES:
            script = f"hostname {address}; echo; exec cat"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", script], **pipes)
            stack.enter_context(holder).stdout.readline()
            pids.append(holder.pid)
        hosts = Hosts(pids, stack.enter_context(tempfile.TemporaryDirectory()))
        pair = f"ip link add {LINK} type veth peer name {LINK} netns {pids[1]}"
        _run(*hosts.on(0, *pair.split()))
        for host, address in enumerate(ADDRESSES):
            steps = [f"ip addr add {address}/24 dev {LINK}", "ip link set lo up"]
            steps.append(f"ip link set {LINK} up")
            if rate:
                steps.append(
                    f"tc qdisc add dev {LINK} root tbf rate {rate} burst 256kb latency 50ms"
                )
            for step in steps:
                _run(*hosts.on(host, *step.split()))
        deadline = time.monotonic() + 10  # MPI cannot start until the link is up
        while not all("state UP" in _run(*hosts.on(h, "ip", "link", "show", LINK)) for h in (0, 1)):
            if time.monotonic() > deadline:
                raise Unavailable("the link between the namespaces did not come up")
            time.sleep(0.05)
        yield hosts


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise Unavailable(f"`{' '.join(command)}` is not allowed here: {done.stderr.strip()}")
    return done.stdout


def run_benchmark(program, **options):
    """Run one rank on each host, at 1 Gbit/s, and return the exit status."""
    try:
        with two_hosts("1gbit") as hosts:
            options["env"] = options["env"] | hosts.env
            return subprocess.run(hosts.mpiexec((1, 1), *program), **options).returncode
    except Unavailable as reason:
        print(f"Skipped: {reason}\n")
        return 0
