"""`launch`, and the caller's side of every call that runs on the pool.

The parts of a `Sharded` result stay on the ranks, and the caller gets a `RemoteSharded` for it.
"""

import copy
import functools
import operator
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.types import Shape
from pxmap.errors import MismatchError, PxmapError, RankError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Counter, watched_call
from pxmap.mesh.mesh import Mesh
from pxmap.pool import pickling, side_effects
from pxmap.pool.messages import (
    ENDED,
    Environment,
    Generators,
    Key,
    Kind,
    Modes,
    RankWatcher,
    Reply,
    Request,
)
from pxmap.pool.pickling import Reference, Unpacker
from pxmap.pool.processes import Pool, Pools
from pxmap.pool.user_code import Outline, Patches, package_of
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded

T = TypeVar("T")

# The warning comes after this many calls in a row have spent most of their time on this many bytes.
_SLOW_CALLS, _SLOW_BYTES = 5, 2**20


def launch(fn: Callable[..., T], /, *args: Any, mesh: Mesh | None = None, **kwargs: Any) -> T:
    """Run `fn(*args, **kwargs)` on every rank, inside `with mesh:`, and return rank 0's result.

    With no launcher the ranks are a kept pool of local processes, which get copies of `fn`, of
    what it captures and of its arguments. Under a launcher each rank just calls `fn`.

    Args:
        fn: any function; closures and a notebook's functions work.
        mesh: found as for `pmap`.

    What `fn` does to its captured objects stays on the ranks, so return what you need.

    **What is sent.** Each call of `launch`, or of a transform with no launcher, gets the present
    values of these:

    - Arguments, closures and the globals that the function uses, also in your own modules. Two
      views of one array arrive as separate arrays.
    - The global generators of torch, MLX, numpy and Python. Rank 0's states come back.
    - torch's grad mode, autocast, default dtype and device, and its precision and determinism
      flags; MLX's default device; the working folder, `sys.path`, `sys.argv` and the environment.
    - Patches to a class that is sent, to its bases and to their modules, and the attributes of your
      own classes. Make any other change to an installed package inside `fn`.

    Locks, open files, generators and the results of MLX's transforms cannot be sent, so make them
    inside `fn`. A `torch.compile` function that cannot be imported by name runs uncompiled.

    **What a transform's call brings back.** Changes to buffers, generator objects, lists, dicts,
    plain objects and arguments are copied back, from the first rank that made them. It is an error
    if ranks put different arrays there, if an array in an argument is replaced and not returned, or
    if a captured array changes. An argument's `.grad`, and attributes of a module or an optimizer
    that hold no array, are not copied back.

    **The pool.** pxmap keeps pools of the last two sizes, and any that holds `Sharded` values.
    After an exception those values are kept, if the other ranks end the call or reach a collective
    within 3.5 s. A killed rank, a stall or Ctrl-C loses them. The ranks are killed when the caller
    ends, so their `atexit` functions do not run. They open no port or path.

    >>> launch(lambda x: x + 1, 2)
    3
    """
    if not callable(fn):
        raise UsageError(f"launch takes a function first, but got {fn!r}")
    mesh = MeshFinder("launch", ("dp",), mesh).find(scope.current())
    mesh = mesh or mesh_holding(args, kwargs)
    if direct.wanted(mesh):
        return call(mesh, fn, args, kwargs, "launch")
    if mesh is None:
        return fn(*args, **kwargs)
    with mesh:
        return fn(*args, **kwargs)


def call(
    mesh: Mesh,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    kind: Kind = "direct",
    name: str = "",
) -> Any:
    """Run a function on the pool. A direct call looks as if it had run in this process."""
    name = name or getattr(fn, "where", "") or getattr(fn, "__name__", type(fn).__name__)
    with runtime.state(Pools).borrowed(mesh.size) as pool:
        patches = pool.patches = pool.patches or Patches(functools.partial(_outlines, pool, mesh))
        work = fn, args, kwargs
        return watched_call(name, lambda: _Call(kind, pool, mesh, name, work, patches).run())


def _outlines(pool: Pool, mesh: Mesh, names: list[str]) -> list[Outline]:
    work: object = list, ([Reference("outline", name) for name in names],), {}
    return _Call("launch", pool, mesh, "imports", work, None).run()


class _Call:
    """One request and its replies. `work` is the function, its arguments and its keywords."""

    def __init__(
        self, kind: Kind, pool: Pool, mesh: Mesh, name: str, work: object, patches: Patches | None
    ) -> None:
        self.kind, self.pool, self.mesh, self.name = kind, pool, mesh, name
        self.start = time.perf_counter()
        self.watchers = [x for x in runtime.watchers if isinstance(x, RankWatcher)]
        refer = functools.partial(_refer, pool)
        try:
            self.packer, self.body = pickling.pack(work, refer, kind == "direct", patches)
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
        self._record(replies)
        effects = {rank: reply.effects for rank, reply in sorted(replies.items()) if reply.effects}
        try:
            self._check(replies, in_step)
            side_effects.check_alike(self.name, effects, self.packer)
        except BaseException:
            pool.process_state = pool.environment = None  # the ranks may not have got that far
            longest = max(len(reply.sharded) for reply in replies.values())
            pool.dropped.extend((request.number, n) for n in range(longest))
            raise
        if self.kind == "each":
            return [self._result(rank, replies[rank]) for rank in range(pool.size)]
        # A change comes from the first rank that made it, such as its pipeline stage. Reading the
        # replies from last to first lets that rank's stand, and ends with rank 0's result.
        firsts = {
            x: r for r, each in reversed(effects.items()) for x in (*each.places, *each.edited)
        }
        for rank in sorted({0, *firsts.values()}, reverse=True):
            result = self._result(rank, replies[rank])
        if self.kind == "direct":
            result = _forbid_backward(self.name, self.packer.arrays, result)
            for each in effects.values():
                side_effects.retire(each, self.packer)
            self._warn_if_slow(request.size, replies[0].seconds)
        return result

    def _request(self) -> Request:
        pool, packer = self.pool, self.packer
        generators, modes = Generators(x.name for x in backends.loaded()), Modes.here()
        last_state, pool.process_state = pool.process_state, (generators.key, modes)
        state = b"" if last_state == pool.process_state else packer.dumps((generators, modes))
        packer.write(pool.inbox.reserve(packer.size))
        last_environment, pool.environment = pool.environment, Environment.here()
        pool.calls += 2  # the odd numbers are for rejoining
        return Request(
            number=pool.calls,
            kind=self.kind,
            mesh=pool.pickled(self.mesh),
            call=self.body,
            process_state=state,
            environment=None if last_environment == pool.environment else pool.environment,
            entries=packer.entries,
            size=packer.size,
            imported=packer.imported,
            weights=[k for k, x in enumerate(packer.arrays) if origins.is_shared(x)],
            recorders=[type(watcher)() for watcher in self.watchers],
            dropped=pool.take_dropped(),
        )

    def _record(self, replies: dict[int, Reply]) -> None:
        """Let the caller's traces show every rank, and its `mesh.stats()` rank 0."""
        for rank, reply in replies.items():
            for watcher, recorder in zip(self.watchers, reply.recorders, strict=True):
                watcher.add_rank(rank, recorder)
        for axis, operation, counter in replies[0].counters if 0 in replies else ():
            stand_in = types.SimpleNamespace(name=axis, counters={})  # the caller has no groups
            counters = self.mesh._groups.setdefault(axis, stand_in).counters
            total = counters.setdefault(operation, Counter())
            for field in Counter.__slots__:
                setattr(total, field, getattr(total, field) + getattr(counter, field))

    def _check(self, replies: dict[int, Reply], in_step: bool) -> None:
        if failures := [reply.failure for reply in replies.values() if reply.failure]:
            # Ranks that only waited for the one that failed have errors too, which say less.
            first = min(failures, key=lambda f: (f.is_rank_error, ENDED in f.summary, f.rank))
            reader = self._reader(first.rank, replies[first.rank])
            error = first.exception(self.pool.size, reader.loads)
            # A message that was never received would be taken for one of the next call's.
            counters = [each for reply in replies.values() for each in reply.counters]
            unreceived = sum({"send": 1, "recv": -1}.get(op, 0) * x.calls for _, op, x in counters)
            if not in_step or unreceived:
                self.pool.close(f"rank {first.rank} raised {first.summary.splitlines()[0]}")
            raise error
        for rank, reply in replies.items():
            if reply.sharded != replies[0].sharded:
                raise MismatchError(
                    f"{self.name} returned px.Sharded values at {replies[0].sharded} on rank 0, "
                    f"but at {reply.sharded} on rank {rank}. Every rank must return its part of "
                    "each."
                )

    def _reader(self, rank: int, reply: Reply) -> Unpacker:
        packer = self.packer
        return Unpacker(
            reply.entries,
            self.pool.outboxes[rank].view(reply.size),
            sharded=functools.partial(RemoteSharded, self.pool, self.mesh),
            sent=packer.arrays.__getitem__,
            noted=packer.noted.__getitem__,
            known=lambda number: packer.objects[number],
        )

    def _result(self, rank: int, reply: Reply) -> Any:
        """One rank's result, once its changes have been repeated here."""
        reader, rewritten = self._reader(rank, reply), reply.effects and reply.effects.rewritten
        reader.read_ahead({n: self.packer.arrays[k] for k, n in (rewritten or {}).items()})
        result, changes = reader.loads(reply.result)
        if changes:
            side_effects.repeat(changes, self.packer)
        if reply.generators:
            reader.loads(reply.generators).restore()
        return result

    def _warn_if_slow(self, nbytes: int, computing: float) -> None:
        """Say once what is faster, if sending takes most of the time."""
        pools, seconds = runtime.state(Pools), time.perf_counter() - self.start
        if pools.slow_calls == _SLOW_CALLS:
            return
        is_slow = nbytes >= _SLOW_BYTES and computing < seconds / 2
        pools.slow_calls = pools.slow_calls + 1 if is_slow else 0
        if pools.slow_calls < _SLOW_CALLS:
            return
        frame, level = sys._getframe(), 1
        libraries = {"pxmap", *(framework.name for framework in backends.loaded())}
        while frame.f_back and package_of(frame.f_globals.get("__name__")) in libraries:
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"{self.name} took {seconds * 1e3:.1f} ms, of which only {computing * 1e3:.1f} ms "
            f"went on computing: with no launcher, each call sends {nbytes / 2**20:.1f} MiB to "
            "the ranks. Running the whole loop inside px.launch is faster, and so is px.shard, "
            "whose state stays on the ranks.",
            stacklevel=level,
        )


def _refer(pool: Pool, obj: Any) -> Reference | None:
    """Name what the ranks keep from one call to the next."""
    cls = type(obj)
    if cls is RemoteSharded:
        return Reference("sharded", obj._key_on(pool))
    if cls is Mesh:
        return Reference("mesh", pool.pickled(obj))
    if issubclass(cls, direct.Cache) and obj.kept:
        if id(obj) not in pool.caches:
            pool.caches.add(id(obj))
            weakref.finalize(obj, pool.drop_cache, id(obj)).atexit = False
        return Reference("cache", id(obj), cls)
    return None


def _forbid_backward(name: str, sent: list[Array], result: Any) -> Any:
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
            guarded = framework.custom(lambda _, values=values: values, refuse, xs, False)  # type: ignore[misc]
            framework.evaluate(guarded)
            for i, x in zip(new, guarded, strict=True):
                leaves[i], changed = x, True
    return treedef.unflatten(leaves) if changed else result


def _followed(framework: Backend, x: Any) -> bool:
    """Whether this framework's autodiff may be following `x`."""
    if backends.framework_of(x) is not framework or framework.tracked(x) is False:
        return False
    return dtypes.is_inexact(framework.dtype(x))


class RemoteSharded(Sharded):
    """Every operator and method runs on the ranks, where `Sharded` gives it its meaning."""

    __slots__ = ("_handles", "_key", "_mesh", "_pool", "_text", "dtype", "shape")
    shape: Shape
    dtype: Any

    def __init__(
        self, pool: Pool, mesh: Mesh, key: Key, shape: Shape, dtype: Any, text: str
    ) -> None:
        self._pool, self._mesh, self._key = pool, mesh, key
        self.shape, self.dtype, self._text = shape, dtype, text
        self._handles = runtime.state(Pools).handles
        self._handles[id(self)] = pool

    def __del__(self) -> None:
        self._handles.pop(id(self)).dropped.append(self._key)

    def __repr__(self) -> str:
        return f"<lost {self._text}>" if self._pool.ended else self._text

    def _key_on(self, pool: Pool) -> Key:
        """What the ranks of `pool` call it, or an error if they do not hold it."""
        if self._pool.ended:
            raise RankError(
                f"{self._text} was lost with the ranks that held it: {self._pool.ended}. "
                "Make it again, or read it from a checkpoint with px.load."
            )
        if pool.size != self._pool.size:
            raise UsageError(
                f"{self._text} lives on the {self._pool.size} ranks of {self._mesh}, but was "
                f"passed to {pool.size}. Call px.gather on it first."
            )
        return self._key

    def _run(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return direct.call(self._mesh, fn, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("local", "_layout"):
            raise UsageError(
                "this process holds no part of a px.Sharded that lives on the pool's ranks. "
                "Call px.gather on it, or look at its .local inside px.launch."
            )
        if name.startswith("_"):
            raise AttributeError(f"px.Sharded has no attribute {name!r}")
        if found := self._run(_unless_method, self, name):
            return found[0]
        return _forwarded(name).__get__(self)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        mesh = mesh_holding(args, kwargs := kwargs or {})
        assert mesh is not None
        return direct.call(mesh, func, args, kwargs)

    def __copy__(self) -> Sharded:
        return self._run(copy.copy, self)

    def __deepcopy__(self, _: Any) -> Sharded:
        return self._run(copy.deepcopy, self)


def mesh_holding(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mesh | None:
    """The mesh to run on, if the arguments hold `Sharded` values that live on the pool."""
    for x in tree.leaves((args, kwargs)) if runtime.state(Pools).handles else ():
        if type(x) is RemoteSharded:
            here = scope.current().mesh
            return here if here and here.size == x._pool.size else x._mesh
    return None


def _unless_method(x: Sharded, name: str) -> list[Any]:
    """A list of the attribute's value, or an empty one for a method."""
    value = getattr(x, name)
    return [] if callable(value) else [value]


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: RemoteSharded, *args: Any, **kwargs: Any) -> Any:
        return self._run(_invoke, self, name, args, kwargs)

    return method


def _invoke(x: Sharded, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _forward_operators() -> None:
    """Give the handle each arithmetic operator of `Sharded`. It inherits those that only raise."""
    for name, value in vars(Sharded).items():
        stem = name.strip("_")
        arithmetic = hasattr(operator, name) or hasattr(operator, f"__{stem.removeprefix('r')}__")
        if (
            callable(value)
            and name not in vars(RemoteSharded)
            and (arithmetic or stem == "array_ufunc")
        ):
            setattr(RemoteSharded, name, _forwarded(name))


_forward_operators()
runtime.pool = sys.modules[__name__]
