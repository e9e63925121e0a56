"""What every transformed function has in common."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from pxmap.errors import UsageError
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
