"""A deadline for joining a job. MPI has none, and waits for ever for a rank that has died."""

import contextlib
import enum
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from pxmap.errors import UsageError
from pxmap.transport import shared_files, tracebacks
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.waiting import Stopwatch, name_ranks

START_VARIABLE = "PXMAP_START_TIMEOUT"
SLOW_START = f"If that is only slow, set {START_VARIABLE} to more seconds."
_HYDRA_PROXY = "hydra_pmi_proxy"


class Stage(enum.IntEnum):
    """How far a rank has come. From `LOADING_MPI` on, it needs the others to come as far."""

    STARTED = 0
    LOADING_MPI = 1  # perhaps by the script's own import, which may also start MPI
    JOINING = 2
    MPI_STARTED = 3
    JOINED = 4


def start_timeout() -> float:
    """The seconds for which ranks wait for each other to start."""
    text = os.environ.get(START_VARIABLE) or "600"
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"{START_VARIABLE} must be a positive number of seconds, but is {text!r}")


@contextlib.contextmanager
def deadline_to_join(rank: int, local_size: int) -> Iterator[None]:
    """End this process, and so the job, if the body waits for a rank that will not come."""
    joined, timeout, seconds = threading.Event(), start_timeout(), Stopwatch()
    # `pxmap run` knows which rank is missing, so it goes first.
    deadline = timeout + (30 if BaseWorld.supervisor else 0)

    def watch() -> None:
        while not joined.wait(0.5):
            siblings = _hydra_siblings()
            if 0 < len(siblings) < local_size:
                joined.wait(1)  # one may be starting
                siblings = _hydra_siblings()
            if 0 < len(siblings) < local_size and not joined.is_set():
                if siblings.get(min(siblings)) == rank:  # one report is enough
                    first = rank - min(siblings)
                    ended = [first + i for i in range(local_size) if i not in siblings]
                    give_up(f"{name_ranks(ended)} ended before joining the job.")
            elif seconds() > deadline:
                joined.wait(min(rank, 2))
                give_up(f"not every rank joined the job within {timeout:g} s. {SLOW_START}")

    def give_up(reason: str) -> None:
        if not joined.is_set():
            where = f"Rank {rank} was waiting at {tracebacks.user_line()}."
            tracebacks.say(f"pxmap: {reason} {where}\n")
            time.sleep(0.1)  # the launcher drops output that it has not yet read
            shared_files.unlink(shared_files.mapped_by(os.getpid()))
            os._exit(1)

    threading.Thread(target=watch, name="pxmap-joining", daemon=True).start()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    BaseWorld.tell("reached", Stage.JOINING)
    try:
        yield
        BaseWorld.tell("reached", Stage.JOINED)
    finally:
        joined.set()


def _end_with(parent: int) -> None:
    """torchrun leaves its ranks running when it is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # with the rank's children
    os._exit(1)


def _hydra_siblings() -> dict[int, int]:
    """The living ranks that MPICH's launcher started on this host, by local rank. Linux only.

    That launcher overlooks the death of a rank that has not started MPI.
    """
    siblings = {}
    try:
        proxy = os.getppid()
        while Path(f"/proc/{proxy}/comm").read_text().strip() != _HYDRA_PROXY:
            proxy = int(Path(f"/proc/{proxy}/stat").read_text().rpartition(")")[2].split()[1])
        children = Path(f"/proc/{proxy}/task/{proxy}/children").read_text().split()
    except OSError:
        return {}
    for child in children:
        with contextlib.suppress(OSError, KeyError):  # a dead one has no environment
            entries = Path(f"/proc/{child}/environ").read_bytes().split(b"\0")
            env = dict(entry.partition(b"=")[::2] for entry in entries)
            siblings[int(env[b"MPI_LOCALRANKID"])] = int(env[b"PMI_RANK"])
    return siblings
