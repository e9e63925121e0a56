"""The check of hand-written code, which has no blocks that could run by themselves.

The function runs twice on copies of its arguments: with whole activations, then with split ones.
The row layers must give the same results.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pxmap import backends, tree
from pxmap.backends import Array, generators
from pxmap.backends.linears import Observation
from pxmap.sharding.array import Sharded
from pxmap.tensor import checks
from pxmap.tensor.routes import Coverage
from pxmap.transforms import trials

if TYPE_CHECKING:
    from pxmap.tensor.adapter import Adapter

_REMEDY = (
    'Between "column" and "row" each rank has only some of the features. Get the head count from '
    'the shape or from px.axis_size, use "column:N" for N fused blocks, and use "column_gather" '
    "before an operation that mixes features, or that draws random numbers other than by the "
    "framework's dropout or its uniform, normal or Bernoulli functions."
)


class Watch:
    """Sees the split layers of the first run, and then those of the second."""

    def __init__(self) -> None:
        self.expected: list[Array] = []
        self.faults: list[str] = []

    def start(self, arguments: Iterable[Any], wide: bool) -> None:
        self.wide, self.rows_seen = wide, 0
        self.names: dict[int, str] = {}
        for leaves, treedef in map(tree.flatten, arguments):
            for path, x in zip(treedef.paths(), leaves, strict=True):
                if isinstance(x, Sharded) and path:
                    self.names[id(x)] = f'"{tree.dotted(path)}"'

    def row(self, weight: Sharded | None, y: Array) -> Array:
        self.rows_seen += 1
        if self.wide:
            self.expected.append(checks.replica(backends.detach(y)))
        else:
            y = self._compare(self.names.get(id(weight), f"row layer {self.rows_seen}"), y)
        for source in generators.in_use():  # so that both runs go on alike, whatever was drawn
            source.seed(self.rows_seen)
        return y

    def _compare(self, name: str, y: Array) -> Array:
        wanted = self.expected[self.rows_seen - 1]
        if y.shape != wanted.shape:
            self.faults.append(f"{name} returns shape {list(y.shape)}, not {list(wanted.shape)}")
            return y
        if (error := checks.distance(y, wanted)) > checks.tolerance(y):
            self.faults.append(
                f"the block that ends at {name} is {error:.1%} off its unsplit result"
            )
        return y + backends.detach(wanted - y)


def check_function(
    adapter: "Adapter", coverage: Coverage, fn: Callable[..., Any], call: Any, later: bool = False
) -> None:
    """`call` is (args, kwargs). If `later`, other ranks along a data axis may not be checking."""

    def run(wide: bool) -> list[str]:
        args, kwargs = trials.snapshot(call, checks.replica)
        watch.start([*args, *kwargs.values()], wide)
        with checks.trial(adapter.variant(wide, seen[wide], watch, alone=later)):
            fn(*args, **kwargs)
        return watch.faults

    for level in checks.LEVELS:
        watch, seen = Watch(), {wide: Observation(level) for wide in (True, False)}
        if not later:
            run(wide=True)
        elif checks.verdict(adapter.group, lambda: run(wide=True))[1]:
            return  # such as with a cache of split heads: there is no unsplit result to compare
        shared, failure = checks.verdict(adapter.group, lambda: run(wide=False))
        if failure:
            shared = [[f"the function fails with {failure}"]]
        if faults := [fault for each in shared for fault in each]:
            raise adapter.plan.error(f"split {adapter.group.size} ways, {faults[0]}. {_REMEDY}")
        coverage.learn(adapter.plan, seen[True], seen[False])
        if not seen[True].noise:
            return
