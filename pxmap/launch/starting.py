"""Starting a job's ranks with MPICH's launcher, on one host or several, each under a watchdog."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from pxmap.launch import watchdog
from pxmap.launch.debugging import TERMINAL_VARIABLE
from pxmap.launch.environment import rank_environment, without_launchers
from pxmap.launch.hosts import own_address
from pxmap.launch.sites import Survey, find_mpiexec, ssh_command
from pxmap.transport.mlx_group import MlxLinks
from pxmap.transport.shared_files import check_room

GFORKER = "mpiexec.gforker"
_ISOLATED = ("-S", "-P")
_ENDING_SECONDS = 2


@dataclasses.dataclass
class Job:
    """Running ranks. Leaving the `with` block that gave it ends them."""

    #: Each rank's host, or "" for this one.
    hosts: list[str]
    launcher: subprocess.Popen[bytes]
    #: A descriptor that carries the reports (see `watchdog.py`).
    reports: int
    #: What the launcher has printed, where the user has not seen that already.
    log: Callable[[], str] = str


def local_command(mpiexec: str, ranks: int, program: Sequence[str]) -> list[str]:
    """Return the command that runs `program` on `ranks` ranks, all on this host.

    mpiexec reads a lone ":" in `program` as a separator, so users' arguments do not belong there.
    """
    # Left to itself, mpiexec spreads over a Slurm allocation, and needs this host's name to
    # resolve, which on a laptop it often does not.
    here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return [mpiexec, *here, "-n", str(ranks), *program]


def portless_command(ranks: int, program: Sequence[str]) -> list[str]:
    """Like `local_command`, but with MPICH's simplest launcher, if present, which opens no port.

    That launcher accepts only `launcher_environment`, and leaves all cleaning up to the watchdogs.
    """
    hydra = find_mpiexec()
    if os.access(gforker := os.path.join(os.path.dirname(hydra), GFORKER), os.X_OK):
        return [gforker, "-n", str(ranks), *program]
    return local_command(hydra, ranks, program)


def launcher_environment(env: Mapping[str, str]) -> dict[str, str]:
    """What Python needs of `env` to start. The portless launcher refuses a large environment."""
    needed = ("PATH", "LD_LIBRARY_PATH", "DYLD_", "PYTHONHOME", "PYTHONUTF8", "LANG", "LC_")
    return {name: value for name, value in env.items() if name.startswith(needed)}


def fill_standard_streams() -> None:
    """Open those that are closed, or one of the job's own descriptors would be taken for one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


@contextlib.contextmanager
def start_here(
    ranks: int,
    program: Sequence[str],
    env: Mapping[str, str],
    links: MlxLinks | None = None,
    *,
    streams: Sequence[int] = (0, 1, 2),
    pass_fds: Sequence[int] = (),
    linger: bool = True,
) -> Iterator[Job]:
    """`program` is "script" or "module", then its name and its arguments.

    Ranks write straight to `streams`, so they see the real terminal, and no output is lost in
    mpiexec when a job dies. They inherit `pass_fds`, and the socket of their reports, whose closing
    ends them. Without `linger`, so does the end of any one rank.
    """
    if ranks > 1 and not links:
        check_room(ranks)
    owner, env = os.getpid(), rank_environment(ranks, env) | (links.variable() if links else {})
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as log:
        with theirs, tempfile.TemporaryFile() as spec, contextlib.ExitStack() as stack:
            streams = [os.dup(fd) for fd in streams]  # mpiexec puts its own pipes on 0, 1 and 2
            terminal = os.dup(0), os.dup(stack.enter_context(tempfile.TemporaryFile()).fileno())
            for fd in *streams, *terminal:
                stack.callback(os.close, fd)
            env[TERMINAL_VARIABLE] = " ".join(map(str, terminal))
            job = {"program": program, "env": env, "linger": linger}
            spec.write(
                watchdog.pack(job | {"streams": streams, "socket": theirs.fileno()}).encode()
            )
            spec.flush()
            # A scheduler may signal every process. The launcher would end the job on that, so it
            # inherits those signals blocked.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, watchdog.JOB_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            each = [sys.executable, *_ISOLATED, watchdog.__file__]
            launcher = subprocess.Popen(
                portless_command(ranks, [*each, str(spec.fileno())]),
                env=launcher_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[*streams, *terminal, *pass_fds, spec.fileno(), theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches the ranks once, from the caller
            )

        def read_log() -> str:
            return os.pread(log.fileno(), 2**16, 0).decode(errors="replace")

        try:
            yield Job([""] * ranks, launcher, ours.fileno(), read_log)
        finally:
            if os.getpid() == owner:  # a forked child only lets go
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_WR)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(0.3)  # it is slow to end if ranks ended without finalizing MPI
                launcher.kill()
                launcher.wait()
                _await_closing(ours.fileno())


@contextlib.contextmanager
def start_on(
    survey: Survey, program: Sequence[str], env: Mapping[str, str], links: MlxLinks | None
) -> Iterator[Job]:
    """The same over ssh."""
    hosts, (kind, name, *arguments) = survey.hosts, program
    program = [kind, survey.relative(name), *arguments]
    env = without_launchers(env) | (links.variable() if links else {})
    programs = _programs(survey, env)
    env |= {watchdog.JOB_VARIABLE: watchdog.pack({"program": program, "usr1": signal.SIGUSR1})}
    # mpiexec cuts these arguments of the shell at spaces, so a tab has to stand for one.
    env |= {"PXMAP_SSH": _ssh_script(survey, env)}
    env |= {"HYDRA_LAUNCHER_EXTRA_ARGS": '-c eval\t"$PXMAP_SSH"'}
    names = [host.name for host in hosts for _ in range(host.ranks or 1)]
    with tempfile.TemporaryFile("w+") as hostfile:
        hostfile.writelines(f"{host.name}:{host.ranks or 1}\n" for host in hosts)
        hostfile.seek(0)
        command = [survey.here.mpiexec, "-launcher", "rsh", "-launcher-exec", "/bin/sh"]
        # By default the others call back to this host's name, which they often cannot resolve.
        if address := own_address(hosts):
            command += ["-localhost", address]
        command += ["-rmk", "user", "-f", f"/dev/fd/{hostfile.fileno()}", *programs]
        launcher = subprocess.Popen(
            command,
            env=env,
            stderr=subprocess.PIPE,
            pass_fds=[hostfile.fileno()],
            start_new_session=True,
        )
    with launcher:
        assert launcher.stderr
        try:
            yield Job(names, launcher, launcher.stderr.fileno())
        finally:
            # Each host ends its ranks when mpiexec goes. Asked to stop, mpiexec would wait for
            # every host, even one whose link is cut. The ssh sessions to such hosts stay too.
            sessions = _ssh_children(launcher.pid) if launcher.poll() is None else []
            launcher.kill()
            if not _await_closing(launcher.stderr.fileno()):
                for pid in sessions:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)


def _programs(survey: Survey, env: Mapping[str, str]) -> list[str]:
    """What mpiexec is to run, where, and how often. Hosts that are alike share a section."""
    ranks = []
    for index, (host, site) in enumerate(zip(survey.hosts, survey.sites, strict=True)):
        changes = survey.changes(index, env)
        words = [word for name, x in changes.items() if x is None for word in ("-u", name)]
        words += [f"{name}={x}" for name, x in changes.items() if x is not None]
        program = [*(["/usr/bin/env", *words] if words else []), site.python, *_ISOLATED]
        ranks += [["-wdir", site.folder, *program, site.watchdog]] * (host.ranks or 1)
    sections = ([":", "-n", str(len([*each])), *x] for x, each in itertools.groupby(ranks))
    return [*itertools.chain(*sections)][1:]


def _ssh_script(survey: Survey, env: Mapping[str, str]) -> str:
    """What mpiexec calls for ssh, with a host, the path of its helper here, and arguments."""
    cases = []
    for host, site in zip(survey.hosts, survey.sites, strict=True):
        helper = os.path.join(os.path.dirname(site.mpiexec), "hydra_pmi_proxy")
        cases.append(f'{host.name}) set -- {shlex.join([host.login, shlex.quote(helper)])} "$@";;')
    return f'shift; case $0 in {" ".join(cases)} esac; exec {shlex.join(ssh_command(env))} "$@"'


def _await_closing(fd: int) -> bool:
    """Whether all processes that hold the other end are gone in time. Their data is dropped."""
    deadline = time.monotonic() + _ENDING_SECONDS
    with contextlib.suppress(ConnectionError):
        while watchdog.readable(fd, seconds=deadline - time.monotonic()):
            if not os.read(fd, 2**16):
                return True
    return False


def _ssh_children(parent: int) -> list[int]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return [child.pid for child in psutil.Process(parent).children() if child.name() == "ssh"]
    return []
