"""The ranks of one save or load. When one of them fails, all raise its error."""

import contextlib
import copy
import errno
import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pxmap import tree
from pxmap.checkpoint import pending
from pxmap.checkpoint.disk import Member
from pxmap.checkpoint.tensorfile import checksum
from pxmap.errors import DiskError, MismatchError, UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import group_of
from pxmap.mesh.mesh import AxisName, names
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.transport.base import Channel
from pxmap.tree import Tree

T = TypeVar("T")

_NOTHING = np.empty(0, np.uint8)


def as_path(value: Any, operation: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{operation} takes the path first, but got a {type(value).__name__}")
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise UsageError(f"{operation}: {text!r} is not a path")
    if re.match(r"[a-z][a-z0-9+]+:/", text):  # Path() leaves one slash of a URL's two
        raise UsageError(
            f"{operation}: {text!r} is a URL, but a checkpoint lies on a file system. Mount the "
            "storage, or copy the checkpoint with another tool."
        )
    return Path(os.path.expanduser(text))


def _portable(where: str) -> str:
    """Paths without the working folder and the home, which differ between a Mac and Linux."""
    with contextlib.suppress(FileNotFoundError):  # the working folder has been removed
        for folder, name in (os.getcwd(), "."), (os.path.expanduser("~"), "~"):
            where = re.sub(f"(^|, ){re.escape(folder)}(?=/|$)", rf"\1{name}", where)
    return where


class Coordinator:
    """By default all ranks take part. With an `axis`, only those along it do."""

    #: In the background, the messages go through this, and so keep out of the collectives' order.
    channel: Channel | None = None

    def __init__(
        self, operation: str, where: str, value: Tree, axis: AxisName | None = None
    ) -> None:
        here = scope.current()
        layouts = (x._layout for x in tree.leaves(value) if isinstance(x, Sharded))
        mesh = here.mesh or next((layout.mesh for layout in layouts if layout.mesh), None)
        if job.size() > 1:
            mesh = mesh or MeshFinder(operation, names(axis or "all"), None).find(here)
        axes = tuple(mesh.shape if mesh else ()) if axis is None else names(axis) if axis else ()
        # With no launcher this process works alone, even inside a mesh of several ranks.
        self.group = group_of(mesh, axes if job.size() > 1 and not runtime.item else ())
        self.member: Member | None = None
        if runtime.item:
            self.member = Member(runtime.item[0], "item", [runtime.item[1]])
        elif self.group.size < job.size():
            ranks = list(self.group.ranks) if axes else [job.rank()]
            self.member = Member(job.name(), "rank", ranks)
        self.operation, self.where, self.device = operation, where, mesh.device if mesh else None
        self.rank = self.group.index
        #: How long to wait for another job's lock: less than the other ranks will wait.
        self.lock_seconds = (mesh or self.group).config.timeout / 2
        failure = None
        try:
            pending.finish()
        except (UsageError, DiskError) as error:
            failure = error
        told = self.group.handshake(operation, None, dict, (where, _portable(where), failure))
        if failure := failure or next((found for *_, found in told if found), None):
            raise failure
        for rank, (path, portable, _) in zip(self.group.ranks, told, strict=True):
            if path != told[0][0] and portable != told[0][1]:
                raise MismatchError(
                    f"{operation}: the path is {told[0][0]} on rank {self.group.ranks[0]} but "
                    f"{path} on rank {rank}. Every rank must pass the same. For a checkpoint of "
                    "each member of a sweep, name the axes of one member's ranks with axis=."
                )

    def in_background(self) -> "Coordinator":
        """The same ranks, for another thread."""
        other = copy.copy(self)
        other.channel = self.group.messages("checkpoints") if self.group.size > 1 else None
        return other

    def handshake(self, description: Mapping[Any, str], name: Callable[[Any], str] = str) -> None:
        """Check that all ranks have this description. `name` gives a key's name for the error."""
        digest = checksum(repr(sorted(map(repr, description.items()))).encode())

        def describe() -> dict[str, str]:
            return {name(key): text for key, text in description.items()}

        self.group.handshake(self.operation, digest, describe, None)

    def all_gather(self, value: T) -> list[T]:
        if not self.channel:
            return self.group.all_gather_object(self.operation, value)
        runtime.thread.call = self.operation, self.group.name, None
        notes = self.channel.share(pickle.dumps(value))
        return [value if r == self.rank else pickle.loads(x) for r, x in enumerate(notes)]

    def on_all(self, work: Callable[[], T]) -> T:
        """This rank's result, once every rank has done its work."""
        result: Any = None
        failure: Exception | None = None
        try:
            result = work()
        except (UsageError, DiskError) as error:
            failure = error
        except MemoryError:
            failure = self._explained(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)))
        except OSError as error:
            failure = self._explained(error)
            failure.__cause__ = error
        for rank, found in zip(self.group.ranks, self.all_gather(failure), strict=True):
            if found is not None:
                if rank:
                    found.add_note(f"This happened on rank {rank}.")
                raise found
        return result

    def on_rank_0(self, work: Callable[[], T]) -> T:
        """Have rank 0 alone do the work. The others get None."""
        return self.on_all(lambda: None if self.rank else work())  # type: ignore[return-value]

    def _explained(self, error: OSError) -> DiskError:
        file = f" ({error.filename})" if error.filename else ""
        kept = " What was saved there before is unchanged." if self.operation == "save" else ""
        text = f"cannot {self.operation} {self.where}: {error.strerror or error}{file}.{kept}"
        return DiskError(error.errno, text) if error.errno else DiskError(text)

    def exchange(self, sends: Mapping[int, np.ndarray], recvs: Mapping[int, np.ndarray]) -> None:
        """Send and receive flat arrays, by rank. Every rank calls it, even with nothing to do."""
        out, back = (
            [by_rank.get(rank, _NOTHING).view(np.uint8) for rank in range(self.group.size)]
            for by_rank in (sends, recvs)
        )
        if self.channel:
            return self.channel.exchange(out, back)
        nbytes = sum(x.size for x in out)
        self.group.run(self.operation, nbytes, lambda: self.group.ready().exchange(out, back))
