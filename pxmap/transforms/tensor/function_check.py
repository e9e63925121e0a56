"""The first-call check of hand-written code, which has no blocks that could run by themselves.

The function runs twice on copies of its arguments: with whole activations, then with split ones.
The row layers must give the same results.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pxmap import backends, tree
from pxmap.backends import Array
from pxmap.sharded.array import Sharded
from pxmap.transforms.tensor import generators, trials

if TYPE_CHECKING:
    from pxmap.transforms.tensor.adapter import Adapter

_REMEDY = (
    'Between "column" and "row" each rank has only some of the features. Get the head count from '
    'the shape or from px.axis_size, use "column:N" for N fused blocks, and use "column_gather" '
    "before an operation that mixes features."
)


class Watch:
    """Sees the split layers of the first run, and then those of the second."""

    def __init__(self) -> None:
        self.expected: list[Array] = []
        self.faults: list[str] = []
        self.unchecked: list[str] = []

    def start(self, arguments: Iterable[Any], wide: bool) -> None:
        self.wide, self.rows_seen = wide, 0
        self.generators: dict[str, int] | None = None
        self.names: dict[int, str] = {}
        for leaves, treedef in map(tree.flatten, arguments):
            for path, x in zip(treedef.paths(), leaves, strict=True):
                if isinstance(x, Sharded) and path:
                    self.names[id(x)] = f'"{tree.dotted(path)}"'

    def column(self) -> None:
        self.generators = self.generators or generators.digests()

    def row(self, weight: Sharded | None, y: Array) -> Array:
        random = self.generators not in (None, generators.digests())
        self.generators, self.rows_seen = None, self.rows_seen + 1
        if self.wide:
            self.expected.append(trials.replica(backends.detach(y)))
        else:
            y = self._compare(self.names.get(id(weight), f"row layer {self.rows_seen}"), y, random)
        for source in backends.loaded():  # so that both runs go on alike, whatever was drawn
            source.seed(self.rows_seen)
        return y

    def _compare(self, name: str, y: Array, random: bool) -> Array:
        wanted = self.expected[self.rows_seen - 1]
        if y.shape != wanted.shape:
            self.faults.append(f"{name} returns shape {list(y.shape)}, not {list(wanted.shape)}")
            return y
        if random:
            self.unchecked.append(name)
        elif (error := trials.distance(y, wanted)) > trials.tolerance(y):
            self.faults.append(
                f"the block that ends at {name} is {error:.1%} off its unsplit result"
            )
        return y + backends.detach(wanted - y)


def check_function(adapter: "Adapter", fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    watch = Watch()

    def run(wide: bool) -> list[str]:
        own_args, own_kwargs = trials.snapshot((args, kwargs))
        watch.start([*own_args, *own_kwargs.values()], wide)
        with trials.trial(adapter.variant(wide, watch)):
            fn(*own_args, **own_kwargs)
        return watch.faults

    run(wide=True)
    shared, failure = trials.verdict(adapter.group, lambda: run(wide=False))
    if failure:
        shared = [[f"the function fails with {failure}"]]
    if faults := [fault for each in shared for fault in each]:
        raise adapter.plan.error(f"split {adapter.group.size} ways, {faults[0]}. {_REMEDY}")
    if watch.unchecked and adapter.group.index == 0:
        warnings.warn(
            f"{adapter.plan.where} could not check the block that ends at {watch.unchecked[0]}, "
            "which draws random numbers other than by the framework's dropout.",
            stacklevel=2,
        )
