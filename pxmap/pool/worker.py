"""One rank of the pool: it runs the calls that arrive, until it is killed."""

import contextlib
import functools
import gc
import json
import mmap
import os
import pickle
import sys
import time
import types
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import xxhash

from pxmap import tree
from pxmap.errors import MismatchError, PxmapError, UsageError
from pxmap.mesh import background, job, scope, stopping
from pxmap.mesh.direct import Cache
from pxmap.mesh.group import group_of
from pxmap.mesh.mesh import Mesh
from pxmap.pool import pickling, process_state, side_effects, user_code
from pxmap.pool.memory import Mailbox, Recycler
from pxmap.pool.messages import ENDED, Failure, Rejoin, Reply, Request, Tidy
from pxmap.pool.pickling import Packer, Unpacker
from pxmap.pool.side_effects import Changes, Place
from pxmap.profiling.tracing import Recorder
from pxmap.sharding.array import Sharded
from pxmap.transport import waiting

_SWEEP_SECONDS = 60
# Equal meshes are one object, so that their groups are made once.
_mesh_from = functools.lru_cache(maxsize=32)(pickle.loads)


class Worker:
    def __init__(self, files: dict[str, Any], rank: int) -> None:
        self.rank = rank
        self.channel = Connection(files["channels"][rank])
        self.inbox, self.outbox = Mailbox(files["inbox"]), Mailbox(files["outboxes"][rank])
        self.recycler = Recycler(messages=1)
        #: The number of the last call that each rank finished.
        self.finished = memoryview(mmap.mmap(files["board"], 0)).cast("q")
        #: `Sharded` values and caches, until the caller drops them.
        self.held: dict[Any, Any] = {}
        self.surroundings: process_state.Surroundings | None = None
        self.number, self.next_sweep = 1, time.monotonic() + _SWEEP_SECONDS
        self.mesh: Mesh | None = None
        #: The caller's generators and modes, and whether this rank's generators have moved on.
        self.generators, self.modes = process_state.Generators(), process_state.modes()
        self.mark, self.drawn = None, True

    def absent(self) -> list[int]:
        return [rank for rank, number in enumerate(self.finished) if number >= self.number]

    def serve(self) -> None:
        self.channel.send(None)
        while True:
            message = self.next_message()
            if isinstance(message, Rejoin):
                self.channel.send(self.wait_stream())
                continue
            for key in message.dropped:
                self.held.pop(key, None)
            if isinstance(message, Tidy):
                if message.idle:
                    self.recycler.clear()
                self.collect(full_check=message.idle)
                continue
            reply = self.answer(message)
            self.finished[self.rank] = self.number
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(Exception):
                    stream.flush()
            self.channel.send_bytes(pickle.dumps(reply, 5))
            self.collect(full_check=False)

    def next_message(self) -> Any:
        """Wait on a core of this rank's own, or Linux wakes all ranks on the caller's."""
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    cores = sorted(os.sched_getaffinity(0))
                    os.sched_setaffinity(0, [cores[self.rank * len(cores) // job.size()]])
                    stack.callback(os.sched_setaffinity, 0, cores)
            return self.channel.recv()

    def collect(self, full_check: bool) -> None:
        """A function and its globals form a cycle, which would keep its captured arrays for long.

        Freezing what survives leaves the next collection only the next call's objects to look at.
        """
        if full_check or time.monotonic() > self.next_sweep:
            gc.unfreeze()
            self.next_sweep = time.monotonic() + _SWEEP_SECONDS
        gc.collect()
        gc.freeze()

    def answer(self, request: Request) -> Reply:
        self.number, self.mesh = request.number, None
        stopping.forget()
        reply, call = Reply(), _Call(self, request)
        try:
            call.run(reply)
        except BaseException as error:
            packer = Packer(call.reduce)
            reply = Reply(Failure.of(error, self.rank, packer.dumps), events=reply.events)
            call.post(packer, reply)
            del scope.stack[1:]
        call.loans.end()
        groups: dict[Any, Any] = self.mesh._groups if self.mesh else {}
        for group in groups.values():
            for operation, counter in group.counters.items():
                fields = {key: getattr(counter, key) for key in counter.__slots__}
                reply.counters.append((group.name, operation, fields))
            group.counters.clear()
        return reply

    def wait_stream(self) -> bool:
        """Ranks that wait in a collective meet this one there, and leave with a MismatchError."""
        with contextlib.suppress(Exception):
            assert self.mesh is not None
            self.number += 1  # or the ranks that are done would seem to be absent
            group = group_of(self.mesh, tuple(self.mesh.shape))
            while True:
                with contextlib.suppress(MismatchError):
                    group.handshake(ENDED, self.number, dict, None)
                    return True
        return False

    def adopt(self, request: Request) -> None:
        """Find files and modules as the caller does."""
        new = request.surroundings or self.surroundings
        assert new is not None
        before, self.surroundings = self.surroundings or new, new
        new.adopt(before)
        user_code.import_all(request.imported)


class _Call:
    """One request. All that it unpacked goes when this does."""

    def __init__(self, worker: Worker, request: Request) -> None:
        self.worker, self.request = worker, request
        self.source: Unpacker | None = None
        self.changes: Changes | None = None
        #: The `Sharded` values that the request names, and the keys of those in the result.
        self.named: list[Sharded] = []
        self.keys: dict[int, Any] = {}
        self.loans = user_code.Loans()
        #: An edit that cannot be sent back. It is raised last, since other checks say more.
        self.lost = ""

    def run(self, reply: Reply) -> None:
        worker, request = self.worker, self.request
        worker.adopt(request)
        worker.mesh = mesh = _mesh_from(request.mesh)
        worker.recycler.next_message()
        self.source = source = Unpacker(
            request.entries,
            worker.inbox.view(request.size),
            worker.recycler.empty_like,
            held=self._held,
            cache=lambda key: worker.held.setdefault(key, Cache()),
            mesh=_mesh_from,
            globals_of=self.loans.globals_of,
            lend=self.loans.lend,
            deferred=lambda data: functools.partial(self._load, data),
        )
        if request.ambient:
            worker.generators, worker.modes = source.loads(request.ambient)
            worker.mark, worker.drawn = worker.generators.mark(), True
        if (device := mesh.device) and device.startswith("cuda"):
            source.gpu = device
        with process_state.entered(worker.modes):
            arrays: dict[int, Any] = {}
            fn, args, kwargs = source.loads(request.call, arrays)
            for x in source.noted.values():
                # Plain pickle, as in torch.save and DataLoader, looks a class up by its name.
                if isinstance(x, type) and x.__module__ == "__main__":
                    setattr(sys.modules["__main__"], x.__qualname__, x)
            if request.kind == "direct":
                lent = self.loans.values
                self.changes = Changes(source, arrays, self.named, lent, fn, (args, kwargs))
            else:
                source.memo = None
            del arrays
            if worker.drawn:
                worker.generators.restore()
            start = time.perf_counter()
            with mesh, contextlib.ExitStack() as stack:
                if request.tracing:
                    stack.enter_context(Recorder(reply.events).recording())
                if changes := self.changes:
                    sent = changes.arrays, request.shared, changes.applies
                    stack.enter_context(side_effects.recording(reply.retired, *sent))
                    del sent
                result = fn(*args, **kwargs)
                background.drain()
            reply.seconds = time.perf_counter() - start
        if self.changes:
            self.changes.check_arguments(result)
        kept = self._sharded_in(result, reply)
        self._pack(result, reply)
        del result
        if self.changes:
            self.changes.check_captured()
        if self.lost:
            raise UsageError(self.lost)
        worker.held.update(kept)

    def _held(self, key: Any) -> Sharded:
        self.named.append(self.worker.held[key])
        return self.named[-1]

    def _load(self, data: bytes) -> Any:
        assert self.source is not None
        self.worker.recycler.next_message()
        return self.source.loads(data)

    def _sharded_in(self, result: Any, reply: Reply) -> dict[Any, Sharded]:
        """The leaves that stay here, under keys that follow their paths and so suit every rank."""
        leaves, treedef = tree.flatten(result)
        kept: dict[Any, Sharded] = {}
        if Sharded in map(type, leaves):
            named = dict(zip(map(repr, treedef.paths()), leaves, strict=True))
            for path in sorted(named):
                if type(x := named[path]) is Sharded and id(x) not in self.keys:
                    self.keys[id(x)] = key = self.request.number, len(kept)
                    kept[key] = x
                    reply.held.append(path)
        return kept

    def _pack(self, result: Any, reply: Reply) -> None:
        changes, first = self.changes, self.worker.rank == 0
        changed = changes.in_place() if changes else {}
        state: dict[Place, Any] = {}
        edited, known = changes.edited() if changes else ([], {})
        if not self._note_edits(edited, known, reply):
            edited = []
        if changes:
            reply.marks, state = changes.state(changed)
            reply.changed = {k: found for k, found in changed.items() if k not in changes.kept}
        generators = process_state.Generators(self.worker.generators.states)
        self.worker.drawn = generators.mark() != self.worker.mark
        if not first and self.request.kind != "each":
            if not reply.marks and not edited:
                return
            result, changed = None, {k: v for k, v in changed.items() if k not in reply.changed}
        packer = Packer(self.reduce)
        packer.known = known
        if changes:
            reply.rewritten = [(k, packer.add(changes.arrays[k], None)) for k in changed]
        try:
            reply.result = packer.dumps((result, state, edited))
        except PxmapError:
            raise
        except Exception as error:
            raise UsageError(
                f"the result cannot be sent back from the ranks, because it does not pickle "
                f"({error}). Return arrays and plain values."
            ) from error
        if first and self.worker.drawn:
            reply.generators = packer.dumps(generators)
        self.post(packer, reply)

    def _note_edits(self, edited: list[Any], known: dict[int, int], reply: Reply) -> bool:
        """Hash the new arrays of each edit, for the caller to compare. False if one is unfit."""
        for x, edit in edited:
            packer = Packer(self.reduce)
            packer.known = known
            try:
                packer.dumps(edit)
            except Exception as error:
                self.lost = (
                    f"the call put a value into a {type(x).__name__} that it was passed or "
                    f"captured, and that value cannot be sent back from the ranks ({error}). "
                    "Keep it inside the function, or run the whole loop with px.launch."
                )
                return False
            packer.write(memory := np.zeros(packer.size, np.uint8))
            reply.edits[known[id(x)]] = xxhash.xxh3_64_intdigest(memory.data)
        return True

    def post(self, packer: Packer, reply: Reply) -> None:
        packer.write(self.worker.outbox.reserve(packer.size))
        reply.entries, reply.size = packer.entries, packer.size

    def reduce(self, obj: Any) -> Any:
        """Name what the caller already has, and what stays here."""
        if id(obj) in self.keys:
            return pickling.held, (self.keys[id(obj)], obj.shape, obj.dtype, repr(obj))
        if self.changes and id(obj) in self.changes.positions:
            return pickling.echo, ("arrays", self.changes.positions[id(obj)])
        # Unpickling a class again would replace its methods in the caller with stale copies.
        if isinstance(obj, type) and self.source:
            for n, noted in self.source.noted.items():
                if noted is obj:
                    return pickling.echo, ("noted", n)
        return NotImplemented


def main(description: str) -> None:
    files = json.loads(description)
    for fd in files["all"]:
        os.set_inheritable(fd, False)
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    sys.modules["__main__"] = types.ModuleType("__main__")  # for the classes of the caller's
    worker = Worker(files, job.rank())
    waiting.absent.append(worker.absent)
    with contextlib.suppress(EOFError, ConnectionError):
        worker.serve()
    os._exit(0)  # the caller is gone, and the other ranks are being killed


if __name__ == "__main__":
    main(sys.argv[1])
