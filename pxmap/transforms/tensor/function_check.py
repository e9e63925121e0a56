"""The first-call check of hand-written code, which has no blocks that could run by themselves.

The function runs twice on copies of its arguments: with whole activations, then with split ones.
The row layers must give the same results.
"""

import warnings
from collections.abc import Callable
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
        self.names: dict[int, str] = {}
        self.count: int | None = None  # of row layers in the second run
        self.generators: dict[str, int] | None = None
        self.faults: list[str] = []
        self.unchecked: list[str] = []

    def column(self) -> None:
        self.generators = self.generators or generators.digests()

    def row(self, weight: Any, y: Array) -> Array:
        random = self.generators not in (None, generators.digests())
        self.generators = None
        if self.count is None:
            self.expected.append(trials.replica(backends.detach(y)))
        else:
            self.count += 1
            y = self._compare(self.names.get(id(weight), f"row layer {self.count}"), y, random)
        for source in backends.loaded():  # so that both runs go on alike, whatever was drawn
            source.seed(len(self.expected) if self.count is None else self.count)
        return y

    def _compare(self, name: str, y: Array, random: bool) -> Array:
        assert self.count is not None
        wanted = self.expected[self.count - 1]
        if y.shape != wanted.shape:
            self.faults.append(f"{name} returns shape {list(y.shape)}, not {list(wanted.shape)}")
            return y
        if random:
            self.unchecked.append(name)
        elif (error := trials.distance(trials.values(y), trials.values(wanted))) > trials.tolerance(
            y
        ):
            self.faults.append(
                f"the block that ends at {name} is {error:.1%} off its unsplit result"
            )
        return y + backends.detach(wanted - y)


def check_function(adapter: "Adapter", fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    watch = Watch()

    def run(wide: bool) -> list[str]:
        own_args, own_kwargs = trials.snapshot((args, kwargs))
        for argument in (*own_args, *own_kwargs.values()):
            leaves, treedef = tree.flatten(argument)
            for path, x in zip(treedef.paths(), leaves, strict=True):
                if isinstance(x, Sharded) and path:
                    watch.names[id(x)] = f'"{tree.dotted(path)}"'
        with trials.trial(adapter.variant(wide, watch)):
            fn(*own_args, **own_kwargs)
        return watch.faults

    run(wide=True)
    watch.count, watch.names, watch.generators = 0, {}, None
    shared, failure = trials.verdict(adapter.group, lambda: run(wide=False))
    faults = (
        [f"the function fails with {failure}"] if failure else [x for each in shared for x in each]
    )
    if faults:
        raise adapter.plan.error(f"split {adapter.group.size} ways, {faults[0]}. {_REMEDY}")
    if watch.unchecked and adapter.group.index == 0:
        warnings.warn(
            f"{adapter.plan.where} could not check the block that ends at {watch.unchecked[0]}, "
            "which draws random numbers other than by the framework's dropout.",
            stacklevel=2,
        )
