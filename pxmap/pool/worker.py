"""One rank of the pool: it runs the calls that arrive, until it is killed."""

import contextlib
import functools
import gc
import importlib
import json
import mmap
import os
import pickle
import sys
import time
import types
from multiprocessing.connection import Connection
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, devices
from pxmap.errors import MismatchError, PxmapError, UsageError
from pxmap.mesh import background, job, scope, stopping
from pxmap.mesh.group import group_of
from pxmap.mesh.mesh import Mesh
from pxmap.pool import spawning
from pxmap.pool.messages import (
    ENDED,
    NEW_MAILBOX,
    Descriptors,
    Environment,
    Failure,
    Generators,
    Key,
    Mailbox,
    Modes,
    Rejoin,
    Reply,
    Request,
    Tidy,
)
from pxmap.pool.pickling import Packer, Reference, Unpacker
from pxmap.pool.side_effects import Tracker
from pxmap.pool.user_code import Imports, Slot
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded

_FULL_COLLECTION_SECONDS = 60
# Equal meshes are one object, so that their groups are made once.
_load_mesh = functools.lru_cache(maxsize=32)(pickle.loads)


class Worker:
    """What a rank keeps from one call to the next."""

    def __init__(self, files: Descriptors, rank: int) -> None:
        self.rank = rank
        self.channel = Connection(files.channels[rank])
        self.inbox, self.outbox = Mailbox(), Mailbox()
        self.imports = Imports()
        #: The number of the present call, and of the last one that each rank has finished.
        self.number = 1
        self.finished = memoryview(mmap.mmap(files.progress, 8 * len(files.channels))).cast("q")
        #: `Sharded` values and caches, until the caller drops them.
        self.kept: dict[Key, Any] = {}
        self.mesh: Mesh | None = None
        self.environment: Environment | None = None
        #: The caller's generators and modes, and whether this rank's generators differ from those.
        self.generators, self.modes, self.has_drawn = Generators(()), Modes(), True
        #: For each framework that has been imported, the type of its GPUs.
        self.accelerators: dict[str, str | None] = {}
        self.next_full_collection = time.monotonic() + _FULL_COLLECTION_SECONDS

    def done_ranks(self) -> list[int]:
        """The ranks that have ended this call, and so will join no more of its collectives."""
        return [rank for rank, number in enumerate(self.finished) if number >= self.number]

    def serve(self) -> None:
        self.channel.send(None)
        while True:
            message = self.next_message()
            if isinstance(message, Rejoin):
                self.channel.send(self.rejoin())
                continue
            if isinstance(message, Tidy) and message.idle:
                self.inbox.close()
                self.outbox.close()
            for key in message.dropped:
                self.kept.pop(key, None)
            if isinstance(message, Request):
                self.answer(message)
            self.collect_garbage(everything=isinstance(message, Tidy) and message.idle)

    def next_message(self) -> Request | Tidy | Rejoin:
        """Wait on a core of this rank's own, or Linux wakes all ranks on the caller's."""
        with contextlib.ExitStack() as stack:
            if hasattr(os, "sched_setaffinity"):
                with contextlib.suppress(OSError):
                    cores = sorted(os.sched_getaffinity(0))
                    os.sched_setaffinity(0, [cores[self.rank * len(cores) // job.size()]])
                    stack.callback(os.sched_setaffinity, 0, cores)
            while (message := self.channel.recv()) == NEW_MAILBOX:
                self.inbox.take(self.channel)
            return message

    def collect_garbage(self, everything: bool) -> None:
        """A function and its globals form a cycle, which would keep its captured arrays for long.

        Freezing what survives leaves the next collection only the next call's objects to look at.
        """
        if everything or time.monotonic() > self.next_full_collection:
            gc.unfreeze()
            self.next_full_collection = time.monotonic() + _FULL_COLLECTION_SECONDS
        gc.collect()
        gc.freeze()

    def answer(self, request: Request) -> None:
        self.number, self.mesh = request.number, None
        stopping.forget()
        reply = _Call(self, request).reply()
        self.imports.restore()
        groups: dict[Any, Any] = self.mesh._groups if self.mesh else {}
        for group in groups.values():
            reply.counters += [(group.name, *item) for item in group.counters.items()]
            group.counters.clear()
        self.finished[self.rank] = self.number
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        self.outbox.announce([self.channel])
        self.channel.send_bytes(pickle.dumps(reply, 5))

    def rejoin(self) -> bool:
        """Ranks that wait in a collective meet this one there, and leave with a MismatchError."""
        with contextlib.suppress(Exception):
            assert self.mesh is not None
            self.number += 1  # so that `done_ranks` names none
            group = group_of(self.mesh, tuple(self.mesh.shape))
            while True:
                with contextlib.suppress(MismatchError):
                    group.handshake(ENDED, self.number, dict, None)
                    return True
        return False

    def adopt(self, request: Request) -> None:
        """Find files and modules as the caller does."""
        new = request.environment or self.environment
        assert new is not None
        before, self.environment = self.environment or new, new
        new.adopt(before)
        for name in request.imported:
            with contextlib.suppress(ImportError):  # cloudpickle may be told to send it whole
                importlib.import_module(name)

    def take_gpu(self) -> str:
        """Where arrays from a GPU are to arrive.

        A launched rank takes its GPU when it joins. This one joined before it had any framework.
        """
        for framework in backends.loaded():
            if framework.name not in self.accelerators:
                framework.take_gpu(self.rank)
                self.accelerators[framework.name] = framework.accelerator()
        if (device := self.mesh and self.mesh.device) and devices.is_async(device):
            return device
        return next(filter(None, self.accelerators.values()), "")


class _Call:
    """One request. All that it unpacked is freed with this object."""

    def __init__(self, worker: Worker, request: Request) -> None:
        self.worker, self.request = worker, request
        #: By id, the objects that are not sent back: the caller has them, or they stay here.
        self.references: dict[int, Reference] = {}
        self.tracker: Tracker | None = None

    def reply(self) -> Reply:
        reply = Reply(recorders=self.request.recorders)
        try:
            # No variable here holds the result, so it is gone before the tracker's last check.
            kept = self._pack(self._run(reply), reply)
            if self.tracker:
                self.tracker.finish()
            self.worker.kept |= kept
        except BaseException as error:
            packer = Packer(self._refer)
            failure = Failure.of(error, self.worker.rank, packer.dumps)
            reply = Reply(failure, recorders=reply.recorders)
            self._post(packer, reply)
            del scope.stack[1:]
        return reply

    def _run(self, reply: Reply) -> Any:
        worker, request, imports = self.worker, self.request, self.worker.imports
        worker.adopt(request)
        worker.mesh = mesh = _load_mesh(request.mesh)
        sharded: list[Sharded] = []

        def find_sharded(key: Key) -> Sharded:
            sharded.append(worker.kept[key])
            return sharded[-1]

        source: Unpacker = Unpacker(
            request.entries,
            worker.inbox.view(request.size),
            sharded=find_sharded,
            cache=lambda key, cls: worker.kept.setdefault(key, cls()),
            mesh=_load_mesh,
            deferred=lambda data: functools.partial(source.loads, data),
            globals=imports.globals_of,
            override=imports.override,
            original=lambda *slot: imports.originals[Slot(*slot)],
            outline=imports.outline,
        )
        if request.process_state:
            worker.generators, worker.modes = source.loads(request.process_state)
            worker.has_drawn = True
        source.accelerator = worker.take_gpu()
        with worker.modes.entered(), contextlib.ExitStack() as stack:
            arrays: dict[int, Array] = {}
            fn, args, kwargs = source.loads(request.call, arrays)
            self._note_classes(source)
            if request.kind == "direct":
                given = arrays, sharded, imports.overrides, fn, (args, kwargs)
                self.tracker = Tracker(source, *given)
                stack.enter_context(self.tracker.running(request.weights))
            else:  # a long function may free what it was sent
                source.memo = None
                arrays.clear()
            if worker.has_drawn:
                worker.generators.restore()
            start = time.perf_counter()
            stack.enter_context(mesh)
            for recorder in request.recorders:
                stack.enter_context(recorder.recording())
            result = fn(*args, **kwargs)
            background.drain()
            reply.seconds = time.perf_counter() - start
        return result

    def _note_classes(self, source: Unpacker) -> None:
        for n, x in source.noted.items():
            if isinstance(x, type):
                # Unpickling it again would replace its methods in the caller with stale copies.
                self.references[id(x)] = Reference("noted", n)
                if x.__module__ == "__main__":  # torch.save and DataLoader look it up by name
                    setattr(sys.modules["__main__"], x.__qualname__, x)

    def _pack(self, result: Any, reply: Reply) -> dict[Key, Sharded]:
        """Fill in the reply, and return the `Sharded` values of the result."""
        worker, packer, is_first = self.worker, Packer(self._refer), self.worker.rank == 0
        kept = self._keep_sharded(result, reply)
        changes = self.tracker and self.tracker.collect(result, packer, with_arguments=is_first)
        reply.effects = self.tracker.effects if self.tracker else None
        generators = Generators(worker.generators.frameworks)
        worker.has_drawn = generators.key != worker.generators.key
        if not is_first and self.request.kind != "each":
            if not (reply.effects and (reply.effects.places or reply.effects.edited)):
                return kept
            result = None
        try:
            reply.result = packer.dumps((result, changes))
        except PxmapError:
            raise
        except Exception as error:
            raise UsageError(
                f"the result cannot be sent back from the ranks, because it does not pickle "
                f"({error}). Return arrays and plain values."
            ) from error
        if is_first and worker.has_drawn:
            reply.generators = packer.dumps(generators)
        self._post(packer, reply)
        return kept

    def _keep_sharded(self, result: Any, reply: Reply) -> dict[Key, Sharded]:
        """The leaves that stay here, under keys that follow their paths and so suit every rank."""
        leaves, treedef = tree.flatten(result)
        kept: dict[Key, Sharded] = {}
        if Sharded in map(type, leaves):
            named = dict(zip(map(repr, treedef.paths()), leaves, strict=True))
            for path in sorted(named):
                if type(x := named[path]) is Sharded and id(x) not in self.references:
                    kept[key := (self.request.number, len(kept))] = x
                    self.references[id(x)] = Reference("sharded", key, x.shape, x.dtype, repr(x))
                    reply.sharded.append(path)
        return kept

    def _refer(self, obj: Any) -> Reference | None:
        if self.tracker and id(obj) in self.tracker.positions:
            return Reference("sent", self.tracker.positions[id(obj)])
        return self.references.get(id(obj))

    def _post(self, packer: Packer, reply: Reply) -> None:
        packer.write(self.worker.outbox.reserve(packer.size))
        reply.entries, reply.size = packer.entries, packer.size


def main(description: str) -> None:
    files = Descriptors(*json.loads(description))
    for fd in files.all():
        os.set_inheritable(fd, False)
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    sys.modules["__main__"] = types.ModuleType("__main__")  # for the classes of the caller's
    spawning.send_main_by_value()
    worker = Worker(files, job.rank())
    runtime.absent_ranks = worker.done_ranks
    with contextlib.suppress(EOFError, ConnectionError):
        worker.serve()
    os._exit(0)  # the caller is gone, and the other ranks are being killed


if __name__ == "__main__":
    main(sys.argv[1])
