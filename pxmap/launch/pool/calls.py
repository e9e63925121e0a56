"""`launch`, and the caller's side of every call that runs on the pool."""

import functools
import itertools
import sys
import time
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

from pxmap import backends, tree
from pxmap.backends import travel
from pxmap.errors import MismatchError, PxmapError, RankError, UsageError
from pxmap.launch.pool import ambient, cautions, packing, pools
from pxmap.launch.pool.held import Held
from pxmap.launch.pool.messages import ENDED, Kind, Reply, Request
from pxmap.launch.pool.packing import Packer, Unpacker
from pxmap.launch.pool.processes import Pool
from pxmap.mesh import direct, scope, tracing, watching
from pxmap.mesh.counters import Counter
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.mesh import Mesh

T = TypeVar("T")

_mesh_bytes = functools.lru_cache(maxsize=32)(cloudpickle.dumps)
_cache_keys = itertools.count()


def launch(fn: Callable[..., T], /, *args: Any, mesh: Mesh | None = None, **kwargs: Any) -> T:
    """Run `fn(*args, **kwargs)` on every rank, inside `with mesh:`, and return rank 0's result.

    With no launcher the ranks are a kept pool of local processes, which get copies of `fn`, of
    what it captures and of its arguments. Under a launcher each rank just calls `fn`.

    Args:
        fn: any function; closures and a notebook's functions work.
        mesh: found as for `pmap`.

    >>> launch(lambda x: x + 1, 2)
    3
    """
    if not callable(fn):
        raise UsageError(f"launch takes a function first, but got {fn!r}")
    mesh = MeshFinder("launch", ("dp",), mesh).find(scope.current())
    mesh = mesh or mesh_holding(args, kwargs)
    if direct.wanted(mesh):
        return run("launch", mesh, fn, args, kwargs)
    if mesh is None:
        return fn(*args, **kwargs)
    with mesh:
        return fn(*args, **kwargs)


def call(mesh: Mesh, fn: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """A direct call: `launch`, made to look as if `fn` had run in this process."""
    return run("direct", mesh, fn, args, kwargs)


def mesh_holding(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mesh | None:
    """The mesh to run on, if the arguments hold `Sharded` values that live on the pool."""
    for x in tree.leaves((args, kwargs)) if Held.living else ():
        if type(x) is Held:
            here = scope.current().mesh
            return here if here and here.size == x._pool.size else x._mesh
    return None


class Deferred:
    """Arrives on the ranks as a function that gives `value`, so that only one need unpack it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def run(
    kind: Kind, mesh: Mesh, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str = ""
) -> Any:
    name = name or getattr(fn, "where", "") or getattr(fn, "__name__", type(fn).__name__)
    with pools.borrowed(mesh.size) as pool:
        exchange = functools.partial(_Exchange(kind, pool, mesh, name).run, (fn, args, kwargs))
        return watching.compute(name, exchange)


class _Exchange:
    """One request and its replies."""

    packer: Packer

    def __init__(self, kind: Kind, pool: Pool, mesh: Mesh, name: str) -> None:
        self.kind, self.pool, self.mesh, self.name = kind, pool, mesh, name

    def run(self, work: Any) -> Any:
        try:
            return self._run(work)
        finally:
            vars(self).pop("packer", None)  # it refers back to this, and holds the arguments

    def _run(self, work: Any) -> Any:
        pool, start = self.pool, time.perf_counter()
        body = self._pack(work)
        try:
            request = self._request(body)
            replies, in_step = pool.ask(request)
            pool.forward_output()
        except BaseException as error:
            pool.close(str(error) if isinstance(error, RankError) else "a call was interrupted")
            raise
        for rank, reply in replies.items():
            tracing.add_events(rank, reply.events)
        if 0 in replies:
            _count(self.mesh, replies[0])
        try:
            self._check(replies, in_step)
        except BaseException:
            pool.ambient = pool.surroundings = None  # the ranks may not have got that far
            longest = max(len(reply.held) for reply in replies.values())
            pool.dropped.extend((request.number, n) for n in range(longest))
            raise
        pool.recycler.next_message()
        if self.kind == "each":
            return [self._result(rank, replies[rank]) for rank in range(pool.size)]
        result = self._result(0, replies[0])
        if self.kind == "direct":
            result = cautions.forbid_backward(self.name, self.packer.arrays, result)
            cautions.advise(
                self.name, request.size, time.perf_counter() - start, replies[0].seconds
            )
        return result

    def _request(self, body: bytes) -> Request:
        pool = self.pool
        generators, modes = ambient.Generators(), ambient.modes()
        known, pool.ambient = pool.ambient, (generators.mark(), modes)
        around = b"" if known == pool.ambient else self.packer.dumps((generators, modes))
        self.packer.write(pool.inbox.reserve(self.packer.size))
        before, pool.surroundings = pool.surroundings, ambient.Surroundings.here()
        pool.calls += 2  # the odd numbers are for rejoining
        return Request(
            number=pool.calls,
            kind=self.kind,
            mesh=_mesh_bytes(self.mesh),
            call=body,
            ambient=around,
            entries=self.packer.entries,
            size=self.packer.size,
            modules={name: _version(sys.modules[name]) for name in self.packer.imported},
            surroundings=None if before == pool.surroundings else pool.surroundings,
            tracing=tracing.active(),
            dropped=pool.take_dropped(),
        )

    def _pack(self, work: Any) -> bytes:
        # A module's global that cannot be pickled may still be made by importing the module.
        for as_they_are in True, False:
            self.packer = Packer(self._reduce, as_they_are=as_they_are, lean=self.kind == "direct")
            try:
                return self.packer.dumps(work)
            except PxmapError:
                raise
            except Exception as error:
                cause = error
        raise UsageError(
            f"{self.name} cannot be sent to the ranks, because it captures or is passed something "
            f"that does not pickle ({cause}). Make that inside the function instead."
        ) from cause

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls not in _SPECIAL:
            return NotImplemented
        if cls is Held:
            obj._check(self.pool.size)
            return packing.held, (obj._key,)
        if cls is Mesh:
            return packing.mesh, (_mesh_bytes(obj),)
        if cls is Deferred:
            return packing.deferred, (self.packer.dumps(obj.value),)
        return (packing.cache, (self._key_of(obj),)) if obj.kept else NotImplemented

    def _key_of(self, cache: direct.Cache) -> int:
        key = vars(cache).setdefault("key", next(_cache_keys))
        if key not in self.pool.caches:
            self.pool.caches.add(key)
            weakref.finalize(cache, _forget, self.pool, key).atexit = False
        return key

    def _check(self, replies: dict[int, Reply], in_step: bool) -> None:
        if failures := [reply.failure for reply in replies.values() if reply.failure]:
            first = min(failures, key=lambda f: (f.is_rank_error, ENDED in f.summary, f.rank))
            reader = self._reader(first.rank, replies[first.rank])
            error = first.exception(self.pool.size, reader.loads)
            # A message that was never received would be taken for one of the next call's.
            if not in_step or _calls(replies, "send") != _calls(replies, "recv"):
                self.pool.close(f"rank {first.rank} raised {first.summary.splitlines()[0]}")
            raise error
        for rank, reply in replies.items():
            if reply.held != replies[0].held:
                raise MismatchError(
                    f"{self.name} returned px.Sharded values at {replies[0].held} on rank 0, but "
                    f"at {reply.held} on rank {rank}. Every rank must return its part of each."
                )
            for k, _ in sorted(reply.changed.items() ^ replies[0].changed.items()):
                backend, shape, dtype = self.packer.entries[k][:3]
                raise UsageError(
                    f"{self.name} changed an argument, a {backend} {dtype}{list(shape)}, in place, "
                    f"and differently on ranks 0 and {rank}. With no launcher each rank works on a "
                    "copy, so the change would be lost. Copy it first, or use px.launch."
                )

    def _reader(self, rank: int, reply: Reply) -> Unpacker:
        packer = self.packer
        return Unpacker(
            reply.entries,
            self.pool.outboxes[rank].view(reply.size),
            self.pool.recycler.empty_like,
            held=functools.partial(Held, self.pool, self.mesh),
            echo=lambda table, position: getattr(packer, table)[position],
        )

    def _result(self, rank: int, reply: Reply) -> Any:
        reader = self._reader(rank, reply)
        reader.read_ahead({theirs: self.packer.arrays[ours] for ours, theirs in reply.rewritten})
        result, buffers = reader.loads(reply.result)
        for n, path, x in buffers:
            travel.of(backends.of(x).name).set_buffer(self.packer.noted[n].module, path, x)
        if rank == 0 and reply.generators:
            reader.loads(reply.generators).restore()
        return result


_SPECIAL = frozenset({Held, Mesh, Deferred, direct.Cache})


def _forget(pool: Pool, key: int) -> None:
    pool.caches.discard(key)
    pool.dropped.append(key)


def _version(module: types.ModuleType) -> int:
    """A number that changes when the module is reloaded, which gives it a new spec."""
    return vars(module.__spec__).setdefault("pxmap", next(_cache_keys)) if module.__spec__ else 0


def _calls(replies: dict[int, Reply], operation: str) -> int:
    counters = [each for reply in replies.values() for each in reply.counters]
    return sum(fields["calls"] for _, name, fields in counters if name == operation)


def _count(mesh: Mesh, reply: Reply) -> None:
    """Let the caller's `mesh.stats()` show a rank's communication."""
    for axis, operation, fields in reply.counters:
        tally = mesh._groups.setdefault(axis, types.SimpleNamespace(name=axis, counters={}))
        total = tally.counters.setdefault(operation, Counter())
        for key, value in fields.items():
            setattr(total, key, getattr(total, key) + value)


direct.pool = sys.modules[__name__]
