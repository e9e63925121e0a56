"""What each host of a job has, and where: asked through ssh before the job starts.

A Mac and a Linux host keep Python, the working folder and the user's home at different paths, and
their MPI libraries cannot reach each other.
"""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import PurePath

from pxmap.errors import UsageError
from pxmap.launch import watchdog
from pxmap.launch.hosts import Entry, Host, address_of, is_local, own_address

# Plain "mpiexec" belongs to whichever MPI was installed last.
HYDRA = "mpiexec.hydra"
_ANSWER_SECONDS = 120
_MARK = "pxmap site: "
_NO_FOLDER, _NO_PYTHON, _SSH_FAILED = 71, 72, 255  # exit statuses
#: Variables that describe a machine, or a login on it. A host with other paths keeps its own.
_OWN_VARIABLES = re.compile(
    r"HOME|USER|LOGNAME|SHELL|TMPDIR|PATH|LANG|PYTHON(PATH|HOME|USERBASE)|VIRTUAL_ENV|CUDA_HOME"
    r"|(LC|LD|DYLD|XDG|SSH|CONDA)_\w+"
)


@dataclasses.dataclass(frozen=True)
class Site:
    system: str
    python: str
    folder: str
    watchdog: str
    mpiexec: str
    #: MPICH's version, and its default network layer, "ucx" or "ofi". Both are "" if unknown.
    mpich: str
    layer: str
    #: The name of the network interface that has each address.
    interfaces: dict[str, str]
    variables: dict[str, str]


def find_mpiexec() -> str:
    """Return the path of MPICH's launcher, whether or not the virtual environment is active."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    # With --user or --system-site-packages, the wheel is not beside the interpreter.
    for wheel in metadata.distributions(name="mpich"):
        files = [file.locate() for file in wheel.files or () if file.name == HYDRA]
        folders += [os.path.dirname(file) for file in files]
    found = shutil.which(HYDRA, path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise FileNotFoundError(
            f"MPICH's launcher, {HYDRA}, is neither in {folders[0]} nor on PATH. "
            f"Install it with: {sys.executable} -m pip install mpich"
        )
    return os.path.abspath(found)


def this_site() -> Site:
    import psutil

    mpiexec, about = find_mpiexec(), ""
    with contextlib.suppress(OSError):
        tool = os.path.join(os.path.dirname(mpiexec), "mpichversion")
        about = subprocess.run([tool], capture_output=True, errors="replace").stdout
    mpich, layer = (re.search(x, about) for x in (r"Version:\s*(\S+)", r"Device:\s*ch4:(\w+)"))
    interfaces = {
        x.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for x in addresses
        if x.family == socket.AF_INET
    }
    return Site(
        system=os.uname().sysname,
        python=sys.executable,
        folder=os.getcwd(),
        watchdog=watchdog.__file__,
        mpiexec=mpiexec,
        mpich=mpich[1] if mpich else "",
        layer=layer[1] if layer else "",
        interfaces=interfaces,
        variables={name: x for name, x in os.environ.items() if _OWN_VARIABLES.fullmatch(name)},
    )


def ssh_command(env: Mapping[str, str]) -> list[str]:
    if (ssh := shutil.which("ssh")) is None:
        raise UsageError("starting ranks on other hosts needs ssh, which is not on PATH")
    # With no terminal, ssh could only hang on a question.
    options = ["-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    return [ssh, "-x", *env.get("HYDRA_LAUNCHER_EXTRA_ARGS", "").split(), *options]


def _ask(host: Host, here: Site, env: Mapping[str, str]) -> Site:
    if (local := is_local(host)) and not (host.python or host.folder):
        return here
    folders = [host.folder] if host.folder else [here.folder, *_under(here.folder, "~")]
    pythons = [*_under(here.python, ".", here.folder), here.python, *_under(here.python, "~")]
    pythons = [host.python] if host.python else pythons
    # The same Python may need this environment to start, as one from `module load` does.
    needed = [f"{n}={x}" for n, x in env.items() if re.fullmatch(r"PYTHON\w+|LD_LIBRARY_PATH", n)]
    # The script goes to sh as input, since the user's login shell may be of another kind.
    script = f"""
        cd
        {" || ".join(f"cd -- {_word(x)} 2>/dev/null" for x in folders)} || exit {_NO_FOLDER}
        for name in {" ".join(map(_word, pythons))}; do
            python=$(command -v "$name") && [ -x "$python" ] || continue
            case $python in /*) ;; *) python=$PWD/${{python#./}};; esac
            if [ "$python" = {shlex.quote(here.python)} ]; then
                export PATH="$PATH":{shlex.join([env.get("PATH", ""), *needed])}
            fi
            exec "$python" -P -c 'from {__name__} import print_site; print_site()' </dev/null
        done
        exit {_NO_PYTHON}
    """
    command = ["sh"] if local else [*ssh_command(env), host.login, "sh"]
    try:
        done = subprocess.run(
            command, input=os.fsencode(script), capture_output=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"{host.name} did not answer ssh within {_ANSWER_SECONDS} s") from None
    if answer := re.search(f"{_MARK}(.*)", os.fsdecode(done.stdout)):
        return Site(**json.loads(answer[1]))
    said = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    key, problem = {
        _NO_FOLDER: ("folder", f"has no folder {' or '.join(folders)}. Copy your files there"),
        _NO_PYTHON: ("python", f"has no Python at {' or '.join(pythons)}. Install one with pxmap"),
    }.get(done.returncode, ("python", f"cannot run pxmap ({said}). Install this version there"))
    if done.returncode == _SSH_FAILED:
        raise UsageError(
            f"cannot log in to {host.name}. Each host must accept ssh with no password. {said}"
        )
    raise UsageError(f"{host.name} {problem}, or name its {key} in a host file, with {key}=PATH.")


def _under(path: str, prefix: str, folder: str = "~") -> list[str]:
    """`path` with `prefix` in place of `folder`, if it lies there.

    >>> _under("/a/b/c", "~", "/a"), _under("/ab", "~", "/a")
    (['~/b/c'], [])
    """
    base = PurePath(os.path.expanduser(folder))
    if base.name and PurePath(path).is_relative_to(base):  # everything lies in the root
        return [os.path.join(prefix, PurePath(path).relative_to(base))]
    return []


def _word(path: str) -> str:
    """For a shell, which is to expand a leading ~ and nothing else."""
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"{shlex.quote(path[1:])}'
    return shlex.quote(path)


class Survey:
    """The sites of a job's hosts, and what follows from them. It raises if they cannot share a job.

    `hosts` are the given ones, with the links of MLX's ring if MPI cannot connect them.
    """

    def __init__(self, hosts: Sequence[Host], settings: Mapping[str, str]) -> None:
        self.here, env = this_site(), os.environ | dict(settings)
        with ThreadPoolExecutor(32) as threads:
            self.sites = list(threads.map(lambda host: _ask(host, self.here, env), hosts))
        self.hosts, self._settings = list(hosts), settings
        for host, site in zip(hosts, self.sites, strict=True):
            if site.mpich and self.here.mpich and site.mpich != self.here.mpich:
                raise UsageError(
                    f"{host.name} has MPICH {site.mpich}, but this host has {self.here.mpich}. Run "
                    f"there: {shlex.quote(site.python)} -m pip install mpich=={self.here.mpich}"
                )
        if len({site.system for site in self.sites}) > 1:
            self.hosts = self._on_a_ring()

    def _on_a_ring(self) -> list[Host]:
        """libfabric swaps raw socket addresses, which macOS and Linux lay out differently."""
        if any(x.backend not in ("", "ring") for host in self.hosts for x in host.entries):
            raise UsageError(
                'only the "ring" backend joins a Mac and a Linux host. Name it in the host file.'
            )
        hosts = []
        for host, site in zip(self.hosts, self.sites, strict=True):
            if not (address := self._address(host, site)):
                raise UsageError(
                    f"cannot tell at which address the other hosts reach {host.name}. Give it in a "
                    f'host file, as in [{{"ssh": "{host.name}", "ips": ["192.168.1.7"]}}, ...].'
                )
            ips = [x.ips or [address] for x in host.entries] or [[address]]
            entries = tuple(Entry(0, "ring", each, []) for each in ips)
            hosts.append(dataclasses.replace(host, entries=entries))
        return hosts

    def _address(self, host: Host, site: Site) -> str | None:
        """Where the others reach a host: as its file says, or else as this host reaches it."""
        if given := [ip for entry in host.entries for ip in entry.ips]:
            return given[0]
        if is_local(host):
            return own_address(self.hosts) or address_of(host)
        found = [address_of(host), *site.variables.get("SSH_CONNECTION", "").split()[2:3]]
        return next((x for x in found if x in site.interfaces), None)

    def changes(self, index: int, env: Mapping[str, str]) -> dict[str, str | None]:
        """The variables in which a host's ranks differ from `env`. None removes one."""
        host, site, here = self.hosts[index], self.sites[index], self.here
        found: dict[str, str | None] = {}
        if (site.system, site.python, site.folder) != (here.system, here.python, here.folder):
            home = site.variables.get("HOME", "~")
            for name, value in env.items():
                if moved := _under(value, site.folder, here.folder) or _under(value, home):
                    found[name] = os.path.normpath(moved[0])
            own = [*filter(_OWN_VARIABLES.fullmatch, env), *site.variables]
            found |= {name: site.variables.get(name) for name in own} | {"PWD": site.folder}
        for name, value in self._network(host, site).items():
            found[name] = env.get(name, value)
        return {n: x for n, x in found.items() if x != env.get(n) and n not in self._settings}

    def _network(self, host: Host, site: Site) -> dict[str, str]:
        """MPICH's settings. Every build of it has libfabric, but not every one has UCX."""
        layers, found = {each.layer for each in self.sites}, {}
        if {"ofi", "ucx"} <= layers:
            found = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "sockets"}
        # Left to itself, libfabric may listen on a VPN's interface, or on Wi-Fi beside a cable.
        given = any(entry.ips for entry in host.entries)
        wanted = "ofi" in layers or given
        if wanted and (interface := site.interfaces.get(self._address(host, site) or "")):
            found["FI_SOCKETS_IFACE" if "ofi" in layers else "UCX_NET_DEVICES"] = interface
        return found

    def relative(self, script: str) -> str:
        """A script in the working folder has another path wherever that folder has."""
        moved = any(site.folder != self.here.folder for site in self.sites)
        inside = _under(script, ".", self.here.folder)
        return inside[0] if moved and inside else script


def print_site() -> None:
    print(f"\n{_MARK}{json.dumps(dataclasses.asdict(this_site()))}")
