"""What other libraries see of a job of `pxmap run`: the same as under torchrun.

They read torchrun's variables, and call `torch.distributed.init_process_group`. torch would then
listen on every interface, so that call is led to a meeting place of the job's own.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlparse

from pxmap.backends.imports import when_imported
from pxmap.launch.hosts import Host
from pxmap.mesh import job, launchers
from pxmap.mesh.group import open_messages
from pxmap.runtime import runtime

_HOSTS = "PXMAP_RUN_HOSTS"
#: What makes a library work with the other ranks.
_OF_THE_JOB = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"),
    *("PL_TRAINER_DEVICES", "PL_TRAINER_NUM_NODES", "ACCELERATE_USE_CPU"),
)


def variable(hosts: Sequence[Host]) -> dict[str, str]:
    """What `show_job` needs. The pool does not set it: its ranks serve a program that is alone."""
    return {_HOSTS: " ".join(f"{host.name}:{host.ranks or 1}" for host in hosts)}


def show_job(rank: int) -> None:
    env = os.environ
    hosts = [word.split(":") for word in env.pop(_HOSTS, "").split()]
    if not hosts:
        return
    nodes = [node for node, (_, count) in enumerate(hosts) for _ in range(int(count))]
    env.update(
        RANK=str(rank),
        WORLD_SIZE=str(len(nodes)),
        LOCAL_RANK=env["MPI_LOCALRANKID"],
        LOCAL_WORLD_SIZE=env["MPI_LOCALNRANKS"],
        GROUP_RANK=str(nodes[rank]),
        TORCHELASTIC_RUN_ID=launchers.OWN_RUN_ID,
    )
    env.setdefault("MASTER_ADDR", hosts[0][0] if hosts[1:] else "127.0.0.1")
    env.setdefault("MASTER_PORT", "29500")
    # Lightning takes these for defaults. Its own would be one CPU, or all of the host's GPUs.
    env.setdefault("PL_TRAINER_DEVICES", env["LOCAL_WORLD_SIZE"])
    env.setdefault("PL_TRAINER_NUM_NODES", str(len(hosts)))
    when_imported("torch", _lead_rendezvous)
    when_imported("accelerate", _connect_accelerate)


@contextlib.contextmanager
def hidden_job() -> Iterator[None]:
    """For a rank that works alone, as when each item of a sweep runs a trainer."""
    env = os.environ
    if env.get("TORCHELASTIC_RUN_ID") != launchers.OWN_RUN_ID:
        yield
        return
    before = {name: env.pop(name, None) for name in _OF_THE_JOB}
    # A group of one rank stays on loopback, which would not do for the job's later ones.
    before |= {name: env.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    env.update(RANK="0", WORLD_SIZE="1")  # or Accelerate would go by MPI's variables
    try:
        yield
    finally:
        for name, value in before.items():
            env.pop(name, None) if value is None else env.update({name: value})


def _connect_accelerate(_: ModuleType) -> None:
    """With no GPU that it can connect, it takes each rank for a whole job, unless told this."""
    if job.size() > 1 and not job.gpu_type() and not runtime.item:
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def _lead_rendezvous(torch: ModuleType) -> None:
    if torch.distributed.is_available():
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        handlers["env"] = functools.partial(_meet, handlers["env"], "")
        handlers["tcp"] = functools.partial(_meet, handlers["tcp"], address)


def _meet(plain: Any, address: str, url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    """A rendezvous of torch's. One that is for other ranks or another address stays `plain`."""
    from pxmap.transport.process_groups import default_group_store, lone_store

    parts = urlparse(url)
    asked = dict(parse_qsl(parts.query))
    rank = int(asked.get("rank", os.environ.get("RANK", -1)))
    size = int(asked.get("world_size", os.environ.get("WORLD_SIZE", -1)))
    is_job = (rank, size) == (job.launch().rank, job.size()) and not job.is_worker()
    if parts.netloc != address or not (is_job or size == 1):
        yield from plain(url, **options)
    elif size == 1:
        yield lone_store(), 0, 1
    else:
        runtime.thread.call = "init_process_group", "", None
        everyone = open_messages(range(size), "default group", launchers.start_timeout())
        yield default_group_store(job.world(), everyone, job.on_one_host()), rank, size
