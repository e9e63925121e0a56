"""Where a call runs: on which mesh, and whether in this process.

With no launcher, a call that needs several ranks is a direct call, and is sent to a pool of them.
The pool is built on the layers above this one, so it puts itself in `runtime.pool`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, cast

from pxmap import backends
from pxmap.backends.types import F
from pxmap.errors import UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.group import watched_call
from pxmap.mesh.mesh import Mesh, release_device
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime


class Cache(dict[Any, Any]):
    """What an object remembers between calls, such as a call count or a plan.

    Its contents never leave their process. A pickled copy is empty, but each rank of the pool
    keeps its own from one call to the next, unless `kept` is False.
    """

    def __init__(self, kept: bool = True) -> None:
        self.kept = kept

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kept,)


class _EntryHook:
    #: Once `px.batches` is in use: puts a rank's rows in place of the batches in a call.
    read_batches: Callable[..., Any] | None = None


entry_hook = runtime.state(_EntryHook)


class _SendOuter(BaseException):
    """Leaves a gradient or an `accumulate` that turns out to need the ranks of this mesh."""


def wanted(mesh: Mesh | None) -> TypeGuard[Mesh]:
    """Whether work on this mesh must go to the pool."""
    return runtime.pool is not None and mesh is not None and job.size() == 1 and mesh.size > 1


def call(mesh: Mesh, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn(*args, **kwargs)` on every rank of the pool, inside `with mesh:`."""
    here = scope.current()
    if here.tape is None and here.call is None:
        return runtime.pool.call(mesh, fn, args, kwargs)
    # Starting again on the ranks is safe until a module has run, and may have moved its buffers.
    if not any(record.modules for record in (here.tape, here.call) if record):
        raise _SendOuter(mesh)
    raise UsageError(
        f"part of a gradient or of a microbatch needs the ranks of {mesh}, but the rest of it has "
        "begun in this process. Run the whole step with px.launch."
    )


def entry(fn: F) -> F:
    """Mark a function or method as a way into pxmap. It then shows in traces, and runs on the pool

    - if its arguments hold `Sharded` values that live there, or
    - if it is the `__call__` of a transform whose `finder` finds a mesh of several ranks.
    """
    is_call = fn.__name__ == "__call__"

    def here(args: Any, kwargs: Any) -> Any:
        if not runtime.watchers:
            return fn(*args, **kwargs)
        name = getattr(args[0], "where", type(args[0]).__name__.lower()) if is_call else fn.__name__
        return watched_call(name, lambda: fn(*args, **kwargs))

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if backends.compiling():  # torch.compile can then trace `apply` in one graph
            return fn(*args, **kwargs)
        if is_call and entry_hook.read_batches:
            args, kwargs = entry_hook.read_batches(args, kwargs)
        try:
            if job.size() > 1 or runtime.pool is None:
                return here(args, kwargs) if runtime.watchers else fn(*args, **kwargs)
            outer = scope.current()
            mesh = mesh_of(args[0]) if is_call else None
            if not wanted(mesh):
                mesh = runtime.pool.mesh_holding(args, kwargs)
            if mesh is None:
                try:
                    return here(args, kwargs)
                except _SendOuter as needed:
                    if outer.tape or outer.call:
                        raise
                    mesh = needed.args[0]
        finally:
            if runtime.restore_device:
                release_device()
        if is_call:
            return call(mesh, args[0], args[1:], kwargs)
        return call(mesh, wrapper, args, kwargs)

    return cast(F, wrapper)


def mesh_of(fn: Any) -> Mesh | None:
    """The mesh of a transform, or of one directly inside, as in `value_and_grad(pipeline)`."""
    while type(fn).__module__.startswith("pxmap."):
        if hasattr(fn, "finder"):
            return fn.finder.find(scope.current())
        fn = getattr(fn, "fn", None)
    return None


class MeshFinder:
    """The mesh given, else the enclosing one, else the one active now, else the whole job."""

    def __init__(self, where: str, axes: tuple[str, ...], mesh: Mesh | None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise UsageError(f"{where}: mesh must be a px.Mesh, but is {mesh!r}")
        self.where, self.axes, self.given, self.built_in = where, axes, mesh, scope.current().mesh

    def find(self, outer: Scope) -> Mesh | None:
        if (outer.roles.data or outer.roles.same_rows) and self.given not in (None, outer.mesh):
            raise UsageError(
                f"{self.where} names {self.given}, but runs inside a transform on "
                f"{outer.mesh or 'no mesh'}. Nested transforms share one mesh."
            )
        mesh = self.given or outer.mesh or self.built_in
        if mesh:
            return mesh
        if job.size() == 1:
            return _local_gpus(self.axes[0]) if len(self.axes) == 1 and not outer.call else None
        if len(self.axes) > 1:
            raise UsageError(
                f"{self.where} needs a mesh to lay {self.axes} over {job.size()} ranks"
            )
        axis = self.axes[0]
        # A mesh that was built but not entered may give this axis only some of the ranks.
        latest = runtime.unentered.get(axis) if self.where == "a collective" else None
        meant = latest and latest()
        if meant and len(meant.axes) > 1 and meant.shape[axis] != job.size():
            raise UsageError(
                f'a collective along "{axis}" would span all {job.size()} ranks, because {meant} '
                "has not been entered. Call it inside `with mesh:`."
            )
        return _whole_job(axis)


def _local_gpus(axis: str) -> Mesh | None:
    for framework in backends.loaded():
        sizes: dict[str, Any] = {axis: framework.gpu_count()}
        if sizes[axis] > 1:
            return Mesh(device=framework.accelerator(), **sizes)
    return None


@functools.cache
def _whole_job(axis: str) -> Mesh:
    sizes: dict[str, Any] = {axis: job.size()}
    return Mesh(**sizes)
