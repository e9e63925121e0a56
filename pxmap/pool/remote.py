"""The caller's handle on a `Sharded` value, whose parts stay on the pool's ranks."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pxmap import tree
from pxmap.backends.types import Shape
from pxmap.errors import RankError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.mesh import Mesh
from pxmap.pool.messages import Key
from pxmap.pool.processes import Pool, Pools
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded


class RemoteSharded(Sharded):
    """Every operator and method runs on the ranks, where `Sharded` gives it its meaning."""

    __slots__ = ("_dtype", "_handles", "_key", "_mesh", "_pool", "_shape", "_text")

    def __init__(
        self, pool: Pool, mesh: Mesh, key: Key, shape: Shape, dtype: Any, text: str
    ) -> None:
        self._pool, self._mesh, self._key = pool, mesh, key
        self._shape, self._dtype, self._text = shape, dtype, text
        self._handles = runtime.state(Pools).handles
        self._handles[id(self)] = pool

    def __del__(self) -> None:
        self._handles.pop(id(self)).dropped.append(self._key)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> Any:
        return self._dtype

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
