"""`launch`, and the caller's side of every call that runs on the pool."""

import functools
import itertools
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes, edits
from pxmap.errors import MismatchError, PxmapError, RankError, UsageError
from pxmap.mesh import direct, scope, watching
from pxmap.mesh.counters import Counter
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.mesh import Mesh
from pxmap.pool import pickling, pools, process_state, user_code
from pxmap.pool.messages import ENDED, Kind, Reply, Request
from pxmap.pool.pickling import Unpacker
from pxmap.pool.processes import Pool
from pxmap.pool.remote import RemoteSharded
from pxmap.pool.side_effects import Place
from pxmap.profiling import tracing
from pxmap.sharding import origins

T = TypeVar("T")

_pickled: "weakref.WeakKeyDictionary[Mesh, bytes]" = weakref.WeakKeyDictionary()
_cache_keys = itertools.count()


def _mesh_bytes(mesh: Mesh) -> bytes:
    return _pickled.get(mesh) or _pickled.setdefault(mesh, cloudpickle.dumps(mesh))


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
    for x in tree.leaves((args, kwargs)) if RemoteSharded.living else ():
        if type(x) is RemoteSharded:
            here = scope.current().mesh
            return here if here and here.size == x._pool.size else x._mesh
    return None


def run(
    kind: Kind, mesh: Mesh, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str = ""
) -> Any:
    name = name or getattr(fn, "where", "") or getattr(fn, "__name__", type(fn).__name__)
    with pools.borrowed(mesh.size) as pool:
        return watching.compute(
            name, lambda: _Exchange(kind, pool, mesh, name, (fn, args, kwargs)).run()
        )


class _Exchange:
    """One request and its replies."""

    def __init__(self, kind: Kind, pool: Pool, mesh: Mesh, name: str, work: Any) -> None:
        self.kind, self.pool, self.mesh, self.name = kind, pool, mesh, name
        self.start = time.perf_counter()
        special = functools.partial(_reduce, pool)
        pool.patches = pool.patches or user_code.Patches(functools.partial(_outlines, pool, mesh))
        ranks = None if work[0] is user_code.outlines else pool.patches
        try:
            self.packer, self.body = pickling.pack(work, special, kind == "direct", ranks)
        except PxmapError:
            raise
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to the ranks, because it captures or is passed something "
                f"that does not pickle ({error}). Make that inside the function instead."
            ) from error

    def run(self) -> Any:
        pool = self.pool
        try:
            request = self._request()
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
        # A pipeline's stages each change their own buffers. Otherwise the first rank wins.
        ranks = sorted(replies, reverse=True)
        firsts = {x: rank for rank in ranks for x in (*replies[rank].marks, *replies[rank].edits)}
        for rank in sorted({0, *firsts.values()}, reverse=True):
            result = self._result(rank, replies[rank])
        if self.kind == "direct":
            result = forbid_backward(self.name, self.packer.arrays, result)
            for reply in replies.values():
                reply.retired.repeat(self.packer.arrays, self.packer.noted)
            seconds = time.perf_counter() - self.start
            advise(self.name, request.size, seconds, replies[0].seconds)
        return result

    def _request(self) -> Request:
        pool = self.pool
        generators, modes = process_state.Generators(), process_state.modes()
        known, pool.ambient = pool.ambient, (generators.mark(), modes)
        around = b"" if known == pool.ambient else self.packer.dumps((generators, modes))
        self.packer.write(pool.inbox.reserve(self.packer.size))
        before, pool.surroundings = pool.surroundings, process_state.Surroundings.here()
        pool.calls += 2  # the odd numbers are for rejoining
        return Request(
            number=pool.calls,
            kind=self.kind,
            mesh=_mesh_bytes(self.mesh),
            call=self.body,
            ambient=around,
            entries=self.packer.entries,
            size=self.packer.size,
            imported=self.packer.imported,
            surroundings=None if before == pool.surroundings else pool.surroundings,
            tracing=tracing.active(),
            dropped=pool.take_dropped(),
            shared=[k for k, x in enumerate(self.packer.arrays) if origins.is_shared(x)],
        )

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
        self._check_stages(replies)
        first_hashes: dict[int, tuple[int, int]] = {}
        for rank, reply in replies.items():
            for number, found in reply.edits.items():
                other, expected = first_hashes.setdefault(number, (rank, found))
                if found != expected:
                    raise UsageError(
                        f"{self.name} put arrays into a {type(self._sent[number]).__name__} that "
                        f"it was passed or captured, and they differ on ranks {other} and {rank}. "
                        "With no launcher each rank works on a copy, so all but one's would be "
                        "lost. Return them instead, or run the whole loop with px.launch."
                    )

    @functools.cached_property
    def _sent(self) -> dict[int, Any]:
        """Every object that was sent, by pickle's number for it."""
        return dict(self.packer.memo.copy().values())

    def _check_stages(self, replies: dict[int, Reply]) -> None:
        """Replicas may differ, as with sync_batchnorm=False. Stages must not share a buffer."""
        axes = {axis for axis, name, _ in replies[0].counters if name == "pipeline send"}
        seen: dict[Place, int] = {}
        for rank in self.mesh._ranks_along(tuple(axes)) if axes else ():
            for (n, path), mark in replies[rank].marks.items():
                if seen.setdefault((n, path), mark) != mark:
                    raise UsageError(
                        f'{self.name} changed the buffer "{path}" of '
                        f"{type(self.packer.noted[n].module).__name__} on two stages, so one "
                        "change would be lost. Give each stage a module of its own, or put all "
                        "its uses on one stage with split=."
                    )

    def _reader(self, rank: int, reply: Reply) -> Unpacker:
        packer = self.packer
        return Unpacker(
            reply.entries,
            self.pool.outboxes[rank].view(reply.size),
            self.pool.recycler.empty_like,
            held=functools.partial(RemoteSharded, self.pool, self.mesh),
            echo=lambda table, position: getattr(packer, table)[position],
            known=lambda number: self._sent[number],
        )

    def _result(self, rank: int, reply: Reply) -> Any:
        reader = self._reader(rank, reply)
        reader.read_ahead({theirs: self.packer.arrays[ours] for ours, theirs in reply.rewritten})
        result, state, edited = reader.loads(reply.result)
        for x, edit in edited:
            edits.apply(x, edit)
        for (n, path), x in state.items():
            if path is None:
                self.packer.noted[n].__setstate__(x)
            else:
                backends.of(x).serialization.set_buffer(self.packer.noted[n].module, path, x)
        if reply.generators:
            reader.loads(reply.generators).restore()
        return result


def _outlines(pool: Pool, mesh: Mesh, names: list[str]) -> Any:
    return _Exchange("launch", pool, mesh, "imports", (user_code.outlines, (names,), {})).run()


def _reduce(pool: Pool, obj: Any) -> Any:
    """Name what the ranks keep from one call to the next."""
    cls = type(obj)
    if cls is RemoteSharded:
        obj._check(pool.size)
        return pickling.held, (obj._key,)
    if cls is Mesh:
        return pickling.mesh, (_mesh_bytes(obj),)
    if cls is direct.Cache and obj.kept:
        key = vars(obj).setdefault("key", next(_cache_keys))
        if key not in pool.caches:
            pool.caches.add(key)
            weakref.finalize(obj, _forget, pool, key).atexit = False
        return pickling.cache, (key,)
    return NotImplemented


def _forget(pool: Pool, key: int) -> None:
    pool.caches.discard(key)
    pool.dropped.append(key)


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


# Advice comes after this many calls in a row have spent most of their time on this many bytes.
_SLOW_CALLS, _SLOW_BYTES = 5, 2**20
_slow_calls = 0


def advise(name: str, nbytes: int, seconds: float, computing: float) -> None:
    """Say once what is faster, if sending takes most of the time."""
    global _slow_calls
    if _slow_calls == _SLOW_CALLS:
        return
    _slow_calls = _slow_calls + 1 if nbytes >= _SLOW_BYTES and computing < seconds / 2 else 0
    if _slow_calls < _SLOW_CALLS:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("pxmap.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{name} took {seconds * 1e3:.1f} ms, of which only {computing * 1e3:.1f} ms went on "
        f"computing: with no launcher, each call sends {nbytes / 2**20:.1f} MiB to the ranks. "
        "Running the whole loop inside px.launch is faster, and so is px.shard, whose state stays "
        "on the ranks.",
        stacklevel=level,
    )


def forbid_backward(name: str, sent: list[Array], result: Any) -> Any:
    """The graph stayed on the ranks, so native autodiff would take the results for constants."""

    def refuse(_: list[Array]) -> list[Array]:
        raise UsageError(f"native autodiff cannot see through {name}. Use px.value_and_grad.")

    leaves, treedef = tree.flatten(result)
    old, changed = set(map(id, sent)), False
    for framework in backends.loaded():
        xs = [x for x in sent if _followed(framework, x)] if framework.recording() else []
        if not xs:
            continue
        if new := [i for i, x in enumerate(leaves) if id(x) not in old and _followed(framework, x)]:
            values = [framework.detach(leaves[i]) for i in new]
            guarded = framework.custom(functools.partial(_given, values), refuse, xs, False)
            framework.evaluate(guarded)
            for i, x in zip(new, guarded, strict=True):
                leaves[i], changed = x, True
    return treedef.unflatten(leaves) if changed else result


def _given(values: list[Array], _: list[Array]) -> list[Array]:
    return values


def _followed(framework: Backend, x: Any) -> bool:
    cls: type = type(x)
    if backends.of_type(cls) is not framework or framework.tracked(x) is False:
        return False
    return dtypes.is_inexact(framework.dtype(x))
