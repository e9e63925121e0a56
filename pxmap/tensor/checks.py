"""What the checks of a plan have in common: how they run, a measure, and a shared verdict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from pxmap import backends
from pxmap.backends import Array
from pxmap.errors import MismatchError, RankError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.transforms.trials import Trial, share_outcome

T = TypeVar("T")

#: What stands in for random numbers. A mask made of them is all zeros at one level at most.
LEVELS = (0.999, 0.001)
_OPERATION = "tensor_parallel's check of the plan"


@contextlib.contextmanager
def trial(adapter: Any) -> Iterator[Trial]:
    """A trial run with this variant of the adapter, which observes what the run draws."""
    run, inside = Trial(), scope.current().hooked(adapter)._replace(tape=None, microbatch=None)
    with run.running(inside), contextlib.ExitStack() as stack:
        for framework in backends.loaded():
            stack.enter_context(framework.linears.outside_checkpoints())
            stack.enter_context(framework.linears.observing(adapter.products.seen))
        yield run


def replica(x: Array) -> Array:
    framework = backends.framework_of(x)
    return framework.linears.replica(x) if framework else x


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
    return max(backends.of(x).linears.tolerance(x) for x in xs)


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
    shared = share_outcome(group, _OPERATION, (result, failure))
    # A mismatch is only the echo of another rank's failure, so it sorts last.
    failures = sorted(failure for _, failure in shared if failure is not None)
    return [result for result, _ in shared], failures[0][1] if failures else None
