"""What every transformed function has in common."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from pxmap.errors import UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.scope import Scope
from pxmap.transforms.arguments import LAST, argument_names
from pxmap.tree import Tree

Function: TypeAlias = Callable[..., Any]


class Unstated(str):
    """A default that gives way to what a directly enclosing transform says."""


class Transformed:
    """A function inside a transform. It keeps the function's name, signature and docstring."""

    kind: str

    def __init__(self, fn: Function) -> None:
        if not callable(fn):
            raise UsageError(
                f"{self.kind} takes a function first, but got {fn!r}. "
                f"As a decorator, give its options by keyword."
            )
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self.fn = fn
        self.names: list[str] = fn.names if isinstance(fn, Transformed) else argument_names(fn)
        self.where = f"{self.kind}({getattr(fn, '__name__', type(fn).__name__)})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<{self.where}>"


class Splitter(Transformed):
    """A transform that runs its function on parts of the batch."""

    in_axes: Tree
    out_axes: Tree

    def around(self, fn: Function, **changes: Any) -> Self:
        """The same transform around another function, or with other settings."""
        other = copy.copy(self)
        vars(other).update(fn=fn, **changes)
        return other

    def adopt(self, inner: Function) -> Function:
        """`inner`, sharing with this transform the axes that only one of the two states."""
        if not isinstance(inner, Splitter):
            return inner
        if self.in_axes is ...:
            self.in_axes = inner.in_axes
        changes = {}
        if inner.in_axes is ... or inner.in_axes == LAST:
            changes["in_axes"] = LAST if self.in_axes is ... else self.in_axes
        if isinstance(inner.out_axes, Unstated) and self.out_axes is not None:
            changes["out_axes"] = self.out_axes
        adopted = inner.around(inner.fn, **changes)
        adopted.fn = adopted.adopt(inner.fn)
        return adopted


class MeshFinder:
    """Which mesh a transform runs on."""

    def __init__(self, where: str, axes: tuple[str, ...], mesh: Mesh | None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise UsageError(f"{where}: mesh must be a px.Mesh, but is {mesh!r}")
        self.where, self.axes, self.given, self.built_in = where, axes, mesh, scope.current().mesh

    def find(self, outer: Scope) -> Mesh | None:
        if outer.data_axes and self.given not in (None, outer.mesh):
            raise UsageError(
                f"{self.where} names {self.given}, but runs inside a transform on "
                f"{outer.mesh or 'no mesh'}. Nested transforms share one mesh."
            )
        mesh = self.given or outer.mesh or self.built_in
        if mesh or job.size() == 1:
            return mesh
        if len(self.axes) > 1:
            raise UsageError(
                f"{self.where} needs a mesh to lay {self.axes} over {job.size()} ranks"
            )
        return _whole_job(self.axes[0])


@functools.cache
def _whole_job(axis: str) -> Mesh:
    sizes: dict[str, Any] = {axis: job.size()}
    return Mesh(**sizes)
