"""torch's process groups: the job that `torchrun` starts, messages over Gloo, and tensors.

None of it needs MPI. pxmap makes groups of its own, so torch's default group stays the user's.
"""

import atexit
import collections
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import datetime
import functools
import os
import socket
import tempfile
import threading
import time
import zlib
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pxmap.backends.torch import on_device
from pxmap.errors import RankError, UsageError
from pxmap.runtime import runtime
from pxmap.transport.base import Buffer, Buffers, Channel, Layered, messages_of
from pxmap.transport.base_world import DEVICE_THREAD, BaseWorld, Worker
from pxmap.transport.reduction import Reduction, as_tensor, scaled
from pxmap.transport.sockets import LOOPBACK, address_towards

_NEVER = datetime.timedelta(days=365)  # pxmap's own deadline must come first: it can explain
_START = datetime.timedelta(seconds=600)
_HEADER_BYTES = 512  # a note's length and its start: most notes need no second message
_ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_LOOK_SECONDS, _REPORT_SECONDS = 0.05, 3


class GlooWorld(BaseWorld):
    def __init__(self, rank: int, size: int, one_host: bool, seconds: float) -> None:
        # The caller's own deadline comes first: it can explain.
        timeout = datetime.timedelta(seconds=min(seconds, _NEVER.total_seconds()) + 30)
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        attempt = _attempt(dist.PrefixStore("pxmap", store), rank, size)
        self.store = dist.PrefixStore(f"pxmap/{attempt}", store)
        self.address = LOOPBACK if one_host else _address_under_torchrun(self.store, rank, size)
        self.connection = Connection(self.store, self.address, range(size), rank)
        self._notices = self.store.clone()  # a client of its own, so that no wait holds it up
        self._collected = 0
        super().__init__(rank, size, threaded=True)

    def post(self, rank: int, notice: bytes) -> None:
        # Numbered keys, since the store's older server has no queues.
        self._notices.set(f"to/{rank}/{self._notices.add(f'to/{rank}', 1)}", notice.decode())

    def collect(self) -> list[bytes]:
        notices = []
        while self._notices.check([key := f"to/{self.rank}/{self._collected + 1}"]):
            notices.append(self._notices.get(key))
            self._notices.delete_key(key)
            self._collected += 1
        return notices

    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        return GlooChannel(self, self.connection, ranks, purpose)


def _attempt(store: dist.Store, rank: int, size: int) -> int:
    """A number for this start of the job: a store outlives restarts, which each node counts apart.

    Every rank draws a ticket, and rank 0 answers all tickets with its own.
    """
    ticket, answered = store.add("tickets", 1), 0
    if rank:
        ticket = int(store.get(f"ticket/{ticket}"))
    store.add(f"joined/{ticket}", 1)
    while not rank and store.add(f"joined/{ticket}", 0) < size:
        if answered < store.add("tickets", 0):
            store.set(f"ticket/{(answered := answered + 1)}", str(ticket))
        else:
            time.sleep(0.005)
    return ticket


def _address_under_torchrun(store: dist.Store, rank: int, size: int) -> str | None:
    """The master's own host may know its name as 127.0.1.1. It then asks how others reach it."""
    store.set(f"address/{rank}", (own := address_towards([os.environ["MASTER_ADDR"]])) or LOOPBACK)
    return own or address_towards(store.get(f"address/{r}").decode() for r in range(size))


def open_store(
    world: BaseWorld, messages: Channel, name: str, one_host: bool
) -> tuple[dist.Store, str | None]:
    """Where these ranks meet to make a process group, and this one's address. All call it."""
    if isinstance(world, GlooWorld):
        return dist.PrefixStore(f"{messages.ranks}/{name}", world.store), world.address
    # MPICH's launcher tells a rank by which name or address it reached the rank's host.
    own = os.environ.get("PMI_HOSTNAME") or socket.gethostname()
    others = [x.decode() for x in dict.fromkeys(messages.share(own.encode())) if x != own.encode()]
    address = LOOPBACK if one_host else address_towards(others)
    if messages.index:
        host, port = messages.share(b"")[0].decode().split()
        connect = functools.partial(dist.TCPStore, host, int(port), timeout=_START)
        return world.with_deadline(connect, messages.ranks[:1], messages.timeout), address
    # Given no socket, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    listener = socket.create_server((address or "", 0), family=family)
    host, port = address or own, listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(host, port, timeout=_START, **options)
    messages.share(f"{host} {port}".encode())
    return store, address


def default_group_store(world: BaseWorld, everyone: Channel, one_host: bool) -> dist.Store:
    """Where all ranks meet for the user's own `init_process_group`. One host needs no port."""
    address: str | None = LOOPBACK
    if one_host:
        path = ""
        if not everyone.index:
            fd, path = tempfile.mkstemp(prefix="pxmap-store-")
            os.close(fd)
            world.tell("temporary", path)  # torch removes it only after a clean end
        store = dist.FileStore(os.fsdecode(everyone.share(os.fsencode(path))[0]), everyone.size)
    else:
        store, address = open_store(world, everyone, "default group", one_host)
    _listen_at(address)
    return store


def lone_store() -> dist.Store:
    _listen_at(LOOPBACK)
    return dist.HashStore()


def _listen_at(address: str | None) -> None:
    """Left to itself, Gloo listens at whatever the host's name resolves to."""
    import psutil

    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for library in ["GLOO", "NCCL"] if address == LOOPBACK else ["GLOO"]:
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)


def gloo_group(store: dist.Store, index: int, size: int, address: str | None) -> dist.ProcessGroup:
    """A new process group, which listens at `address` unless the user chose an interface."""
    if address is None or "GLOO_SOCKET_IFNAME" in os.environ:
        return dist.ProcessGroupGloo(store, index, size, _NEVER)
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(address)], _NEVER
    return dist.ProcessGroupGloo(store, index, size, options)


def wait(
    world: BaseWorld,
    done: Future[Any],
    ranks: Sequence[int],
    timeout: float,
    arrival: bool = False,
) -> None:
    """Wait for a `Worker` that waits for Gloo, which raises only if a connection breaks."""
    world.wait_for(done, ranks, timeout, arrival)
    if done.exception():
        world.lost(ranks)


class Connection:
    """One process group, which all channels among its `ranks` share: making one takes them all."""

    def __init__(self, store: dist.Store, address: str | None, ranks: Sequence[int], rank: int):
        self.ranks, self.rank = ranks, rank
        self.group = gloo_group(store, ranks.index(rank), len(ranks), address)
        #: Notes that were looked for, and have not been taken.
        self.expected: set[Future[Any]] = set()
        atexit.register(self._close)

    def _close(self) -> None:
        # A thread that returned from Gloo during Python's shutdown would abort the process.
        if not all(future.done() for future in self.expected):
            peer = (self.ranks.index(self.rank) + 1) % len(self.ranks)
            with contextlib.suppress(RuntimeError):  # a timeout ends all of the group's waits
                work = self.group.recv([torch.empty(1, device="cpu")], peer, 0)
                work.wait(datetime.timedelta(milliseconds=1))
            concurrent.futures.wait(self.expected, timeout=1)


class GlooChannel(Channel):
    """Connects some of a connection's `ranks`. Channels of different `purpose` never mix."""

    name = "gloo"
    piece_bytes = 2**22

    def __init__(
        self, world: BaseWorld, connection: Connection, ranks: Sequence[int], purpose: str
    ) -> None:
        super().__init__(ranks, world.rank)
        self.world, self.connection = world, connection
        self.tag = 1 + zlib.crc32(repr((ranks, purpose)).encode()) % 2**30
        self._workers: dict[Hashable, Worker] = collections.defaultdict(Worker)
        self._sending: list[tuple[int, Future[Any]]] = []
        self._headers: dict[int, tuple[np.ndarray, Future[Any]]] = {}

    def _start(self, verb: str, peer: int, buffers: Buffers) -> list[dist.Work]:
        start, rank = getattr(self.connection.group, verb), self.ranks[peer]
        position = self.connection.ranks.index(rank)
        try:
            return [start([as_tensor(x)], position, self.tag) for x in messages_of(buffers)]
        except RuntimeError:
            self.world.lost([rank])

    def _submit(self, lane: Hashable, works: Sequence[dist.Work]) -> Future[Any]:
        """Work that may outlast the call needs a lane of its own, or it would hold up the rest."""
        return self._workers[lane].submit(lambda: [work.wait() for work in works])

    def _finish(self, peers: Sequence[int], works: Sequence[dist.Work]) -> None:
        if works:
            ranks = [self.ranks[peer] for peer in peers]
            wait(self.world, self._submit("now", works), ranks, self.timeout)

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        if note is not None:  # a header and the rest: Gloo must know a message's length beforehand
            framed = bytearray(len(note).to_bytes(8) + note).ljust(_HEADER_BYTES, b"\0")
            raw = np.frombuffer(framed, np.uint8)
            buffers = [raw[:_HEADER_BYTES], raw[_HEADER_BYTES:], *buffers]
        works = self._start("send", peer, buffers)
        self._sending.append((self.ranks[peer], self._submit(("send", peer), works)))

    def _header(self, peer: int) -> tuple[np.ndarray, Future[Any]]:
        if peer not in self._headers:
            header = np.empty(_HEADER_BYTES, np.uint8)
            future = self._submit(("recv", peer), self._start("recv", peer, [header]))
            self._headers[peer] = header, future
            self.connection.expected.add(future)
        return self._headers[peer]

    def has_note(self, peer: int) -> bool:
        return self._header(peer)[1].done()

    def take_note(self, peer: int) -> bytes:
        header, future = self._header(peer)
        wait(self.world, future, [self.ranks[peer]], self.timeout, arrival=True)
        self.connection.expected.remove(self._headers.pop(peer)[1])
        end = 8 + int.from_bytes(header[:8].data)
        self.take(peer, [rest := np.empty(max(end - _HEADER_BYTES, 0), np.uint8)])
        return header[8:end].tobytes() + rest.tobytes()

    def take(self, peer: int, buffers: Buffers) -> None:
        self._finish([peer], self._start("recv", peer, buffers))

    def unfinished(self) -> list[int]:
        # One that failed stays, for `flush` to report.
        self._sending = [(r, f) for r, f in self._sending if not f.done() or f.exception()]
        return sorted({rank for rank, _ in self._sending})

    def flush(self) -> None:
        while self._sending:
            rank, future = self._sending.pop(0)
            wait(self.world, future, [rank], self.timeout)

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        works = [work for r in self.peers for work in self._start("recv", r, [recvs[r]])]
        works += [work for r in self.peers for work in self._start("send", r, [sends[r]])]
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        self._finish(self.peers, works)


def device_group(store: dist.Store, index: int, size: int, device: str) -> dist.ProcessGroup:
    """A group of the kind that torch has registered for an accelerator, such as NCCL's."""
    name = dist.Backend.default_device_backend_map[torch.device(device).type].upper()
    create = getattr(dist, f"ProcessGroup{name}", None) or dist.Backend._plugins[name].creator_fn
    # torch's own watchdog would end the process with SIGABRT. Each group reads this as it is made.
    before, os.environ[_ON_ERROR] = os.environ.get(_ON_ERROR), "0"
    try:
        return create(store, index, size, _NEVER)
    finally:
        os.environ.pop(_ON_ERROR) if before is None else os.environ.update({_ON_ERROR: before})


def identity(device: str) -> bytes:
    """What two ranks have in common exactly when they share a GPU; empty for the CPU."""
    if device == "cpu":
        return b""
    card = torch.get_device_module(device).get_device_properties(device).uuid
    return f"{card}{os.environ.get('NCCL_HOSTID', '')}".encode()  # NCCL compares the hosts too


def _bytes(x: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride, but `view` wants 1.
    return x.as_strided(x.shape, (1,)).view(torch.uint8)


def _joined(runs: Buffers) -> torch.Tensor | None:
    """One tensor over runs of equal length, if they lie end to end in one allocation."""
    if len(set(map(len, runs))) > 1:
        return None
    offsets = [r * runs[0].nbytes for r in range(len(runs))]
    return on_device.joined(runs, offsets, len(runs[0]) * len(runs))


@dataclasses.dataclass
class _Queued:
    """A call on a device, between two events of its stream. It has no `end` while it is issued."""

    call: tuple[str, str, None]
    ranks: Sequence[int]
    timeout: float
    start: torch.Event
    end: torch.Event | None = None

    def late(self) -> Sequence[int]:
        if self.end and self.end.query():
            return ()
        time.sleep(_LOOK_SECONDS)  # looking often would take the GIL from the thread that computes
        return self.ranks


class _Watchdog:
    """Gives a group's queued calls their deadlines, since the host does not wait for them."""

    def __init__(self, world: BaseWorld, group: dist.ProcessGroup, device: torch.device) -> None:
        self.world, self.group, self.device = world, group, device
        self.queued = collections.deque[_Queued]()
        threading.Thread(target=self._watch, name=DEVICE_THREAD, daemon=True).start()
        world.before_exit.append(self._drain)
        # `shutdown` would wait for all ranks, and so hide a rank that left early.
        world.after_exit.append(group.abort)

    def _wait(self, call: _Queued) -> None:
        runtime.thread.call = call.call
        self.world.wait(call.late, call.timeout)

    def _drain(self) -> None:
        for call in [] if runtime.stall else self.queued.copy():
            self._wait(call)

    def _watch(self) -> None:
        torch.accelerator.set_device_index(self.device.index or 0)
        try:
            while threading.main_thread().is_alive():
                time.sleep(_LOOK_SECONDS)
                while self.queued and self.queued[0].start.query():  # no time counts before that
                    self._wait(self.queued[0])
                    self.queued.popleft()
        except RankError as error:
            if runtime.stall is not error.args[0]:  # an earlier one's report may end the job
                time.sleep(_REPORT_SECONDS)
            if threading.main_thread().is_alive():  # or else `_drain` has the same wait
                self._interrupt(error.with_traceback(None))

    def _interrupt(self, error: RankError) -> None:
        """Raise in the main thread before it can use the garbage that aborted calls leave."""
        raised, main = threading.Event(), ctypes.c_ulong(threading.main_thread().ident or 0)

        class Maker(RankError):
            """Python takes only a class, which it calls once the thread runs bytecode again."""

            def __new__(cls) -> Any:
                raised.set()
                return error

        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Maker))
        Worker().submit(self.group.abort)
        if not raised.wait(_REPORT_SECONDS):  # nothing frees a host that is still connecting
            self.world.fail(RankError, error, None)


class TensorTransport(Layered):
    """Tensors that stay on their device. On an accelerator, a call only queues work on the stream.

    A gradient is summed by the library. Everything else moves as bytes and is reduced by torch, in
    rank order, so dtypes that the library lacks need no special case.
    """

    on_device = True
    xp = torch

    def __init__(
        self, world: BaseWorld, messages: Channel, purpose: str, device: str, one_host: bool
    ) -> None:
        super().__init__(messages)
        self.world, self.device = world, torch.device(device)
        store, address = open_store(world, messages, purpose, one_host)
        if self.device.type != "cpu":
            self.name, self.piece_bytes = "nccl", 2**28 // self.size // 4096 * 4096
            self.group = device_group(store, self.index, self.size, device)
            self.is_async, self._watchdog = True, _Watchdog(world, self.group, self.device)
        else:
            self.name, self.piece_bytes = "gloo", 2**22
            connect = functools.partial(gloo_group, store, self.index, self.size, address)
            self.group = world.with_deadline(connect, messages.ranks, self.timeout)
            self._worker = Worker()

    def _call(self, method: str, *args: object, peers: Sequence[int] = ()) -> None:
        """One call of the process group, which needs `peers`, or else all ranks."""
        start = functools.partial(getattr(self.group, method), *args)
        ranks = [self.messages.ranks[r] for r in peers or self.messages.peers]
        if not self.is_async:
            return wait(self.world, self._worker.submit(start().wait), ranks, self.timeout)
        call = _Queued((*runtime.thread.call[:2], None), ranks, self.timeout, self._event())
        self._watchdog.queued.append(call)
        try:
            start().wait()  # the current stream waits for the library's; the host goes on
        except RuntimeError as error:
            if "invalid device ordinal" not in str(error):
                raise
            raise UsageError(
                "NCCL cannot reach the GPU of another rank on this host. Slurm's --gpus-per-task "
                "hides each task's GPU from the others: use --gpus-per-node, or --gpu-bind=none."
            ) from error
        finally:
            call.end = self._event()

    def _event(self) -> torch.Event:
        event = torch.Event(self.device)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def _all_to_all(self, sends: Buffers, sizes: list[int]) -> list[torch.Tensor]:
        """The bytes from each rank, of which there are `sizes`. This rank's own do not travel."""
        parts = [_bytes(x[:0] if r == self.index else x) for r, x in enumerate(sends)]
        sizes[self.index] = 0
        outgoing = parts[1 - self.index] if self.size == 2 else torch.cat(parts)
        incoming = outgoing.new_empty(sum(sizes))
        self._call("alltoall_base", incoming, outgoing, sizes, list(map(len, parts)))
        return list(incoming.split(sizes))

    def swap(self, sends: Buffers) -> list[Buffer]:
        own = sends[self.index]
        arrived = self._all_to_all(sends, [own.nbytes] * self.size)
        return [own if r == self.index else x.view(own.dtype) for r, x in enumerate(arrived)]

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        arrived = self._all_to_all(sends, [x.nbytes for x in recvs])
        arrived[self.index] = _bytes(sends[self.index])
        for target, values in zip(recvs, arrived, strict=True):
            _bytes(target).copy_(values)

    def transfer(self, peer: int, buffers: Buffers, sending: bool) -> None:
        for x in filter(len, buffers):
            self._call("send" if sending else "recv", [_bytes(x)], peer, 0, peers=[peer])

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if len(set(map(len, recvs))) > 1:  # each part is broadcast straight into its place
            recvs[self.index].copy_(own)
            for root, x in enumerate(recvs):
                if len(x):
                    self._call("broadcast", _bytes(x), root)
        elif len(own):
            # Given a list, the library would gather into a buffer of its own, and then copy.
            joined = _joined(recvs)
            gathered = own.new_empty(len(own) * self.size) if joined is None else joined
            self._call("_allgather_base", _bytes(gathered), _bytes(own))
            if joined is None:
                for target, values in zip(recvs, gathered.split(len(own)), strict=True):
                    target.copy_(values)

    def _term(self, source: Buffer, reduction: Reduction) -> Buffer:
        """This rank's term of a sum. Libraries would round a sum of half types at every step."""
        term = source.float() if source.itemsize < 4 else source
        return term if reduction.weights is None else scaled(term, reduction.weights[self.index])

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        if not (reduction.any_order and source.is_floating_point() and len(source)):
            return super().all_reduce(source, out, reduction)
        total = self._term(source, reduction)
        if total is source and out is not source:
            total = out.copy_(source)
        self._call("allreduce", [total])
        _conclude(total, out, reduction)

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        longest = max(map(len, sends))
        # Gloo's own is an all-reduce, which moves twice the bytes.
        if not (self.is_async and reduction.any_order and out.is_floating_point() and longest):
            return super().reduce_scatter(sends, out, reduction)
        source = _joined(sends)
        if source is None:  # the library needs runs of one length
            source = out.new_zeros(self.size, longest)
            for row, run in zip(source, sends, strict=True):
                row[: len(run)] = run
        source = self._term(source.view(-1), reduction)
        fits = source.dtype == out.dtype and len(out) == longest
        total = out if fits else source.new_empty(longest)
        self._call("_reduce_scatter_base", total, source)
        _conclude(total if fits else total[: len(out)], out, reduction)


def _conclude(total: Buffer, out: Buffer, reduction: Reduction) -> None:
    if reduction.divisor != 1:
        total.div_(reduction.divisor)
    if total is not out:
        out.copy_(total)
