"""MLX's own group of all ranks: how it is described, started, and given to code that asks for it.

A process has one such group. Outside `mlx.launch`, MLX would make it a group of one, and code such
as mlx-lm's trainer would train alone on every rank.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import importlib.util
import inspect
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from pxmap.errors import UsageError
from pxmap.transport.base import Channel
from pxmap.transport.sockets import LOOPBACK, Address, address_towards

#: How `pxmap run` gives a host file's links to its ranks.
LINKS_VARIABLE = "PXMAP_RANK_LINKS"
# Given no group, each of these makes the default one without calling Python's `init`.
_OPERATIONS = (
    "all_sum",
    "all_max",
    "all_min",
    "all_gather",
    "sum_scatter",
    "send",
    "recv",
    "recv_like",
)


@dataclasses.dataclass(frozen=True)
class MlxLinks:
    """How MLX connects the ranks. Addresses are "ip:port"."""

    backend: str  # "ring", "jaccl", "jaccl-ring" or "nccl"
    size: int
    #: Where each rank listens. Except on the ring, only rank 0's address is known.
    addresses: list[list[str]]
    #: For JACCL, the device by which each rank reaches each other one.
    rdma: list[list[Any]] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "MlxLinks":
        """What `pxmap run` or `mlx.launch` told this rank."""
        if LINKS_VARIABLE in env:
            return cls(**json.loads(env[LINKS_VARIABLE]))
        if "MLX_HOSTFILE" in env:  # it is empty for a single rank
            addresses = json.loads(Path(env["MLX_HOSTFILE"]).read_text().strip() or "[[]]")
            return cls("ring", len(addresses), addresses)
        if "MLX_IBV_DEVICES" in env:
            rdma = json.loads(Path(env["MLX_IBV_DEVICES"]).read_text())
            backend = "jaccl-ring" if "MLX_JACCL_RING" in env else "jaccl"
            return cls(backend, len(rdma), [[env["MLX_JACCL_COORDINATOR"]]], rdma)
        first = f"{env['NCCL_HOST_IP']}:{env['NCCL_PORT']}"
        return cls("nccl", int(env["MLX_WORLD_SIZE"]), [[first]])

    def variable(self) -> dict[str, str]:
        return {LINKS_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @property
    def library(self) -> str:
        """The name that MLX's `init` takes."""
        return self.backend.removesuffix("-ring")

    def listeners(self, rank: int) -> list[Address]:
        pairs = (address.rpartition(":") for address in self.addresses[rank])
        return [(socket.gethostbyname(host), int(port)) for host, _, port in pairs]

    def on_one_host(self) -> bool:
        hosts = {self.listeners(r)[0][0] for r in range(len(self.addresses))}
        return hosts == {LOOPBACK} or (self.backend == "ring" and len(hosts) == 1)

    def can_send(self, rank: int, other: int) -> bool:
        """Whether RDMA joins the two. JACCL falls back to a ring if any pair has no cable."""
        mesh = self.backend == "jaccl" and all(
            device for a, row in enumerate(self.rdma) for b, device in enumerate(row) if a != b
        )
        return mesh or (
            self.library == "jaccl" and (rank - other) % self.size in (1, self.size - 1)
        )

    def start(self, rank: int, seconds: float) -> Any:
        """MLX's group. All ranks call it at once, since MLX soon gives up on a late one."""
        import mlx.core as mx

        host, port = self.listeners(0)[0]
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(self.rdma or self.addresses), file=file, flush=True)
            jaccl = {"MLX_IBV_DEVICES": file.name, "MLX_JACCL_COORDINATOR": f"{host}:{port}"}
            variables = {
                "ring": {"MLX_HOSTFILE": file.name},
                "jaccl": jaccl,
                "jaccl-ring": jaccl | {"MLX_JACCL_RING": "1"},
                "nccl": {
                    "NCCL_HOST_IP": host,
                    "NCCL_PORT": f"{port}",
                    "MLX_WORLD_SIZE": f"{self.size}",
                },
            }[self.backend] | {"MLX_RANK": f"{rank}"}
            before = {name: os.environ.get(name) for name in variables}
            os.environ.update(variables)
            # Those that connect first wait a moment: a refusal would cost them a second.
            time.sleep(0.05 * (rank == self.size - 1 if self.backend == "ring" else rank > 0))
            # `init` has no deadline and holds the GIL, which this timer alone does not need.
            faulthandler.dump_traceback_later(min(seconds, 1e6), exit=True, file=2)
            try:
                return inspect.unwrap(mx.distributed.init)(strict=True, backend=self.library)
            finally:
                faulthandler.cancel_dump_traceback_later()
                for name, value in before.items():  # a rank's children must not try to join
                    os.environ.pop(name) if value is None else os.environ.update({name: value})

    def hang_up(self, spared: Collection[int] = ()) -> None:
        """Close MLX's ring, apart from the `spared` descriptors, which have the same addresses.

        A rank that has finished waits for the others. One that still expects it in a call of MLX's
        own would wait for ever, and MLX has no way to close a group.
        """
        ours = {x for r in range(len(self.addresses)) for x in self.listeners(r)}
        for fd in set(map(int, os.listdir("/dev/fd"))).difference(spared):
            with contextlib.suppress(OSError):
                link = socket.socket(fileno=fd)
                try:
                    if ours & {link.getsockname(), link.getpeername()}:
                        link.shutdown(socket.SHUT_WR)
                finally:
                    link.detach()


def plan_ring(everyone: Channel, one_host: bool) -> MlxLinks:
    """A ring for a job that was started without one. All ranks call it."""
    # MPICH's launcher tells a rank by which name or address it reached the rank's host.
    names = [os.environ.get("PMI_HOSTNAME", ""), os.environ.get("MASTER_ADDR", "")]
    notes = everyone.share(" ".join([*names, socket.gethostname()]).encode())
    nearest = [notes[everyone.index - d] for d in range(1, everyone.size)]
    others = (name for note in nearest if note != notes[everyone.index] for name in note.split())
    own = ""
    host = LOOPBACK if one_host else address_towards(map(bytes.decode, others))
    if host and ":" not in host:  # MLX has only IPv4
        with socket.socket() as probe:
            probe.bind((host, 0))
            own = f"{host}:{probe.getsockname()[1]}"
    addresses = [note.decode() for note in everyone.share(own.encode())]
    if "" in addresses:
        raise UsageError(
            f"mx.distributed needs an address for each rank, but rank {addresses.index('')} cannot "
            'tell by which the other hosts reach it. Give `pxmap run` a --hostfile with "ips".'
        )
    return MlxLinks("ring", everyone.size, [[address] for address in addresses])


def intercept(init: Callable[[Callable[[], Any], str], Any]) -> None:
    """Make `mx.distributed.init` call `init(original, backend)`, now or once MLX is imported."""

    def patch(core: ModuleType) -> None:
        module, original = core.distributed, core.distributed.init

        @functools.wraps(original)
        def replacement(strict: bool = False, backend: str = "any", **options: Any) -> Any:
            return init(functools.partial(original, strict, backend, **options), backend)

        def with_group(operation: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(operation)
            def call(*args: Any, group: Any = None, **options: Any) -> Any:
                return operation(*args, group=group or replacement(), **options)

            return call

        module.init = replacement
        for name in _OPERATIONS:
            setattr(module, name, with_group(getattr(module, name)))

    if core := sys.modules.get("mlx.core"):
        patch(core)
    else:
        sys.meta_path.insert(0, _AfterImport("mlx.core", patch))


@dataclasses.dataclass
class _AfterImport:
    """An import hook that lets the other finders find a module, and calls `action` once it ran."""

    name: str
    action: Callable[[ModuleType], None]
    _searching: bool = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self.action(module)
