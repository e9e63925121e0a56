"""What the first-call checks have in common: copies to run on, a measure, and a shared verdict."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, linears
from pxmap.errors import MismatchError, RankError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.sharded.array import Sharded
from pxmap.transforms.randomness import Streams

T = TypeVar("T")

_OPERATION = "tensor_parallel's first-call check"


@contextlib.contextmanager
def trial(adapter: Any) -> Iterator[None]:
    """A run that leaves no trace in the generators or in an enclosing gradient."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(Streams(backends.loaded(), "trial"))
        here = scope.current()._replace(adapter=adapter, tape=None, microbatch=None)
        stack.enter_context(scope.entered(here))
        for framework in backends.loaded():
            stack.enter_context(linears.of(framework).trial())
        yield


def replica(x: Array) -> Array:
    framework = backends.framework_of(x)
    return linears.of(framework).replica(x) if framework else x


def snapshot(value: T, duplicate: Callable[[Array], Array] = replica) -> T:
    """A copy that a run may change. It reaches into objects, such as a cache of keys and values."""
    return tree.map(functools.partial(_copied, duplicate, {}), value)


def _copied(duplicate: Callable[[Array], Array], seen: dict[int, Any], x: Any) -> Any:
    if isinstance(x, Sharded):
        return Sharded(duplicate(x.local), x._layout)
    if backends.is_array(x):
        return duplicate(x)
    if callable(x) or not hasattr(x, "__dict__"):
        return x
    if id(x) not in seen:
        try:
            seen[id(x)] = other = copy.copy(x)
        except TypeError:  # such as an open file
            return x
        if other is not x:
            vars(other).update(tree.map(functools.partial(_copied, duplicate, seen), vars(x)))
    return seen[id(x)]


def _values(x: Array) -> np.ndarray:
    return backends.of(x).host(backends.detach(x)).astype(np.float32)


def size(x: Array) -> float:
    """The root mean square of the finite values."""
    x = _values(x)
    return float(np.sqrt(np.square(x[np.isfinite(x)], dtype=np.float64).sum() / max(x.size, 1)))


def distance(found: Array, expected: Array, floor: float = 0) -> float:
    """The error, as a share of what was expected, or of `floor` if that is more."""
    with np.errstate(all="ignore"):
        error = size(_values(found) - _values(expected))
    return error and error / max(size(expected), floor, 1e-30)


def tolerance(*xs: Array) -> float:
    """Above what rounding does to these arrays, and far below what a wrong plan does."""
    if any(backends.of(x).dtype(x).itemsize < 4 for x in xs):
        return 0.08
    return max(linears.of(backends.of(x)).tolerance(x) for x in xs)


def verdict(group: Group, run: Callable[[], T]) -> tuple[list[T], str | None]:
    """Every rank's result of `run`, or else the error of one of them. No rank is left waiting."""
    result: Any = None
    failure = None
    try:
        result = run()
    except RankError:
        raise
    except Exception as error:
        failure = isinstance(error, MismatchError), f"{type(error).__name__}: {error}"
    try:
        shared = group.agree(_OPERATION, None, dict, (result, failure))
    except MismatchError:  # some ranks were still in a sum, which has now failed too
        shared = group.agree(_OPERATION, None, dict, (result, failure))
    # A mismatch is only the echo of another rank's failure, so it sorts last.
    failures = sorted(failure for _, failure in shared if failure is not None)
    return [result for result, _ in shared], failures[0][1] if failures else None
