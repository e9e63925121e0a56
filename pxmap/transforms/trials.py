"""Trial runs: calling the user's function to learn about it, and leaving no trace."""

import contextlib
import copy
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, captures, generators
from pxmap.errors import MismatchError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.sharding.array import Sharded
from pxmap.transforms.observation import Observation

T = TypeVar("T")


class Trial(scope.TrialRun):
    """One trial run. It is `scope.current().trial` while it lasts.

    Args:
        seed: what the generators start from, with dropout turned off. With None, the run makes
            the draws that a real run would make now.
        observation: where the first gradient leaves its figures before it ends the run. Without
            one, gradients are computed as usual.
        snapshots: for trials that follow one another to share, as they start from one state.
    """

    def __init__(
        self,
        seed: int | None = 0,
        freezes_statistics: bool = False,
        observation: Observation | None = None,
        snapshots: dict[scope.Applied, Callable[[], None]] | None = None,
    ) -> None:
        self.seed, self.observation = seed, observation
        self.freezes_statistics = freezes_statistics
        #: Once it has ended: 0 if it drew no random numbers, or else a hash of where that led.
        self.drew = 0
        self.skips_checks = observation is not None and not observation.last_resort
        self._snapshots = {} if snapshots is None else snapshots
        self._restore: dict[scope.Applied, Callable[[], None]] = {}

    def enter(self, apply: scope.Applied) -> None:
        if apply not in self._snapshots:
            with unwatched():
                self._snapshots[apply] = apply.snapshot()
        self._restore.setdefault(apply, self._snapshots[apply])

    @contextlib.contextmanager
    def running(self, inside: scope.Scope) -> Iterator[None]:
        """Afterwards the generators, the modules and the arrays of a `snapshot` are as before."""
        with contextlib.ExitStack() as stack:
            stack.callback(generators.Snapshot().restore)
            for source in generators.in_use() if self.seed is not None else ():
                source.seed(self.seed or 0)
            start = _draws()
            stack.callback(self._put_modules_back)
            stack.enter_context(scope.entered(inside._replace(trial=self)))
            for framework in backends.loaded():
                stack.enter_context(framework.trials.trial(repeatable=self.seed is not None))
            try:
                yield
            finally:
                self.drew = 0 if (end := _draws()) == start else xxhash.xxh3_64_intdigest(end)

    def _put_modules_back(self) -> None:
        while self._restore:  # the latest first, since two of them may share a layer
            self._restore.popitem()[1]()


def observation_in(here: scope.Scope) -> Observation | None:
    """That of the enclosing trial, if it ends at its first gradient."""
    return here.trial.observation if isinstance(here.trial, Trial) else None


def _draws() -> bytes:
    return b"".join(map(generators.state_bytes, generators.in_use()))


def trial(seed: int | None = 0, **changes: Any) -> contextlib.AbstractContextManager[None]:
    """A trial run in the present scope with these changes, apart from any enclosing gradient."""
    changes = {"tape": None, "microbatch": None} | changes
    return Trial(seed).running(scope.current()._replace(**changes))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For pxmap's own work on every weight, which a trial would slow down several times."""
    with contextlib.ExitStack() as stack:
        for framework in backends.loaded():
            stack.enter_context(framework.trials.unwatched())
        yield


def _guarded(x: Array) -> Array:
    framework = backends.framework_of(x)
    return framework.trials.guarded(x) if framework else x.copy()


def snapshot(value: T, duplicate: Callable[[Array], Array] = _guarded) -> T:
    """A copy that a trial may change. It reaches into objects, such as a cache of keys."""
    with unwatched():
        return tree.map(functools.partial(_copied, duplicate, {}), value)


def _copied(duplicate: Callable[[Array], Array], seen: dict[int, Any], x: Any) -> Any:
    if isinstance(x, Sharded):
        return Sharded(duplicate(x.local), x._layout)
    if backends.is_array(x):
        return duplicate(x)
    if callable(x) or not hasattr(x, "__dict__") or generators.is_generator(type(x)):
        return x
    if id(x) not in seen:
        try:
            seen[id(x)] = other = copy.copy(x)
        except TypeError:  # such as an open file
            return x
        if other is not x:
            vars(other).update(tree.map(functools.partial(_copied, duplicate, seen), vars(x)))
    return seen[id(x)]


def substituted(value: T, arrays: dict[int, Array], depth: int = 3) -> T:
    """A tree with other arrays in place of those with these ids, also inside its functions."""

    def leaf(x: Any) -> Any:
        if isinstance(x, functools.partial) and depth:
            fn, args, keywords = substituted((x.func, x.args, x.keywords), arrays, depth - 1)
            return functools.partial(fn, *args, **keywords)
        if type(x) is types.FunctionType and depth:
            cells = list(x.__closure__ or ())
            for n, held in captures.cell_values(x).items():
                cells[n] = types.CellType(substituted(held, arrays, depth - 1))
            defaults = substituted(x.__defaults__, arrays, depth - 1)
            other = types.FunctionType(
                x.__code__, x.__globals__, x.__name__, defaults, tuple(cells)
            )
            other.__kwdefaults__ = x.__kwdefaults__
            vars(other).update(vars(x))
            return other
        return arrays.get(id(x), x)

    leaves, treedef = tree.flatten(value)
    new = list(map(leaf, leaves))
    return value if all(map(operator.is_, new, leaves)) else cast(T, treedef.unflatten(new))


def share_outcome(group: Group, operation: str, outcome: T) -> list[T]:
    """Every rank's outcome of a trial, even one that failed on some ranks only."""
    try:
        return group.handshake(operation, None, dict, outcome)
    except MismatchError:  # some ranks were still in a collective, which has now failed too
        return group.handshake(operation, None, dict, outcome)
