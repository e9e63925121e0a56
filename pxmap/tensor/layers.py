"""The arithmetic of split layers, and the overrides that make a module use it.

Every rank computes the same loss, so a whole array's cotangent is whole on each rank, and a part's
cotangent is that part of it. Hence a sum has a copy as its backward, and a gather has a cut.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pxmap import backends
from pxmap.backends import Array, Backend, eager, generators
from pxmap.backends.linears import Overrides, TrialLog
from pxmap.backends.types import Shape
from pxmap.collectives.calls import Op, differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.collectives.ops import all_gather, all_reduce
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split
from pxmap.sharding.heterogeneous import equalized
from pxmap.tensor.plan import ModulePlan, Outline, Role
from pxmap.transport.base import even_bounds

_MIXED = (
    'A whole activation, such as a gate, is mixed with split ones between "column" and "row". '
    'Use "column_gather" for the layers that make the split ones.'
)


class SplitLayer(NamedTuple):
    name: str
    #: How its weight of (outputs, inputs) is cut, and the whole number of inputs.
    split: Split
    inputs: int
    #: In `px.linear`, the weight as it was passed.
    source: object = None


def _keep(flat: FlatTree) -> list[Array]:
    return [backends.detach(x) for x in flat.arrays]


class ParallelOps:
    """Column-parallel and row-parallel products, and the lookup in a split embedding.

    The other arguments are for a check. With `wide`, activations stay whole between the layers, as
    on one device. With `seen`, the order of the layers is logged, and all ranks draw alike.
    """

    def __init__(self, group: Group, wide: bool = False, seen: TrialLog | None = None) -> None:
        self.group, self.wide, self.seen = group, wide, seen
        self.rng = RngTracker(group.index)
        #: By layer name: whether the random numbers drawn after it are for a split activation. It
        #: holds only the exceptions to the rule, which is yes after "column" and no after "row".
        self.split_draws: dict[Hashable, bool] = {}
        #: The names of the "column" and "row" layers of this call, and the former's input shapes.
        self.route: list[tuple[str, Shape]] = []
        #: The latest input of a column layer: the array, its stamp, and the result of `shared`.
        self.latest: tuple[Array, Any, Array] | None = None
        #: Whether this call compares the cotangents that should be whole.
        self.full_check = False

    @staticmethod
    def differentiated(x: Array) -> bool:
        framework = backends.framework_of(x)
        return framework is not None and framework.recording() and framework.tracked(x) is not False

    def _run(self, operation: str, xs: Sequence[Array], forward: Op, backward: Op) -> list[Array]:
        if self.group.size == 1:
            return list(xs)
        flat = FlatTree.of(xs[0] if len(xs) == 1 else list(xs))
        if not any(map(self.differentiated, xs)):
            ys = forward(flat)
        else:
            ys = differentiable(self.group, operation, flat, forward, backward, collective=False)
        return ys if len(xs) == 1 else flat.rebuild(ys)

    def _adding(self, operation: str) -> Op:
        return lambda flat: all_reduce(self.group, operation, flat)[0]

    def check_whole(self, claim: Replicated) -> None:
        """Raise unless every rank has computed the same, but for a GPU's rounding."""
        value = equalized(self.group, claim.flat.treedef.unflatten(claim.flat.leaves))
        claim = claim._replace(flat=FlatTree.of(value))
        check_replicated(self.group, "tensor_parallel", [claim], True, None)

    def _of_whole(self, backward: Op) -> Op:
        """`backward`, checking that its cotangent is whole: nothing else would show that fault."""

        def checked(flat: FlatTree) -> list[Array]:
            if self.full_check:
                self.check_whole(Replicated("the gradient of a split layer's result", flat, _MIXED))
            return backward(flat)

        return checked

    def _total(self, x: Array) -> Array:
        """The sum of the ranks' partial results."""
        operation = "a split layer"
        return self._run(operation, [x], self._adding(operation), self._of_whole(_keep))[0]

    def shared(self, xs: Sequence[Array]) -> list[Array]:
        """Whole arrays that each rank uses for its own part, so that their gradients add up."""
        operation = "a split layer's gradient"
        return self._run(operation, xs, _keep, self._adding(operation))

    def _moves(self, split: Split) -> tuple[Op, Op]:
        group, operation = self.group, "gathering a split layer"

        def cut(flat: FlatTree) -> list[Array]:
            parts = [split.cut(x, group.index, group.size) for x in _keep(flat)]
            return [backends.of(x).compact(x) for x in parts]

        def join(flat: FlatTree) -> list[Array]:
            [x], dim = flat.arrays, split.dim
            before, after = tuple(x.shape[:dim]), tuple(x.shape[dim + 1 :])
            blocks = x.reshape((*before, split.blocks, x.shape[dim] // split.blocks, *after))
            [y], _ = all_gather(group, operation, FlatTree.of(blocks), {(): dim + 1})
            return [y.reshape((*before, split.blocks * y.shape[dim + 1], *after))]

        return cut, join

    def cut(self, x: Array, split: Split) -> Array:
        """This rank's part of a whole array."""
        cut, join = self._moves(split)
        return self._run("a split layer", [x], cut, join)[0]

    def _join(self, x: Array, split: Split) -> Array:
        """The reverse of `cut`."""
        cut, join = self._moves(split)
        return self._run("a split layer", [x], join, self._of_whole(cut))[0]

    def _features(self, x: Array, weight: Split) -> Split:
        return Split("dim", self.group.axes, x.ndim - 1, weight.blocks)

    def _input(self, x: Array, remember: bool) -> Array:
        """`shared(x)`, only once for layers with one input, such as q, k and v."""
        if not self.differentiated(x):
            return x
        if not remember or self.group.size == 1:
            return self.shared([x])[0]
        stamp = backends.of(x).linears.stamp(x), id(scope.current().tape)
        if not self.latest or self.latest[0] is not x or self.latest[1] != stamp:
            self.latest = x, stamp, self.shared([x])[0]
        return self.latest[2]

    def _passed(self, name: str, x: Array, column: bool) -> None:
        self.route.append((name, x.shape[:-1] if column else ()))
        if self.seen:
            self.seen.after = name, column
        elif self.group.size > 1:
            tape, split = scope.current().tape, self.split_draws.get(name, column)
            self.rng.note_pass(backward=bool(tape and tape.backward))
            (self.rng.fork if split else self.rng.join)(backends.of(x))

    @eager
    def linear(self, x: Array, weight: Array, bias: Array | None, layer: SplitLayer) -> Array:
        """`weight` is this rank's part of (outputs, inputs)."""
        name, split, inputs, _ = layer
        multiply = backends.of(weight).linears.linear
        if not split.joined:
            self._passed(name, x, column=split.dim == 0)
        if split.dim == 0:
            joined = split.joined or self.wide
            y = multiply(self._input(x, remember=not joined), weight, bias)
            return self._join(y, self._features(y, split)) if joined else y
        self.latest = None
        if x.shape[-1] == inputs:  # or else it is this rank's part already
            x = self.cut(x, self._features(x, split))
        y = self._total(multiply(x, weight, None))
        if bias is None:
            return y
        backend = backends.of(y)
        return y + (backend.cast(bias, backend.dtype(y)) if backend.has_autocast else bias)

    @eager
    def embedding(self, layer: Any, ids: Array, rows: int) -> Array:
        start = even_bounds(rows, self.group.size)[self.group.index]
        return self._total(backends.of(layer.weight).linears.lookup(layer, ids, start, rows))


#: A function like `ParallelOps.linear`.
Linear: TypeAlias = Callable[[Array, Array, Array | None, SplitLayer], Array]


def unnamed(shape: Shape, split: Split) -> str:
    """What to call a layer in hand-written code, where it has no path."""
    return f'a "{"row" if split.dim else "column"}" layer of {list(shape)}'


class SplitModule:
    """A module's layers. Each method gives the overrides for those at or below the path `block`."""

    def __init__(self, module: Any) -> None:
        self.outline = Outline(module)
        self.api = self.outline.framework.linears
        self.layers = self.api.walk(module)
        #: The overrides that watch its blocks for new routes, by what the checks have covered.
        self.guards: dict[Hashable, Overrides] = {}

    def evaluating(self, block: str = "", only_statistics: bool = False) -> Overrides:
        """What takes the layers, or only those with running statistics, out of training mode."""
        layers = (self.layers[path] for path in self.outline.inside[block])
        chosen = (x for x in layers if not only_statistics or hasattr(x, "running_mean"))
        return [x for layer in chosen for x in self.api.evaluating(layer)]

    def overrides(
        self, module_plan: ModulePlan, ops: ParallelOps, linear: Linear, block: str = ""
    ) -> Overrides:
        """What makes the linear layers compute by `linear`, and the embeddings by `ops`."""
        found = []
        for path in self.outline.inside[block]:
            found += self.api.unfused(layer := self.layers[path])
            if role := module_plan.roles.get(path):
                found += self._replacing(path, role, ops, linear)
            for key in module_plan.divided.get(path, ()):
                value = module_plan.quotient(path, key, ops.group.size)
                found += [] if ops.wide else [((vars(layer), key), value)]
        return found

    def _replacing(self, path: str, role: Role, ops: ParallelOps, linear: Linear) -> Overrides:
        """The stand-ins read their layer's weights when they are called."""
        outlined = self.outline.layers[path]
        shape, transposed = self.outline.shapes[outlined.weights["weight"]], outlined.transposed
        split, inputs = role.weight_split(ops.group.axes), shape[0 if transposed else 1]
        name = f'"{path}" of {self.outline.cls}' if path else unnamed(shape, split)
        described = SplitLayer(name, split, inputs)

        def multiply(layer: Any, *args: Any, **kwargs: Any) -> Array:
            weight = layer.weight.T if transposed else layer.weight
            bias = getattr(layer, "bias", None)
            return linear(_input(args, kwargs), weight, bias, described)

        def look_up(layer: Any, *args: Any, **kwargs: Any) -> Array:
            return ops.embedding(layer, _input(args, kwargs), shape[0])

        if role.name == "embedding":
            return self.api.replacing(self.layers[path], look_up, as_linear=multiply)
        return self.api.replacing(self.layers[path], multiply)


def _input(args: Any, kwargs: Any) -> Array:
    return args[0] if args else next(iter(kwargs.values()))  # it is called `input` or `x`


class RngTracker:
    """A stream for each rank between "column" and "row", so that each part has its own dropout.

    Activation checkpointing runs any stretch of a block again, with the generator as it was then.
    So each move is remembered by the state that it started from, and repeats from there.
    """

    def __init__(self, index: int) -> None:
        self.index, self.backward = index, False
        #: While the ranks are apart: the generator, and the digest of their last common state.
        self.apart: tuple[Backend, int] | None = None
        #: By the digest of a state: the state that a fork or a join moved it to. A fork also
        #: has the digest of the common state.
        self.forks: dict[int, tuple[Any, int]] = {}
        self.joins: dict[int, Any] = {}

    def note_pass(self, backward: bool) -> None:
        """A stretch that ran again in a backward pass may have ended before its "row"."""
        if self.backward and not backward:
            self.apart = None
        self.backward = backward

    def fork(self, source: Backend) -> None:
        """Move the generator to this rank's own stream."""
        state = source.random_state()
        now = xxhash.xxh3_64_intdigest(source.random_bytes(state))
        if now not in self.forks:
            source.seed(xxhash.xxh3_64_intdigest(now.to_bytes(8), self.index))
            common, own = self.apart[1] if self.apart else now, generators.digest(source)
            self.forks[now] = self.forks[own] = source.random_state(), common
            if not self.apart:  # if nothing is drawn, the generator goes on as one device's
                self.joins[own] = self.joins[now] = state
        state, common = self.forks[now]
        source.set_random_state(state)
        self.apart = source, common

    def join(self, source: Backend) -> None:
        """Move the generator back to a stream that all ranks share."""
        if not self.forks:
            return
        if (now := generators.digest(source)) not in self.joins:
            if self.apart:  # the count keeps two joins from giving one stream
                source.seed(xxhash.xxh3_64_intdigest(b"%d %d" % (self.apart[1], len(self.joins))))
            self.joins[now] = source.random_state()
        source.set_random_state(self.joins[now])
        self.apart = None

    def close(self) -> bool:
        """End a call, in which a "column" may have had no "row". True if ranks may be apart."""
        apart, joins = self.apart, self.joins
        self.apart, self.forks, self.joins = None, {}, {}
        if apart and (now := generators.digest(apart[0])) in joins:
            apart[0].set_random_state(joins[now])
        return apart is not None
